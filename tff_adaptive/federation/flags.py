"""Which of `train`'s flags real sites take, and which they fix or refuse."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tff_adaptive.config.config import FLAGS, Config, with_preset
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.text import with_tokenizer
from tff_adaptive.errors import UserError
from tff_adaptive.runs.api import without_objects
from tff_adaptive.tables.names import listed

# A site's budget adds up Renyi divergences. A site repeats only its last round, so each is saved.
FIXED = {"accountant": "rdp", "checkpoint_seconds": 0.0}
_METRICS_SHARE = 0.1
_OWN_DATA = "each site reads its own file"
_REAL = "sites are real machines"
# Each is refused at any value but its default.
_REFUSED = {
    "data": _OWN_DATA,
    "partition": _OWN_DATA,
    "num_clients": _OWN_DATA,
    "devices": _REAL,
    "runtime": _REAL,
    "skip_masks": _REAL,
    "quorum": "a round closes when all have answered, or at --deadline_seconds",
    "megabytes": "give --rounds",
    "initial_model": "sites build the model themselves. Load weights in an allowed --model file",
    "metrics_split": "sites hold out only a test split",
}
WITHOUT_EFFECT = {
    **dict.fromkeys(
        ("test_fraction", "test_by", "split_seed", "sheet"), "on real sites, which have their own"
    ),
    **dict.fromkeys(
        ("validation_fraction", "validation_by", "eval_every", "eval_examples"),
        "on real sites, which are scored once, at the end",
    ),
    **dict.fromkeys(
        ("label_column", "client_column", "ignore_columns", "categorical_columns", "text_column"),
        "on real sites, which take the columns' roles from --schema",
    ),
    "train_alone": "on real sites, which would pay for it",
    "checkpoint_seconds": "on real sites, where every round is saved",
}


def checked(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags without a preset, whose choice of data is left out."""
    given, data, objects = without_objects(flags)
    if data is not None or objects:
        raise UserError(
            "Real sites take no data or code from Python. Name code as FILE.py:function, which "
            "each site must have and allow."
        )
    for name, why in _REFUSED.items():
        if given.get(name) not in (None, FLAGS[name].default):
            raise UserError(f"--federation does not take --{name}: {why}.")
    if given.get("accountant") == "pld":
        raise UserError(
            "--federation does not take --accountant=pld: a site's budget adds up Renyi "
            "divergences. Leave it out."
        )
    kept = {name: v for name, v in with_preset(given).items() if name not in _REFUSED}
    return {name: v for name, v in kept.items() if name not in ("preset", *FIXED)}


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The server sees no exact score, so a run with a budget pays for noised ones."""
    share = _METRICS_SHARE if given.get("noise_multiplier") is None else 0.0
    return {"metrics_share": share, **given, **FIXED}


def to_warn_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in flags.items() if name not in ("federation", "deadline_seconds")}


def declared_schema(config: Config) -> Schema:
    """Returns the schema that the sites will read their files by."""
    data = config.data
    if data.privacy_unit == "client":
        raise UserError(
            "--federation protects the records inside each site. Give --privacy_unit=example, or "
            "the column that names a person."
        )
    if not data.schema_file:
        raise UserError(
            "--federation needs --schema=FILE, since the server sees no data. Make one from "
            "made-up or public rows with `dataset.py schema DATA FILE`."
        )
    schema = Schema.read(data.schema_file).with_flags(vars(data))
    if schema.task != data.task:
        raise UserError(f"--schema={data.schema} is for --task={schema.task}. Leave out --task.")
    unlisted = [c.name for c in schema.columns if c.is_categorical and c.categories is None]
    if unlisted := [name for name in unlisted if name not in config.preprocessing.lists]:
        raise UserError(
            f"--federation needs the categories of {listed(unlisted, 100)}. List them in --schema "
            "or --categories."
        )
    schema = dataclasses.replace(schema, classes=data.class_names or schema.classes)
    return with_tokenizer(schema, data)
