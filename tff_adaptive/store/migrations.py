"""Brings what earlier releases stored up to today's format. No other module knows a version.

Each function takes what was read from a file and returns what today's code would have written. It
may read the files beside that one, and never writes. Format 1 is that of release 0.1.0, and format
2 that of 0.2.0.
"""

import collections
import contextlib
import csv
import hashlib
import io
import json
import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.problems import warn
from tff_adaptive.store import layout
from tff_adaptive.store.layout import FORMAT_VERSION, read_json
from tff_adaptive.tables.names import plain
from tff_adaptive.user_code import FROM_PYTHON

Stored = dict[str, Any]

# The defaults of both releases, for flags that format 1 had. It wrote each into every `flags.txt`.
_DEFAULTS: Stored = {
    "data": "sample",
    "classes": "all",
    "test_fraction": 0.1,
    "test_by": "example",
    "model": "auto",
    "algorithm": "fadabound",
    "client_epochs": 1,
    "batch_size": 20,
    "final_learning_rate": 0.2,
    "gamma": 0.03,
    "bound_clock": "global",
    "steps_per_round": 10,
    "client_weighting": "uniform",
    "server_optimizer": "momentum",
    "server_schedule": "constant",
    "weight_averaging": "polynomial",
    "averaging_power": 8.0,
    "delta": 1e-5,
    "accountant": "pld",
    "clipping": "adaptive",
    "clip_norm": 0.3,
    "clip_quantile": 0.5,
    "clip_learning_rate": 0.2,
    "sampling": "poisson",
    "noise_at": "server",
    "compression_bits": 0,
    "secure_aggregation": False,
    "max_colluding_fraction": 0.05,
    "devices": "ideal",
}
# The flags that format 2 added, at the values that say what format 1 did.
_ADDED_IN_2: Stored = {
    "task": "classification",
    "vocabulary": "characters",
    "reading_version": 1,
    "feature_scaling": "none",
    "models_version": 1,
    "max_client_examples": 0,
    "client_momentum": 0.9,
    "download_bits": 0,
    "frozen_weights": "every_round",
    "tight_accounting": False,
    "mechanism": "gaussian",
    "bfloat16": False,
}
_ADDED_IN_2_WITHOUT_DEFAULT = (
    *("categorical_columns", "sheet", "text_column", "sequence_length", "gap_markers"),
    *("categories", "target_offset", "target_scale", "preprocessing_share", "loss", "metrics"),
    *("algorithm_args", "client_optimizer", "bands", "min_separation", "max_participations"),
    *("deployment_population", "deployment_cohort", "deployment_epsilon"),
)
_DEFAULTS_OF_2 = _ADDED_IN_2 | {
    "reading_version": 2,
    "feature_scaling": None,
    "models_version": 2,
    "frozen_weights": "auto",
    "tight_accounting": True,
}
_REMOVED_IN_3 = (
    "reading_version",
    "flags_version",
    "models_version",
    "tight_accounting",
    "bfloat16",
)
_LISTS = ("ignore_columns", "feature_offset", "feature_scale", "image_shape", "pixel_range")
_COLUMN_LISTS = ("categorical_columns", "ignore_columns")
# Format 2 left out a column of such a name unless its first cell was a number.
_ANNOTATION = re.compile(
    r"(remark|note|comment|description|file|filename|filepath|path|url|date|datetime|timestamp)s?"
)
_NOT_IN_A_TRIALS_NAME = (
    *("eval_every", "eval_examples", "checkpoint_seconds", "flags_version", "runtime", "workers"),
    *("ray_address", "native_kernels", "feature_cache_mb"),
)
# A run's record has these as it used them, and its trial's name has them as they were given.
_SETTLED_BY_A_RUN = (
    *("clients_per_round", "epsilon", "noise_multiplier", "clipping", "compression_bits"),
    *("secure_aggregation", "noise_at", "deployment_epsilon"),
)


def _version(found: Any, path: Path) -> int:
    if found not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {found}, and this release reads 1 to {FORMAT_VERSION}. "
            "Use the release that wrote it, or a later one."
        )
    return found


# Flags.


def flag_file(flags: Stored, heading: str, file: Path) -> Stored:
    """Takes a flag file's values, as text or as true and false, and its first line.

    A file that no run wrote stays as it is.
    """
    if heading.startswith(layout.FLAGS_HEADING):
        stated = heading.removeprefix(layout.FLAGS_HEADING).strip()
        _version(int(stated) if stated.isdecimal() else stated, file)
        return flags
    if flags.get("flags_version") in ("1", "2"):
        version = int(flags["flags_version"])
    elif flags.keys() >= _DEFAULTS.keys() and "task" not in flags:
        version = 1
    else:
        return flags
    return _flags(flags, version, _facts(file.parent))


