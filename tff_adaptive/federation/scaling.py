"""Finds a table's scales across sites, with the estimator that a simulation uses.

The estimator asks for one noised total after another, each chosen from those before. Every party
runs it. A site noises its own part of each total, and the server, which has no rows, adds them up.
"""

import dataclasses
import math
import queue
import secrets
import threading
from collections.abc import Callable, Sequence

import numpy as np

from tff_adaptive.data.population import Population
from tff_adaptive.data.preprocessing import fitting
from tff_adaptive.data.release import Release
from tff_adaptive.data.schema import Schema
from tff_adaptive.federation.messages import Malformed
from tff_adaptive.privacy import normal
from tff_adaptive.privacy.draws import CHACHA

# From one party's part of a total to the sum of all sites' parts.
Exchange = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Joint(Release):
    exchange: Exchange = lambda own: own

    def noised(self, total: np.ndarray) -> np.ndarray:
        own = self._noised(total, self.stddev)
        return own if self.stddev == math.inf else self.exchange(own.ravel()).reshape(own.shape)


def with_noise(total: np.ndarray, stddev: float, key: np.ndarray) -> np.ndarray:
    unit = normal.standard_normal(total.shape, key, CHACHA)
    return normal.add_noise(total, stddev, unit).numpy().astype(np.float64)


def scaled(
    population: Population, stddev: float, exchange: Exchange, secret: bytes | None = None
) -> tuple[Schema, list[str]]:
    """Returns the schema with its scales, and notes. A site gives its secret, and so adds noise."""
    add_noise = with_noise if secret else lambda total, *_: total
    silos = np.arange(len(population.train))
    release = _Joint(stddev, 0.0, secret or b"", add_noise, silos, exchange=exchange)
    unknowns = fitting.Unknowns.of(population.schema, True, False)
    return fitting.with_scales(population.schema, unknowns, population, release)


class SiteScaling:
    """Runs a site's estimator on a thread that waits between totals.

    The estimator's `Release` refuses to spend more than it was given, whatever the totals are.
    """

    def __init__(self, population: Population, stddev: float, secret: bytes) -> None:
        self.totals: list[Sequence[float]] = []
        self._parts = queue.SimpleQueue[np.ndarray | None]()
        self._totals = queue.SimpleQueue[np.ndarray | None]()
        arguments = population, stddev, secret + secrets.token_bytes(32)
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()
        self._part = self._parts.get()

    def part_after(self, totals: Sequence[Sequence[float]]) -> np.ndarray:
        """Returns the site's noised part of the next total. `totals` must begin with its own."""
        assert list(totals[: len(self.totals)]) == self.totals
        for total in totals[len(self.totals) :]:
            if self._part is None or len(total) != len(self._part):
                raise Malformed("its totals are not those of this schema")
            self.totals.append(total)
            self._totals.put(np.array(total, np.float64))
            self._part = self._parts.get()
        if self._part is None:
            raise Malformed("it asks for more totals than preprocessing has")
        return self._part

    def close(self) -> None:
        self._totals.put(None)
        self._thread.join()

    def _run(self, population: Population, stddev: float, secret: bytes) -> None:
        try:
            scaled(population, stddev, self._exchange, secret)
        except InterruptedError:
            pass
        finally:
            self._parts.put(None)

    def _exchange(self, own: np.ndarray) -> np.ndarray:
        self._parts.put(own)
        if (total := self._totals.get()) is None:
            raise InterruptedError
        return total
