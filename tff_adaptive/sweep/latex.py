"""`results.tex`: methods by conditions, as a table for a paper."""

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

from tff_adaptive.privacy.accounting import round_up
from tff_adaptive.sweep import differences, measures
from tff_adaptive.sweep.differences import Entry
from tff_adaptive.sweep.measures import Measure
from tff_adaptive.sweep.standings import Standing, measures_of
from tff_adaptive.sweep.tables import largest
from tff_adaptive.text_tables import one_line

# Conditions side by side, and the characters beyond which a name wraps, within an article's width.
_COLUMNS, _LONG_METHOD, _LONG_CONDITION = 3, 24, 14
_LARGEST_IN_FULL = 1e6
# LaTeX makes \@nodocument a \relax once a document has begun.
_OPENING = r"""% Compile this file, or \input it in a paper. It needs no package.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\endofresults{}
\else
  \documentclass{article}\begin{document}\def\endofresults{\end{document}}
\fi"""
_SPECIAL = {
    **{c: "\\" + c for c in "#$%&_{}"},
    **{c: "{" + c + "}" for c in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "²": "$^2$",
    "ε": r"$\varepsilon$",
    "δ": r"$\delta$",
    "λ": r"$\lambda$",
    "μ": r"$\mu$",
}
# What pdfLaTeX sets in its default font encoding: these, and Latin letters with these accents.
_KNOWN = "ßæÆøØœŒłŁı³±×°–—‘’“”"  # noqa: RUF001
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"


def results_tex(standings: Sequence[Standing]) -> str:
    """Returns a table for each task among the runs."""
    tables = []
    for measure in measures_of(standings):
        columns = differences.by_condition(standings, measure)
        names = list(columns)
        for first in range(0, len(names), _COLUMNS):
            some = {name: columns[name] for name in names[first : first + _COLUMNS]}
            tables.append(_table(some, measure, any(s.searched for s in standings)))
    return "\n".join([_OPENING, *(tables or ["No run has finished."]), r"\endofresults", ""])


def _table(columns: Mapping[str, Sequence[Entry]], measure: Measure, searched: bool) -> str:
    entries = [entry for column in columns.values() for entry in column]
    heads = [_wrapped(name or f"test {measure.title}", _LONG_CONDITION, "b") for name in columns]
    rows = []
    for method in dict.fromkeys(entry.method for entry in entries):
        cells = (
            next((_cell(e, column, measure) for e in column if e.method == method), "--")
            for column in columns.values()
        )
        rows.append(_row(_wrapped(method, _LONG_METHOD, "t"), *cells))
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small\renewcommand{\arraystretch}{1.2}",
        rf"\caption{{{_caption(entries, measure, searched)}}}\smallskip",
        rf"\begin{{tabular}}{{l{'c' * len(columns)}}}",
        *(r"\hline", _row("method", *heads), r"\hline", *rows, r"\hline"),
        _row(r"$\varepsilon$, $\delta$", *map(_guarantee, columns.values())),
        *(r"\hline", r"\end{tabular}", r"\end{table}\par"),
    ]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _cell(entry: Entry, column: Sequence[Entry], measure: Measure) -> str:
    mean, stddev = entry.outcome.spread(measure.test)
    assert mean is not None
    text = measures.shown(measure.test, mean, stddev)
    if not measures.is_share(measure.test) and abs(mean) < _LARGEST_IN_FULL:
        # A column has the same decimals throughout: four digits of its best mean.
        best = min(column, key=lambda each: each.behind).outcome.spread(measure.test)[0]
        decimals = min(max(3 - math.floor(math.log10(abs(best or 1))), 0), 4)
        text = " ± ".join(f"{each:.{decimals}f}" for each in (mean, stddev) if each is not None)
    text = text.replace("%", "").replace("±", r"$\pm$")
    text = re.sub("^-", "$-$", text)
    was_tested = entry.p_value is not None or not entry.behind
    if was_tested and not entry.is_worse and any(e.p_value is not None for e in column):
        text = rf"\textbf{{{text}}}"
    return text + r"$^\dagger$" * _lost_runs(entry)


def _lost_runs(entry: Entry) -> bool:
    return len(entry.outcome.finished) < len(entry.outcome.runs)


def _guarantee(column: Sequence[Entry]) -> str:
    """The weakest in the column."""
    epsilons = [largest(entry.outcome, "epsilon") for entry in column]
    if None in epsilons:
        return "not all private" if any(epsilons) else "no privacy"
    epsilon = f"{round_up(max(filter(None, epsilons), default=0), 2):.2f}"
    delta = max(largest(entry.outcome, "delta") or 0 for entry in column)
    power = re.sub(r"e-0*(\d+)", r"\\cdot 10^{-\1}", f"{delta:g}").removeprefix(r"1\cdot ")
    return f"{epsilon}, ${power}$" if delta else epsilon


def _caption(entries: Sequence[Entry], measure: Measure, searched: bool) -> str:
    counts = sorted({len(entry.outcome.finished) for entry in entries})
    runs = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    what = f"Test {escaped(measure.title)}" + r" (\%)" * measures.is_share(measure.test)
    sentences = [rf"{what}: mean $\pm$ standard deviation over {runs} runs."]
    if counts == [1]:
        sentences = [f"{what}, from one run each, which cannot tell methods apart."]
    if any(entry.p_value is not None for entry in entries):
        sentences.append(
            "Bold: the best in its column, and those that the seeds cannot tell from it "
            f"({differences.METHOD})."
        )
    sentences += ["Settings were chosen on validation data."] * searched
    sentences.append(
        "The guarantee is the weakest in the column, for one run. It covers neither tuning nor "
        "these scores."
    )
    if any(map(_lost_runs, entries)):
        sentences.append(r"$^\dagger$Runs that did not finish are left out.")
    return " ".join(sentences)


def _wrapped(text: str, longest: int, anchor: str) -> str:
    if len(text) <= longest:
        return escaped(text)
    align = r"\raggedright" if anchor == "t" else r"\centering"
    # A name such as client_learning_rate=0.1 has no space at which to break.
    words = re.sub(r"\\_|[=/]", r"\g<0>\\allowbreak{}", escaped(text))
    return rf"\parbox[{anchor}]{{{longest / 2:g}em}}{{{align}\strut {words}\strut}}"


def escaped(text: str) -> str:
    """Keeps text from acting as LaTeX. pdfLaTeX shows letters that it lacks by their numbers."""
    parts = []
    for known, run in itertools.groupby(unicodedata.normalize("NFC", one_line(text)), _is_known):
        letters = "".join(run)
        if known:
            plain = "".join(_SPECIAL.get(c, c) for c in letters)
            parts.append(re.sub(r"([-',])(?=\1)", r"\1{}", plain))  # These pairs are ligatures.
        else:
            numbers = " ".join(f"U+{ord(c):04X}" for c in letters)
            parts.append(rf"{{\ifdefined\Umathcode {letters}\else[{numbers}]\fi}}")
    return "".join(parts)


def _is_known(letter: str) -> bool:
    pieces = unicodedata.normalize("NFD", letter)
    accented = pieces[0].isascii() and letter < "\u0180" and set(pieces[1:]) <= set(_ACCENTS)
    return accented or letter in _SPECIAL or letter in _KNOWN
