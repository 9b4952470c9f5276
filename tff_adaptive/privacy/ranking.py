"""Compares every accepted pair of a sampler and a mechanism at one privacy budget."""

import dataclasses
from typing import Any, NamedTuple

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import catalog, design
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import PrivacySettings


class Ranking(NamedTuple):
    """Plans with their expected error, the least first, and why each other pair was left out."""

    plans: list[tuple[PrivacyPlan, float]]
    refused: dict[tuple[str, str], str]


def rank(settings: PrivacySettings, **sizes: Any) -> Ranking:
    plans, refused = [], {}
    for mechanism in catalog.MECHANISMS:
        for sampling in catalog.samplers_for(mechanism):
            try:
                pair = dataclasses.replace(settings, mechanism=mechanism, sampling=sampling)
                plan = PrivacyPlan.from_settings(pair, **sizes)
            except UserError as error:
                refused[mechanism, sampling] = str(error)
            else:
                plans.append((plan, design.expected_error(plan)))
    return Ranking(sorted(plans, key=lambda row: row[1]), refused)
