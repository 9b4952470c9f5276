"""The files of a pretrained encoder, from Hugging Face or a folder. None of them is code."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.extras import require

PREFIX = "hf:"
FOR_TEXT = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
FOR_IMAGES = ("dinov2", "resnet", "vit")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMMIT = re.compile("[0-9a-f]{40}")
_READ = ("*config.json", "1_Pooling/config.json", "tokenizer.json", "vocab.txt", "model*.safet*")


def names_an_encoder(spec: object) -> bool:
    """Whether `spec` has the form `hf:NAME` or `hf:NAME@REVISION`."""
    return isinstance(spec, str) and spec.startswith(PREFIX)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """One revision of an encoder.

    Attributes:
      name: Its name on Hugging Face, or the absolute path of its folder.
      revision: A commit, or a hash of the folder's files.
    """

    name: str
    revision: str

    @staticmethod
    def find(spec: str) -> "Encoder":
        """Returns the encoder that a `--model` value names, if its kind can be built."""
        require("pretrained", f"--model={spec}", "huggingface_hub", "safetensors", "tokenizers")
        whole = spec.removeprefix(PREFIX)
        name, revision = whole, ""
        if "@" in whole and not _is_folder(whole):
            name, revision = whole.rsplit("@", 1)
        if _is_folder(name):
            encoder = _in_folder(Path(name).expanduser().resolve())
            if revision not in ("", encoder.revision):
                raise UserError(f"The files in {name} have changed since they were {spec}.")
        elif not name or name.startswith(("/", ".", "~")):
            raise UserError(f"--model={spec}: there is no folder {name!r}.")
        elif _COMMIT.fullmatch(revision):
            encoder = Encoder(name, revision)
        else:
            config = _download(name, revision or None, "config.json")
            encoder = Encoder(name, config.parent.name if config else "")
        if encoder.kind not in (*FOR_TEXT, *FOR_IMAGES) or encoder.config.get("is_decoder"):
            kind = f"{encoder.kind} {'decoder' if encoder.config.get('is_decoder') else 'model'}"
            raise encoder.refusal(
                f"it is a {kind}. The encoders for text are {', '.join(FOR_TEXT)}, and those for "
                f"images are {', '.join(FOR_IMAGES)}"
            )
        if "auto_map" in encoder.config:
            raise encoder.refusal("it needs code of its own, which is never run")
        return encoder

    @property
    def spec(self) -> str:
        """The `--model` value that names these very files."""
        return f"{PREFIX}{self.name}@{self.revision}"

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if not (config := self.settings("config.json")):
            raise self.refusal("it has no config.json")
        return config

    @property
    def kind(self) -> str:
        """Its architecture, such as bert."""
        is_timm = "pretrained_cfg" in self.config
        return str(self.config.get("model_type", "timm" if is_timm else "nameless"))

    @property
    def reads_text(self) -> bool:
        return self.kind in FOR_TEXT

    def refusal(self, reason: str) -> UserError:
        return UserError(f"--model={PREFIX}{self.name} cannot be used: {reason}.")

    def file(self, name: str) -> Path | None:
        """Returns one of its files, which is downloaded the first time, or None if it lacks it."""
        if os.path.isabs(self.name):
            return path if (path := Path(self.name, name)).is_file() else None
        return _download(self.name, self.revision, name) if self.revision else None

    def settings(self, name: str) -> dict[str, Any]:
        """Returns the content of a JSON file, which is empty if there is none."""
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise self.refusal(f"its {name} is damaged ({error})") from None

    def weight_files(self) -> list[Path]:
        names = [_WEIGHTS]
        if self.file(_WEIGHTS) is None:
            names = sorted(set(self.settings(_INDEX).get("weight_map", {}).values()))
        files = [self.file(Path(name).name) for name in names]
        if not files or None in files:
            raise self.refusal(
                f"it has no {_WEIGHTS}. Other formats can hold code, so they are not read"
            )
        return [file for file in files if file]

    @property
    def pad_id(self) -> int:
        """The token that fills a text up to its length."""
        return self.config.get("pad_token_id") or int(self._counts_on)

    @property
    def first_position(self) -> int:
        """The row of the table of positions that a text's first token has."""
        return self.pad_id + 1 if self._counts_on else 0

    @property
    def _counts_on(self) -> bool:
        return self.kind not in ("bert", "distilbert")

    @property
    def longest_text(self) -> int:
        """How many tokens it can read."""
        return self.config.get("max_position_embeddings", 512) - self.first_position

    def tokenizer(self, length: int) -> str:
        """Returns the JSON of its tokenizer, which cuts or pads each text to `length` tokens."""
        import tokenizers

        whole = self.file("tokenizer.json")
        words = None if whole else self.file("vocab.txt")
        if not (whole or words) or (words and self._counts_on):
            raise self.refusal("it has no tokenizer.json")
        lowercase = words and self.settings("tokenizer_config.json").get("do_lower_case", True)
        try:
            if whole:
                found = tokenizers.Tokenizer.from_file(str(whole))
            else:
                made = tokenizers.BertWordPieceTokenizer(str(words), lowercase=bool(lowercase))
                found = tokenizers.Tokenizer.from_str(made.to_str())
        except Exception as error:  # The library raises nothing narrower.
            raise self.refusal(f"its tokenizer is damaged ({error})") from None
        if found.get_vocab_size() > self.config.get("vocab_size", found.get_vocab_size()):
            raise self.refusal("its tokenizer has more tokens than its config.json")
        least = found.num_special_tokens_to_add(False) + 1
        if not least <= length <= self.longest_text:
            raise UserError(
                f"--sequence_length={length} must be from {least} to {self.longest_text:,} for "
                f"{self.name}."
            )
        found.enable_truncation(length)
        found.enable_padding(
            length=length, pad_id=self.pad_id, pad_token=found.id_to_token(self.pad_id) or ""
        )
        return found.to_str()


