"""What a run shows while it goes: a progress bar on a terminal, and plain lines in a file."""

import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tqdm


class Console:
    """Prints nothing unless `verbose`."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._bar: Any = None
        self._shown: dict[str, str] = {}

    def say(self, text: str) -> None:
        if self._verbose:
            encoding = sys.stdout.encoding or "utf-8"
            tqdm.tqdm.write(text.encode(encoding, "replace").decode(encoding))
            sys.stdout.flush()

    def counting(self, title: str, steps: Iterator[int], total: int) -> Iterator[int]:
        """Shows the progress of `steps`, which add up to `total`. A file gets a line a tenth."""
        done, began = 0, time.monotonic()
        hidden = not (self._verbose and sys.stderr.isatty())
        with tqdm.tqdm(desc=title, total=total, disable=hidden, dynamic_ncols=True) as bar:
            for step in steps:
                done += step
                bar.update(step)
                if hidden and (done == step or 10 * done // total > 10 * (done - step) // total):
                    left = (time.monotonic() - began) / done * (total - done)
                    self.say(f"{title}: {done:,}/{total:,}, {bar.format_interval(left)} left")
                yield step

    def start(self, completed: int, rounds: int, metric: str = "accuracy") -> None:
        hidden = not (self._verbose and sys.stderr.isatty())
        self._rounds, self._first, self._metric = rounds, completed, metric
        self._bar = tqdm.tqdm(
            total=rounds,
            initial=completed,
            disable=hidden,
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )
        self._seconds = 0.0

    def show(self, line: Mapping[str, Any]) -> None:
        split = "validation" if f"validation_{self._metric}" in line else "test"
        score = line.get(f"{split}_{self._metric}")
        for name, value, form in [
            ("training loss", line.get("train_loss"), ".3f"),
            (f"{split} {self._metric}", score, ".2%" if self._metric == "accuracy" else ".3f"),
            ("epsilon", line["epsilon"], ".4f"),
        ]:
            if value is not None:
                self._shown[name] = format(value, form)
        text = ", ".join(f"{name} {value}" for name, value in self._shown.items())
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()
        self._seconds += line["seconds"]
        number = line["round"]
        if self._bar.disable and (score is not None or number % 100 == 0):
            left = self._seconds / (number - self._first) * (self._rounds - number)
            self.say(
                f"Round {number}/{self._rounds}: {text}, {tqdm.tqdm.format_interval(left)} left"
            )

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
