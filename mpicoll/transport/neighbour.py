"""Read and write the memory of another process on this node, through the kernel."""

import ctypes
from array import array
from collections.abc import Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

from ..arrays import Array

# A link is two iovecs in shared memory. The kernel stops at the first that is not valid, so the
# owner of the memory can bar a writer with it, at whatever point that one has stalled.
LINK_BYTES = 64
_GATE_LENGTH, _THERE, _LENGTH = 1, 2, 3

_LONGEST_COPY = 4 << 20  # a copy that has begun cannot be barred
_PAGE, _DETOUR_BYTES = 4096, 128 << 10
_LOOPED_BYTES = 512 << 10  # from here glibc copies with a loop, which `_collide` does not slow
_libc = ctypes.CDLL(None)
_ONE, _TWO, _NO_FLAGS = map(ctypes.c_ulong, (1, 2, 0))


def address(data: Array | memoryview) -> int:
    return MPI.buffer(data).address


def copy_here(target: int, source: int, nbytes: int) -> None:
    if nbytes >= _LOOPED_BYTES or not _collide(target, source):
        ctypes.memmove(target, source, nbytes)
        return
    for stop, at, length in _detour(source, nbytes):
        ctypes.memmove(stop, source + at, length)
        ctypes.memmove(target + at, stop, length)


def _collide(target: int, source: int) -> bool:
    """AMD's Zen 3 copies 4 to 12 times slower to a place just past the source's within a page."""
    return 0 < (target - source) % _PAGE < 32


def _detour(source: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
    """For each piece: a place to stop at, half a page away, and the piece's offset and length."""
    room = np.empty(_DETOUR_BYTES + _PAGE, np.uint8)
    stop = address(room) + (source + _PAGE // 2 - address(room)) % _PAGE
    for at in range(0, nbytes, _DETOUR_BYTES):
        yield stop, at, min(_DETOUR_BYTES, nbytes - at)


def bar(link: memoryview) -> None:
    """Make every later copy over `link` fail, as its first span is now one byte at address 0."""
    link.cast("L")[_GATE_LENGTH] = 1


class Neighbour:
    def __init__(self, pid: int, link: memoryview) -> None:
        self._near, self._far = array("L", [0, 0]), link.cast("L")
        near, far = ctypes.c_void_p(self._near.buffer_info()[0]), ctypes.c_void_p(address(link))
        self._calls = [
            partial(call, pid, near, _ONE, far, _TWO, _NO_FLAGS)
            for call in (_libc.process_vm_readv, _libc.process_vm_writev)
        ]

    def copy(self, here: int, there: int, nbytes: int, outward: bool) -> bool:
        """Return whether the kernel copied all."""
        if _collide(there, here) if outward else _collide(here, there):
            return self._copy_by_detour(here, there, nbytes, outward)
        near, far, call = self._near, self._far, self._calls[outward]
        while nbytes:
            near[0], far[_THERE] = here, there
            near[1] = far[_LENGTH] = length = nbytes if nbytes < _LONGEST_COPY else _LONGEST_COPY
            if call() != length:
                return False
            here, there, nbytes = here + length, there + length, nbytes - length
        return True

    def _copy_by_detour(self, here: int, there: int, nbytes: int, outward: bool) -> bool:
        for stop, at, length in _detour(here, nbytes):
            if outward:
                ctypes.memmove(stop, here + at, length)
            if not self.copy(stop, there + at, length, outward):
                return False
            if not outward:
                ctypes.memmove(here + at, stop, length)
        return True
