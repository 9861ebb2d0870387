"""`xla_gather`: read the arguments, find the cached plan for them, and run its kernel."""

import functools
import math
from typing import Any, Final

import numpy as np

from ..arrays import Array, Shape, as_array, as_option, check_out, is_plain
from ..buffers import may_overlap
from ..caches import keep
from ..proto import GatherDimensionNumbers
from .addressing import IndexVectors, as_indices
from .gather_kernels import RowKernel, Run, WindowKernel, filling
from .geometry import size_picker
from .layout import Layout
from .rules import GATHER, gather_geometry, read_slice_sizes, serialized

MAX_PLANS = 128
_FRESH_PAGES_BYTES = 32 << 20  # malloc maps such a result anew each time, so we recycle it
_FEW_BYTES = 8 << 10  # copying these costs less than looking for overlaps
_NDARRAY: Final = np.ndarray  # saves a look-up in the module at each use

_Key = tuple[object, ...]
_Call = tuple[Run, Shape, "_Plan"]
_plans: dict[_Key, "_Plan"] = {}
_calls: dict[_Key, _Call] = {}


def xla_gather(
    operand: object,
    start_indices: object,
    slice_sizes: Any,
    dimension_numbers: Any,
    *,
    out: Array | None = None,
    mode: str = "clip",
) -> Array:
    """Cut a window out of `operand` at each index vector, as XLA's Gather does.

    The call is local and needs no MPI.

    Args:
        operand: The array to read, of any dtype and layout.
        start_indices: Integers of any width, with index vectors along `index_vector_dim`.
        slice_sizes: The window's size on each operand axis.
        dimension_numbers: A `GatherDimensionNumbers` message, or its bytes.
        out: Where to store the result. It may be strided and may overlap the inputs.
        mode: "clip" moves a window that does not fit to the nearest place where it does, so a
            negative index means 0. "raise" refuses it.

    Returns:
        `out`, or else a new C-contiguous array of the operand's dtype.

    Raises:
        InvalidArgumentError: An argument breaks a rule, which the message names. Nothing has been
            written to `out`.
    """
    # A repeated call runs little more than this function, so the usual types skip the helpers.
    if type(operand) is not _NDARRAY:
        operand = as_array(operand, "xla_gather: operand")
    indices = (
        start_indices if type(start_indices) is _NDARRAY else as_indices(start_indices, GATHER)
    )
    if type(dimension_numbers) is GatherDimensionNumbers:
        numbers = dimension_numbers.SerializeToString()
    elif type(numbers := dimension_numbers) is not bytes:
        numbers = serialized(GATHER, dimension_numbers)
    try:
        sizes = tuple(slice_sizes)
        math.gcd(*sizes)  # the quickest test that all are integers; as a key, 2.0 passes for 2
    except TypeError:
        sizes = read_slice_sizes(slice_sizes)

    key = (
        indices.shape,
        indices.dtype,
        operand.shape,
        operand.dtype,
        operand.strides,
        operand.flags.aligned,
        sizes,
        numbers,
    )
    run, shape, plan = _calls.get(key) or _bind(key, operand, indices, sizes, numbers)
    if mode != "clip" and as_option(mode, "xla_gather: mode", ("clip", "raise")) == "raise":
        plan.index_vectors.refuse_strays(indices, GATHER)
    if out is None:
        return run(operand, indices, None)

    plain = is_plain(out, shape, operand.dtype)
    if plain and out.nbytes <= _FEW_BYTES:
        out[...] = run(operand, indices, None)
        return out
    target = out if plain else check_out(out, shape, operand.dtype, "xla_gather: out")
    # Windows move as bytes, and the gaps of a structured `out` may be another view's fields.
    if target.dtype.names or may_overlap(target, operand) or may_overlap(target, indices):
        target[...] = run(operand, indices, None)
    elif plain:
        run(operand, indices, target)
    else:
        plan.fill(operand, indices, target)
    return out


def _bind(key: _Key, operand: Array, indices: Array, sizes: Shape, numbers: bytes) -> _Call:
    """Prepare for a new shape of indices, which is quick if only the batch's length is new."""
    plan_key = (indices.ndim, *key[1:])
    plan = _plans.get(plan_key)
    if plan is None or not plan.accepts(indices.shape):
        plan = keep(_plans, plan_key, _Plan(operand, indices, sizes, numbers), MAX_PLANS)
    return keep(_calls, key, plan.bind(indices.shape), MAX_PLANS)


class _Plan:
    """What is worked out once for all gathers that differ only in data and in batch length."""

    def __init__(self, operand: Array, indices: Array, sizes: Shape, numbers: bytes) -> None:
        as_array(operand, "xla_gather: operand")
        as_indices(indices, GATHER)
        geometry = self._geometry = gather_geometry(operand.shape, indices.shape, sizes, numbers)
        self._result_shape = geometry.result_shaper()
        # The rules look at no other sizes of the indices than these.
        fixed_axes = (*geometry.start_indices_batching_dims, geometry.index_vector_dim)
        self._pick_fixed = size_picker([axis for axis in fixed_axes if axis < indices.ndim])
        self._fixed_sizes = self._pick_fixed(indices.shape)

        self._index_dtype, self._strides, self._dtype = (
            indices.dtype,
            operand.strides,
            operand.dtype,
        )
        self._window_is_empty = 0 in sizes or not operand.itemsize
        self._rows = None
        if operand.flags.c_contiguous and operand.flags.aligned:
            axes = RowKernel.row_axes(geometry)
            self._rows = RowKernel(geometry, indices.dtype, axes) if axes else None

    @functools.cached_property
    def index_vectors(self) -> IndexVectors:
        return IndexVectors(self._geometry, self._index_dtype)

    @functools.cached_property
    def _windows(self) -> WindowKernel:
        layout = Layout(self._geometry, self._strides, self._dtype.itemsize)
        return WindowKernel.choose(self._geometry, layout, self._index_dtype)

    def accepts(self, indices_shape: Shape) -> bool:
        return self._pick_fixed(indices_shape) == self._fixed_sizes

    def bind(self, indices_shape: Shape) -> _Call:
        shape = self._result_shape(indices_shape)
        if self._window_is_empty or 0 in shape:
            return filling(self.fill, shape), shape, self
        run = (self._rows or self._windows).bind(indices_shape, shape)
        if math.prod(shape) * self._dtype.itemsize >= _FRESH_PAGES_BYTES:
            run = filling(run, shape)
        return run, shape, self

    def fill(self, operand: Array, indices: Array, out: Array) -> Array:
        """Store the result in an `out` of any layout and byte order."""
        if self._window_is_empty or not out.size:
            # A size of 0 on a collapsed axis leaves a result with nothing to read. XLA gives zeros.
            out[...] = np.zeros((), out.dtype)
            return out
        return self._windows.fill(operand, indices, out)
