"""Playing out a round: which of the sampled clients are unavailable, fail, run late or report.

The guarantee needs each client's fate to be its own. So it depends on the client's device, public
nominal work, the round's number and independent draws: never on anyone's data, on who else
exists, or on how long earlier rounds took. Only the quorum ties clients together, and the privacy
plan charges for that.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from tff_adaptive.errors import UserError
from tff_adaptive.participation.devices import HOURS_PER_DAY, Devices, build_devices
from tff_adaptive.participation.settings import ParticipationSettings

_BYTES_PER_MEGABIT = 125_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """What every client is timed for in a round. It must follow from public settings alone."""

    examples: float
    download_bytes: float
    upload_bytes: float

    def __post_init__(self) -> None:
        if not all(0 <= amount < math.inf for amount in dataclasses.astuple(self)):
            raise ValueError(f"Amounts of work must be finite and not negative: {self}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """`asked` holds the sampled clients. Each is in exactly one of the other four arrays."""

    asked: np.ndarray
    unavailable: np.ndarray
    failed: np.ndarray
    late: np.ndarray
    reported: np.ndarray
    seconds: float

    @property
    def dropped(self) -> np.ndarray:
        """The clients that started and did not report: secure aggregation's dropouts."""
        return np.concatenate([self.failed, self.late])


class Fleet:
    """The population's devices.

    Attributes:
      size: The number of clients.
      report_chance: The least, over the day, of the population's mean probability that a sampled
        client is available, does not fail and meets the deadline. The quorum is left aside.
      dropout_chance: Likewise the greatest mean probability that it is available and then fails or
        misses the deadline. It is a fraction of those sampled, not of those who start.
      start_chance: Likewise the greatest mean probability that it is available.
    """

    def __init__(
        self,
        settings: ParticipationSettings,
        client_ids: Sequence[str],
        work: Work,
    ) -> None:
        self.size = len(client_ids)
        self.report_chance, self.dropout_chance, self.start_chance = 1.0, 0.0, 1.0
        self._settings = settings
        self._deadline = settings.deadline_seconds or math.inf
        self._devices: Devices | None = None
        self._seconds = np.broadcast_to(0.0, self.size)
        if settings.ideal or not self.size:
            return
        self._devices = devices = build_devices(settings, client_ids)
        self._seconds = (
            work.download_bytes / (devices.download_mbps * _BYTES_PER_MEGABIT)
            + work.examples / devices.examples_per_second
            + work.upload_bytes / (devices.upload_mbps * _BYTES_PER_MEGABIT)
        )
        self._seconds.flags.writeable = False
        finishes = (1 - devices.failure_chance) * self._on_time_chance()
        self.report_chance, best = devices.daily_range(finishes)
        self.dropout_chance = devices.daily_range(1 - finishes)[1]
        self.start_chance = devices.daily_range(np.ones(self.size))[1]
        if best < 1e-9:
            raise UserError(self._why_nobody_reports(devices))

    @property
    def nominal_seconds(self) -> np.ndarray:
        """Each client's median time for a round."""
        return self._seconds

    def fingerprint(self) -> str:
        """Returns a digest of the devices, so that a resumed run can notice an edited file."""
        digest = hashlib.sha256()
        if self._devices is not None:
            # In single precision, as processors differ in the last bit of an exponential.
            for column in vars(self._devices).values():
                digest.update(column.astype("<f4").tobytes())
        return digest.hexdigest()

    def hour(self, round_number: int) -> float:
        """Returns a round's time of day."""
        return round_number * self._settings.round_interval_minutes / 60 % HOURS_PER_DAY

    def play(
        self, round_number: int, drawn: Sequence[int] | np.ndarray, generator: np.random.Generator
    ) -> Outcome:
        """Plays the `drawn` clients, replacing none. `generator` is this round's, and secret."""
        asked = np.array(drawn, np.int64)
        if self._devices is None:
            return Outcome(asked, asked[:0], asked[:0], asked[:0], asked, 0.0)
        awake, luck, progress, tie = generator.random((4, asked.size))
        jitter = np.exp(self._settings.device_jitter * generator.standard_normal(asked.size))
        starts = awake < self._devices.availability_at(self.hour(round_number), asked)
        fails = starts & (luck < self._devices.failure_chance[asked])
        # When the server hears from each: its report, or its connection breaking part of the way.
        heard = self._seconds[asked] * jitter * np.where(fails, progress, 1.0)

        reports = starts & ~fails & (heard <= self._deadline)
        seconds = min(heard[starts].max(initial=0.0), self._deadline)
        quorum = self._settings.quorum
        if quorum is not None and np.count_nonzero(reports) >= quorum:
            # Ties go by lot: by position, they would favour the same clients every round.
            arrivals = np.lexsort((tie, heard))
            arrivals = arrivals[reports[arrivals]]
            reports[arrivals[quorum:]] = False
            seconds = heard[arrivals[quorum - 1]]
        return Outcome(
            asked=asked,
            unavailable=asked[~starts],
            failed=asked[fails],
            late=asked[starts & ~fails & ~reports],
            reported=asked[reports],
            seconds=float(seconds),
        )

    def _on_time_chance(self) -> np.ndarray:
        jitter = self._settings.device_jitter
        if not jitter:
            return (self._seconds <= self._deadline).astype(float)
        with np.errstate(divide="ignore", over="ignore"):
            return special.ndtr(np.log(self._deadline / self._seconds) / jitter)

    def _why_nobody_reports(self, devices: Devices) -> str:
        if devices.daily_range(1 - devices.failure_chance)[1] < 1e-9:
            return (
                f"With --devices={self._settings.devices} no client can ever report. Raise the "
                "devices' availability, or lower their failure probability."
            )
        return (
            f"No client can meet --deadline_seconds={self._deadline}. The median device takes "
            f"{np.median(self._seconds):.3g} seconds: raise the deadline."
        )


def build_fleet(
    client_ids: Sequence[str],
    *,
    examples: float,
    download_bytes: float,
    upload_bytes: float,
    devices: str = "simulated",
    **flags: Any,
) -> Fleet:
    """Returns simulated devices for a training loop of your own.

        fleet = build_fleet(ids, examples=200, download_bytes=1e5, upload_bytes=1e5, quorum=100)
        outcome = fleet.play(round_number, plan.sample(), np.random.default_rng())
        state, metrics = process.next(state, [datasets[i] for i in outcome.reported])

    Give the plan the same `quorum`, and the fleet's `report_chance`, `dropout_chance` and
    `start_chance`.

    Args:
      client_ids: Every client of the population, in the order that indices refer to.
      examples, download_bytes, upload_bytes: The nominal work that each client is timed for.
      devices: "simulated", or the path of a device file.
      **flags: Any flag on devices and stragglers by its name, such as `deadline_seconds`.
    """
    work = Work(examples=examples, download_bytes=download_bytes, upload_bytes=upload_bytes)
    return Fleet(ParticipationSettings(devices=devices, **flags), client_ids, work)
