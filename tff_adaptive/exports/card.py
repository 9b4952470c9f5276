"""The model card: what an exported model takes and gives, and what its guarantee is."""

from collections.abc import Sequence

import tff_adaptive
from tff_adaptive import hub
from tff_adaptive.data.schema import Column, Schema
from tff_adaptive.exports.inputs import Input, inputs_of
from tff_adaptive.privacy.sharing import verdict
from tff_adaptive.store.record import ModelRecord
from tff_adaptive.targets import Target
from tff_adaptive.text_tables import escaped, markdown

_FILES = {
    "model.keras": "For Keras 3.",
    "model.onnx": "For ONNX Runtime.",
    "model.tflite": "For TensorFlow Lite (LiteRT).",
    "privacy.md": "The guarantee, its conditions and what it does not cover.",
    "schema.json": "The columns, categories, classes and scales in full.",
    "tokenizer.json": "For the tokenizers library. It cuts or pads a text to the model's length.",
    "tokens.py": "The tokenizer, which needs only Python.",
}
_GIVES = {
    "classification": "`probabilities` has a row for each example, with the probability of each "
    "class in this order",
    "multilabel": "`probabilities` has a row for each example, with the probability of each label "
    "in this order",
    "regression": "`prediction` has a row for each example, with each target in its own units, in "
    "this order",
    "next_token": "`probabilities` has the distribution of the next token after each of a text's "
    "tokens, in the vocabulary's order",
}
_OF_TABLES = "A gap is NaN, or an empty string. As a number, yes or true is 1 and no or false is 0."
_MOST_LISTED = 100


def card(record: ModelRecord, report: str, files: Sequence[str]) -> str:
    """Returns `README.md`. All of it follows from the model's record and its privacy report."""
    schema, inputs = record.schema, inputs_of(record.schema)
    origin = f"A model for {schema.task.replace('_', ' ')}, trained by federated learning with "
    origin += f"tff_adaptive {tff_adaptive.__version__} for {record.rounds:,} rounds."
    if hub.names_an_encoder(record.model):
        name, revision = record.model.removeprefix(hub.PREFIX).rsplit("@", 1)
        name = name.rpartition("/")[2] if name.startswith("/") else name
        origin += (
            f" It contains the pretrained encoder {escaped(name)} at revision {revision}, whose "
            "licence applies, and whose own training data is outside the guarantee."
        )
    # All of the first section's prose, since a warm start's total comes after a table.
    paragraphs = report.split("\n## ")[0].split("\n\n")[1:]
    guarantee = "\n\n".join(each for each in paragraphs if not each.startswith("|"))
    if (line := verdict(record.not_safe_because)) not in guarantee:
        guarantee = f"**{escaped(line)}**\n\n{guarantee}"
    rows = [
        (
            each.name,
            each.dtype,
            f"(N, {', '.join(map(str, each.shape))})",
            _meaning(schema, i, each),
        )
        for i, each in enumerate(inputs)
    ]
    sections = [
        "# Model card",
        f"{origin} No score is given here, since a run's scores have no noise.",
        "## Privacy",
        guarantee.strip(),
        "## Inputs",
        markdown([("name", "type", "shape", "values"), *rows]),
        *_notes(inputs, files),
        "## Output",
        f"{_GIVES[schema.task]}: {escaped(_listed(schema.outputs))}.",
        *(["## Example", _example(schema, inputs)] if "model.onnx" in files else []),
        "## Files",
        markdown([("file", "what it is"), *((name, _FILES[name]) for name in files)]),
    ]
    return "\n\n".join(sections) + "\n"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more in schema.json" * (more > 0)


def _meaning(schema: Schema, position: int, own: Input) -> str:
    if images := schema.images:
        colours = {1: "grey", 3: "red, green and blue"}.get(own.shape[2], "channels")
        return f"rows, columns and {colours}, from {images.black:g} to {images.white:g}"
    if schema.form == "text":
        return "a text's tokens"
    column = schema.columns[position] if own.shape == (1,) and schema.columns else Column("")
    if column.is_categorical:
        return f"one of {_listed(column.categories or ()) or 'no known categories'}"
    if column.kind == "date":
        return "days since 1970-01-01"
    return "as in the data"


def _notes(inputs: Sequence[Input], files: Sequence[str]) -> list[str]:
    notes = [_OF_TABLES] * (inputs[0].shape == (1,))
    if any(each.spellings for each in inputs):
        notes.append(
            "A category may be written as above or in lower, upper or title case. Any other "
            "string counts as a category that the model does not know."
        )
        notes += ["Keras 3 takes strings only on its TensorFlow backend."] * (
            "model.keras" in files
        )
    if "model.keras" in files and any("/" in each.name for each in inputs):
        notes.append("In Keras 3, a name has an underscore for each slash.")
    return [" ".join(notes)] if notes else []


def _example(schema: Schema, inputs: Sequence[Input]) -> str:
    first, lines = inputs[0], ["import numpy as np", "import onnxruntime"]
    if schema.tokenizer:
        lines += ["from tokenizers import Tokenizer", ""]
        lines += ['tokenizer = Tokenizer.from_file("tokenizer.json")']
        lines += ['if hasattr(tokenizer, "compile"):  # From version 1 of the library on.']
        lines += ["    tokenizer = tokenizer.compile()"]
        lines += ['inputs = {"input_ids": np.array([tokenizer.encode("Some text").ids])}']
    elif schema.form == "text":
        arguments = f'vocabulary.encode("Some text"), {first.shape[0]}'
        arguments += ", to_continue=True" * (schema.predicts is Target.NEXT_TOKEN)
        lines += ["import json", "from tokens import Vocabulary, as_row", ""]
        lines += ['vocabulary = Vocabulary(json.load(open("schema.json"))["vocabulary"])']
        lines += [f'inputs = {{"input_ids": np.array([as_row({arguments})])}}']
    elif first.shape != (1,):
        zeros = f"np.zeros({(1, *first.shape)}, np.{first.dtype})"
        lines += ["", f'inputs = {{"{first.name}": {zeros}}}']
    else:
        lines += ["", "inputs = {"]
        for each, column in zip(inputs, schema.columns, strict=False):
            cell = "np.float32([[np.nan]])"
            if each.spellings:
                cell = f"np.array([[{(column.categories or [''])[0]!r}]], object)"
            lines.append(f"    {each.name!r}: {cell},")
        lines.append("}")
    lines.append('print(onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0])')
    return "\n".join(["```python", *lines, "```"])
