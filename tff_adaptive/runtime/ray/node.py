"""Runs one Ray node that contacts only its cluster, and leaves no process or file behind."""

import argparse
import contextlib
import ctypes
import ipaddress
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tff_adaptive import limits

READY = "The node is up. --ray_address="
_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes.
_LONGEST_TEMPORARY_ROOT = 24
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this only keeps Ray from finding its address by the route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers see the GPUs that a local run would.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
_CLUSTER_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # Ours need an environment of their own, so workers started in advance would go unused.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # A block's sums return in the call's reply, for a third of the work of the object store.
    "max_direct_call_object_size": 2**23,
    "health_check_period_ms": 1000,  # A lost node is noticed sooner.
    "worker_niceness": 0,  # By default, workers give way to all else on the machine.
}


def main() -> None:
    options = _parse()
    os.environ.update(_ENVIRONMENT)
    os.environ["PYTHONPATH"] = python_path()
    root = tempfile.gettempdir()
    root = root if len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="ray-", dir=root) as folder,
        _ending_descendants(),
    ):
        try:
            node = _start(options, folder)
        except (ConnectionError, RuntimeError) as error:
            sys.exit(f"Error: the node did not start. {error}")
        print(f"{READY}{node.gcs_address}", flush=True)
        while options.parent in (None, os.getppid()):
            if dead := node.dead_processes():
                sys.exit(f"Error: Ray's {dead[0][0]} has ended.")
            time.sleep(0.2)


def python_path() -> str:
    """Returns a PYTHONPATH under which a new process finds this package, installed or not."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root()]))


def runtime_env(variables: Mapping[str, str]) -> dict[str, Any]:
    """Returns a worker's environment. Its path serves nodes with this checkout and no package."""
    path = os.pathsep.join(["${PYTHONPATH}", package_root()])
    return {"env_vars": {**variables, "PYTHONPATH": path}}


def package_root() -> str:
    return str(Path(__file__).resolve().parents[3])


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Runs a Ray node until it is interrupted.")
    parser.add_argument(
        "--ip", type=ipaddress.ip_address, required=True, help="this machine's address"
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--port", type=int, default=6379, help="start a cluster on this port")
    role.add_argument("--join", metavar="HOST:PORT", help="join the cluster at this address")
    parser.add_argument(
        "--workers",
        type=int,
        default=limits.processes(),
        help="default: one per core, with at least 2 GB each",
    )
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.workers < 0:
        parser.error(f"--workers={options.workers} must be 0 or more.")
    if not 0 <= options.port < 2**16:
        parser.error(f"--port={options.port} must be from 0 to 65535.")
    return options


def _start(options: argparse.Namespace, folder: str) -> Any:
    # Only now, since Ray reads the environment when it is imported.
    from tff_adaptive.runtime.ray.internals import Node

    head = options.join is None
    return Node(
        head,
        _CLUSTER_CONFIG,
        node_ip_address=str(options.ip),
        gcs_address=options.join,
        gcs_server_port=options.port if head else None,
        num_cpus=options.workers,
        temp_dir=folder,
    )


@contextlib.contextmanager
def _ending_descendants() -> Iterator[None]:
    """Ends every process that the block started, however it ends and whoever their parent was."""
    import ray  # noqa: F401  Ray brings its own psutil.

    # isort: split
    import psutil

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for number in _ENDING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    main()
