"""Gives epsilon for a noise level, or the noise for an epsilon, without training."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tff_adaptive.cli import command
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan_settings import PlanSizes
from tff_adaptive.privacy.settings import DEFAULTS_FOR_SILOS, PrivacySettings
from tff_adaptive.settings import Settings, setting

# The accountant takes a second to import, which --help and a bad flag should not wait for.
if TYPE_CHECKING:
    from tff_adaptive.privacy.plan import PrivacyPlan

_USAGE = """
Gives epsilon for a noise level, or the noise for an epsilon, without training.

  bin/privacy.py --population=3383 --clients_per_round=120 --rounds=100 --noise_multiplier=1.2
  bin/privacy.py --population=3383 --clients_per_round=120 --rounds=100 --epsilon=2
  bin/privacy.py --population=3383 --clients_per_round=120 --rounds=100 --epsilon=2 --rank
  bin/privacy.py --silo_units=1400,450,150 --batch_size=64 --steps_per_round=5 --rounds=40

Given --epsilon and --noise_multiplier, and no --rounds, it finds how many rounds the budget buys.
"""
_ERROR_MEANING = (
    "Expected error is the standard deviation of the noise in one weight, as a root mean square\n"
    "over the rounds, in clip norms at a server learning rate of 1 and --server_momentum={:g}.\n"
    "The guarantee of min_separation hides a client's data, but not whether the client took part."
)


@dataclasses.dataclass(frozen=True)
class SiloSizes(Settings):
    """Silos, in place of --population and --clients_per_round:"""

    silo_units: tuple[str, ...] = setting((), "How many units of privacy each silo holds.")
    privacy_unit: str = setting("example", "example, or the column that names a person.")
    batch_size: int = setting(0, "The units that a silo expects in a step. 0 is all.", at_least=0)
    steps_per_round: int = setting(1, "A silo's steps in a round.", at_least=1, at_most=10**6)

    def keywords(self) -> dict[str, Any]:
        """Returns them as a `PrivacyPlan` takes them."""
        if not all(w.strip().isdecimal() and len(w) < 13 and int(w) for w in self.silo_units):
            raise UserError(
                f"--silo_units={','.join(self.silo_units)} must be whole numbers from 1, with "
                "commas between them."
            )
        return dataclasses.asdict(self) | {"silo_units": tuple(map(int, self.silo_units))}


@dataclasses.dataclass(frozen=True)
class OutputSettings(Settings):
    """Output:"""

    rank: bool = setting(
        False,
        "Calibrate every accepted pair of --mechanism and --sampling for --epsilon, and list them "
        "by expected error.",
    )
    json: bool = setting(False, "Print one JSON object in place of sentences.")


def main() -> None:
    command.run(answer)


def answer(argv: Sequence[str]) -> None:
    given, _ = command.parse(argv, _USAGE, [PlanSizes, SiloSizes, PrivacySettings, OutputSettings])
    output = command.build(OutputSettings, given)
    if output.rank:
        _check_ranking_flags(given)
    given, of_silos = _with_silos(given)
    budget = None
    if "rounds" not in given and "epsilon" in given and given.get("noise_multiplier"):
        if given.get("mechanism", "gaussian") != "gaussian":
            raise UserError(
                f"--mechanism={given['mechanism']} is optimised for the run's length. Give "
                "--rounds=N, with either --epsilon or --noise_multiplier."
            )
        budget = PrivacySettings(epsilon=given.pop("epsilon")).epsilon
        given["rounds"] = 1
    missing = [name for name in ("population", "clients_per_round", "rounds") if name not in given]
    if missing:
        raise UserError(f"Give {' and '.join(f'--{name}=N' for name in missing)}. See --help.")
    settings = command.build(PrivacySettings, given)
    sizes = dataclasses.asdict(command.build(PlanSizes, given))
    if output.rank:
        _print_ranking(settings, sizes, output.json)
        return

    from tff_adaptive.privacy import report
    from tff_adaptive.privacy.plan import PrivacyPlan

    plan = PrivacyPlan.from_settings(settings, **sizes, **of_silos)
    if budget is not None:
        plan = _longest_within(plan, budget)
    if output.json:
        print(json.dumps(_values(plan)))
    else:
        print(*report.opening_lines(plan), report.sampling_line(plan), sep="\n")
        if plan.silos and plan.is_private:
            print(f"\n{report.silos.table(plan, plan.rounds, None)}")


def _with_silos(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags with the defaults of silos, if there are any, and the plan's keywords."""
    silos = command.build(SiloSizes, given)
    if not silos.silo_units:
        for name in sorted(given.keys() & {*vars(silos), "max_silos_per_unit"}):
            raise UserError(f"--{name} is for silos. Give their sizes as --silo_units=N,N,...")
        return given, {}
    if given.get("rank"):
        raise UserError("--rank compares samplers and mechanisms that silos do not take.")
    sizes = dict.fromkeys(("population", "clients_per_round"), len(silos.silo_units))
    return sizes | DEFAULTS_FOR_SILOS | given, silos.keywords()


