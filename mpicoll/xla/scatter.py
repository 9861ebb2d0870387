"""`xla_scatter`: read the arguments, prepare the result, and run the cached kernel on it."""

import functools
from typing import Any

import numpy as np

from ..arrays import Array, DType, as_array, as_option, check_out, native
from ..buffers import may_overlap
from ..errors import InvalidArgumentError
from .addressing import IndexVectors, as_indices
from .rules import SCATTER, scatter_geometry, serialized
from .scatter_kernels import choose_kernel

COMBINERS: dict[str, np.ufunc | None] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "replace": None,
}

_cached_geometry = functools.lru_cache(maxsize=128)(scatter_geometry)
_cached_kernel = functools.lru_cache(maxsize=128)(choose_kernel)


def xla_scatter(
    operand: object,
    scatter_indices: object,
    updates: object,
    dimension_numbers: Any,
    op: str = "sum",
    *,
    out: Array | None = None,
    mode: str = "drop",
) -> Array:
    """Combine a window of `updates` into `operand` at each index vector, as XLA's Scatter does.

    The call is local and needs no MPI. Windows that meet are applied in C order of the batch, so
    sums are reproducible and under "replace" the last one wins.

    Args:
        operand: The array to start from. It changes only if it is `out` too.
        scatter_indices: Integers of any width, with index vectors along `index_vector_dim`.
        updates: The windows, laid out like a gather's result and of the operand's dtype. Python
            numbers and lists are converted to it.
        dimension_numbers: A `ScatterDimensionNumbers` message, or its bytes.
        op: "sum", "prod", "min", "max" or "replace".
        out: Where to store the result. It may be strided and may overlap the inputs;
            `out=operand` updates in place without a copy.
        mode: "drop" skips the whole of a window that does not fit, "clip" moves it to the nearest
            place where it does, and "raise" refuses it.

    Returns:
        `out`, or else a new C-contiguous array of the operand's shape and dtype.

    Raises:
        InvalidArgumentError: An argument breaks a rule, which the message names. Nothing has been
            written to `out`.
    """
    operand = as_array(operand, "xla_scatter: operand")
    indices = as_indices(scatter_indices, SCATTER)
    updates = _as_updates(updates, operand.dtype)
    op = as_option(op, "xla_scatter: op", COMBINERS)
    mode = as_option(mode, "xla_scatter: mode", ("drop", "clip", "raise"))
    numbers = serialized(SCATTER, dimension_numbers)
    geometry = _cached_geometry(operand.shape, indices.shape, updates.shape, numbers)
    combine = combining_ufunc(op, operand.dtype)
    if mode == "raise":
        IndexVectors(geometry, indices.dtype).refuse_strays(indices, SCATTER)

    if out is None:
        out = target = operand.copy()
    else:
        target = check_out(out, operand.shape, operand.dtype, "xla_scatter: out")
        if target.dtype.names:  # rows move as bytes, and its gaps may be another view's fields
            target[...] = xla_scatter(operand, indices, updates, numbers, op, mode=mode)
            return out
        if may_overlap(target, indices):
            indices = indices.copy()
        if may_overlap(target, updates):
            updates = updates.copy()
        if target is not operand:
            target[...] = operand
    if target.nbytes and updates.size:
        kernel = _cached_kernel(geometry, target.strides, target.dtype, indices.dtype, combine)
        with np.errstate(all="ignore"):  # as in XLA; a raised warning would leave half a result
            kernel.scatter(target, indices, updates, mode)
    return out


def _as_updates(value: object, dtype: DType) -> Array:
    updates = as_array(value, "xla_scatter: updates")
    if updates.dtype == dtype or native(updates.dtype) == native(dtype):
        return updates
    if not hasattr(value, "dtype") and literals_fit(updates, dtype):
        with np.errstate(over="ignore"):
            return updates.astype(dtype)
    raise SCATTER.broken(
        23, f"updates has dtype {updates.dtype}, but operand has {dtype}; convert one of them"
    )


def literals_fit(literals: Array, dtype: DType) -> bool:
    """Whether Python values, which have no width of their own, can stand for `dtype`."""
    if not literals.size:
        return True
    if dtype.kind in "iu" and literals.dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        return bounds.min <= int(literals.min()) and int(literals.max()) <= bounds.max
    return np.can_cast(literals.dtype, dtype, "safe" if dtype.kind in "SU" else "same_kind")


@functools.lru_cache(maxsize=128)
def combining_ufunc(op: str, dtype: DType, name: str = "xla_scatter: op") -> np.ufunc | None:
    combine = COMBINERS[op]
    if combine is None:
        return None
    nothing = np.empty(0, dtype)
    try:
        if combine(nothing, nothing).dtype == native(dtype):
            return combine
    except TypeError:
        pass
    raise InvalidArgumentError(
        f'{name}="{op}" is not defined for dtype {dtype}; "replace" takes any dtype'
    )
