"""Check the arguments of an index plan, and bring them into the form that its kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Array, Shape, as_array, as_option, check_out, describe
from ..buffers import may_overlap
from ..errors import InvalidArgumentError
from ..xla.scatter import COMBINERS, combining_ufunc, literals_fit
from .rows import Row


def read_indices(value: object) -> Array:
    indices = as_array(value, "indices")
    if indices.dtype.kind in "iu":
        return indices
    if not indices.size and isinstance(value, Sequence):  # NumPy reads [] as floats
        return indices.astype(np.intp)
    raise InvalidArgumentError(f"indices has dtype {indices.dtype}, but must hold integers")


def in_range(indices: Array, total: int, rank: int) -> Array:
    """The indices as flat rows from 0 up to `total`."""
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if low < -total or high >= total:
        index, at = (low, indices.argmin()) if low < -total else (high, indices.argmax())
        position = list(map(int, np.unravel_index(at, indices.shape)))
        raise InvalidArgumentError(
            f"index {index} at position {position} on rank {rank} is out of range for the "
            f"{total} rows of all shards; indices must be from {-total} to {total - 1}"
        )
    flat = indices.astype(np.intp, "C", copy=False).ravel()
    return np.where(flat < 0, flat + total, flat) if low < 0 else flat


def plain(array: Array) -> Array:
    """The array, or a copy, that is contiguous, aligned and in native byte order."""
    return np.require(array, Row.of(array).dtype, ("C", "A"))


def workable(shard: Array) -> Array:
    """As `plain`, to write rows in. The gaps of a structured shard may be another view's fields."""
    return plain(shard.copy() if shard.dtype.names else shard)


def _as_shard(x: object, local_rows: int) -> Array:
    shard = as_array(x, "x")
    if shard.shape[:1] != (local_rows,):
        raise InvalidArgumentError(
            f"x is {describe(shard.dtype, shard.shape)}, but must have the plan's "
            f"local_rows={local_rows} on axis 0; pass this member's shard"
        )
    return shard


def gather_arguments(
    local_rows: int, indices: Shape, x: object, out: object
) -> tuple[Array, Array | None]:
    """The shard in plain form, and `out` if the result can be made directly in it."""
    shard = _as_shard(x, local_rows)
    row = Row.of(shard)
    source = plain(shard)
    if out is None:
        return source, None
    target = check_out(out, indices + row.shape, row.dtype)
    direct = target.flags.carray and target.dtype == row.dtype and not row.dtype.names
    return source, target if direct and not may_overlap(target, source) else None


def scatter_arguments(
    local_rows: int, indices: Shape, updates: object, x: Any, op: object
) -> tuple[Array, Array, str]:
    """The updates in plain form and full shape, the shard as it is, and the op's name."""
    shard = _as_shard(x, local_rows)
    check_out(x, shard.shape, shard.dtype, "x")
    row, name = Row.of(shard), as_option(op, "op", COMBINERS)
    combining_ufunc(name, row.dtype, "op")  # refuses an op that the dtype lacks
    values, shape = as_array(updates, "updates"), indices + row.shape
    castable = np.can_cast(values.dtype, row.dtype, "same_kind")
    if not (castable if hasattr(updates, "dtype") else literals_fit(values, row.dtype)):
        raise InvalidArgumentError(
            f"updates of {values.dtype} do not fit x of {row.dtype}; convert one of them"
        )
    try:
        values = values if values.shape == shape else np.broadcast_to(values, shape)
    except ValueError:
        raise InvalidArgumentError(
            f"updates has shape {list(values.shape)}, but must broadcast to {list(shape)}, "
            "the shape of the indices and then of a row"
        ) from None
    with np.errstate(all="ignore"):
        return np.require(values, row.dtype, ("C", "A")), shard, name
