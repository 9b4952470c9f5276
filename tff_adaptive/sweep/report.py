"""Writes the one report of a comparison, from the runs' folders alone."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tff_adaptive.files import write_text
from tff_adaptive.sweep import differences, tables
from tff_adaptive.sweep.charts import Chart, charts_of
from tff_adaptive.sweep.hparams import write_hparams
from tff_adaptive.sweep.latex import results_tex
from tff_adaptive.sweep.plots import save_plots
from tff_adaptive.sweep.standings import Standing, warnings_about
from tff_adaptive.text_tables import escaped, markdown, one_line
from tff_adaptive.wording import tensorboard_command

REPORT, PLOTS, HPARAMS = "report.md", "plots", "hparams"
_TUNING = (
    "Tuning is outside the privacy guarantee. Each epsilon is that of one run alone: it does not "
    "cover the other runs, a choice among them, or the metrics in this report."
)
_SEEDS = "A sweep's seeds are public, so train a model for release again, without a seed."


def write_report(root: Path, standings: Sequence[Standing], say: Callable[[str], None]) -> None:
    """Writes the tables, the plots and TensorBoard's view, and says what matters most."""
    charts = charts_of(standings)
    tables.write_csv_files(root, standings)
    write_text(root / REPORT, _page(root, standings, charts))
    write_text(root / "results.tex", results_tex(standings))
    save_plots(root / PLOTS, charts, say)
    write_hparams(root / HPARAMS, standings)

    say("\n" + markdown(tables.results_table(standings), escape=False) + "\n")
    if count := len(tables.trouble_table(root, standings)[1:]):
        say(f"Warning: runs that failed or are unfinished: {count}. The report lists them.")
    for warning in warnings_about(standings):
        say(f"Warning: {one_line(warning)}")
    say(_TUNING)
    say(f"Report: {root / REPORT}")
    say(f"Every trial: {tensorboard_command(root / HPARAMS)}")


def _page(root: Path, standings: Sequence[Standing], charts: Sequence[Chart]) -> str:
    searched = [standing for standing in standings if standing.searched]
    seeded = any(run.seed is not None for s in standings for _, _, run in s.trials())
    method = (
        "Each arm's settings were chosen on validation data, and then run on fresh seeds. Test "
        "data played no part in the choice."
        if searched
        else "Every configuration is shown, and none was chosen. Choose only by validation data."
    )
    parts = [
        "# Comparison",
        markdown(tables.results_table(standings)),
        f"{method} Values are means over the runs, ± their standard deviation, which is also the "
        "band in each plot. The worst tenth is the mean test metric of the tenth of clients whom "
        "the model serves worst. The trivial baseline is that of the best constant prediction.",
        f"{_TUNING} {_SEEDS}" if seeded else _TUNING,
        "As CSV: [these results](results.csv), [every configuration](configurations.csv) and "
        "[every trial](trials.csv). For a paper: [results.tex](results.tex).",
    ]
    if gaps := tables.differences_table(standings):
        against = f"Each method against the best of its condition, by {differences.METHOD}."
        parts += ["## Differences", against, markdown(gaps)]
    if warnings := warnings_about(standings):
        parts += ["## Warnings", "\n".join(f"- {escaped(text)}" for text in warnings)]
    if trouble := tables.trouble_table(root, standings):
        parts += ["## Failed and unfinished runs", markdown(trouble)]
    parts += ["## Plots"] if charts else []
    for chart in charts:
        place = f"{PLOTS}/{chart.name}"
        parts += [f"{chart.caption} ([PDF]({place}.pdf)):", f"![{chart.caption}]({place}.png)"]
    parts += ["## The search"] if searched else []
    for standing in searched:
        parts.append(f"### {escaped(standing.title)}")
        parts.append(markdown(tables.search_table(standing)))
    return "\n\n".join(filter(None, parts)) + "\n"
