"""Measures Ray's overheads on a two-node cluster on this machine, and kills a node in mid-round.

    python benchmarks/ray_cluster.py [--cohorts 100 1600] [--rounds 9] [--million]

The nodes live in network namespaces of their own, joined by one virtual cable and nothing else.
The second node cannot see the run's folder or the first node's files. Needs `unshare` and `ip`.
Exits with an error if any result differs from the local runtime's.
"""

import argparse
import contextlib
import io
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tff_adaptive
from tff_adaptive.cli import startup
from tff_adaptive.runtime.ray import node as ray_node

HEAD, OTHER = "10.99.0.1", "10.99.0.2"
ADDRESS = f"{HEAD}:6379"
# Everything within dies with the `unshare` process.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NODE = [sys.executable, "-m", ray_node.__name__]
SECOND_NODE = f"""
set -e
mount -t tmpfs none "$TMPDIR"; mount -t tmpfs none /dev/shm
echo waiting; read _
ip link set lo up; ip address add {OTHER}/24 dev far; ip link set far up
exec "$@"
"""
BYTES = (
    "| clients a round | blocks | data, MB | out in round 1, MB | out a round, MB "
    "| in a round, MB | in a block, MB |"
)
TIMES = (
    "| clients a round | blocks | local round, s | Ray round, s | extra a block, ms "
    "| driver's CPU a block, ms |"
)
SETTINGS = {
    "schema": "exact",
    "sampling": "fixed",
    "noise_multiplier": 1.0,
    "accountant": "rdp",
    "seed": 1,
    "eval_every": 0,
    "checkpoint_seconds": 3600.0,
}


class Reading(NamedTuple):
    """Bytes on the cable and the driver's processor time so far, and the last round's seconds."""

    sent: int
    received: int
    processor: float
    seconds: float


def main() -> None:
    options = parse()
    if os.getpid() != 1 or not options.isolated:
        again = [sys.executable, __file__, *sys.argv[1:], "--isolated"]
        os.execvp("unshare", [*ISOLATED, "--map-root-user", *again])
    ip("link set lo up")
    ip(f"address add {HEAD}/32 dev lo")  # The head keeps its address when the cable goes.
    startup.prepare()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ.update(
            TMPDIR=scratch, RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONPATH=ray_node.python_path()
        )
        tempfile.tempdir = scratch
        images = population(max(1600, *options.cohorts), 22, (28, 28, 1))
        # With no worker on the head, every block crosses the cable.
        with cluster(workers_on_head=0):
            rows = [overheads(images, cohort, options.rounds) for cohort in options.cohorts]
            if options.million:
                rows.append(overheads(population(1_000_000, 1, (32,)), 400, options.rounds))
        for headings, lines in zip((BYTES, TIMES), zip(*rows, strict=True), strict=True):
            print(headings, "|---" * (headings.count("|") - 1) + "|", *lines, "", sep="\n")
        with cluster(workers_on_head=1) as second_node:
            kill_in_mid_round(images, second_node)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cohorts", type=int, nargs="+", default=[100, 400])
    parser.add_argument("--million", action="store_true", help="add a million small clients")
    parser.add_argument("--rounds", type=int, default=5, help="of each run")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("--rounds must be at least 3, since the first and the last do not count.")
    if missing := [program for program in ("unshare", "ip") if not shutil.which(program)]:
        parser.error(f"`{missing[0]}` is not on the PATH. Install util-linux and iproute2.")
    return options


def overheads(data: Any, cohort: int, rounds: int) -> tuple[str, str]:
    """Returns a row of each table."""
    from tff_adaptive.runtime.blocks import cut

    flags = {"data": data, "model": "mlp", "clients_per_round": cohort}
    flags |= {"rounds": rounds, "workers": 1}
    expected, local = train(**flags)
    weights, on_ray = train(**flags, runtime="ray", ray_address=ADDRESS)
    if weights != expected:
        sys.exit(f"Ray's weights differ from the local runtime's, with {cohort} clients.")
    # The first round starts the worker, and the last one evaluates.
    sent, received, processor, _ = np.median(np.diff(on_ray[1:-1], axis=0), axis=0)
    here, there = (statistics.median(r.seconds for r in run[2:]) for run in (local, on_ray))
    blocks = len(cut(cohort))
    start = f"| {cohort:,} of {len(data.train):,} | {blocks} |"
    return (
        f"{start} {data.train.x.nbytes / 1e6:.0f} | {(on_ray[1].sent - on_ray[0].sent) / 1e6:.1f} "
        f"| {sent / 1e6:.2f} | {received / 1e6:.1f} | {received / blocks / 1e6:.2f} |",
        f"{start} {here:.2f} | {there:.2f} | {(there - here) / blocks * 1e3:.1f} "
        f"| {processor / blocks * 1e3:.1f} |",
    )


