"""Compiles C into shared libraries, and loads them. Needs no TFF.

A library is kept as bytes, so that it travels with its graph to workers that have no compiler,
and nothing that can be run stays on disk.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf

from tff_adaptive import limits
from tff_adaptive.files import memory_file

_SOURCES = Path(__file__).with_name("c")
# One instruction set, and no fusing but what the source asks for, so that all machines agree.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-mavx2",
    "-mfma",
    "-ffp-contract=off",
    "-fwrapv",
    "-shared",
    "-fPIC",
)
_loaded: set[bytes] = set()
_loading = threading.Lock()
_compiling = threading.Lock()


class Unavailable(Exception):
    """The kernels cannot be built or loaded here. The message says why."""


def source_of(name: str) -> str:
    """Returns the text of one of the package's C files."""
    return (_SOURCES / f"{name}.c").read_text()


def build(sources: Sequence[str]) -> tuple[bytes, ...]:
    """Returns a library for each source, and loads them in order. Raises `Unavailable`."""
    try:
        with _compiling, concurrent.futures.ThreadPoolExecutor(limits.cores()) as pool:
            built = tuple(pool.map(functools.partial(_compile, _compiler()), sources))
    except OSError as error:
        raise Unavailable(f"compiling failed: {error}") from error
    load(built)
    return built


def compile_ahead() -> None:
    """Compiles what every model needs in the background, while Python traces the round."""

    def work() -> None:
        with _compiling, contextlib.suppress(OSError, Unavailable):  # `build` will report it.
            for name in ("op", "sparse", "products"):
                _compile(_compiler(), source_of(name))

    threading.Thread(target=work, name="compiler").start()


def load(libraries: Iterable[bytes]) -> None:
    """Loads those of `libraries` that this process does not have yet. Raises `Unavailable`."""
    with _loading:
        for library in libraries:
            if library in _loaded:
                continue
            if not _processor_suits():
                raise Unavailable("the processor lacks AVX2")
            try:
                _open(library)
            except OSError as error:
                raise Unavailable(f"loading failed: {error}") from error
            _loaded.add(library)


def _open(library: bytes) -> None:
    """Loads from memory, since the temporary folder may forbid running what it holds."""
    with open(memory_file("kernels"), "wb") as file, tempfile.TemporaryDirectory() as folder:
        file.write(library)
        file.flush()
        # The loader knows a library by its path, and the descriptor's number will be used again.
        link = Path(folder) / f"{len(_loaded)}.so"
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        ctypes.CDLL(str(link), ctypes.RTLD_GLOBAL)


@functools.cache
def _processor_suits() -> bool:
    return {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())


def _compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC", "")) or ["cc"])


@functools.cache
def _compile(compiler: tuple[str, ...], source: str) -> bytes:
    command = [*compiler, *_FLAGS, f"-I{_SOURCES}", "-x", "c", "-", "-ldl", "-lm"]
    if "tensorflow/c/" in source:
        command += [f"-I{tf.sysconfig.get_include()}", *tf.sysconfig.get_link_flags()]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "library.so"
        try:
            ended = subprocess.run(
                [*command, "-o", target], input=source.encode(), capture_output=True
            )
        except FileNotFoundError:
            raise Unavailable(f"there is no C compiler `{compiler[0]}`; install gcc") from None
        if ended.returncode:
            said = ended.stderr.decode(errors="replace").splitlines() or ["no reason given"]
            reason = next((line for line in said if "error" in line), said[-1])
            raise Unavailable(f"`{compiler[0]}` failed: {reason.strip()}")
        return target.read_bytes()
