"""Users' code in a run. It never travels: a site runs its own copy, if its operator allows that."""

import ast
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_adaptive.config.config import NAMING_FUNCTIONS
from tff_adaptive.errors import UserError
from tff_adaptive.federation.messages import Reason, Refusal


def by_content(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with `FILE.py:function` turned into `SHA256.py:function`."""

    def named(spec: str) -> str:
        place, _, function = spec.rpartition(":")
        return f"{_sha256(Path(place))}.py:{function}" if place.endswith(".py") else spec

    return _mapped(flags, named)


class Allowed:
    """What a site's `--allow` lists: files, and other specs such as `package.module:function`."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._files = [Path(e).expanduser().absolute() for e in entries if e.endswith(".py")]
        self._specs = {entry for entry in entries if not entry.endswith(".py")}
        for entry in entries:
            is_file = entry.endswith(".py") and Path(entry).expanduser().is_file()
            if not is_file and (":" not in entry or ".py:" in entry or entry.endswith(".py")):
                raise UserError(
                    f"--allow={entry} must be a .py file that exists, or a name such as "
                    "package.module:function, hf:NAME or loss:huber."
                )

    def local(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `by_content` with this site's own files, and refuses any other code."""
        # Some of Keras's losses fail on certain labels, and a failure has no noise.
        if (loss := flags.get("loss")) and ":" not in loss and f"loss:{loss}" not in self._specs:
            raise Refusal(Reason.CODE, f"It needs --allow=loss:{loss!s:.80}.")
        return _mapped(flags, self._local)

    def _local(self, spec: str) -> str:
        if spec in self._specs or (spec.startswith("hf:") and spec.split("@")[0] in self._specs):
            return spec
        place, _, function = spec.rpartition(":")
        for path in self._files:
            if place == f"{_sha256(path)}.py":
                # A name that the file imports, such as os.system, is none of the file's own.
                body = ast.parse(path.read_bytes()).body
                if any(isinstance(s, ast.FunctionDef) and s.name == function for s in body):
                    return f"{path}:{function}"
        what = f"{spec!a:.200}"
        if place.endswith(".py"):
            what = f"the function {function!a:.80} of the file with SHA-256 {place[:-3]!a:.70}"
        raise Refusal(Reason.CODE, f"It needs {what}, which --allow does not list.")


def _mapped(flags: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(str(item)) for item in value]
        return change(value) if isinstance(value, str) and ":" in value else value

    return {name: changed(v) if name in NAMING_FUNCTIONS else v for name, v in flags.items()}


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
