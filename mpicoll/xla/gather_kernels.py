"""The ways to copy windows out of an operand, each for the cases that it is fastest on.

A kernel serves one geometry, operand layout and index dtype. `bind` specialises it for one shape of
indices. What it returns is a closure because that is the cheapest callable in Python.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from ..arrays import Array, DType, Shape
from ..buffers import empty
from .addressing import BLOCK_OFFSETS, Addressing, Spread, blocks
from .geometry import Geometry
from .layout import BLOCK_BYTES, Layout, raw
from .repeats import remembering

# Takes the operand, the indices, and None or an `out` that is like a new result in every way.
Run = Callable[[Array, Array, Array | None], Array]

_HUGE_WINDOW_BYTES = 1 << 17
_FEW_POINTS = 512
_MOST_UNITS = 64
_CACHED_BYTES = 1 << 23
_INLINED_SIZES = (1, 2, 4, 8, 16, 32)  # `take` copies items of these sizes without a call
# For offsets known to be in range. It is `take`'s fastest mode, and "raise" would buffer `out`.
UNCHECKED: Final = "wrap"


def filling(fill: Callable[[Array, Array, Array], Array], shape: Shape) -> Run:
    """Make a `Run` of a function that always needs an `out`."""
    return lambda operand, indices, out: fill(
        operand, indices, empty(shape, operand.dtype) if out is None else out
    )


class RowKernel:
    """Gathers with `take` from an aligned C-contiguous operand, seen as [outer, rows, inner].

    Each window is one row, whole on the outer and inner axes. That covers elements, points, rows,
    columns and their batched forms.
    """

    @staticmethod
    def row_axes(geometry: Geometry) -> range | None:
        """The operand axes that merge into the rows, or None if the geometry has another form."""
        shape, sizes = geometry.operand_shape, geometry.slice_sizes
        partial = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
        if not partial:
            return None
        axes = range(partial[0], partial[-1] + 1)
        for kept, (axis, dim) in enumerate(
            zip(geometry.window_axes, geometry.offset_dims, strict=True)
        ):
            batch_axes_before = 0 if axis < axes.start else len(geometry.batch_axes)
            if sizes[axis] > 1 and (axis in axes or dim != kept + batch_axes_before):
                return None
        return axes

    def __init__(self, geometry: Geometry, index_dtype: DType, axes: range) -> None:
        shape = geometry.operand_shape
        self._outer, self._inner = shape[: axes.start], shape[axes.stop :]
        self._merges_axes = len(axes) > 1
        steps = [math.prod(shape[axis + 1 : axes.stop]) for axis in range(len(shape))]
        self._addressing = Addressing(geometry, index_dtype, steps)
        # With one index for one axis, `take` does the clamping and no offsets are needed.
        self._indices_are_rows = (
            not self._merges_axes
            and geometry.start_index_map == (axes.start,)
            and np.can_cast(index_dtype, np.intp)
        )
        self._needs_no_cast = self._indices_are_rows and index_dtype == np.intp
        # Picks the one component, or a tuple of several.
        self._components = operator.itemgetter(
            *map(self._addressing.component, range(len(geometry.start_index_map) or 1))
        )
        self._indices_are_points = (
            self._merges_axes
            and geometry.start_index_map == tuple(range(axes.stop))
            and not self._outer
            and np.can_cast(index_dtype, np.intp)
        )

    def bind(self, indices_shape: Shape, shape: Shape) -> Run:
        batch = self._addressing.batch_shape(indices_shape)
        if self._indices_are_rows and batch:
            rows_of: Callable[[Array], Array] = self._components
        else:
            rows_of = remembering(self._addressing.bind(indices_shape), indices_shape)
        axis: int | None = len(self._outer)
        mode = "clip" if self._indices_are_rows else UNCHECKED
        table_shape = (*self._outer, -1, *self._inner) if self._merges_axes else None
        if table_shape == (-1,):
            axis = table_shape = None  # `take` flattens for less than a reshape costs
        taken_shape = self._outer + (batch or (1,)) + self._inner
        reshapes = taken_shape != shape

        def at_once(operand: Array, indices: Array, out: Array | None) -> Array:
            table: Any = operand.reshape(table_shape) if table_shape else operand
            if reshapes and out is not None:
                out = out.reshape(taken_shape)
            result: Array = table.take(rows_of(indices), axis, out, mode)
            return result.reshape(shape) if reshapes else result

        # Without a batch, indexing would give a view.
        if self._indices_are_points and batch and math.prod(batch) <= _FEW_POINTS and not reshapes:
            return self._by_indexing(at_once, len(batch) == 1)
        if math.prod(batch) <= BLOCK_OFFSETS:
            return at_once
        in_blocks = filling(self._fill, shape)
        if not self._needs_no_cast:
            return in_blocks
        # `take` copies indices that are not contiguous, aligned and writable.
        return lambda operand, indices, out: (at_once if indices.flags.carray else in_blocks)(
            operand, indices, out
        )

    def _by_indexing(self, clamping: Run, is_flat: bool) -> Run:
        """One NumPy call that also checks the upper bounds, for indices that need no clamping."""
        components = self._components

        def run(operand: Array, indices: Array, out: Array | None) -> Array:
            # The result would be laid out like the indices, and a negative one would wrap around.
            if (is_flat or indices.flags.c_contiguous) and indices.item(indices.argmin()) >= 0:
                try:
                    result: Array = operand[components(indices)]
                except IndexError:
                    return clamping(operand, indices, out)
                if out is None:
                    return result
                out[...] = result
                return out
            return clamping(operand, indices, out)

        return run

    def _fill(self, operand: Array, indices: Array, out: Array) -> Array:
        three_axes = math.prod(self._outer), -1, math.prod(self._inner)
        tables, targets = operand.reshape(three_axes), out.reshape(three_axes)
        vectors = self._addressing.vectors(indices)
        # Out of the caches, the leaner loop keeps more loads in flight, which repays a pass.
        clamp = not self._indices_are_rows or operand.nbytes > _CACHED_BYTES
        for block, span in blocks(vectors.shape[:-1], BLOCK_OFFSETS // 2):
            rows = self._addressing.starts(vectors[block], block, clamp=clamp)
            for table, target in zip(tables, targets, strict=True):
                table.take(rows, 0, target[span], UNCHECKED if clamp else "clip")
        return out


class WindowKernel:
    """Gathers any windows from an operand of any layout. Subclasses say how bytes are copied."""

    def __init__(self, geometry: Geometry, layout: Layout, index_dtype: DType) -> None:
        self._layout, self._batch_first = layout, geometry.batch_first
        self._is_batch_first = self._batch_first == tuple(sorted(self._batch_first))
        self._addressing = Addressing(geometry, index_dtype, layout.steps, layout.origin)

    @staticmethod
    def choose(geometry: Geometry, layout: Layout, index_dtype: DType) -> "WindowKernel":
        if layout.window_bytes >= _HUGE_WINDOW_BYTES:
            return _SliceKernel(geometry, layout, index_dtype)
        return (_UnitKernel if _units_are_faster(layout) else _RunKernel)(
            geometry, layout, index_dtype
        )

    def bind(self, indices_shape: Shape, shape: Shape) -> Run:
        return filling(self.fill, shape)

    def fill(self, operand: Array, indices: Array, out: Array) -> Array:
        """Store the result in an `out` of any layout and byte order."""
        vectors, target = self._addressing.vectors(indices), out.transpose(self._batch_first)
        memory = self._layout.memory(operand)
        for block, _ in blocks(vectors.shape[:-1], BLOCK_OFFSETS // 2):
            starts = self._addressing.starts(vectors[block], block)
            self._copy(memory, operand.dtype, starts, vectors[block].shape[:-1], target[block])
        return out

    def _copy(self, memory: Array, dtype: DType, starts: Array, batch: Shape, out: Array) -> None:
        """Copy the windows at `starts` to `out`, whose leading axes have the shape `batch`."""
        raise NotImplementedError


class _UnitKernel(WindowKernel):
    """For small windows: one `take`, with an offset for every unit of every window."""

    def __init__(self, geometry: Geometry, layout: Layout, index_dtype: DType) -> None:
        super().__init__(geometry, layout, index_dtype)
        self._spread, self._unit = Spread(layout.part_offsets(layout.unit)), raw(layout.unit)

    def bind(self, indices_shape: Shape, shape: Shape) -> Run:
        count = math.prod(self._addressing.batch_shape(indices_shape)) * self._spread.count
        if count > BLOCK_OFFSETS or not self._is_batch_first:
            return super().bind(indices_shape, shape)
        layout, unit, spread = self._layout, self._unit, self._spread
        starts_of = self._addressing.bind(indices_shape)
        offsets_of = remembering(lambda indices: spread(starts_of(indices)), indices_shape)

        def run(operand: Array, indices: Array, out: Array | None) -> Array:
            if out is None:
                out = np.empty(shape, operand.dtype)
            units = layout.items(layout.memory(operand), unit)
            units.take(offsets_of(indices), 0, np.ndarray(count, unit, out), UNCHECKED)
            return out

        return run

    def _copy(self, memory: Array, dtype: DType, starts: Array, batch: Shape, out: Array) -> None:
        units = self._layout.items(memory, self._unit)
        direct = out.flags.c_contiguous and out.dtype == dtype
        for block, span in blocks(batch, BLOCK_OFFSETS // 2 // self._spread.count):
            offsets, part = self._spread(starts[span]), out[block]
            if direct:
                units.take(offsets, 0, np.ndarray(len(offsets), self._unit, part), UNCHECKED)
            else:
                part[...] = np.ndarray(part.shape, dtype, units.take(offsets, 0, None, UNCHECKED))


class _RunKernel(WindowKernel):
    """For larger windows: index a view whose items are whole runs, and overlap.

    `take` would first copy such a view, and indexing has no `out`, so only a new result can be
    made without passing through a temporary.
    """

    def __init__(self, geometry: Geometry, layout: Layout, index_dtype: DType) -> None:
        super().__init__(geometry, layout, index_dtype)
        self._run = raw(layout.run)
        # Indexing lays a grid out by its strides, which must then be those of C order.
        strides = list(layout.grid_strides)
        self._keeps_order = self._is_batch_first and strides == sorted(
            strides, key=abs, reverse=True
        )

    def bind(self, indices_shape: Shape, shape: Shape) -> Run:
        batch = self._addressing.batch_shape(indices_shape)
        # Four blocks of offsets are a small price for not copying a large result twice.
        if math.prod(batch) > 4 * BLOCK_OFFSETS or not self._keeps_order:
            return super().bind(indices_shape, shape)
        layout, item = self._layout, self._run
        starts_of = remembering(self._addressing.bind(indices_shape), indices_shape)

        def run(operand: Array, indices: Array, out: Array | None) -> Array:
            memory, starts = layout.memory(operand), starts_of(indices).ravel()
            if out is None:
                return np.ndarray(
                    shape, operand.dtype, layout.windows(memory, item)[starts].ravel()
                )
            self._copy(memory, operand.dtype, starts, batch, out)
            return out

        return run

    def _copy(self, memory: Array, dtype: DType, starts: Array, batch: Shape, out: Array) -> None:
        windows = self._layout.windows(memory, self._run)
        step = BLOCK_BYTES // self._layout.window_bytes
        if out.flags.c_contiguous and out.dtype == dtype:
            target = np.ndarray((len(starts), *self._layout.grid_shape), self._run, out)
            for first in range(0, len(starts), step):
                target[first : first + step] = windows[starts[first : first + step]]
            return
        for block, span in blocks(batch, step):
            part = out[block]
            part[...] = np.ndarray(part.shape, dtype, windows[starts[span]].ravel())


class _SliceKernel(WindowKernel):
    """For huge windows, each a block of work by itself: copy them with no temporary."""

    def _copy(self, memory: Array, dtype: DType, starts: Array, batch: Shape, out: Array) -> None:
        for position, start in zip(np.ndindex(batch), starts.tolist(), strict=True):
            out[(*position, ...)] = self._layout.window(memory, dtype, start)


def _units_are_faster(layout: Layout) -> bool:
    """Compare the two kernels by their measured costs for one window, in nanoseconds."""
    units, grid = layout.window_bytes // layout.unit, layout.grid_shape
    by_units = units * (1.6 if layout.unit in _INLINED_SIZES else 3.6)
    if grid:
        by_runs = (10 if len(grid) == 1 else 30) + 3 * math.prod(grid)
    else:  # indexing copies an aligned pair of doubles without a call
        by_runs = 2 if (layout.run, layout.unit) == (16, 8) else 5
    return units <= _MOST_UNITS and by_units < by_runs