def tokenized(described: str, texts: Sequence[str], length: int) -> tuple[np.ndarray, int]:
    """Returns a row of tokens for each text, and how many were cut. See `Encoder.tokenizer`."""
    require("pretrained", "A pretrained encoder's tokenizer", "tokenizers")
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(described)
        fits = tokenizer.padding["length"] == tokenizer.truncation["max_length"] == length
    except Exception:  # The library raises nothing narrower.
        fits = False
    if not fits:
        raise UserError(f"The schema's tokenizer is damaged, or is not for {length:,} tokens.")
    x, cut = np.empty((len(texts), length), np.int32), 0
    for row, text in zip(x, texts, strict=True):
        # One at a time, since the library's threads do not survive a fork.
        found = tokenizer.encode(text.encode(errors="replace").decode())
        row[:], cut = found.ids, cut + bool(found.overflowing)
    return x, cut


def _is_folder(name: str) -> bool:
    return bool(name) and os.path.isdir(os.path.expanduser(name))


def _in_folder(folder: Path) -> Encoder:
    files = sorted({file for pattern in _READ for file in folder.glob(pattern)})
    stamps = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return Encoder(str(folder), _hash_of(stamps))


@functools.cache
def _hash_of(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, size, _ in stamps:
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()[:40]


def _download(name: str, revision: str | None, file: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub import errors

    if _COMMIT.fullmatch(revision or ""):
        cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if cached is not None:  # The cache also remembers what a commit lacks.
            return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        reason = "Hugging Face does not answer or does not have it, and it is not in its cache here"
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError:
        reason = f"Hugging Face has no revision {revision} of it"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "Hugging Face has no model of that name that is open to you (see HF_TOKEN)"
    except OSError as error:
        reason = f"its {file} could not be downloaded ({str(error).splitlines()[0]})"
    raise UserError(f"--model={PREFIX}{name} is not a folder, and {reason}.")
