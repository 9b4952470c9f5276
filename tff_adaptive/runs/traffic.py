"""The bytes that a run sends in each direction."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tff_adaptive.config.config import Config
from tff_adaptive.learning import downloads
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.models.settings import AUTO, BUILT_IN
from tff_adaptive.participation.fleet import Outcome
from tff_adaptive.secagg.session import Bounds, protocol_bytes

_ASSUMPTIONS = {
    "shipped": "ship with the clients' program, so they are never sent",
    "once": "go to each client once, before its first round",
}


@dataclasses.dataclass(frozen=True)
class Download:
    """What a client needs of the model.

    Attributes:
      frozen_weights: `--frozen_weights`, other than auto.
    """

    trainable_bytes: int
    frozen_bytes: int
    frozen_weights: str

    @staticmethod
    def of(model: tf.keras.Model, config: Config, state_bytes: int = 0) -> "Download":
        """`state_bytes` are what the algorithm sends with the trainable weights."""
        trainable, bits = model.trainable_weights, config.server.download_bits
        sizes = [weight.shape.num_elements() for weight in trainable]
        way = config.server.frozen_weights
        if way == "auto":
            # Only then are they constants of this program, or files that a client fetches itself.
            built_in = config.model.model in (AUTO, *BUILT_IN) and not config.model.initial_model
            way = "shipped" if built_in or has_encoder(model) else "once"
        return Download(
            state_bytes + (downloads.message_bytes(sizes, bits) if bits else _bytes_of(trainable)),
            _bytes_of(model.non_trainable_weights),
            way,
        )

    @property
    def sent_once(self) -> bool:
        """Whether a client's first round takes more bytes than its later ones."""
        return self.frozen_weights == "once" and self.frozen_bytes > 0

    def frozen_bytes_sent(self, new: float) -> int:
        """Returns the frozen weights' traffic, where `new` clients never had them."""
        return round(new * self.frozen_bytes) if self.sent_once else 0

    def describe(self) -> list[str]:
        """Says what is assumed of the frozen weights, if there are any."""
        if not self.frozen_bytes:
            return []
        return [
            f"Traffic assumes that the {self.frozen_bytes:,} bytes of frozen weights "
            f"{_ASSUMPTIONS[self.frozen_weights]} (--frozen_weights={self.frozen_weights})."
        ]


def _bytes_of(weights: list[tf.Variable]) -> int:
    return sum(weight.shape.num_elements() * weight.dtype.size for weight in weights)


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The size of what a client downloads, and of the update that it sends."""

    download: Download
    update_bytes: int
    secure: Bounds | None

    def of_round(self, reported: int, dropped: int, new: int = 0) -> tuple[int, int]:
        """Returns a round's bytes up and down. A client that drops out sends no update.

        Args:
          new: How many of these clients are in their first round.
        """
        started = reported + dropped
        up, down = protocol_bytes(started, dropped, self.secure) if self.secure else (0, 0)
        down += started * self.download.trainable_bytes
        return reported * self.update_bytes + up, down + self.download.frozen_bytes_sent(new)

    def rounds_within(
        self, budget: float, reported: int, dropped: int, new: Callable[[int], float]
    ) -> int:
        """Returns how many such rounds `budget` bytes buy.

        Args:
          new: The expected number of different clients that start in so many rounds.
        """
        cost = sum(self.of_round(reported, dropped))
        most = int(budget / cost + 1e-9)

        def total(rounds: int) -> float:
            return rounds * cost + self.download.frozen_bytes_sent(new(rounds))

        return bisect.bisect(range(1, min(most, 10**7) + 1), budget + 1e-9 * cost, key=total)


class Newcomers:
    """Counts the clients who start their first round. A resumed run replays earlier selections."""

    def __init__(self, select: Callable[[int], Outcome], population: int) -> None:
        self._select, self._rounds = select, 0
        self._first_round = np.zeros(population, np.int64)

    def count(self, number: int, outcome: Outcome) -> int:
        """Returns how many of round `number`'s clients have started no earlier round."""
        while self._rounds < number:
            self._rounds += 1
            played = outcome if self._rounds == number else self._select(self._rounds)
            started = np.r_[played.reported, played.dropped]
            self._first_round[started[self._first_round[started] == 0]] = self._rounds
        return int(np.count_nonzero(self._first_round == number))
