"""Read and write the memory of another process on this node, through the kernel."""

import ctypes
from array import array
from functools import partial

from mpi4py import MPI

from ..arrays import Array

# A link is two iovecs in shared memory. The kernel stops at the first that is not valid, so the
# owner of the memory can bar a writer with it, at whatever point that one has stalled.
LINK_BYTES = 64
_GATE_LENGTH, _THERE, _LENGTH = 1, 2, 3

_LONGEST_COPY = 4 << 20  # a copy that has begun cannot be barred
_libc = ctypes.CDLL(None)
_ONE, _TWO, _NO_FLAGS = map(ctypes.c_ulong, (1, 2, 0))

copy_here = ctypes.memmove


def address(data: Array | memoryview) -> int:
    return MPI.buffer(data).address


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
        near, far, call = self._near, self._far, self._calls[outward]
        while nbytes:
            near[0], far[_THERE] = here, there
            near[1] = far[_LENGTH] = length = nbytes if nbytes < _LONGEST_COPY else _LONGEST_COPY
            if call() != length:
                return False
            here, there, nbytes = here + length, there + length, nbytes - length
        return True
