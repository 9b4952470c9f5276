"""Writing files so that a crash or a full disk never leaves half of one, or raw data behind."""

import contextlib
import ctypes
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_MFD_CLOEXEC = 1
_SCRATCH, _IN_USE = "tff-adaptive-", ".in-use"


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


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Yields a private folder under `TMPDIR`. If we are killed, `clear_scratch` removes it."""
    clear_scratch()
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH) as folder,
        open(Path(folder, _IN_USE), "wb", buffering=0) as lock,
    ):
        # The file stays empty unless it is locked, which not every file system allows.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(b"locked")
        yield Path(folder)


def clear_scratch() -> None:
    """Removes this user's scratch folders whose process has died, and so let go of its lock."""
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                    with open(folder / _IN_USE, "r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        if lock.read(1):
                            shutil.rmtree(folder, ignore_errors=True)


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


def is_among(file: Path, source: Path) -> bool:
    """Whether an existing file is `source` or lies in that folder, by any path or link."""
    if not (file.exists() and source.exists()):
        return False
    others = source.rglob("*") if source.is_dir() else [source]
    return any(other.exists() and other.samefile(file) for other in others)
