"""Results whose length is known only once the members have told each other their own.

They tell in one round. It also carries what length each would like for its result, so that nobody
need ask whether it fits, and within a node it carries small inputs too.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Pattern, Shape, check_out, is_plain
from ..buffers import own
from ..errors import InvalidArgumentError
from ..runtime.plan import Plan
from ..transport.steps import Steps
from .arguments import check_shape

ANY_LENGTH, _ASK_ME = -1, -2


class Ragged(NamedTuple):
    array: Array | None
    counts: Sequence[int]  # the rows that came from each member


def counted(result: Ragged | Array | None, size: int) -> tuple[Array | None, Array | None]:
    """Any joined result with its counts. A member that gets no array knows only ragged counts."""
    if isinstance(result, Ragged):
        return result.array, np.array(result.counts, np.int64)
    return result, None if result is None else np.full(size, len(result) // size)


def byte_bounds(plan: Plan, counts: Sequence[int]) -> list[int]:
    return [rows * plan.family.row_bytes for rows in accumulate(counts, initial=0)]


def wish(plan: Plan, out: object, expected: Pattern) -> int:
    """The length that this member's result must have, if that is all that is left to check."""
    if expected is not None:
        return _ASK_ME
    if out is None:
        return ANY_LENGTH
    rows = len(out) if type(out) is np.ndarray and out.ndim else 0
    return rows if is_plain(out, (rows, *plan.shape[1:]), plan.dtype) else _ASK_ME


def rider(plan: Plan, x: Array) -> bytes:
    """The input's bytes, if they can go with the lengths."""
    fits = x.nbytes <= plan.link.pool_bytes(plan.hint)
    return x.astype(plan.dtype, copy=False).tobytes() if fits else b""


def join(plan: Plan, parts: list[memoryview], shape: Shape, out: Array | None) -> Array:
    whole: Array = np.ndarray(shape, own(plan.dtype), b"".join(parts))
    if out is None:
        return whole.copy()
    out[...] = whole
    return out


def count_rows(
    plan: Plan, x: Array, out: object, expected: Pattern
) -> Steps[tuple[list[int], Shape, list[memoryview] | None]]:
    """Every member's number of rows, the shape of them all joined, and the rows if they rode."""
    mine = len(x) if x.ndim else 1, wish(plan, out, expected)
    numbers, slots = yield from plan.link.pool(mine, rider(plan, x))
    counts, row = numbers[::2], plan.family.row_bytes
    shape = (sum(counts), *plan.shape[1:])
    if not {ANY_LENGTH, shape[0]}.issuperset(numbers[1::2]):
        yield from confirm_shape(plan, shape, out, expected)
    elif max(counts) * row <= plan.link.pool_bytes(plan.hint):
        return counts, shape, [slot[: rows * row] for slot, rows in zip(slots, counts, strict=True)]
    return counts, shape, None


def confirm_shape(plan: Plan, shape: Shape, out: object, expected: Pattern) -> Steps[None]:
    """Raise on all members if the result does not suit one of them."""
    problem = None
    try:
        check_shape(expected, shape, plan.dtype)
        if out is not None:
            check_out(out, shape, plan.dtype)
    except InvalidArgumentError as error:
        problem = error
    return plan.link.confirm(plan.terms.op, problem)
