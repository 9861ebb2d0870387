"""Turn index vectors into the flat offsets of their windows, a block at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from ..arrays import Array, DType, Shape, as_array, native
from ..errors import InvalidArgumentError
from .geometry import Geometry, size_picker
from .rules import Dialect

BLOCK_OFFSETS = 1 << 16  # the most that are computed at once
_TILE_OFFSETS = 1 << 13
_FEW_VECTORS = 512  # up to here the number of NumPy calls matters more than their loops
_MOST_LOOKED_UP, _LONGEST_TABLE = 4096, 1 << 13

Block = tuple[slice | EllipsisType, ...]
WHOLE: Block = (...,)


def as_indices(value: object, dialect: Dialect) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "iu":
        return value
    name = f"{dialect.op}: {dialect.name('start_indices')}"
    indices = as_array(value, name)
    if indices.dtype.kind in "iu":
        return indices
    if not indices.size and isinstance(value, Sequence):  # NumPy reads [] as floats
        return indices.astype(np.intp)
    raise InvalidArgumentError(f"{name} has dtype {indices.dtype}, but must hold integers")


def blocks(shape: Shape, limit: int) -> Iterator[tuple[Block, slice]]:
    """Cut `shape`, in C order, into blocks of at most `limit` positions.

    Yields each block as an index that keeps every axis, and as a range of flat positions.
    """
    axis, inner = len(shape) - 1, 1
    while axis >= 0 and inner * shape[axis] <= limit:
        inner *= shape[axis]
        axis -= 1
    if axis < 0 or 0 in shape:
        yield WHOLE, slice(0, math.prod(shape))
        return
    step, done = limit // inner, 0
    for outer in itertools.product(*map(range, shape[:axis])):
        prefix = [slice(i, i + 1) for i in outer]
        for start in range(0, shape[axis], step):
            stop = min(start + step, shape[axis])
            count = (stop - start) * inner
            yield (*prefix, slice(start, stop)), slice(done, done + count)
            done += count


class IndexVectors:
    """Reads the index vectors of a geometry and finds those whose window does not fit."""

    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        self.geometry = geometry
        axis, rank = geometry.index_vector_dim, geometry.indices_rank
        self.batch_shape = size_picker(geometry.batch_axes)
        self._implicit = axis == rank
        self._vector_last = (*geometry.batch_axes, axis) if axis < rank - 1 else None
        # A bound beyond the dtype's range can neither be reached nor be stored in it.
        largest = np.iinfo(dtype).max
        self._limits = [min(last, largest) for last in geometry.last_starts]
        self._least_limit = min(self._limits, default=0)
        self._unsigned = np.dtype(dtype.str.replace("i", "u"))

    def vectors(self, indices: Array) -> Array:
        """View the indices with the batch axes first and the components last."""
        if self._implicit:
            return indices[..., None]
        return indices.transpose(self._vector_last) if self._vector_last else indices

    def component(self, at: int) -> Any:
        """The index that picks one component of every vector."""
        return ... if self._implicit else (*[slice(None)] * self.geometry.index_vector_dim, at)

    def strays(self, vectors: Array) -> Array | None:
        """A flat mask of the vectors that are out of range, or None if none is."""
        if not vectors.size:
            return None
        # Read as unsigned, a negative index is too large, so one comparison tests both ends.
        unsigned = vectors.view(self._unsigned)
        if unsigned.item(unsigned.argmax()) <= self._least_limit:
            return None
        unsigned = unsigned.reshape(-1, len(self._limits))
        mask = unsigned[:, 0] > self._limits[0]
        for component, limit in enumerate(self._limits[1:], 1):
            mask |= unsigned[:, component] > limit
        return mask if mask[mask.argmax()] else None

    def refuse_strays(self, indices: Array, dialect: Dialect) -> None:
        vectors, geometry = self.vectors(indices), self.geometry
        for block, span in blocks(vectors.shape[:-1], BLOCK_OFFSETS):
            mask = self.strays(vectors[block])
            if mask is not None:
                position = np.unravel_index(span.start + mask.argmax(), vectors.shape[:-1])
                raise InvalidArgumentError(
                    f"{dialect.op}: {dialect.name('start_indices')} holds "
                    f"{vectors[position].tolist()} at batch position {list(map(int, position))}, "
                    f"but a window of {list(geometry.slice_sizes)} in an operand of "
                    f"{list(geometry.operand_shape)} must start between 0 and "
                    f"{list(geometry.last_starts)} on axes {list(geometry.start_index_map)}; "
                    'correct the index, or pass mode="clip"'
                )


class Addressing(IndexVectors):
    """Computes where windows start, given the offset of one step along each operand axis."""

    def __init__(
        self, geometry: Geometry, dtype: DType, steps: Sequence[int], origin: int = 0
    ) -> None:
        super().__init__(geometry, dtype)
        self._origin = origin
        dtype, moving = native(dtype), geometry.moving_axes
        steps = [step if axis in moving else 0 for axis, step in enumerate(steps)]
        reach = sum(abs(s) * n for s, n in zip(steps, geometry.operand_shape, strict=True))
        # 32-bit arithmetic is twice as wide in SIMD, and AVX2 has no 64-bit product at all.
        self._sum_dtype = np.dtype(np.int32 if dtype.itemsize <= 4 and reach < 2**31 else np.intp)
        self._zero = np.zeros((), dtype)
        self._terms = [
            (component, np.array(limit, dtype), np.array(steps[axis], self._sum_dtype))
            for component, (axis, limit) in enumerate(
                zip(geometry.start_index_map, self._limits, strict=True)
            )
            if steps[axis]
        ]
        self._tiled_limits = np.array([self._limits], dtype).repeat(_FEW_VECTORS, axis=0)
        self._steps = np.array([steps[axis] for axis in geometry.start_index_map], np.intp)
        self._dot_is_exact = np.can_cast(dtype, np.intp)  # with uint64, it gives floats
        self._batching = [
            (geometry.batch_axes.index(indices_axis), steps[axis])
            for axis, indices_axis in zip(
                geometry.operand_batching_dims, geometry.start_indices_batching_dims, strict=True
            )
            if steps[axis]
        ]
        self._indices_are_offsets = self._steps.tolist() == [1] and not (origin or self._batching)

    def bind(self, indices_shape: Shape) -> Callable[[Array], Array]:
        """A function from indices of this shape to all their `starts`, in the batch's shape."""
        batch = self.batch_shape(indices_shape)
        count, largest = math.prod(batch), max(self._limits, default=0)
        most = _MOST_LOOKED_UP if largest < _LONGEST_TABLE else _FEW_VECTORS
        if count > most or not batch or not self._terms or not self._dot_is_exact:
            return lambda indices: self.starts(self.vectors(indices)).reshape(batch or 1)
        base = None
        if self._origin or self._batching:
            base = self.starts(np.zeros((*batch, len(self._limits)), np.intp)).reshape(batch)
        return self._by_tables(base) if largest < _LONGEST_TABLE else self._by_dot(batch, base)

    @functools.cached_property
    def _tables(self) -> list[tuple[Any, Callable[..., Array]]]:
        """Where each component is, and a `take` that clamps and scales it in one call."""
        return [
            (self.component(at), np.multiply(np.arange(limit.item() + 1), step.item()).take)
            for at, limit, step in self._terms
        ]

    def _by_tables(self, base: Array | None) -> Callable[[Array], Array]:
        (first, look_up_first), *others = self._tables

        def starts_of(indices: Array) -> Array:
            starts = look_up_first(indices[first], 0, None, "clip")
            for component, look_up in others:
                starts += look_up(indices[component], 0, None, "clip")
            if base is not None:
                starts += base
            return starts

        return starts_of

    def _by_dot(self, batch: Shape, base: Array | None) -> Callable[[Array], Array]:
        limits = self._tiled_limits[: math.prod(batch)].reshape(*batch, -1)
        are_vectors = not (self._implicit or self._vector_last)
        zero, steps = self._zero, self._steps
        minimum, maximum = np.minimum, np.maximum

        def starts_of(indices: Array) -> Array:
            vectors = indices if are_vectors else self.vectors(indices)
            starts: Array = minimum(maximum(vectors, zero), limits).dot(steps)
            return starts if base is None else starts + base

        return starts_of

    def starts(self, vectors: Array, block: Block = WHOLE, *, clamp: bool = True) -> Array:
        """The flat offsets of the windows at `vectors`, which is the part `block` of the batch.

        Without `clamp`, those of strays are meaningless, and the result may be a view of `vectors`.
        """
        if not self._terms:
            starts = np.zeros(math.prod(vectors.shape[:-1]), np.intp)
        elif not clamp and self._indices_are_offsets:
            return vectors.astype(np.intp, "C", copy=False).ravel()
        elif not clamp and self._dot_is_exact and vectors.size <= _FEW_VECTORS:
            starts = vectors.reshape(-1, len(self._steps)).dot(self._steps)
        else:
            starts = self._sum_by_component(vectors, clamp)
        if self._origin:
            starts += self._origin
        for axis, step in self._batching:
            part = block[axis] if axis < len(block) else None
            first = part.start * step if isinstance(part, slice) else 0
            offsets = np.arange(first, first + vectors.shape[axis] * step, step)
            inner = math.prod(vectors.shape[axis + 1 : -1])
            rows = starts.reshape(-1, len(offsets) * inner)
            rows += offsets.repeat(inner) if inner > 1 else offsets
        return starts

    def _sum_by_component(self, vectors: Array, clamp: bool) -> Array:
        total = None
        if vectors.ndim == 1:  # NumPy would turn the terms into scalars
            vectors = vectors[None]
        for component, limit, step in self._terms:
            # Clamping comes before the cast, which would wrap a huge uint64 around.
            term = vectors[..., component]
            term = term.clip(self._zero, limit) if clamp else term
            term = term.astype(self._sum_dtype, "C", copy=not clamp)
            if step.item() != 1:
                term *= step
            total = term if total is None else np.add(total, term, out=total)
        return np.asarray(total, np.intp).ravel()


class Spread:
    """Expands each window's offset into the offsets of its parts, window by window."""

    def __init__(self, parts: Array) -> None:
        self.count = len(parts)
        self._tile = np.tile(parts, _TILE_OFFSETS // self.count + 1) if self.count > 1 else parts

    def __call__(self, starts: Array) -> Array:
        if self.count == 1:
            return starts.ravel()
        # A broadcast sum would restart NumPy's inner loop at each window, at thrice the cost.
        offsets, tile = starts.repeat(self.count), self._tile
        for first in range(0, len(offsets), len(tile)):
            piece = offsets[first : first + len(tile)]
            piece += tile[: len(piece)]
        return offsets