def _flags(stored: Mapping[str, Any], version: int, facts: Mapping[str, Any]) -> Stored:
    """Says with today's flags what these did. `facts` are from `_facts`."""
    flags = (_ADDED_IN_2 if version == 1 else _DEFAULTS_OF_2) | dict(stored)
    is_centred = str(flags["models_version"]) != "1"
    if flags.get("model") == "auto" and not flags.get("initial_model") and facts:
        flags["model"] = _automatic_model(facts, is_centred)
    if flags.get("model") == "mlp" and not is_centred:
        flags["model"] = "uncentred_mlp"
    if flags.get("model") == "additive":
        flags["model"] = "uncentred_additive"
    flags.setdefault("max_clip_norm", 1e10)
    if flags["frozen_weights"] == "every_round":
        flags["frozen_weights"] = "auto"
        if flags.get("megabytes") and facts.get("rounds"):  # They would now buy more.
            flags |= {"megabytes": None, "rounds": facts["rounds"]}
    flags |= _reading_flags(flags, facts) | _column_flags(flags, facts)
    is_loose = str(flags["tight_accounting"]).lower() == "false"
    if is_loose and flags.get("sampling") == "fixed" and flags.get("noise_at") != "client":
        flags["accountant"] = "rdp"
    return {name: value for name, value in flags.items() if name not in _REMOVED_IN_3}


def _reading_flags(flags: Stored, facts: Mapping[str, Any]) -> Stored:
    """Both releases took the exact schema of the data, and made up clients where it had none."""
    found: Stored = {}
    if flags.get("data", "sample") not in ("sample", "emnist", "shakespeare"):
        found["schema"] = "exact"
        if facts.get("names_no_clients") and not (
            flags.get("partition") or flags.get("num_clients")
        ):
            found["partition"] = "iid"
        if str(flags["reading_version"]) == "1" and "input_shape" in facts:
            # It took arrays of any kind for images, and otherwise flattened them.
            if len(facts["input_shape"]) == 3 and not flags.get("pixel_range"):
                found["pixel_range"] = ",".join(facts.get("pixel_range") or ("0", "255"))
            elif not facts.get("feature_names") and not flags.get("image_shape"):
                found["image_shape"] = "none"
            if facts.get("has_own_test"):  # It then ignored the flag.
                found["test_by"] = "example"
    is_text = isinstance(flags.get("test_fraction"), str)
    return {
        name: value.split(",") if name in _LISTS and not is_text else value
        for name, value in found.items()
    }


def _column_flags(flags: Stored, facts: Mapping[str, Any]) -> Stored:
    """Format 2 took dates and amounts for categories, and left out more columns by their names."""
    found: Stored = {}
    is_text = isinstance(flags.get("test_fraction"), str)
    for name in _COLUMN_LISTS:
        given = flags.get(name) or ()
        given = next(csv.reader([given])) if isinstance(given, str) else list(given)
        named = set(map(plain, given))
        if more := [each for each in facts.get(name, ()) if plain(each) not in named]:
            row = io.StringIO()
            csv.writer(row, lineterminator="").writerow(given + more)
            found[name] = row.getvalue() if is_text else given + more
    return found


def _reported(run: Path) -> Stored:
    """Returns what a run decided while it read its data, which only its report has."""
    try:
        report = (run / layout.PRIVACY).read_text("utf-8", "replace")
    except OSError:
        return {}
    report = " ".join(report.split())
    span = re.search(r"Pixel values from (\S+) to (\S+) were scaled", report)
    made = re.findall(r"Each client (?:gave|went to) the (\w+) split", report)
    left_out = "".join(re.findall(r"These columns were left out: (.*?)'\.", report)) + "'"
    return {
        "ignore_columns": [
            name for name in re.findall(r"'(\w+)'", left_out) if _ANNOTATION.fullmatch(plain(name))
        ],
        "names_no_clients": "The data names no clients." in report,
        "pixel_range": span and list(span.groups()),
        "inverted": "they were inverted" in report or "The images were inverted" in report,
        "conventional": "so they were left alone" in report,
        "has_own_test": "test" not in made,
        "has_own_validation": "validation" not in made,
        "ignores_splits": "The data has no training split" in report,
    }


