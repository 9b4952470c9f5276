"""A site's checks, against a server that the test plays."""

import dataclasses

import numpy as np
import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.masking import Attempt, Group, fewest_survivors
from tff_adaptive.federation.messages import Malformed
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.secagg.masks import Layout
from tff_adaptive.secagg.server import Server

SITES, LAYOUT = list("abcd"), Layout.of([2**20], [50])


@pytest.fixture(scope="module")
def groups(issued):
    return {name: Group(Kit.read(issued / name), "run", 1, SITES, 3) for name in SITES}


@pytest.fixture
def sites(groups):
    return {name: Attempt(group, LAYOUT) for name, group in groups.items()}


def adverts(sites):
    return {name: site.signed for name, site in sites.items()}


def masked(sites):
    mail = {name: site.share(adverts(sites)) for name, site in sites.items()}
    for site in sites.values():
        site.receive(mail)
    return {name: site.mask([np.full(50, 10**i)]) for i, (name, site) in enumerate(sites.items())}


def test_the_survivors_sum_comes_out(sites):
    vectors, survivors = masked(sites), list("abd")
    assert len(set(vectors["a"][0])) > 45
    signatures = {name: sites[name].confirm(survivors) for name in survivors}
    server = Server([site.signed.keys for site in sites.values()], 3, LAYOUT)
    server.request_shares([0, 1, 3])
    shares = {SITES.index(name): sites[name].reveal(signatures) for name in survivors}
    total = sum(vectors[name][0] for name in survivors) % 2**20
    assert server.unmask([total], shares)[0].tolist() == [1011] * 50


def test_peers_cannot_be_invented_replayed_or_left_out(groups, sites):
    honest = adverts(sites)
    rosters = [
        honest | {"c": honest["b"]},
        honest | {"e": honest["b"]},
        honest | {"b": Attempt(dataclasses.replace(groups["b"], round=2), LAYOUT).signed},
        honest | {"b": Attempt(dataclasses.replace(groups["b"], run="other"), LAYOUT).signed},
        honest | {"a": Attempt(groups["a"], LAYOUT).signed},
        {name: honest[name] for name in "ab"},
    ]
    for roster in rosters:
        with pytest.raises(Malformed):
            sites["a"].share(roster)
    sites["a"].share(honest)
    with pytest.raises(Malformed, match="second roster"):
        sites["a"].share({name: honest[name] for name in "abc"})


def test_no_shares_are_revealed_to_sites_that_were_told_different_survivors(sites):
    masked(sites)
    told = {"a": "abc", "b": "abc", "c": "acd", "d": "acd"}
    signatures = {name: sites[name].confirm(list(survivors)) for name, survivors in told.items()}
    for site in sites.values():
        with pytest.raises(Malformed, match="2 sites signed"):
            site.reveal(signatures)


def test_shares_that_were_dealt_under_another_roster_stay_shut(groups, sites):
    stale = adverts(sites) | {"d": Attempt(groups["d"], LAYOUT).signed}
    mail = {
        name: site.share(stale if name == "a" else adverts(sites)) for name, site in sites.items()
    }
    signatures = {name: sites[name].confirm(SITES) for name in "bcd"}
    sites["b"].receive(mail)
    with pytest.raises(Malformed, match="forged"):
        sites["b"].reveal(signatures)


@pytest.mark.parametrize("survivors", ["ab", "bcd", "aab", "abe", "cba"])
def test_survivors_are_enough_and_include_the_site(sites, survivors):
    masked(sites)
    with pytest.raises(Malformed):
        sites["a"].check_survivors(list(survivors))


def test_no_step_may_be_skipped(sites):
    for skip in (
        lambda site: site.receive({}),
        lambda site: site.check_survivors(SITES),
        lambda site: site.reveal({}),
    ):
        with pytest.raises(Malformed):
            skip(sites["a"])


@pytest.mark.parametrize(
    ("dropout", "colluding", "least"),
    [(0, 0.5, 4), (0.25, 0.25, 3), (0.5, 0, None), (0.25, 0.5, None)],
)
def test_two_groups_of_survivors_must_share_an_honest_site(dropout, colluding, least):
    fractions = {"max_dropout_fraction": dropout, "max_colluding_fraction": colluding}
    plan = PrivacyPlan.for_silos(
        [9] * 4, rounds=1, noise_multiplier=1.0, secure_aggregation=True, **fractions
    )
    if least:
        assert fewest_survivors(plan) == least
    else:
        with pytest.raises(UserError, match="two different sums"):
            fewest_survivors(plan)