def _longest_within(plan: "PrivacyPlan", budget: float) -> "PrivacyPlan":
    rounds = plan.rounds_within(budget)
    if not rounds:
        raise UserError(
            f"One round at --noise_multiplier={plan.noise_multiplier:g} spends epsilon "
            f"{plan.epsilon_after(1)}, which is over --epsilon={budget:g}. Raise one of them."
        )
    return dataclasses.replace(plan, rounds=rounds)


def _values(plan: "PrivacyPlan") -> dict[str, Any]:
    from tff_adaptive.privacy import design, summary
    from tff_adaptive.privacy.report import silos

    values = {
        "epsilon": plan.epsilon_after(plan.rounds),
        "epsilon_against_server": plan.epsilon_against_server(plan.rounds, keyed=True),
        "delta": plan.delta,
        "noise_multiplier": plan.noise_multiplier,
        "rounds": plan.rounds,
        "sampling": plan.sampling,
        "sampling_rate": plan.sampling_rate,
        "accountant": plan.accountant_used if plan.is_private else None,
        "expected_error": design.expected_error(plan) if plan.is_private else None,
        **summary.as_charged(plan, plan.rounds),
    }
    if plan.silos:
        values |= {"sampling_rate": None, "expected_error": None}
        values["silos"] = list(map(_finite, silos.as_charged(plan, plan.rounds)))
    return _finite(values)


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    return {name: None if value == math.inf else value for name, value in values.items()}


def _check_ranking_flags(given: dict[str, Any]) -> None:
    for name in ("noise_multiplier", "mechanism", "sampling"):
        if name in given:
            raise UserError(
                f"--rank compares every mechanism and sampler at one --epsilon. Leave out --{name}."
            )


def _print_ranking(settings: PrivacySettings, sizes: dict[str, Any], as_json: bool) -> None:
    import tabulate

    from tff_adaptive.privacy.ranking import rank

    ranking = rank(settings, **sizes)
    if not ranking.plans:
        raise UserError(next(iter(ranking.refused.values())))
    rows = [_values(plan) for plan, _ in ranking.plans]
    if as_json:
        print(json.dumps({"ranking": rows}))
        return
    columns = {
        "mechanism": "mechanism",
        "sampling": "sampling",
        "expected_error": "expected error",
        "noise_multiplier": "noise multiplier",
        "epsilon": "epsilon",
        "projected_epsilon": "projected epsilon",
        "zcdp": "zCDP rho",
        "bands": "bands",
        "min_separation": "separation",
        "max_participations": "participations",
    }
    shown = [name for name in columns if any(row[name] is not None for row in rows)]
    cells = [[row[name] for name in shown] for row in rows]
    for line in cells:
        line[2] = float(f"{line[2]:.3g}")
    print(tabulate.tabulate(cells, [columns[name] for name in shown], floatfmt=".10g"))
    print("\n" + _ERROR_MEANING.format(sizes["server_momentum"]))
    for (mechanism, sampling), reason in ranking.refused.items():
        print(f"Left out: {mechanism} with {sampling}. {reason}")