def _facts(run: Path) -> Stored:
    """Returns the record of a run's model as it was stored, and the run's `rounds`, if known."""
    facts: Stored = {}
    with (
        contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(run / layout.MODEL) as archive,
    ):
        facts = json.loads(archive.read(layout.MODEL_RECORD))
        columns = (facts.get("encoding") or {}).get("columns", ())
        facts["categorical_columns"] = [c["name"] for c in columns if c["categories"] is not None]
        facts["rounds"] = facts["privacy_plans"][-1]["rounds"]
        facts["rounds"] = max(facts["rounds"], read_json(run / layout.RECORD)["rounds_calibrated"])
    found = facts and facts | _reported(run)
    return found | {"ignore_columns": []} if facts.get("vocabulary") else found


def _automatic_model(facts: Mapping[str, Any], is_centred: bool) -> str:
    """Returns what `--model=auto` built."""
    shape = facts["input_shape"]
    if facts["model"] != "auto":
        return facts["model"]
    if facts.get("vocabulary"):
        return "ngram"
    if shape == [28, 28, 1]:
        return "fixed_cnn"
    if len(shape) == 2:
        return "cnn_1d"
    has_images = is_centred and facts.get("reading", {}).get("has_images")
    return "colour_cnn" if has_images and shape[2] == 3 and min(shape[:2]) >= 8 else "mlp"


# A run's folder.


def run_record(stored: Stored, run: Path) -> Stored:
    """Takes the content of `run.json`."""
    version = _version(stored.pop("format_version", None), run / layout.RECORD)
    if version == FORMAT_VERSION:
        return stored
    if version == 1:  # It knew a model by a weaker hash, and had none of the algorithm.
        stored["fingerprints"]["model_outline"] = stored["fingerprints"].pop("model")
    reasons = [Reason.EARLIER_RELEASE, *[Reason.SEED] * stored.pop("seeded")]
    # That release may have run rounds beyond its last checkpoint, and this one would not replay
    # them to the bit. So the run keeps its cohorts and its noise multiplier, and gets new draws.
    taken_over = [stored["scope"], [file.name for file in layout.checkpoints_in(run)[:1]]]
    facts, learned = _facts(run), stored.get("preprocessing") or {}
    schema = _schema(facts, stored["flags"], facts) if facts else _encoding(learned.get("encoding"))
    return stored | {
        "flags": _flags(stored["flags"], version, facts),
        "preprocessing": {"schema": schema, "notes": learned.get("notes", [])},
        "noise_scope": _sha256(["continued in format 3", *taken_over]),
        "earlier_plans": list(map(_plan, stored["earlier_plans"])),
        "not_safe_because": [reason.name for reason in reasons],
    }


def checkpoint_header(stored: Stored, file: Path) -> Stored:
    if _version(stored["format_version"], file) == 1:
        stored["old_noise_rounds"] = stored["round"]
    return stored


def summary(stored: Stored, file: Path) -> Stored:
    if _version(stored.get("format_version"), file) < FORMAT_VERSION:
        stored["safe_to_share"] = False
    return stored


def model_record(stored: Stored, file: Path) -> Stored:
    """Takes the record inside the model's `file`."""
    version = _version(stored.pop("format_version", None), file)
    if version == FORMAT_VERSION:
        return stored
    in_a_run = file.name == layout.MODEL
    flags = _stored_flags(file.parent) if in_a_run else {}
    if version == 1 and not flags:
        warn(
            f"There is no {layout.FLAGS} beside {file}. If its run had --feature_offset, "
            "--feature_scale or flags for images, give them again."
        )
    return {
        "model": "uncentred_additive" if stored["model"] == "additive" else stored["model"],
        "schema": _schema(stored, flags, _reported(file.parent) if in_a_run else {}),
        "finished": stored["finished"] if "finished" in stored else _has_finished(file),
        "privacy_plans": list(map(_plan, stored["privacy_plans"])),
        "not_safe_because": [Reason.EARLIER_RELEASE.name],
        "simulated_clients": stored.get("simulated_clients", False),
        "from_elsewhere": stored.get("from_elsewhere", False),
    }


def _stored_flags(run: Path) -> Stored:
    flags: Stored = {}
    with contextlib.suppress(OSError):
        for line in (run / layout.FLAGS).read_text("utf-8", "surrogateescape").splitlines():
            name, _, value = line.removeprefix("--").partition("=")
            flags[name] = next(csv.reader([value]), []) if name in _LISTS else value
    return flags


