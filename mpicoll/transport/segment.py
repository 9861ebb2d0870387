"""Memory shared by the processes of one node.

A segment is a file that never has a name, so that no crash can leave it behind. Peers open it
through its creator's entry in /proc, which only the same user may do.
"""

import ctypes
import mmap
import os
import platform
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class Address(NamedTuple):
    pid: int
    descriptor: int
    device: int
    inode: int
    nbytes: int


class Segment:
    """A new segment. Peers can attach until it is closed; mappings outlive that."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # peers may attach while this rank winds down
        # Reserving now turns a full file system into an error here, not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, nbytes)
        self.memory = _map(descriptor, nbytes)
        status = os.fstat(descriptor)
        self.address = Address(os.getpid(), descriptor, status.st_dev, status.st_ino, nbytes)


def create(nbytes: int) -> Segment | None:
    """Make a zeroed segment, or return None if shared memory is short or missing."""
    if sys.platform != "linux":
        return None
    folder = os.environ.get("MPICOLL_SHM_DIR", "/dev/shm")
    try:
        return Segment(os.open(folder, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600), nbytes)
    except OSError:
        return None


def attach(where: Sequence[int] | None) -> memoryview | None:
    """Map a peer's segment, or return None if it cannot be reached."""
    if where is None:
        return None
    address = Address(*where)
    path = f"/proc/{address.pid}/fd/{address.descriptor}"
    try:
        # In another container the same path may lead to an unrelated file.
        if not _is_at(os.stat(path), address):
            return None
        with open(path, "r+b", buffering=0) as file:
            # Its creator may just have given up, and opened another file under the same number.
            if not _is_at(os.fstat(file.fileno()), address):
                return None
            return _map(file.fileno(), address.nbytes)
    except OSError:
        return None


def _is_at(status: os.stat_result, address: Address) -> bool:
    return (status.st_dev, status.st_ino, status.st_size) == address[2:]


def _map(descriptor: int, nbytes: int) -> memoryview:
    # The mmap module would hold a descriptor for each mapping, and users keep thousands.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    start = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
    if start == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "mmap failed")
    # A type for each length would stay in ctypes' cache, so round up and cut the view instead.
    mapping = (ctypes.c_ubyte * (1 << nbytes.bit_length())).from_address(start)
    weakref.finalize(mapping, _libc.munmap, start, nbytes).atexit = False
    return memoryview(mapping).cast("B")[:nbytes]


def _fence() -> None:
    """Order earlier loads and stores before later ones, as a release and then an acquire do."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


# x86 keeps stores in order, and loads too, which is all that a flag needs.
fence = None if platform.machine().lower() in ("x86_64", "amd64") else _fence
