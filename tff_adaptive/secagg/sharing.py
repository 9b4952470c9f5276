"""Shamir's secret sharing of 16-byte secrets, on FLINT's arithmetic in a prime field."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

import flint

SECRET_BYTES = 16
_PRIME = 2**128 - 159
_FIELD = flint.fmpz_mod_ctx(_PRIME)


def new_secret() -> bytes:
    """Returns a uniform element of the field, from the operating system."""
    return _to_bytes(secrets.randbelow(_PRIME))


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Returns shares 0 to `count - 1`. Any `threshold` give the secret, and fewer say nothing."""
    coefficients = [_to_int(secret), *(secrets.randbelow(_PRIME) for _ in range(threshold - 1))]
    values = _powers(count, threshold) * flint.fmpz_mod_mat(threshold, 1, coefficients, _FIELD)
    return [_to_bytes(int(value)) for value in values.entries()]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Returns the secret, given at least the threshold of its shares by their numbers."""
    # Lagrange's formula at zero. With V = prod(x - x_i), share i weighs -V(0) / (x_i V'(x_i)).
    vanishing = flint.fmpz_poly([1])
    for number in shares:
        vanishing *= flint.fmpz_poly([-number - 1, 1])
    slope = vanishing.derivative()
    total = _FIELD(0)
    for number, share in shares.items():
        total += _FIELD(_to_int(share)) / _FIELD((number + 1) * slope(number + 1))
    return _to_bytes(int(total * _FIELD(-vanishing(0))))


@functools.lru_cache(maxsize=4)
def _powers(count: int, threshold: int) -> Any:
    """Share i is the polynomial's value at i + 1, since the secret is its value at zero."""
    rows = [[pow(x, power, _PRIME) for power in range(threshold)] for x in range(1, count + 1)]
    return flint.fmpz_mod_mat(rows, _FIELD)


def _to_int(element: bytes) -> int:
    return int.from_bytes(element, "little")


def _to_bytes(element: int) -> bytes:
    return element.to_bytes(SECRET_BYTES, "little")