def _schema(model: Mapping[str, Any], flags: Stored, reported: Mapping[str, Any]) -> Stored:
    """States as a schema how a model's run read its data, from its record, flags and report."""
    flags = flags | {name: v for name, v in (model.get("reading") or {}).items() if v is not None}
    shape, task = model["input_shape"], model.get("task", "classification")
    label, names = flags.get("label_column"), model.get("feature_names")
    schema: Stored = {
        "task": task,
        "form": "text" if model.get("vocabulary") else "table" if len(shape) == 1 else "array",
        "shape": shape,
        "classes": [] if task == "next_token" else model["class_names"],
        "numbered_labels": True,
        "label_columns": label.split(",")
        if label and task != "classification"
        else [label] * bool(label),
        "client_column": flags.get("client_column"),
        "text_column": flags.get("text_column"),
        "ignored_columns": flags.get("ignore_columns", []),
        "decimal_mark": flags.get("decimal_mark", "auto"),
        "feature_offset": flags.get("feature_offset", []),
        "feature_scale": flags.get("feature_scale", []),
        "vocabulary": model.get("vocabulary", []),
        "own_splits": ["train"] * (not reported.get("ignores_splits"))
        + [name for name in ("test", "validation") if reported.get(f"has_own_{name}", True)],
    }
    if flags.get("has_images", len(shape) == 3):
        black, white = reported.get("pixel_range") or flags.get("pixel_range") or (0, 255)
        said = {"keep": False, "invert": True}.get(flags.get("polarity", "auto"))
        schema["form"], schema["images"] = (
            "images",
            {
                "black": float(black),
                "white": float(white),
                "inverted": reported.get("inverted") if said is None else said,
                "orientation": flags.get("orientation", "auto"),
                "conventional": bool(reported.get("conventional"))
                or flags.get("data") in ("sample", "emnist"),
            },
        )
    elif schema["form"] == "table":
        schema["columns"] = [{"name": str(n)} for n in names or range(1, math.prod(shape) + 1)]
    return schema | _encoding(model.get("encoding"))


def _encoding(stored: Mapping[str, Any] | None) -> Stored:
    """Format 2 named categories by their values, and took None for a gap."""
    found: Stored = {"marks_gaps": False} | {name: v for name, v in (stored or {}).items() if v}
    if "columns" in found:
        found["columns"] = [
            column
            | {"kind": "number" if column["categories"] is None else "code"}
            | {"spread": column["spread"] if column["limit"] else None}
            for column in found["columns"]
        ]
    return found


def _has_finished(file: Path) -> bool:
    """Format 1 said so only by a summary. A model without its run's folder is taken as finished."""
    in_a_run = file.name == layout.MODEL and (file.parent / layout.RECORD).exists()
    return not in_a_run or (file.parent / layout.SUMMARY).exists()


def _plan(stored: Stored) -> Stored:
    """Format 1 had its flawed Gaussian sampler in every round, and did not count them."""
    kept = {name: stored[name] for name in stored.keys() - {"tight_accounting", "seeded"}}
    return {"old_noise_rounds": stored["rounds"], **kept}


def clients(stored: Stored, run: Path, runs: int) -> Stored:
    """Takes the content of `clients.json`, for a model that so many runs went into."""
    if "ids" not in stored:
        return stored
    is_whole = stored["ids"] is not None
    if stored.get("groupings"):
        return {"is_whole": is_whole, "groupings": stored["groupings"]}
    # Format 1 kept the marks of all runs together, and the data flags of the last.
    known = {}
    if runs == 1 and (run / layout.RECORD).exists():
        record = read_json(run / layout.RECORD)
        source = record["flags"]["data"]
        known = {
            "source": None if source == FROM_PYTHON else source,
            "client_column": record["flags"]["client_column"],
            "data_sha256": record["fingerprints"]["data"],
        }
    marks = collections.defaultdict(list)
    for key, name in stored.get("marks", ()):
        marks[name.startswith("simulated_")].append((key, name))
    groupings = [{"simulated": kind, "marks": own, **known} for kind, own in marks.items()]
    return {"is_whole": is_whole, "groupings": groupings}


# Sweeps.


