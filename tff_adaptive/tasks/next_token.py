"""The next token at every position of a text."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tff_adaptive.tasks.statistics import Tokens
from tff_adaptive.tasks.task import ByExample, Task
from tff_adaptive.tokens import BEGIN, END, FIRST_REAL, PAD, UNKNOWN, Vocabulary, visible

_LISTED_TOKENS, _PRINTED_TOKENS, _CHOICES = 100, 10, 3
_SAMPLES, _TEMPERATURE = 4, 0.7
_SAMPLE_TOKENS = {"character": 160, "word": 30}


class NextToken(Task):
    """An example is a window of tokens, and its labels are the same window one token later.

    The loss leaves out padding. Accuracy and perplexity also leave out the mark that ends a text.
    """

    name = "next_token"
    link = "softmax"

    def label_spec(self, input_shape: tuple[int, ...]) -> tf.TensorSpec:
        return tf.TensorSpec((None, *input_shape), tf.int32)

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape, len(self.names))

    def rows(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        y, outputs = tf.reshape(y, [-1]), tf.reshape(outputs, [-1, len(self.names)])
        kept = tf.where(tf.not_equal(y, PAD))
        return tf.gather_nd(y, kept), tf.gather_nd(outputs, kept)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        # TensorFlow's fused kernel is not vectorised, and takes over twice as long as this.
        shifted = outputs - tf.stop_gradient(tf.reduce_max(outputs, 1, keepdims=True))
        own = tf.gather_nd(shifted, tf.stack([tf.range(tf.size(y)), y], 1))
        return tf.math.log(tf.reduce_sum(tf.exp(shifted), 1)) - own

    def correct(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        right = tf.equal(tf.argmax(outputs, -1, tf.int32), y) & (y >= FIRST_REAL)
        return tf.boolean_mask(right, tf.not_equal(y, END))

    def summarize(self, y: np.ndarray, outputs: np.ndarray) -> ByExample:
        scored, hits = _is_scored(y), (outputs.argmax(-1) == y) & (y >= FIRST_REAL)
        shifted = outputs - outputs.max(-1, keepdims=True)
        own = np.take_along_axis(shifted, y[..., None], -1)[..., 0]
        losses = np.log(np.exp(shifted).sum(-1)) - own
        return {
            "hits": hits,
            "correct": hits.sum(1),
            "scored": scored.sum(1),
            "cross_entropy": losses.sum(1, np.float64, where=scored),
        }

    def metrics(self, y: np.ndarray, found: ByExample) -> dict[str, float]:
        counts = self._counts(y[_is_scored(y)])
        total = max(counts.sum(), 1)
        shares = counts[counts > 0] / total
        with np.errstate(over="ignore"):
            return {
                "accuracy": float(found["correct"].sum() / total),
                "baseline_accuracy": float(counts[FIRST_REAL:].max() / total),
                "perplexity": float(np.exp(found["cross_entropy"].sum() / total)),
                "baseline_perplexity": float(np.exp(-shares @ np.log(shares))),
                "unknown_rate": float(counts[UNKNOWN] / total),
            }

    @property
    def statistics(self) -> Tokens:
        return Tokens(len(self.names))

    def details(self, y: np.ndarray, found: ByExample) -> dict[str, Any]:
        counts, hits = self._counts(y[y >= FIRST_REAL]), self._counts(y[found["hits"]])
        commonest = np.argsort(-counts, kind="stable")[:_LISTED_TOKENS]
        rows = [
            {"token": self.names[i], "count": int(counts[i]), "accuracy": hits[i] / counts[i]}
            for i in commonest
            if counts[i]
        ]
        return {"tokens": int(found["scored"].sum()), "by_token": rows}

    def generate(
        self, model: Callable[[np.ndarray], np.ndarray], input_shape: tuple[int, ...]
    ) -> dict[str, Any]:
        vocabulary, (length,) = Vocabulary(self.names), input_shape
        random = np.random.default_rng(0)
        texts = np.full((_SAMPLES, 1), BEGIN)
        for _ in range(_SAMPLE_TOKENS[vocabulary.unit]):
            recent = texts[:, -length:]
            x = np.pad(recent, ((0, 0), (0, length - recent.shape[1]))).astype(np.float32)
            logits = model(x)[:, recent.shape[1] - 1]
            # The largest logit after Gumbel noise is a draw from the softmax.
            noisy = logits / _TEMPERATURE + random.gumbel(size=logits.shape)
            drawn = END + noisy[:, END:].argmax(1)
            texts = np.c_[texts, np.where(texts[:, -1] == END, END, drawn)]
        return {"samples": [vocabulary.decode(text) for text in texts]}

    def plot(self, y: np.ndarray, found: ByExample, folder: Path) -> list[str]:
        # Matplotlib takes a second to load, which training need not wait for.
        from tff_adaptive.tasks.token_plot import save_token_plot

        scored = _is_scored(y).sum(0)
        by_position = np.where(scored, found["hits"].sum(0) / np.maximum(scored, 1), np.nan)
        report = self.details(y, found) | self.metrics(y, found)
        save_token_plot(report, by_position, folder / "tokens.png")
        return ["tokens.png"]

    def predictions(self, x: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
        logits = outputs[np.arange(len(x)), np.count_nonzero(x, axis=1) - 1]
        best = END + np.argsort(-logits[:, END:], kind="stable")[:, :_CHOICES]
        first, *others = np.array(self.names)[best.T]
        return {
            "prediction": first,
            "probability": scipy.special.softmax(logits, -1)[np.arange(len(x)), best[:, 0]],
            **{f"prediction_{rank}": tokens for rank, tokens in enumerate(others, 2)},
        }

    def describe_targets(self) -> str:
        vocabulary = Vocabulary(self.names)
        return f"of text, in a vocabulary of {len(vocabulary) - FIRST_REAL:,} {vocabulary.unit}s"

    def describe_scores(self, metrics: Mapping[str, Any]) -> str:
        perplexity = "infinite" if metrics["perplexity"] is None else f"{metrics['perplexity']:.2f}"
        return (
            f"accuracy {metrics['accuracy']:.2%} (most-frequent-token baseline "
            f"{metrics['baseline_accuracy']:.2%}), perplexity {perplexity} (unigram baseline "
            f"{metrics['baseline_perplexity']:.2f})"
        )

    def describe_details(self, report: Mapping[str, Any]) -> list[str]:
        rows = report["by_token"][:_PRINTED_TOKENS]
        width = max([len("token"), *(len(visible(row["token"])) for row in rows)])
        return [
            f"{report['tokens']:,} tokens were scored. {report['unknown_rate']:.2%} are not in the "
            "vocabulary, and count as misses. The most frequent:",
            f"{'token':<{width}}       count  accuracy",
            *(
                f"{visible(row['token']):<{width}}  {row['count']:>10,}  {row['accuracy']:>8.2%}"
                for row in rows
            ),
            "",
            f"Text generated at temperature {_TEMPERATURE}:",
            *(f"  {sample!r}" for sample in report["samples"]),
        ]

    def _counts(self, tokens: np.ndarray) -> np.ndarray:
        return np.bincount(tokens, minlength=len(self.names))


def _is_scored(y: np.ndarray) -> np.ndarray:
    return (y >= FIRST_REAL) | (y == UNKNOWN)
