"""What `train` settles with the sites before round 1: the terms, and a table's scales."""

import dataclasses

import numpy as np

from tff_adaptive.config.config import Config
from tff_adaptive.errors import UserError
from tff_adaptive.federation import messages, scaling, terms
from tff_adaptive.federation.outline import Members
from tff_adaptive.federation.sites import Sites
from tff_adaptive.runs import preparation
from tff_adaptive.runs.preparation import Prepared
from tff_adaptive.runs.setup import Code, Setup, set_up
from tff_adaptive.store.folder import Record


def agreed(
    name: str, config: Config, members: Members, record: Record | None, sites: Sites
) -> tuple[Setup, messages.Offer]:
    """Returns the run and its final offer. Nothing is released until every site has accepted."""

    def built(prepared: Prepared) -> tuple[Setup, messages.Offer]:
        ready = set_up(config, prepared, Code(), record)
        if not ready.has_private_aggregator:
            raise UserError(
                "--federation does not take --client_weighting=examples, or an algorithm with its "
                "own aggregator."
            )
        plan, known = ready.schedule.plan, Members(prepared.schema, members.units)
        terms.guarantee_of(plan)
        stated = terms.stated(name, ready.config, known, plan)
        return ready, messages.Offer(terms=stated, rounds=plan.rounds)

    if record is not None:
        notes = tuple(record.preprocessing["notes"])
        return built(Prepared(members.schema, members.population(), notes))
    prepared, has_unknowns = preparation.for_sites(config, members.population(), members.outline)
    ready, offer = built(prepared)
    sites.ask(members.names, offer, messages.Done)
    if has_unknowns:
        ready, offer = built(_with_scales(prepared, offer, sites))
    return ready, offer


def _with_scales(prepared: Prepared, offer: messages.Offer, sites: Sites) -> Prepared:
    sites.preamble = [(offer, b"")]
    totals: list[list[float]] = []

    def exchange(nothing: np.ndarray) -> np.ndarray:
        def read(site: str, reply: messages.Reply, body: bytes) -> np.ndarray:
            (part,) = messages.unpack(body, messages.specs_of([nothing]))
            if not np.all(np.abs(part) < 1e30):
                raise messages.Malformed("it is not finite")
            return part

        request = messages.Estimate(run=offer.terms.digest, totals=totals)
        total = np.sum([*sites.ask(offer.terms.units, request, messages.Noised, read).values()], 0)
        totals.append(total.tolist())
        return total

    noise = prepared.charge.get("preprocessing_noise_multiplier", 0.0)
    schema, notes = scaling.scaled(prepared.raw, noise, exchange)
    return dataclasses.replace(prepared, schema=schema, notes=(*prepared.notes, *notes))
