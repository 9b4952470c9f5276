"""Writes the data for the study of adaptive methods in docs/results.md, as features in four silos.

    python benchmarks/studies/claim_data.py banking77.csv mnist.npz OUT

`banking77.csv` has the columns `text`, `label` and `split`. `mnist.npz` has `images`, `labels` and
`is_test`. The vocabulary is taken from the data without noise, since this is a public benchmark.
"""

import collections
import csv
import re
import sys
from pathlib import Path

import numpy as np

SILOS, WORDS, ITEMS, ROWS = 4, 600, 600, 12_000
TOPICS = ("card", "transfer", "top_up")
Data = tuple[np.ndarray, np.ndarray, np.ndarray]


def words(path: Path) -> Data:
    """A question's commonest words, and the first of `TOPICS` in its intent's name, if any."""
    rows = list(csv.DictReader(path.read_text("utf-8").splitlines(keepends=True)))
    texts = [re.findall(r"[a-z']+", row["text"].lower()) for row in rows]
    common = collections.Counter(word for text in texts for word in text).most_common(WORDS)
    x = np.array([[word in text for word, _ in common] for text in map(set, texts)])
    y = [[*(topic in row["label"] for topic in TOPICS), True].index(True) for row in rows]
    return x, np.array(y), np.array([row["split"] == "test" for row in rows])


def ratings() -> Data:
    """Made up: an item, drawn by Zipf's law and one-hot, and its rating, which is half noise."""
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, ITEMS + 1)
    items = rng.choice(ITEMS, ROWS + 3000, p=odds / odds.sum())
    rating = 3 + rng.normal(size=ITEMS)[items] + rng.normal(size=len(items))
    return np.eye(ITEMS, dtype=bool)[items], rating, np.arange(len(items)) >= ROWS


def images(path: Path) -> Data:
    """Some of MNIST's training digits and all its test digits, at 14 by 14 pixels."""
    stored = np.load(path)
    is_test = stored["is_test"]
    kept = np.random.default_rng(0).choice(np.flatnonzero(~is_test), ROWS, False)
    kept = np.r_[kept, np.flatnonzero(is_test)]
    x = stored["images"][kept].reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255
    x = 1 - x if x.mean() > 0.5 else x  # The background becomes 0.
    return x.reshape(len(x), -1), stored["labels"][kept], is_test[kept]


def main(banking: Path, mnist: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    sets = {"words": words(banking), "ratings": ratings(), "images": images(mnist)}
    for name, (x, y, is_test) in sets.items():
        silos = np.random.default_rng(0).permutation(len(y)) % SILOS
        arrays = {"features": np.float32(x), "labels": y, "client_ids": silos.astype(str)}
        np.savez(out / f"{name}.npz", **arrays, is_test=is_test)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
