"""A whole federation on this machine, as the separate processes that it would be anywhere."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import tff_adaptive
from tff_adaptive.errors import UserError

_PR_SET_PDEATHSIG = 1


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Processes:
    """Runs our commands in a folder. None outlives this process, however that ends.

    `wrapper` gives the words that go before a process's command, from its name.
    """

    def __init__(
        self,
        folder: Path,
        say: Callable[[str], None],
        wrapper: Callable[[str], Sequence[str]] = lambda _: (),
    ) -> None:
        self._folder, self._say, self._wrapper = folder, say, wrapper
        self._running: dict[str, subprocess.Popen] = {}

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self._running)):
            self.kill(name)

    def kill(self, name: str) -> None:
        """Ends a process without warning. A site, the server or `train` loses nothing by it."""
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def start(self, name: str, command: str, *words: str) -> None:
        """Starts a command in the background, with its output in `NAME.log`."""
        with open(self._folder / f"{name}.log", "ab") as log:
            self._launch(name, command, words, f" > {name}.log &", stdout=log, stderr=log)

    def run(self, command: str, *words: str) -> None:
        """Runs a command to its end, unless one in the background fails first."""
        self._launch(command, command, words, "")
        self.wait(command)

    def wait(self, name: str, until: Callable[[], bool] = lambda: False) -> None:
        """Waits for a process to end well, or for a condition, unless any process fails first."""
        process = self._running[name]
        while all(each.poll() is None for each in self._running.values()) and not until():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        if process.poll() == 0:
            del self._running[name]
        for failed in (n for n, each in self._running.items() if each.poll() is not None):
            log = self._folder / f"{failed}.log"
            raise UserError(
                f"{failed} has failed, as shown {f'in {log}' if log.exists() else 'above'}."
            )

    def _launch(
        self, name: str, command: str, words: Sequence[str], shown: str, **streams: object
    ) -> None:
        self._say(f"$ {command}.py {' '.join(words)}{shown}")
        root = str(Path(tff_adaptive.__file__).parents[1])
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        program = f"from tff_adaptive.cli.{command} import main; main()"
        self._running[name] = subprocess.Popen(  # type: ignore[call-overload]
            [*self._wrapper(name), sys.executable, "-c", program, *words],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            preexec_fn=functools.partial(
                ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL
            ),
            **streams,
        )
