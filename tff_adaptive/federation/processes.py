"""A whole federation on this machine, as the separate processes that it would be anywhere."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tff_adaptive
from tff_adaptive.errors import UserError

_PR_SET_PDEATHSIG = 1


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Processes:
    """Runs our commands in a folder. None outlives this process, however that ends."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._running: dict[str, subprocess.Popen] = {}

    @staticmethod
    @contextlib.contextmanager
    def within(folder: Path, say: Callable[[str], None]) -> Iterator["Processes"]:
        processes = Processes(folder, say)
        try:
            yield processes
        finally:
            for process in processes._running.values():
                process.kill()  # A site or a server loses nothing by it.
                process.wait()

    def start(self, name: str, command: str, *words: str) -> None:
        """Starts a command in the background, with its output in `NAME.log`."""
        with open(self._folder / f"{name}.log", "ab") as log:
            self._launch(name, command, words, f" > {name}.log &", stdout=log, stderr=log)

    def run(self, command: str, *words: str) -> None:
        """Runs a command to its end, unless one in the background fails first."""
        process = self._launch(command, command, words, "")
        while all(each.poll() is None for each in self._running.values()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        if process.poll() == 0:
            del self._running[command]
        for name in (name for name, each in self._running.items() if each.poll() is not None):
            where = "above" if name == command else f"in {self._folder / name}.log"
            raise UserError(f"{name} has failed, as shown {where}.")

    def _launch(
        self, name: str, command: str, words: Sequence[str], shown: str, **streams: object
    ) -> subprocess.Popen:
        self._say(f"$ {command}.py {' '.join(words)}{shown}")
        root = str(Path(tff_adaptive.__file__).parents[1])
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        self._running[name] = subprocess.Popen(  # type: ignore[call-overload]
            [sys.executable, "-c", f"from tff_adaptive.cli.{command} import main; main()", *words],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            preexec_fn=functools.partial(
                ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL
            ),
            **streams,
        )
        return self._running[name]
