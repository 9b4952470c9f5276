"""Times an epoch of `small_cnn` with per-example privacy, in this project and Opacus, by turns.

docs/silos.md gives the method, and how to set up Opacus.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import reporting
from contenders import workload
from rounds import Contender, Entry

SILOS = 10
FOLDER = Path(__file__).with_name("contenders")
SPREADS = {"clients": "a process per core", "kernels": "multithreaded kernels"}


def write_images(path: Path, count: int) -> None:
    """The embedded sample's images under random labels, and a hundred more for testing."""
    rng, rows = np.random.default_rng(0), np.arange(count + 100)
    with np.load(reporting.ROOT / "tff_adaptive/data/sample.npz") as sample:
        images = rng.choice(sample["images"], len(rows))
    labels, silos = rng.integers(10, size=len(rows)), rows % SILOS
    np.savez(path, images=images, labels=labels, client_ids=silos, is_test=rows >= count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opacus_python", required=True, help="the Python that has Opacus")
    parser.add_argument("--examples", type=int, default=60_000, help="in an epoch")
    parser.add_argument("--repeats", type=int, default=3, help="timed epochs of each contender")
    parser.add_argument("--modes", nargs="+", default=["ghost", "hooks", "ew"], help="of Opacus")
    parser.add_argument("--spreads", nargs="+", choices=SPREADS, default=list(SPREADS))
    given = parser.parse_args()
    if given.examples <= 0 or given.examples % (step := SILOS * workload.UNITS_IN_A_STEP):
        parser.error(f"--examples={given.examples} must be a multiple of {step}.")

    print(reporting.describe_machine())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_images(data := Path(folder) / "images.npz", given.examples)
        ours = [sys.executable, FOLDER / "our_silos.py", data, SILOS, given.examples]
        commands = {Entry("this project", "ours", "clients"): ours}
        for mode, spread in itertools.product(given.modes, given.spreads):
            entry = Entry(f"Opacus, `{mode}`, {SPREADS[spread]}", "opacus_torch", spread)
            commands[entry] = [given.opacus_python, FOLDER / "opacus_torch.py", data, spread, mode]
        contenders = [Contender(e, list(map(str, c)), stack) for e, c in commands.items()]
        for _, contender in itertools.product(range(given.repeats), contenders):
            contender.time_round()
        header = ["", "seconds per epoch", "range", "ratio", "CPU seconds per epoch"]
        reporting.print_table(
            f"{given.examples:,} examples, median of {given.repeats} epochs:",
            [*header, "seconds to the end of epoch 1", "peak MB"],
            [contender.row(contenders[0]) for contender in contenders],
        )


if __name__ == "__main__":
    main()
