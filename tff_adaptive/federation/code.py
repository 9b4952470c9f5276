"""Users' code in a run. It never travels: a site runs its own copy, if its operator allows that."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_adaptive import hub
from tff_adaptive.config.config import NAMING_FUNCTIONS
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.federation.messages import Reason, Refusal

_LOSS = "loss:"
_REVISION = re.compile("[0-9a-f]{40}")


def by_content(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with hashes in place of this machine's files and folders.

    `FILE.py:function` becomes `SHA256.py:function`, and `hf:FOLDER@HASH` becomes `hf:@HASH`.
    """

    def named(spec: str) -> str:
        if spec.startswith(f"{hub.PREFIX}/"):
            return f"{hub.PREFIX}@{spec.rpartition('@')[2]}"
        place, _, function = spec.rpartition(":")
        return f"{_sha256(Path(place))}.py:{function}" if place.endswith(".py") else spec

    return _mapped(flags, named)


class Allowed:
    """What a site's `--allow` lists: functions, encoders, and Keras's losses as `loss:NAME`."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._losses = {entry.removeprefix(_LOSS) for entry in entries if entry.startswith(_LOSS)}
        self._encoders = list(filter(hub.names_an_encoder, entries))
        self._functions = []
        for entry in (e for e in entries if not e.startswith((_LOSS, hub.PREFIX))):
            place, _, function = entry.rpartition(":")
            file = Path(place).expanduser().absolute() if place.endswith(".py") else None
            if not (place and function) or (file and not file.is_file()):
                raise UserError(
                    f"--allow={entry} must be FILE.py:function, with a file that exists, or a name "
                    "such as package.module:function, hf:NAME or loss:huber."
                )
            self._functions.append(f"{file or place}:{function}")

    def local(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `by_content` with this site's own files, and refuses any other code."""
        for name in NAMING_FUNCTIONS:
            value = flags.get(name) or ([] if name == "metrics" else "")
            specs = value if name == "metrics" else [value]
            if not (isinstance(specs, list) and all(isinstance(spec, str) for spec in specs)):
                raise Refusal(Reason.PROTOCOL, f"Its --{name} is of the wrong type.")
            if name != "model" and any(map(hub.names_an_encoder, specs)):
                raise Refusal(Reason.CODE, f"Its --{name} names an encoder.")
        # Some of Keras's losses fail on certain labels, and a failure has no noise.
        if (loss := flags.get("loss")) and ":" not in loss and loss not in self._losses:
            raise Refusal(Reason.CODE, f"It needs --allow=loss:{loss!s:.80}.")
        return _mapped(flags, self._local)

    def schema(self, stored: Mapping[str, Any]) -> Schema:
        """Undoes `schema_to_send`."""
        schema = Schema.from_json(stored)
        if not schema.tokenizer:
            return schema
        own = self.encoder(schema.tokenizer).tokenizer(schema.shape[0])
        return dataclasses.replace(schema, tokenizer=own)

    def encoder(self, spec: str) -> hub.Encoder:
        """Returns this site's own copy of the very files that `spec` names."""
        name, _, revision = spec.rpartition("@")
        for own in self._encoders if _REVISION.fullmatch(revision) else ():
            if Path(own.removeprefix(hub.PREFIX)).expanduser().is_dir():
                if (found := hub.Encoder.find(own)).revision == revision:
                    return found
            elif own in (name, spec):
                return hub.Encoder.find(spec)
        what = "a folder with the coordinator's encoder" if name == hub.PREFIX else f"{spec!a:.200}"
        raise Refusal(Reason.CODE, f"It needs {what}, which --allow does not list.")

    def _local(self, spec: str) -> str:
        if hub.names_an_encoder(spec):
            return self.encoder(spec).spec
        for own in self._functions:
            if by_content({"model": own})["model"] == spec:
                return own
        place, _, function = spec.rpartition(":")
        what = f"{spec!a:.200}"
        if place.endswith(".py"):
            what = f"the function {function!a:.80} of the file with SHA-256 {place[:-3]!a:.70}"
        raise Refusal(Reason.CODE, f"It needs {what}, which --allow does not list.")


def schema_to_send(schema: Schema, model: str) -> dict[str, Any]:
    """Names the encoder in place of its tokenizer, which could be made to fail on one word."""
    stored = schema.to_json()
    return (
        stored | {"tokenizer": by_content({"model": model})["model"]}
        if schema.tokenizer
        else stored
    )


def _mapped(flags: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(str(item)) for item in value]
        return change(value) if isinstance(value, str) and ":" in value else value

    return {name: changed(v) if name in NAMING_FUNCTIONS else v for name, v in flags.items()}


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
