"""Where a window's bytes lie in an array of any strides, and flat views to reach them by offset."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..arrays import Array, DType, Shape
from .geometry import Geometry

# The most bytes of windows that pass through a temporary at once. It is no whole number of pages,
# as some CPUs copy slowly at certain offsets within a page, and then every block would.
BLOCK_BYTES = (1 << 19) - 1400


class Layout:
    """A window as equal contiguous runs of bytes, on a grid, in a non-empty array's memory.

    A window's offset is that of its lowest byte from the array's lowest byte, in units. With
    negative strides, neither is the first element.

    Attributes:
        run: Bytes in a run. The inner window axes that are contiguous merge into it.
        grid_shape: How the runs of a window are arranged.
        grid_strides: The bytes between neighbouring runs, for each axis of the grid.
        unit: The most bytes that divide a run and every distance between two runs.
        steps: Units for one step along each operand axis on which windows move.
        origin: The offset of the window at the array's first element.
    """

    def __init__(self, geometry: Geometry, strides: Shape, itemsize: int, *, unit: int = 0) -> None:
        """`unit`, if given, is a size that the unit must divide too."""
        shape, sizes = geometry.operand_shape, geometry.slice_sizes
        axes = [(itemsize, 1)]
        for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
            inner_size, inner_stride = axes[0]
            if stride == inner_size * inner_stride:
                axes[0] = (size * inner_size, inner_stride)
            elif size > 1:
                axes.insert(0, (size, stride))
        self.run = axes.pop()[0]
        self.grid_shape = tuple(size for size, _ in axes)
        self.grid_strides = tuple(stride for _, stride in axes)
        self.window_bytes = self.run * math.prod(self.grid_shape)

        below, self._span = _extent(shape, strides, itemsize)
        self._first_run, window_span = _extent(sizes, strides, itemsize)
        origin = below - self._first_run
        moving = [strides[axis] for axis in geometry.moving_axes]
        self.unit = math.gcd(unit, self.run, origin, *moving, *self.grid_strides)
        self.steps = [stride // self.unit for stride in strides]
        self.origin = origin // self.unit

        places = (self._span - window_span) // self.unit + 1
        self._windows_shape = (places, *self.grid_shape)
        self._windows_strides = (self.unit, *self.grid_strides)
        self._window_shape = geometry.window_shape
        self._window_strides = [strides[axis] for axis in geometry.window_axes]
        self._lowest = tuple(slice(-1, None) if stride < 0 else slice(1) for stride in strides)

    def part_offsets(self, part: int) -> Array:
        """The offsets, from a window's own, of its consecutive parts of `part` bytes."""
        offsets = np.arange(self._first_run, self._first_run + self.run, part)
        for size, stride in zip(self.grid_shape[::-1], self.grid_strides[::-1], strict=True):
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
        return offsets // self.unit

    def memory(self, array: Array) -> Array:
        """A contiguous view of all bytes from `array`'s lowest to its highest, gaps included."""
        if array.flags.forc:
            return array
        lowest = array[self._lowest].reshape(1).view(np.uint8)
        return as_strided(lowest, (self._span,), (1,))

    def items(self, memory: Array, dtype: DType) -> Array:
        """View `memory` with an item of `dtype` at every offset. Items may overlap."""
        count = (self._span - dtype.itemsize) // self.unit + 1
        return np.ndarray(count, dtype, memory, 0, (self.unit,))

    def windows(self, memory: Array, run: DType) -> Array:
        """View `memory` with a grid of runs at every offset that leaves room for one."""
        return np.ndarray(self._windows_shape, run, memory, self._first_run, self._windows_strides)

    def window(self, memory: Array, dtype: DType, offset: int) -> Array:
        """View one window, with the axes that it has in a gather's result."""
        first = offset * self.unit + self._first_run
        return np.ndarray(self._window_shape, dtype, memory, first, self._window_strides)


def raw(size: int) -> DType:
    """The dtype of `size` bytes that NumPy copies as one item."""
    return np.dtype((np.void, size))


def _extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """How many bytes of an array's range of addresses lie below its first element, and in all."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + itemsize
