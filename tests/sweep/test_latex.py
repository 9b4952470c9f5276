import shutil
import subprocess
from pathlib import Path

import pytest
from scipy import stats

from tff_adaptive.sweep import differences, latex
from tff_adaptive.sweep.measures import Measure
from tff_adaptive.sweep.runs import Run
from tff_adaptive.sweep.standings import Outcome, Standing

SCORES = {"a": [0.80, 0.81, 0.82], "b": [0.79, 0.80, 0.82, 0.81], "c": [0.60, 0.62, 0.61]}
HOSTILE = '[1] \\input{x} 5% a_b & $#^~<|>"` -- Müller Жук'


def standing(name, scores, condition="", **summary):
    runs = [
        Run(Path(), seed, {"test_accuracy": score, **summary} if score else {}, "")
        for seed, score in enumerate(scores)
    ]
    return Standing(name, condition, [Outcome({}, runs)], [Outcome({}, runs)])


def test_p_values_are_welchs_with_holms_correction():
    standings = [standing(*pair) for pair in SCORES.items()]
    a, b, c = differences.by_condition(standings, Measure())[""]
    ab, ac, bc = (
        stats.ttest_ind(SCORES[x], SCORES[y], equal_var=False).pvalue for x, y in ("ab", "ac", "bc")
    )
    assert bc < ac < ab
    assert (a.p_value, b.is_worse, c.is_worse) == (None, False, True)
    assert [b.p_value, c.p_value] == pytest.approx([ab, max(3 * bc, 2 * ac)])
    assert differences.welch([0.1] * 3, [0.1] * 2) == 1 and differences.welch([1, 1], [2, 2]) == 0


def test_bold_is_the_best_and_what_ties_with_it():
    private = {"epsilon": 1.991, "delta": 1e-5}
    standings = [standing(*pair, "strict", **private) for pair in SCORES.items()]
    standings += [standing("a", [0.9], "free"), standing("c", [0.5, 0.7, None], "free")]
    lines = latex.results_tex(standings).splitlines()
    assert r"method & strict & free \\" in lines
    assert r"a & \textbf{81.00 $\pm$ 1.00} & 90.00 \\" in lines
    assert r"b & \textbf{80.50 $\pm$ 1.29} & -- \\" in lines
    assert r"c & 61.00 $\pm$ 1.00 & 60.00 $\pm$ 14.14$^\dagger$ \\" in lines
    assert r"$\varepsilon$, $\delta$ & 2.00, $10^{-5}$ & no privacy \\" in lines


def test_a_column_of_r2_has_the_same_decimals_throughout():
    def of(name, *scores):
        runs = [Run(Path(), 0, {"main_metric": "r2", "test_r2": each}, "") for each in scores]
        return Standing(name, "", [Outcome({}, runs)], [Outcome({}, runs)])

    text = latex.results_tex([of("a", 0.25, 0.25), of("b", -1.0, -2.0)])
    assert r"0.2500 $\pm$ 0.0000" in text and r"$-$1.5000 $\pm$ 0.7071" in text


def test_names_stay_text():
    assert latex.escaped(HOSTILE) == (
        r"{[}1{]} \textbackslash{}input\{x\} 5\% a\_b \& \$\#\textasciicircum{}\textasciitilde{}"
        r"\textless{}\textbar{}\textgreater{}\texttt{\char34}\texttt{\char18} -{}- Müller "
        r"{\ifdefined\Umathcode Жук\else[U+0416 U+0443 U+043A]\fi}"
    )


def test_a_sweep_writes_the_table_and_the_differences(sweep, pool, charts, out):
    sweep(arms={"good": {"client_learning_rate": 0.1}, "bad": {"client_learning_rate": 0.01}})
    text = (out / "results.tex").read_text()
    assert r"good & \textbf{82.00 $\pm$ 1.00}" in text and r"bad & 72.00 $\pm$ 1.00" in text
    assert "| 10.00 points" in (out / "report.md").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_it_compiles_alone_and_inside_a_paper(tmp_path):
    names = [HOSTILE, "*", "".join(map(chr, range(32, 0x250))) + "εδλμ—“”字😀"]
    standings = [standing(name, SCORES["a"], other) for name in names for other in (*names, "")]
    (tmp_path / "results.tex").write_text(latex.results_tex(standings))
    paper = r"\documentclass{article}\begin{document}\input{results}\typeout{went on}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    for name in ("results", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-draftmode", name]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert b"went on" in (tmp_path / "paper.log").read_bytes()
