"""The settings of the simulated devices, and the rule that closes a round."""

import dataclasses

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, declarations, not_with, setting

IDEAL = "ideal"
SIMULATED = "simulated"
_DEVICES = not_with("devices", IDEAL)


@dataclasses.dataclass(frozen=True)
class ParticipationSettings(Settings):
    """Devices and stragglers"""

    devices: str = setting(
        IDEAL,
        "The clients' devices: 'ideal' (always there, never late), 'simulated' (drawn from the "
        "distributions below), or the path of a CSV file with a row for each client.",
        role=Role.FILE,
    )
    device_availability: float = setting(
        0.85,
        "The probability that a device is available, averaged over the day. It rises and falls "
        "with the device's own time of day.",
        above=0,
        at_most=1,
        needs=[_DEVICES],
    )
    device_examples_per_second: float = setting(
        20.0, "The training speed of the median device.", at_least=1e-6, needs=[_DEVICES]
    )
    device_upload_mbps: float = setting(
        2.0,
        "The upload bandwidth of the median device, in megabits a second. Downloads are four "
        "times as fast.",
        at_least=1e-6,
        needs=[_DEVICES],
    )
    device_spread: float = setting(
        0.8,
        "How much devices differ: the standard deviation of the logarithm of their speeds, and "
        "of their bandwidths.",
        at_least=0,
        at_most=10,
        needs=[_DEVICES],
    )
    device_jitter: float = setting(
        0.25,
        "How much a device varies between rounds: the standard deviation of the logarithm of "
        "its time.",
        at_least=0,
        at_most=10,
        needs=[_DEVICES],
    )
    device_failure_chance: float = setting(
        0.03,
        "The probability that a device starts a round and never reports.",
        at_least=0,
        below=1,
        needs=[_DEVICES],
    )
    device_seed: int = setting(
        0,
        "Decides which device each client has. It is public, unlike --seed.",
        at_least=0,
        needs=[_DEVICES],
    )
    round_interval_minutes: float = setting(
        15.0,
        "How far the time of day moves on from one round to the next. Round 0 is at midnight.",
        at_least=0,
        needs=[_DEVICES],
    )
    deadline_seconds: float | None = setting(
        None,
        "Close a round after this much simulated time, or real time with --federation. It costs "
        "no privacy.",
        above=0,
    )
    quorum: int | None = setting(
        None,
        "Close a round when this many clients have reported; sample more than that with "
        "--clients_per_round. With Poisson or cyclic sampling, one client can then displace "
        "another, which doubles the sensitivity that is charged.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ideal:
            return
        for declared in declarations(ParticipationSettings):
            value = getattr(self, declared.name)
            if value != declared.default:
                raise UserError(
                    f"--{declared.name}={value} has no effect with --devices={IDEAL}, where every "
                    f"client reports at once. Add --devices={SIMULATED}, or a CSV file's path."
                )

    @property
    def ideal(self) -> bool:
        """Whether every client that is sampled reports, in no time."""
        return self.devices == IDEAL
