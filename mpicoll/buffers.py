"""Allocate results. Large blocks are used again once no view of them is left."""

import math
import threading
import weakref

import numpy as np

from .arrays import Array, DType, Shape

SMALLEST_RECYCLED = 1 << 20  # malloc recycles smaller blocks without page faults by itself
_BUDGET = 256 << 20
BYTE = np.dtype(np.uint8)  # NumPy takes far longer to read the type than the dtype


def own(dtype: DType) -> DType:
    """A dtype for one result. Users rename fields in place, which must not reach a cached one."""
    return dtype.newbyteorder("|") if dtype.names else dtype


class Block:
    """Memory that is lent out as one array at a time."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._loan: weakref.ref[Array] | None = None

    def is_free(self) -> bool:
        return self._loan is None or self._loan() is None

    def suits(self, nbytes: int) -> bool:
        return nbytes <= len(self.memory) <= nbytes + nbytes // 4

    def lend(self, shape: Shape, dtype: DType, *, writable: bool = True) -> Array:
        # Every view of the result keeps `loan` alive, as the last array in its chain of bases.
        loan = np.frombuffer(self.memory if writable else self.memory.toreadonly(), BYTE)
        self._loan = weakref.ref(loan)
        return np.ndarray(shape, own(dtype), loan)


_blocks: list[Block] = []
_lock = threading.RLock()


def empty(shape: Shape, dtype: DType) -> Array:
    """As `np.empty`, without the page faults of fresh memory when a size repeats."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not SMALLEST_RECYCLED <= nbytes <= _BUDGET:
        return np.empty(shape, own(dtype))
    with _lock:
        for block in reversed(_blocks):
            if block.suits(nbytes) and block.is_free():
                _blocks.remove(block)
                break
        else:
            block = Block(np.empty(nbytes, np.uint8).data)
            while len(_blocks) >= 16 or sum(len(b.memory) for b in _blocks) + nbytes > _BUDGET:
                del _blocks[0]
        _blocks.append(block)
        return block.lend(shape, dtype)


def snapshot(array: Array, dtype: DType) -> Array:
    """A private copy in C order, in the byte order of `dtype`."""
    if array.nbytes < SMALLEST_RECYCLED:
        return array.astype(own(dtype) if dtype.names else dtype, "C")
    copy = empty(array.shape, dtype)
    copy[...] = array
    return copy


def as_bytes(array: Array) -> Array:
    """The bytes of a C-contiguous array, as a flat view."""
    return np.ndarray(array.nbytes, BYTE, array)


def may_overlap(one: Array, other: Array) -> bool:
    # Having no base is not enough: f2py, for one, wraps foreign memory without giving it one.
    if one.flags.owndata and other.flags.owndata:
        return one is other
    return np.may_share_memory(one, other)


def trim() -> None:
    """Stop keeping blocks for later results."""
    with _lock:
        _blocks.clear()
