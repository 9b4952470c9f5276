"""How a saved model was made, kept inside its file so that the two cannot be parted."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.store import migrations
from tff_adaptive.store.layout import FORMAT_VERSION, MODEL, MODEL_RECORD


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The member `tff_adaptive.json` of a `model.keras`. Keras takes no notice of it.

    Attributes:
      model: A `--model` value that builds its layers, or "auto" if only the file can.
      schema: How raw data becomes its inputs and targets.
      finished: Whether its run had reached the last round.
      privacy_plans: From `PrivacyPlan.describe`, for each run that went into it. Its own is last.
      not_safe_because: It is safe to share if this is empty.
      simulated_clients: Whether any of those runs had simulated clients.
      from_elsewhere: Whether the first of them started from a file that no run wrote.
    """

    model: str
    schema: Schema
    finished: bool
    privacy_plans: tuple[dict[str, Any], ...]
    not_safe_because: tuple[Reason, ...]
    simulated_clients: bool
    from_elsewhere: bool

    @property
    def rounds(self) -> int:
        """How many rounds its own run had finished."""
        return self.privacy_plans[-1]["rounds"]

    def as_members(self) -> dict[str, str]:
        """Returns what to add to the model's archive."""
        stored = {"format_version": FORMAT_VERSION, **vars(self), "schema": self.schema.to_json()}
        stored["not_safe_because"] = [reason.name for reason in self.not_safe_because]
        return {MODEL_RECORD: json.dumps(stored)}


def read_record(path: Path) -> ModelRecord | None:
    """Reads a model's file or a run's folder. Returns None for a model that no run wrote."""
    file = path / MODEL if path.is_dir() else path
    if not zipfile.is_zipfile(file):
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            if MODEL_RECORD not in archive.namelist():
                return None
            stored = migrations.model_record(json.loads(archive.read(MODEL_RECORD)), file)
        stored["not_safe_because"] = [Reason[name] for name in stored["not_safe_because"]]
        stored["schema"] = Schema.from_json(stored["schema"], file)
        fields: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in stored.items()}
        return ModelRecord(**fields)
    except UserError:
        raise
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged: {error}") from None
