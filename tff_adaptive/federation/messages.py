"""Every message between `train` and a site, in the order of a run.

A message is a head of JSON and a body of raw numbers. The body names no type or shape: its reader
knows them from its own build of the round, and refuses any other length.
"""

import enum
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

_LENGTH_BYTES = 4
_LARGEST_HEAD = 2**25
Number = Annotated[int, pydantic.Field(ge=1, le=10**6)]
Units = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
Digest = Annotated[str, pydantic.Field(pattern="^[0-9a-f]{64}$")]


class Malformed(Exception):
    """A message that the protocol has no place for. The text says why."""


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="hex",
        val_json_bytes="hex",
    )


class Terms(Record):
    """All that defines a run at a site, but its length.

    Attributes:
      name: Random, so that no two runs have the same terms.
      flags: The settings that shape a round. A user's file is named by its SHA-256.
      data_schema: The declared schema and, once they are found, its scales.
      units: Each site's public number of units.
      plan: The privacy plan's keywords. A site computes their cost itself.
    """

    name: Annotated[str, pydantic.Field(pattern="^[0-9a-f]{16}$")]
    flags: dict[str, Any]
    data_schema: dict[str, Any]
    units: dict[str, Units]
    plan: dict[str, Any]

    @property
    def digest(self) -> str:
        return sha256(json.dumps(self.model_dump(), sort_keys=True).encode())


class SignedKeys(Record):
    """A site's keys for one attempt at a masked round."""

    keys: bytes
    signature: bytes


# From `train`.


class Request(Record):
    pass


class Describe(Request):
    """Asks for the site's number of units."""

    data_schema: dict[str, Any]
    privacy_unit: str


class Offer(Request):
    """Asks whether the site accepts a run. It releases nothing yet."""

    terms: Terms
    rounds: Number


class InRun(Request):
    run: Digest


class Estimate(InRun):
    """Asks for the next noised total of preprocessing, given all the sites' earlier ones."""

    totals: list[list[float]]


class Begin(InRun):
    """Has the site build the round. The body has the frozen weights.

    Attributes:
      model: The hash of the model's graph, which the site's own build must have.
    """

    model: Digest


class InRound(InRun):
    round: Number


class Train(InRound):
    """The body has the broadcast. Under secure aggregation, `mail` has each other site's shares."""

    mail: dict[str, dict[str, bytes]] | None = None


class Advertise(InRound):
    pass


class Share(InRound):
    adverts: dict[str, SignedKeys]


class Confirm(InRound):
    survivors: list[str]


class Unmask(InRound):
    signatures: dict[str, bytes]


class Finish(InRun):
    """The body has the final weights."""


# From a site. Nothing else leaves one.


class Reply(Record):
    pass


class Done(Reply):
    pass


class Described(Reply):
    units: Units


class Noised(Reply):
    """The body has noised numbers: a total, a round's message, or the sums behind test metrics."""


class Advert(Reply):
    """`survivors` are those that the site has confirmed for this round in an earlier attempt."""

    signed: SignedKeys
    survivors: list[str] | None


class Envelopes(Reply):
    by_site: dict[str, bytes]


class Confirmed(Reply):
    signature: bytes


class Shares(Reply):
    shares: bytes


class Reason(enum.Enum):
    """All that a refusal tells `train`. The site's own operator is told more."""

    BUDGET = "its budget cannot pay for this run"
    GUARANTEE = "it does not accept a guarantee this weak (see its --accept)"
    CODE = "its operator has not allowed this run's code (see its --allow)"
    UNIT = "it protects another unit (see its --privacy_unit)"
    DATA = "its file lacks what the schema names, or its number of units has changed"
    SETTINGS = "it cannot run these settings, or builds another model from them"
    ANSWERED = "it has answered that round, or a later one, for another model"
    PROTOCOL = "the request broke the protocol"
    FAILED = "it met an error"
    NO_RUN = "it has not begun this run"
    NO_KEYS = "it has no keys for this round"


class Refused(Reply):
    reason: Reason


class Refusal(Exception):
    """Raised at a site. `detail` is for its operator alone."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(detail or reason.value)
        self.reason = reason


REQUESTS = (Describe, Offer, Estimate, Begin, Train, Advertise, Share, Confirm, Unmask, Finish)
REPLIES = (Done, Described, Noised, Advert, Envelopes, Confirmed, Shares, Refused)


class _Head(Record):
    kind: str
    number: Annotated[int, pydantic.Field(ge=0, lt=2**63)]
    content: str


class Message(NamedTuple):
    """`number` is that of the request, which its reply repeats."""

    number: int
    content: Any
    body: bytes = b""

    def encode(self) -> bytes:
        kind, content = type(self.content).__name__, self.content.model_dump_json()
        head = _Head(kind=kind, number=self.number, content=content).model_dump_json().encode()
        return b"".join([len(head).to_bytes(_LENGTH_BYTES, "big"), head, self.body])

    @staticmethod
    def decode(payload: bytes, kinds: Sequence[type[Record]]) -> "Message":
        end = _LENGTH_BYTES + int.from_bytes(payload[:_LENGTH_BYTES], "big")
        if end > min(len(payload), _LARGEST_HEAD):
            raise Malformed("its head has the wrong length")
        try:
            head = _Head.model_validate_json(payload[_LENGTH_BYTES:end])
            for kind in kinds:
                if kind.__name__ == head.kind:
                    content = kind.model_validate_json(head.content)
                    return Message(head.number, content, payload[end:])
        except pydantic.ValidationError as error:
            raise Malformed(f"its head is wrong: {error.errors()[0]['type']}") from None
        raise Malformed("it is of no known kind")


class Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


def specs_of(arrays: Sequence[Any]) -> list[Spec]:
    return [Spec(array.dtype, array.shape) for array in map(np.asarray, arrays)]


def pack(arrays: Sequence[Any]) -> bytes:
    return b"".join(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays)


def unpack(body: bytes, specs: Sequence[Spec]) -> list[np.ndarray]:
    if len(body) != (wanted := sum(spec.bytes for spec in specs)):
        raise Malformed(f"it has {len(body):,} bytes of numbers, where {wanted:,} are due")
    arrays, start = [], 0
    for spec in specs:
        flat = np.frombuffer(body, spec.dtype, math.prod(spec.shape), start)
        arrays.append(np.require(flat, requirements="A").reshape(spec.shape))
        start += spec.bytes
    return arrays


def sha256(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
