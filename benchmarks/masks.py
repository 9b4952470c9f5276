"""Times rounds of secure aggregation with and without their masks, by turns within one run."""

import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import reporting
import scale

import tff_adaptive
from tff_adaptive.cli import startup

# Enough rounds to compute nearly every client's frozen features.
WARM_UP = 12
REPEATS = 9
SETTINGS = {"secure_aggregation": True, "sampling": "fixed", "clients_per_round": 120, "epsilon": 2}


def seconds(**flags: Any) -> tuple[float, float]:
    """Returns the median round without masks, which is that of --skip_masks, and with them."""
    from tff_adaptive.runtime import secure_sums

    times: list[float] = []
    real = secure_sums.Session

    def session(*arguments: Any) -> Any:
        return real(*arguments) if len(times) >= WARM_UP and len(times) % 2 else None

    with mock.patch.object(secure_sums, "Session", session), tempfile.TemporaryDirectory() as out:
        flags |= {"rounds": WARM_UP + 2 * REPEATS, "output_dir": out, "eval_every": 0}
        flags["schema"] = "exact"
        tff_adaptive.train(
            **SETTINGS, **flags, callback=lambda line: times.append(line["seconds"]), verbose=False
        )
    return statistics.median(times[WARM_UP::2]), statistics.median(times[WARM_UP + 1 :: 2])


def main() -> None:
    startup.prepare()
    print(reporting.describe_machine())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "masks.npz")
        scale.write_images(data, 500, 100, 28)
        for model in ("fixed_cnn", "mlp"):
            for dropouts in (0, 0.1):
                plain, masked = seconds(data=data, model=model, max_dropout_fraction=dropouts)
                figures = [f"{plain:.2f}", f"{masked:.2f}", f"{masked / plain:.1f}"]
                rows.append([f"`{model}`", f"{dropouts:.0%}", *figures])
    header = ["model", "dropouts allowed", "without masks", "with masks", "ratio"]
    reporting.print_table("Seconds per round, for 120 clients of 100 examples:", header, rows)


if __name__ == "__main__":
    main()
