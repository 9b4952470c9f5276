import json
import subprocess
import sys
from pathlib import Path

import pytest

from tff_adaptive.cli.privacy import answer
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import opening_lines, privacy_report
from tff_adaptive.privacy.sharing import Reason

ROOT = Path(__file__).parents[2]
SIZES = ["--population=3383", "--clients_per_round=120"]


def plan_with(**changes):
    sizes = {"population": 3383, "clients_per_round": 120, "rounds": 100}
    return PrivacyPlan(**{**sizes, "noise_multiplier": 1.2, **changes})


def report(plan, rounds=100, **options):
    return privacy_report(plan, rounds, **options)


def test_the_report_states_the_guarantee_for_the_rounds_run_and_its_limits():
    plan = plan_with()
    text = report(plan, 40)
    for fact in [
        f"epsilon {plan.epsilon_after(40)} and delta 1e-05",
        *("one client with all its examples", "adding or removing one client", "3383 clients"),
        *("Poisson", "0.0354715", "multiplier 1.2", "adaptive", "40 of 100", "Andrew"),
        *("PLD, dp-accounting 0.4", "its header", "treated as public"),
        *("Training loss", "update norms", "cohort sizes", "byte counts", "evaluation"),
        *("hyperparameters", "floating-point", "`checkpoints/` | never", "server is trusted"),
    ]:
        assert fact in text
    assert "seed stays secret" not in text and "clients are simulated" not in text
    text = report(plan, not_safe_because=[Reason.SEED, Reason.SIMULATED_CLIENTS])
    assert "seed stays secret" in text and "clients are simulated" in text


def test_each_mechanism_has_its_own_words():
    fixed = report(plan_with(sampling="fixed"))
    assert "replacing one client." in fixed and "Dong, Roth and Su" in fixed
    assert "RDP, dp-accounting" in report(plan_with(sampling="fixed", accountant="rdp"))
    assert "displace" in report(plan_with(quorum=100))
    local = report(plan_with(noise_at="client"))
    assert "replacing one client's data" in local and "adding or removing" not in local
    plan = plan_with(noise_at="distributed", secure_aggregation=True)
    text = report(plan, masks_skipped=True)
    assert f"epsilon {plan.epsilon_after(100)} " in text
    assert f"epsilon {plan.epsilon_against_server(100, keyed=True)}**" in text
    assert "Skellam" in text and "Gaussian" not in text and "masks were skipped" in text
    off = report(plan_with(noise_multiplier=0, clipping="none"))
    assert "no privacy guarantee" in off and "with epsilon" not in off


def test_correlated_noise_and_projections_have_their_own_words():
    plan = plan_with(sampling="min_separation", mechanism="blt", quorum=100)
    text = report(plan)
    assert "hides a client's data, but not whether the client took part" in text
    assert f"rho {plan.zcdp_after(100)}" in text and "at most 4 participations" in text
    assert not any(word in text for word in ("displace", "adding or removing", "cohorts secret"))
    assert "with 5 bands" in report(plan_with(sampling="cyclic", mechanism="banded", bands=5), 0)
    plan = plan_with(deployment_population=50_000, deployment_cohort=500)
    text = report(plan)
    assert f"epsilon {plan.epsilon_after(100)} and delta" in text
    assert f"projected epsilon is {plan.projected_epsilon_after(100)}. That is not a guar" in text


def test_the_command_ranks_the_mechanisms(capsys):
    flags = [*SIZES, "--rounds=12", "--epsilon=2", "--bands=4", "--rank"]
    answer([*flags, "--json"])
    rows = json.loads(capsys.readouterr().out)["ranking"]
    errors = [row["expected_error"] for row in rows]
    assert len(rows) == 7 and errors == sorted(errors) and all(r["epsilon"] <= 2 for r in rows)
    assert (rows[0]["mechanism"], rows[0]["sampling"]) == ("banded", "cyclic")
    assert all((row["zcdp"] is None) != (row["sampling"] == "min_separation") for row in rows)
    answer([*flags, "--noise_at=client"])
    assert "Left out: blt with min_separation" in capsys.readouterr().out
    with pytest.raises(UserError, match="Leave out --sampling"):
        answer([*flags, "--sampling=fixed"])


def test_a_warm_start_is_composed_or_disclaimed():
    plan = plan_with()
    assert "this run alone" in report(plan, initial_model="old.keras")
    earlier = [plan.describe(100)]
    text = report(plan, initial_model="old", earlier_plans=earlier)
    assert f"epsilon {plan.epsilon_with(earlier, 100)[0]}**" in text
    for rounds in (1, 0):  # Before round 1, it has already learned a table's scales exactly.
        text = report(plan, earlier_plans=[plan_with(noise_multiplier=0).describe(rounds)])
        assert "has no guarantee" in text


def test_users_text_stays_text():
    text = report(plan_with(), initial_model="<b>[a](b)\n# $x$", notes=["# *loud*"])
    assert r"\<b\>\[a\](b) # \$x\$" in text and r"- \# \*loud\*" in text


def test_the_first_lines_give_the_budget_the_clipping_and_a_warning():
    budget, clipping = opening_lines(plan_with())
    assert "epsilon 1.70" in budget and "Clipping: on" in clipping
    assert "not below 1/N" in opening_lines(plan_with(delta=1 / 3383))[-1]
    off = opening_lines(plan_with(noise_multiplier=0, clipping="none"))
    assert "Privacy: off" in off[0] and off[1] == "Clipping: off."


def test_the_command_goes_both_ways(capsys):
    def ask(*flags):
        answer([*SIZES, *flags, "--json"])
        return json.loads(capsys.readouterr().out)

    assert 1.7023 <= ask("--rounds=100", "--noise_multiplier=1.2")["epsilon"] <= 1.7126
    assert ask("--rounds=100", "--epsilon=1.71")["noise_multiplier"] == pytest.approx(1.2, 2e-3)
    assert ask("--noise_multiplier=1.2", "--epsilon=1.71")["rounds"] == 100
    with pytest.raises(UserError, match="--rounds=N"):
        answer(SIZES)
    with pytest.raises(UserError, match="One round"):
        answer([*SIZES, "--noise_multiplier=0.5", "--epsilon=0.01"])


@pytest.mark.parametrize(
    ("flags", "printed", "unwanted"),
    [
        ([*SIZES, "--rounds=100", "--noise_multiplier=1.2"], "epsilon 1.70", "tensorflow"),
        (["--help"], "--noise_at", "dp_accounting"),
    ],
)
def test_the_script_imports_no_more_than_it_needs(flags, printed, unwanted):
    command = [sys.executable, "-X", "importtime", ROOT / "bin/privacy.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert printed in done.stdout and unwanted not in done.stderr


def test_rounds_with_version_1_noise_are_named_and_keep_their_epsilon():
    plan = plan_with()
    assert "Caveat" not in report(plan)
    assert "noise was used in rounds 1 to 3 of this run." in report(plan, old_noise_rounds=3)
    earlier = [plan.describe(5), plan.describe(60) | {"old_noise_rounds": 60}]
    assert "rounds 1 to 60 of earlier run 2." in report(plan, earlier_plans=earlier)
    assert plan.epsilon_with(earlier, 35)[0] == pytest.approx(plan.epsilon_after(100), abs=2e-4)
    skellam = plan_with(noise_at="distributed", secure_aggregation=True)
    assert "Caveat" not in report(skellam, old_noise_rounds=3)
