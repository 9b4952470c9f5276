"""Secure aggregation over the wire, against a server that may break the protocol.

`secagg` trusts its server to relay honestly. Here a site adds the checks of Bonawitz et al. (2017)
against one that does not: it takes only keys that their sites have signed for this round, and
reveals shares only once enough sites have signed one and the same list of survivors.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag

from tff_adaptive.errors import UserError
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.messages import Malformed, SignedKeys, Spec, sha256
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.secagg import keys, messages
from tff_adaptive.secagg.client import Client
from tff_adaptive.secagg.masks import Layout


def fewest_survivors(plan: PrivacyPlan) -> int:
    """Returns how many of a run's sites must be in a sum, which is the shares' threshold too."""
    sites = plan.population
    least = sites - math.floor(plan.max_dropout_fraction * sites + 1e-9)
    # Any two such groups must share an honest site, which signs for only one of them.
    if least < 2 or 2 * least - sites <= colluding(plan):
        raise UserError(
            f"With --max_dropout_fraction={plan.max_dropout_fraction:g} and "
            f"--max_colluding_fraction={plan.max_colluding_fraction:g} of {sites} sites, the "
            "server could unmask two different sums of one round. Keep twice the first plus the "
            "second below 1, and at least 2 sites in every sum."
        )
    return least


def colluding(plan: PrivacyPlan) -> int:
    return math.floor(plan.max_colluding_fraction * plan.population + 1e-9)


def specs_of(layout: Layout) -> list[Spec]:
    """Returns how masked vectors travel."""
    pairs = zip(layout.moduli, layout.sizes, strict=True)
    return [
        Spec(np.dtype("<u4" if modulus <= 2**32 else "<i8"), (size,)) for modulus, size in pairs
    ]


@dataclasses.dataclass(frozen=True)
class Group:
    """The sites of one round of one run, and what they sign."""

    kit: Kit
    run: str
    round: int
    sites: Sequence[str]
    least: int

    def of_keys(self, site: str, advert: bytes) -> bytes:
        return json.dumps(["keys", self.run, self.round, site, advert.hex()]).encode()

    def of_survivors(self, adverts: Mapping[str, SignedKeys], survivors: Sequence[str]) -> bytes:
        roster = [(site, sha256(adverts[site].keys)) for site in sorted(adverts)]
        return json.dumps(["survivors", self.run, self.round, roster, survivors]).encode()

    def check_keys(self, site: str, signed: SignedKeys) -> None:
        if site not in self.sites or len(signed.keys) != messages.ADVERT.size:
            raise Malformed("it has keys of a stranger, or of the wrong size")
        if not self.kit.is_signed_by(site, self.of_keys(site, signed.keys), signed.signature):
            raise Malformed(f"{site} has not signed those keys for this round")


class Attempt:
    """A site's part in one attempt at a round. Its methods are the steps, in order.

    A step may be repeated with the same request, since an answer can be lost.
    """

    def __init__(self, group: Group, layout: Layout) -> None:
        self.group, self._own = group, group.kit.name
        self._client = Client(layout, keys.Agreements())
        advert = self._client.advertise()
        self.signed = SignedKeys(
            keys=advert, signature=group.kit.sign(group.of_keys(self._own, advert))
        )
        self._adverts: Mapping[str, SignedKeys] = {}
        self._envelopes: dict[str, bytes] = {}
        self._has_masked = False
        self._survivors: list[str] = []
        self._shares = b""

    def share(self, adverts: Mapping[str, SignedKeys]) -> dict[str, bytes]:
        """Returns encrypted shares for each other site."""
        if self._adverts:
            if adverts != self._adverts:
                raise Malformed("it has a second roster for the same keys")
            return self._envelopes
        for site, signed in adverts.items():
            self.group.check_keys(site, signed)
        if adverts.get(self._own) != self.signed or len(adverts) < self.group.least:
            raise Malformed(f"its roster must have this site, and {self.group.least} in all")
        names = sorted(adverts)
        roster = messages.ROSTER_HEAD.pack(names.index(self._own), self.group.least) + b"".join(
            messages.ROSTER_ENTRY.pack(number, *messages.ADVERT.unpack(adverts[site].keys)[:2])
            for number, site in enumerate(names)
            if site != self._own
        )
        # Shares that were dealt under another roster then open nowhere.
        whole = self.group.of_survivors(adverts, [])
        sealed, self._adverts = self._client.share(roster, whole), adverts
        self._envelopes = {
            site: messages.entry(sealed, place, messages.ENVELOPE_BYTES)
            for place, site in enumerate(self._others)
        }
        return self._envelopes

    def receive(self, mail: Mapping[str, Mapping[str, bytes]]) -> None:
        own = [mail.get(site, {}).get(self._own, b"") for site in self._others]
        if {len(envelope) for envelope in own} != {messages.ENVELOPE_BYTES}:
            raise Malformed("it lacks some sites' shares")
        self._client.receive(b"".join(own))

    def mask(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Masks the round's one answer."""
        assert self._adverts
        self._has_masked = True
        return self._client.masker().mask(vectors)

    def check_survivors(self, survivors: Sequence[str]) -> None:
        is_listed = survivors == sorted(set(survivors) & set(self._adverts))
        is_enough = self._own in survivors and len(survivors) >= self.group.least
        if not (self._has_masked and is_listed and is_enough):
            raise Malformed(f"its survivors must be {self.group.least} sites, with this one")

    def confirm(self, survivors: Sequence[str]) -> bytes:
        """Signs the survivors, once the ledger has recorded them."""
        self._survivors = list(survivors)
        return self.group.kit.sign(self.group.of_survivors(self._adverts, survivors))

    def reveal(self, signatures: Mapping[str, bytes]) -> bytes:
        statement, kit = self.group.of_survivors(self._adverts, self._survivors), self.group.kit
        signers = [
            s for s in self._survivors if kit.is_signed_by(s, statement, signatures.get(s, b""))
        ]
        if len(signers) < self.group.least:
            raise Malformed(f"{len(signers)} sites signed these survivors, of {self.group.least}")
        if not self._shares:
            survived = [site in self._survivors for site in self._others]
            try:
                self._shares = self._client.reveal(messages.pack_bits(survived))
            except InvalidTag:
                raise Malformed("some site's shares were forged") from None
        return self._shares

    @property
    def _others(self) -> list[str]:
        return sorted(set(self._adverts) - {self._own})