def sweep_record(stored: Stored, root: Path) -> Stored:
    """Takes the content of `sweep_record.json`, and adds `earlier` for the functions below."""
    version = _version(stored.pop("format_version", None), root / layout.SWEEP_RECORD)
    if version == FORMAT_VERSION:
        return stored
    configurations = [each for arm in stored["arms"] for each in arm["configurations"]]
    version = configurations[0]["flags"].get("flags_version", version)
    earlier: Stored = {"version": version, "facts": {}, "columns": {}, "trials": []}
    begun = {}
    for each in configurations:
        for file in sorted((root / layout.TRIALS).glob(f"{each['name']}-seed*/{layout.RECORD}")):
            with contextlib.suppress(UserError):
                begun[each["name"]] = read_json(file)["flags"]
            if facts := _facts(file.parents[1]):
                columns = {name: facts.pop(name, []) for name in _COLUMN_LISTS}
                earlier["columns"][_table_of(each["flags"])] = columns
                if each["flags"].get("model", "auto") == "auto" or not earlier["facts"]:
                    earlier["facts"] = facts
    earlier["facts"].pop("rounds", None)  # They are one trial's.
    for each in configurations:
        given = _DEFAULTS | each["flags"]
        each["flags"] = trial_flags(each["flags"], earlier)
        if ran := begun.get(each["name"]):
            ran |= {
                n: given.get(n) for n in _SETTLED_BY_A_RUN if n in ran and ran[n] != given.get(n)
            }
            earlier["trials"].append({"name": each["name"], "flags": each["flags"], "hashed": ran})
    return stored | {"earlier": earlier}


def trial_flags(given: Mapping[str, Any], earlier: Mapping[str, Any] | None) -> Stored:
    """In a sweep that an earlier release began, states its defaults for what was left out."""
    if earlier is None:
        return dict(given)
    version = earlier["version"]
    facts = earlier["facts"] | earlier["columns"].get(_table_of(given), {})
    flags = _DEFAULTS | {name: value for name, value in given.items() if name != "preset"}
    built_in = {"fadabound": "adabound", "fadam": "adam", "fedavg": "sgd"}.get(flags["algorithm"])
    client = built_in or flags.get("client_optimizer") or flags["algorithm"]
    is_sgd, server = client in ("sgd", "fedprox"), flags["server_optimizer"]
    rest: Stored = {
        "client_learning_rate": 0.05 if is_sgd else 0.001,
        "server_learning_rate": {"sgd": 1.0, "momentum": 0.6, "adagrad": 0.1}.get(server, 0.01),
        "server_momentum": {"sgd": 0.0, "momentum": 0.8, "adagrad": 0.0}.get(server, 0.9),
    }
    if "megabytes" not in flags:
        rest["rounds"] = 100
    model = flags["model"]
    if facts:
        rest["clients_per_round"] = min(150, facts["privacy_plans"][-1]["population"])
        model = _automatic_model(facts, True) if model == "auto" else model
    is_private = flags.get("noise_multiplier") != 0
    if model == "additive":
        rest |= {"clip_quantile": 0.8} | ({"client_learning_rate": 0.01} if is_sgd else {})
    elif model in ("ngram", "large_ngram") and facts.get("task") == "next_token" and is_private:
        rest |= {"final_learning_rate": 1.0, "batch_size": 8, "max_client_examples": 48}
        rest |= {"client_learning_rate": 0.5} if is_sgd else {}
        rest |= {"server_learning_rate": 0.3} if server == "momentum" else {}
        if given.keys().isdisjoint(("clip_quantile", "clip_learning_rate")):
            rest |= {"clipping": "fixed", "clip_norm": 0.4}
    flags = _flags(
        flags | {name: rest[name] for name in rest.keys() - given.keys()}, version, facts
    )
    return {name: value for name, value in sorted(flags.items()) if value is not None}


def _table_of(flags: Mapping[str, Any]) -> str:
    """Tells apart the trials of a sweep that may have other columns."""
    roles = [flags.get(name) for name in ("label_column", "client_column", "ignore_columns")]
    return json.dumps([Path(flags.get("data", "")).name, *roles])


def names_its_files(trial: Mapping[str, Any], contents: Mapping[str, Any]) -> bool:
    """Whether one of `earlier["trials"]` was named for these hashes of the data and other files."""
    hashed = {
        name: value
        for name, value in trial["hashed"].items()
        if name not in _NOT_IN_A_TRIALS_NAME
        and not (name in _ADDED_IN_2 and value == _ADDED_IN_2[name])
        and not (name in _ADDED_IN_2_WITHOUT_DEFAULT and value in (None, []))
    }
    return trial["name"].endswith(_sha256(hashed | dict(contents))[:12])


def _sha256(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
