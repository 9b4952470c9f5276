"""Fixes which files `--model=hf:NAME` means, so that a run repeats and its sites agree."""

from collections.abc import Mapping
from typing import Any

from tff_adaptive import hub
from tff_adaptive.config.config import with_preset
from tff_adaptive.errors import UserError
from tff_adaptive.store.folder import Record


def with_encoder(given: Mapping[str, Any], record: Record | None) -> Mapping[str, Any]:
    """Returns the flags with the encoder's revision, and its tokenizer as the vocabulary."""
    flags, stored = with_preset(given), record.flags["model"] if record else None
    spec, vocabulary = flags.get("model"), given.get("vocabulary")
    if not hub.names_an_encoder(spec):
        if hub.names_an_encoder(vocabulary) and (spec or not record):
            raise UserError(f"--vocabulary={vocabulary} goes only with that --model. Leave it out.")
        return given
    if stored and stored.rpartition("@")[0] == spec:  # The name may have moved on since.
        spec = stored
    encoder = hub.Encoder.find(str(spec))
    if stored and not stored.endswith(f"@{encoder.revision}"):
        raise UserError(f"--model={spec} cannot resume a run that began with --model={stored}.")
    if flags.get("task") == "next_token":
        raise encoder.refusal("an encoder reads a whole example, so it is not for next_token")
    if not encoder.reads_text:
        return {**given, "model": encoder.spec}
    if vocabulary not in (None, "characters") and not hub.names_an_encoder(vocabulary):
        raise UserError(f"--model={spec} has its own tokenizer. Leave out --vocabulary.")
    return {**given, "model": encoder.spec, "vocabulary": encoder.spec}
