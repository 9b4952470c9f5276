"""Writing files so that a crash or a full disk never leaves half of one."""

import contextlib
import ctypes
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_MFD_CLOEXEC = 1


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a hidden file to write, with `path`'s suffix, that takes `path`'s place on success."""
    temporary = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        temporary.touch(mode, exist_ok=False)
        yield temporary
        _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    """Replaces `path` with `text` in one step."""
    with replacing(path, mode) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape")


def memory_file(name: str) -> int:
    """Returns the descriptor of a file in memory. conda-forge's Python lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
