"""Finds the functions that flags name, and reports their faults with the user's own line."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tff_adaptive import hub
from tff_adaptive.errors import UserError

# A flag's value for an object that only a Python caller can give.
FROM_PYTHON = "<given from Python>"
_NOT_THE_USERS = (sys.prefix, sys.base_prefix, str(Path(__file__).parent), "<")


def names_a_function(spec: str) -> bool:
    """Whether `spec` has the form `module:function` or `file.py:function`."""
    place, _, function = spec.rpartition(":")
    return bool(place and function) and not hub.names_an_encoder(spec)


def find_function(flag: str, spec: str) -> Callable[..., Any]:
    """Imports what `--flag=spec` names."""
    place, _, name = spec.rpartition(":")
    with blaming(f"--{flag}={spec} could not be imported"):
        module = _import(place)
    if not callable(getattr(module, name, None)):
        raise UserError(f"--{flag}={spec}: {place} has no function called {name}.")
    return getattr(module, name)


def source_of(flag: str, spec: str) -> Path | None:
    """Returns the file that defines what `--flag=spec` names, without running that file."""
    place = spec.rpartition(":")[0]
    if place.endswith(".py"):
        return Path(place)
    with blaming(f"--{flag}={spec} could not be imported"), _searching(Path.cwd()):
        found = importlib.util.find_spec(place)
    return Path(found.origin) if found and found.origin and found.has_location else None


def sources_behind(file: Path) -> list[bytes]:
    """Returns the source of a file, and of the user's modules that it imports at any depth.

    Those are the ones beside it, in the working directory or on `PYTHONPATH`. Nothing is run.
    """
    roots = [
        file.parent,
        Path.cwd(),
        *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
    ]
    files, sources = [file.resolve()], []
    for each in files:
        # Importing the file reports its faults.
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            sources.append(each.read_bytes())
            for found in _imported_files(ast.parse(sources[-1]), each, roots):
                if found not in files and Path(__file__).resolve().parent not in found.parents:
                    files.append(found)
    return sources


def _imported_files(tree: ast.AST, file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for place, alias in itertools.product(file.parents[level - 1 : level] or roots, node.names):
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                place /= part
                options = (place.with_suffix(".py"), place / "__init__.py")
                yield from (option.resolve() for option in options if option.is_file())


def name_of(function: Any) -> str:
    """Returns the flag's value that stands for a function given from Python."""
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


def place_of(function: Any) -> str:
    """Returns " (FILE, line N)" where a function is defined, if that is known."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


@contextlib.contextmanager
def blaming(failure: str) -> Iterator[None]:
    """Turns a fault in the user's code into one message, with the line of theirs that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        if isinstance(error, SyntaxError):
            cause, place = error.msg, f" ({error.filename}, line {error.lineno})"
        else:
            cause = " ".join(str(error).split())[:500]
        raise UserError(f"{failure}: {type(error).__name__}: {cause}{place}") from error


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        with _searching(Path.cwd()):
            return importlib.import_module(place)
    path = Path(place)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {place}")
    source = path.read_bytes()
    name = "model_" + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with _searching(path.parent):
                # Cached bytecode would miss an edit within a second that keeps the file's size.
                exec(compile(source, place, "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.pop()
