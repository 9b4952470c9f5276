"""The settings that decide where and how clients run. They change a result by rounding."""

import dataclasses
import re

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, not_with, setting

# A sweep's processes find here their count, a colon, and the folder that leads to shared features.
SHARING = "_TFF_ADAPTIVE_SHARING"


@dataclasses.dataclass(frozen=True)
class RuntimeSettings(Settings):
    """Where it runs:"""

    runtime: str = setting(
        "local",
        "local runs in this process, ray on a Ray cluster, and tff on TFF's own worker, which "
        "opens a port.",
        choices=("local", "ray", "tff"),
        role=Role.INCIDENTAL,
    )
    workers: int | None = setting(
        None,
        "How many clients run at once. By default one per core.",
        at_least=1,
        at_most=10_000,
        role=Role.INCIDENTAL,
        needs=[not_with("runtime", "tff")],
    )
    ray_address: str | None = setting(
        None,
        "The Ray cluster to join, as HOST:PORT. Without it, a local Ray is started.",
        role=Role.INCIDENTAL,
    )
    skip_masks: bool = setting(
        False,
        "For sweeps: leave out secure aggregation's masks. The sum and the byte counts stay the "
        "same, and the report says that they were skipped.",
        role=Role.OUTPUT,
    )
    native_kernels: bool = setting(
        True,
        "Compile faster kernels for clients' training, if there is a C compiler and no GPU. They "
        "change the result by rounding. --runtime=tff never uses them.",
        role=Role.INCIDENTAL,
        needs=[not_with("runtime", "tff")],
    )
    feature_cache_mb: int | None = setting(
        None,
        "Memory for keeping the outputs of a model's frozen feature extractor, so that it runs "
        "once on each example. It never changes the result. By default a quarter of the memory, "
        "times the share of the cores that --workers uses.",
        at_least=0,
        role=Role.INCIDENTAL,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray_address and self.runtime != "ray":
            raise UserError(f"--ray_address={self.ray_address} needs --runtime=ray.")
        if self.ray_address is not None:
            split_address(self.ray_address)


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of a `--ray_address`."""
    match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\]):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16:
        raise UserError(
            f"--ray_address={address} must be the head node's HOST:PORT, such as 10.0.0.1:6379. "
            "Leave it out to start a local Ray."
        )
    return match[1] or match[2], int(match[3])
