"""A segment that one array passes through, from a writer that never waits for its reader."""

import struct
from collections.abc import Callable, Iterable

from ..arrays import Array
from . import segment
from .node import DATA_OFFSET
from .segment import fence

PIECE = 128 << 10  # the array is announced once this much has been written
_ADDRESS = struct.Struct("<5Q")


class Room:
    def __init__(self, memory: memoryview, made: segment.Segment | None) -> None:
        self.written, self.data = memory[:8].cast("q"), memory[DATA_OFFSET:]
        self.nbytes, self._made = len(self.data), made
        self.address = _ADDRESS.pack(*made.address) if made else b""

    @staticmethod
    def create(nbytes: int) -> "Room | None":
        made = segment.create(DATA_OFFSET + nbytes)
        return None if made is None else Room(made.memory, made)

    @staticmethod
    def attach(address: bytes) -> "Room | None":
        memory = segment.attach(_ADDRESS.unpack(address))
        return None if memory is None else Room(memory, None)

    def write(self, source: memoryview, announce: Callable[[], None]) -> None:
        nbytes, start, stop = len(source), 0, PIECE
        while start < nbytes:
            stop = min(stop, nbytes)
            self.data[start:stop] = source[start:stop]
            if fence:
                fence()
            self.written[0] = stop
            if not start:
                announce()
            start, stop = stop, stop + max(PIECE, nbytes // 64)


class Inflow:
    """Copies out of a room, as far as it is written."""

    def __init__(self, room: Room, target: Array) -> None:
        self._room, self._target, self._copied = room, target.data, 0

    def pull(self, glances: Iterable[None] = (None,)) -> bool:
        """Return whether all has come. Each piece is waited for as long as `glances` last."""
        count, data, target = self._room.written, self._room.data, self._target
        while (copied := self._copied) < len(target):
            for _ in glances:
                if (written := count[0]) > copied:
                    break
            else:
                return False
            if fence:
                fence()
            target[copied:written] = data[copied:written]
            self._copied = written
        return True