def kill_in_mid_round(data: Any, node: subprocess.Popen[str]) -> None:
    flags = {"data": data, "model": own_model, "clients_per_round": 60, "rounds": 5}
    flags |= {"compression_bits": 12, "secure_aggregation": True}

    def kill_once_it_has_returned_sums() -> None:
        enough = cable()[1] + 500_000
        while node.poll() is None and cable()[1] < enough:
            time.sleep(0.002)
        node.kill()

    killer = threading.Thread(target=kill_once_it_has_returned_sums, daemon=True)
    expected, _ = train(**flags)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        weights, readings = train(
            lambda line: killer.start() if line["round"] == 1 else None,
            **flags,
            runtime="ray",
            ray_address=ADDRESS,
            verbose=True,
        )
    if "worker was lost" not in said.getvalue():
        sys.exit("The node was not killed in the middle of a round.")
    if weights != expected:
        sys.exit("The weights differ from the local runtime's after a node was killed.")
    seconds = ", ".join(f"{reading.seconds:.1f}" for reading in readings[1:])
    print(
        "With a model of our own, compression and secure aggregation, the second node was killed "
        f"in mid-round. The weights are the local runtime's. The rounds took {seconds} s."
    )


def own_model(input_shape: tuple[int, ...], num_classes: int) -> Any:
    import tensorflow as tf

    layers = tf.keras.layers
    hidden = [layers.Flatten(), layers.Dense(32, "tanh"), layers.Dropout(0.1)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])


def population(clients: int, examples: int, shape: tuple[int, ...]) -> Any:
    """Returns random data, with one more client for testing."""
    random, owners = np.random.default_rng(0), np.arange((clients + 1) * examples) // examples
    x = random.integers(256, size=(len(owners), *shape), dtype=np.uint8)
    return tff_adaptive.Population.from_arrays(
        x if len(shape) > 1 else x / np.float32(255),
        random.integers(10, size=len(owners)),
        owners,
        is_test=owners == clients,
    )


def train(
    after_round: Callable[[dict[str, Any]], object] = lambda _: None, /, **flags: Any
) -> tuple[str, list[Reading]]:
    """Returns the hash of a run's weights, and readings before it and after each round."""
    readings = [Reading(*cable(), time.process_time(), 0.0)]

    def read(line: dict[str, Any]) -> None:
        readings.append(Reading(*cable(), time.process_time(), line["seconds"]))
        after_round(line)

    with tempfile.TemporaryDirectory() as folder:
        given: dict[str, Any] = {**SETTINGS, "verbose": False, **flags}
        result = tff_adaptive.train(**given, output_dir=f"{folder}/run", callback=read)
    return result.summary["weights_sha256"], readings


@contextlib.contextmanager
def cluster(workers_on_head: int) -> Iterator[subprocess.Popen[str]]:
    """Starts the head here and a node with one worker at the cable's far end, which it yields."""
    with contextlib.ExitStack() as stack:

        def start(command: list[str]) -> Any:
            pipe = subprocess.PIPE
            return stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            )

        head = start([*NODE, f"--ip={HEAD}", f"--workers={workers_on_head}"])
        stack.callback(head.terminate)
        joining = [*NODE, f"--ip={OTHER}", f"--join={ADDRESS}", "--workers=1"]
        other = start([*ISOLATED, "sh", "-c", SECOND_NODE, "sh", *joining])
        stack.callback(other.kill)
        other.stdout.readline()
        ip(f"link add near type veth peer name far netns {other.pid}")
        stack.callback(subprocess.run, ["ip", "link", "delete", "near"], capture_output=True)
        ip(f"address add {HEAD}/24 dev near")
        ip("link set near up")
        await_node(head)
        print(file=other.stdin, flush=True)
        await_node(other)
        yield other


def await_node(node: Any) -> None:
    if not any(line.startswith(ray_node.READY) for line in node.stdout):
        sys.exit("A node did not start.")


def cable() -> tuple[int, int]:
    """Returns the bytes that the head has sent and received, or zeros once the cable is gone."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "near":
            return int(counters.split()[8]), int(counters.split()[0])
    return 0, 0


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


if __name__ == "__main__":
    main()
