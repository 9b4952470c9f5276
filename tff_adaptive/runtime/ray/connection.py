"""Connects this process to Ray: the caller's own, a cluster, or a node started for the run."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO, Any

import ray

from tff_adaptive.errors import UserError
from tff_adaptive.runtime.ray import internals, node
from tff_adaptive.runtime.settings import split_address

_START_SECONDS = 120
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 25
_END_SECONDS = 10


@contextlib.contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[None]:
    """Has Ray ready within the block. Whatever this starts or joins, it also ends or leaves."""
    if ray.is_initialized():
        _check_same_cluster(address)
        yield
        return
    with contextlib.ExitStack() as stack:
        if address is None:
            stack.enter_context(_token_of_our_own())
            address = stack.enter_context(_local_node(workers))
        else:
            _try_joining(address)
        stack.callback(ray.shutdown)
        join(address)
        yield


def join(address: str) -> None:
    """Does `ray.init`, without its side effects on this process and the network."""
    handler = signal.getsignal(signal.SIGTERM)
    internals.require_token()
    try:
        with internals.driver_settings():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    finally:
        # Ray's handler would exit without saving the run. It sets none from another thread.
        if signal.getsignal(signal.SIGTERM) != handler:
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


def _check_same_cluster(address: str | None) -> None:
    if address is None:
        return
    current = ray.get_runtime_context().gcs_address
    with contextlib.suppress(OSError, UnicodeError):
        if _resolve(address) & _resolve(current):
            return
    raise UserError(
        f"--ray_address={address} is not the Ray that this process already uses, at {current}. "
        "Leave it out, or call ray.shutdown() first."
    )


def _resolve(address: str) -> set[Any]:
    return {found[-1] for found in socket.getaddrinfo(*split_address(address))}


@contextlib.contextmanager
def _token_of_our_own() -> Iterator[None]:
    """Keeps this machine's other users out of a local Ray, with a token that is never stored."""
    name = "RAY_AUTH_TOKEN"
    before = os.environ.get(name)
    os.environ[name] = secrets.token_hex(32)
    internals.forget_token()
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
        internals.forget_token()


@contextlib.contextmanager
def _local_node(workers: int | None) -> Iterator[str]:
    """Yields the address of a node on loopback, which ends with this process at the latest."""
    flags = ["--ip=127.0.0.1", "--port=0", f"--parent={os.getpid()}"]
    flags += [f"--workers={workers}"] if workers else []
    with _module_running(node.__name__, flags) as (process, log):
        deadline = time.monotonic() + _START_SECONDS
        while node.READY not in (said := _read(log)) or not said.endswith("\n"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"Ray did not start; use --runtime=local. {said[-500:]}")
            time.sleep(0.05)
        yield said.partition(node.READY)[2].split()[0]


def _try_joining(address: str) -> None:
    """Tries in another process, since `ray.init` can wait for many minutes or end its caller."""
    with _module_running(__name__, [address]) as (trial, log):
        try:
            if trial.wait(_JOIN_SECONDS) == 0:
                return
            reason = _read(log).strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            reason = f"Ray did not answer within {_JOIN_SECONDS} seconds"
    raise UserError(
        f"Cannot join the cluster at --ray_address={address}: {reason.rstrip('.')}. Give the "
        "address of a running head node, and run this on one of the cluster's nodes."
    )


@contextlib.contextmanager
def _module_running(
    module: str, arguments: list[str]
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": node.python_path()},
            start_new_session=True,  # Ctrl-C is for the run, which then saves its state.
        )
        try:
            yield process, log
        finally:
            process.terminate()
            try:
                process.wait(_END_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _read(log: IO[bytes]) -> str:
    # The writer shares the file's position, so this must not move it.
    return os.pread(log.fileno(), 2**20, 0).decode(errors="replace")


def _trial(address: str) -> None:
    signal.alarm(2 * _JOIN_SECONDS)  # In case the run is killed meanwhile.
    try:
        socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
        if not internals.has_local_node():
            sys.exit("no Ray node runs on this machine")
        join(address)
    except Exception as error:
        # Ray 2.60 names a refused token only in the cause.
        sys.exit(" ".join(str(error.__cause__ or error).split()))
    ray.shutdown()


if __name__ == "__main__":
    _trial(sys.argv[1])
