"""The table of devices: one row for each client, from stated distributions or the user's file."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import special

from tff_adaptive.participation.device_file import read_device_file
from tff_adaptive.participation.settings import SIMULATED, ParticipationSettings

HOURS_PER_DAY = 24
_DOWNLOAD_OVER_UPLOAD = 4
# Phones are idle and charging at night, and their owners live in many time zones.
_PEAK_HOUR = 2
_TIME_ZONE_SPREAD_HOURS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Devices:
    """Arrays in the order of the population's clients. The names are the CSV file's columns."""

    availability: np.ndarray
    daily_swing: np.ndarray
    peak_hour: np.ndarray
    examples_per_second: np.ndarray
    upload_mbps: np.ndarray
    download_mbps: np.ndarray
    failure_chance: np.ndarray

    def availability_at(self, hour: float, clients: np.ndarray) -> np.ndarray:
        """Returns the probability that each of `clients` is eligible at a time of day."""
        wave = np.cos(_angle(hour - self.peak_hour[clients]))
        return self.availability[clients] + self._amplitude(clients) * wave

    def daily_range(self, weights: np.ndarray) -> tuple[float, float]:
        """Returns the least and greatest mean of `weights * availability` at any time of day."""
        # Waves of one period add up to one wave, whose amplitude is that of the phasors' sum.
        phasors = self._amplitude(slice(None)) * np.exp(1j * _angle(self.peak_hour))
        middle = float(np.mean(weights * self.availability))
        amplitude = float(abs(np.mean(weights * phasors)))
        return max(middle - amplitude, 0.0), min(middle + amplitude, 1.0)

    def _amplitude(self, clients: np.ndarray | slice) -> np.ndarray:
        mean = self.availability[clients]
        return self.daily_swing[clients] * np.minimum(mean, 1 - mean)


def build_devices(settings: ParticipationSettings, client_ids: Sequence[str]) -> Devices:
    """Returns each client's device. What the user's file leaves out is simulated."""
    ids = [str(client_id) for client_id in client_ids]
    given = {}
    if settings.devices != SIMULATED:
        given = read_device_file(Path(settings.devices), ids)

    def column(name: str, simulated: np.ndarray | float) -> np.ndarray:
        cells = given.get(name, np.full(len(ids), np.nan))
        return np.where(np.isnan(cells), simulated, cells)

    speed, bandwidth, zone = _keyed_normals(settings.device_seed, ids, 3).T
    spread = settings.device_spread
    upload = column("upload_mbps", settings.device_upload_mbps * np.exp(spread * bandwidth))
    return Devices(
        availability=column("availability", settings.device_availability),
        daily_swing=column("daily_swing", 1.0),
        peak_hour=column(
            "peak_hour", (_PEAK_HOUR + _TIME_ZONE_SPREAD_HOURS * zone) % HOURS_PER_DAY
        ),
        examples_per_second=column(
            "examples_per_second", settings.device_examples_per_second * np.exp(spread * speed)
        ),
        upload_mbps=upload,
        download_mbps=column("download_mbps", _DOWNLOAD_OVER_UPLOAD * upload),
        failure_chance=column("failure_chance", settings.device_failure_chance),
    )


def _keyed_normals(seed: int, client_ids: Sequence[str], count: int) -> np.ndarray:
    """Returns standard normals that depend on one client's id, and on nobody else's presence.

    Drawn in the population's order, adding a client would change the devices of all after it,
    and so move the sum by more than one client's update.
    """
    digests = b"".join(
        hashlib.shake_128(f"{seed}:{client_id}".encode(errors="surrogatepass")).digest(4 * count)
        for client_id in client_ids
    )
    return special.ndtri((np.frombuffer(digests, "<u4").reshape(-1, count) + 0.5) / 2**32)


def _angle(hours: np.ndarray) -> np.ndarray:
    return 2 * np.pi * hours / HOURS_PER_DAY
