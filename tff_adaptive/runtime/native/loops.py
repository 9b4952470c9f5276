"""Writes the C of a kernel that gives variables new values, one pass for each connected group."""

import hashlib
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

TYPES = {tf.float32: "float", tf.float64: "double", tf.int32: "int32_t", tf.int64: "int64_t"}


class Update(NamedTuple):
    """The source of a kernel that takes the function's arguments."""

    name: str
    source: str


class Value(NamedTuple):
    """A formula in C over `parts`, or else what argument number `argument` held at the start."""

    dtype: tf.DType
    shape: tuple[int, ...]
    formula: str = ""
    parts: tuple[int, ...] = ()
    argument: int | None = None


def write(values: list[Value], changed: dict[int, int]) -> Update:
    """`changed` has, for an argument's position, the position in `values` of its new value."""
    loops, lines = _code(values, changed)
    body = "".join(f"  {line}\n" for line in lines)
    name = "tff_adaptive_update_" + hashlib.sha256((loops + body).encode()).hexdigest()
    head = '#include <math.h>\n#include "kernel.h"\n'
    return Update(name, f"{head}{loops}\nvoid {name}(Call *call) {{\n{body}}}\n")


def _code(values: list[Value], changed: dict[int, int]) -> tuple[str, list[str]]:
    """Returns the loops' functions, and the kernel's lines: scalars, loops, and scalars' stores."""
    lines = []
    for number, value in enumerate(values):
        kind, formula = TYPES[value.dtype], value.formula.format(*(f"v{p}" for p in value.parts))
        if value.argument is not None:
            given = f"call->inputs[{value.argument}]"
            size = math.prod(value.shape)
            lines.append(f'require(call, {given}.size == {size}, "A variable has changed size.");')
            lines.append(f"{kind} *a{value.argument} = {given}.data;")
            formula = f"*a{value.argument}"
        if not value.shape:
            lines.append(f"{kind} v{number} = {formula};")
    loops: dict[str, str] = {}
    for members, stores in _groups(values, changed):
        text, passed = _loop(values, members, stores)
        name = loops.setdefault(text, f"loop{len(loops)}")
        lines.append(
            f"{name}({math.prod(values[max(stores.values())].shape)}, {', '.join(passed)});"
        )
    lines += [
        f"*a{argument} = v{new};" for argument, new in changed.items() if not values[new].shape
    ]
    return "".join(text.replace("LOOP", name) for text, name in loops.items()), lines


def _groups(
    values: list[Value], changed: dict[int, int]
) -> Iterator[tuple[list[int], dict[int, int]]]:
    """Yields the values and the stores of each loop. No two loops touch the same array."""
    starts = {value.argument: number for number, value in enumerate(values)}
    groups: list[tuple[set[int], dict[int, int]]] = []
    for argument, new in changed.items():
        if not values[new].shape:
            continue
        members, stores, pending = set(), {argument: new}, [new, starts[argument]]
        while pending:
            if values[number := pending.pop()].shape and number not in members:
                members.add(number)
                pending += values[number].parts
        for other in [group for group in groups if group[0] & members]:
            groups.remove(other)
            members, stores = members | other[0], other[1] | stores
        groups.append((members, stores))
    for members, stores in groups:
        yield sorted(members), stores


def _loop(values: list[Value], members: list[int], stores: dict[int, int]) -> tuple[str, list[str]]:
    """Returns a loop's function and what it takes. Its names are local, so equal loops are one."""
    given: dict[str, tuple[str, str]] = {}

    def parameter(outside: str, kind: str) -> str:
        return given.setdefault(outside, (kind, f"p{len(given)}"))[1]

    def vector(number: int) -> str:
        if number in members:
            return f"x{members.index(number)}"
        return f"all({parameter(f'v{number}', 'float ')})"

    steps = []
    for number in members:
        value = values[number]
        formula = value.formula.format(*map(vector, value.parts))
        if value.argument is not None:
            formula = f"load({parameter(f'a{value.argument}', 'float *')} + i, count)"
        steps.append(f"Vector {vector(number)} = {formula};")
    for argument, new in stores.items():
        steps.append(f"store({parameter(f'a{argument}', 'float *')} + i, count, {vector(new)});")
    declared = ", ".join(kind + name for kind, name in given.values())
    passed = ", ".join(name for _, name in given.values())
    body = "\n  ".join(steps)
    text = f"""
INLINE void LOOP_step(Size i, Size count, {declared}) {{
  {body}
}}

AVX_512 static Size LOOP_512(Size size, {declared}) {{
  Size i = 0;
  for (; i + LANES_512 <= size; i += LANES_512) {{
  {_for_avx_512(body)}
  }}
  return i;
}}

static __attribute__((noinline)) void LOOP(Size size, {declared}) {{
  Size i = HAS_AVX_512 ? LOOP_512(size, {passed}) : 0;
  for (; i + LANES <= size; i += LANES) LOOP_step(i, LANES, {passed});
  if (i < size) LOOP_step(i, size - i, {passed});
}}
"""
    return text, list(given)


def _for_avx_512(steps: str) -> str:
    steps = re.sub(r"load\((\w+ \+ i), count\)", r"*at_512(\1)", steps)
    steps = re.sub(r"store\((\w+ \+ i), count, (.+)\);", r"*at_512(\1) = \2;", steps)
    return re.sub(r"\b(all|root|maximum|minimum)\(", r"\1_512(", steps).replace(
        "Vector", "Vector512"
    )
