"""Carry one array from one rank to another, without waiting for the receiver.

A small array travels inside its letter. A large one follows as an MPI message or, within a node,
through a segment that the receiver reads while the sender is still writing it.
"""

import struct
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial

import numpy as np

from ..arrays import Array, DType
from ..buffers import as_bytes, snapshot
from .mail import LONGEST, PARCEL, Mailbox
from .ring import RECEIPT
from .room import PIECE, Room

# A parcel's letter is its head, its id, then the data or a segment's address. The head is this
# header (the kind of letter, the carrier, the head's length) and the label.
HEADER = struct.Struct("<BBxxI")
ID = RECEIPT
OFFERED, INSIDE, BODY, SEGMENT = range(4)

_LARGEST_INSIDE = 8 << 10
_MOST_SEGMENTS = 8
_MOST_IDLE_BYTES = 256 << 20


@lru_cache(1024)
def _head(carrier: int, label: bytes) -> bytes:
    label += b" " * (-len(label) % 16)  # so that the data is aligned
    return HEADER.pack(PARCEL, carrier, HEADER.size + len(label)) + label


def wrapper(label: bytes, nbytes: int) -> Callable[[int, bytes], bytes] | None:
    """Makes a whole letter of an id and the data, if that is short enough to need no fragments."""
    head = _head(INSIDE, label)
    if len(head) + ID.size + nbytes > LONGEST:
        return None
    return partial(struct.Struct(f"<{len(head)}sq{nbytes}s").pack, head)


class Parcels:
    def __init__(self, mail: Mailbox, neighbours: Iterable[int]) -> None:
        self._mail, self._neighbours = mail, set(neighbours)
        self._idle: list[Room] = []
        self.in_use: dict[int, Room] = {}
        self._attached: dict[bytes, Room] = {}

    def offer(self, to: int, id: int, label: bytes) -> None:
        """Send the label alone."""
        self._send(to, id, OFFERED, label)

    def ship(self, to: int, id: int, label: bytes, x: Array, dtype: DType, owned: bool) -> None:
        """Send `x` as `dtype`. Unless it is `owned`, the caller may change it afterwards."""
        nbytes = x.nbytes
        # A segment beats fragments, but is not worth making for a rank that gets few parcels.
        near = (
            to in self._neighbours
            if nbytes > _LARGEST_INSIDE
            else nbytes > LONGEST and self._has_ring(to)
        )
        if near and (room := self._room_for(nbytes)):
            self.in_use[id] = room
            announce = partial(self._send, to, id, SEGMENT, label, room.address)
            room.write(as_bytes(x.astype(dtype, "C", copy=False)).data, announce)
        elif nbytes <= _LARGEST_INSIDE:
            self._send(to, id, INSIDE, label, x.astype(dtype, copy=False).tobytes())
        else:
            self._send_body(to, id, label, as_bytes(x if owned else snapshot(x, dtype)))

    def reship(self, to: int, id: int, label: bytes, nbytes: int) -> None:
        """Send by MPI what the receiver could not read from its segment."""
        self._send_body(to, id, label, np.frombuffer(self.in_use[id].data, np.uint8, nbytes))

    def attach(self, letter: bytearray, at: int) -> Room | None:
        address = bytes(letter[at:])
        room = self._attached.get(address)
        if room is None and (room := Room.attach(address)):
            while self._attached and _too_many(self._attached.values()):
                del self._attached[next(iter(self._attached))]
            self._attached[address] = room
        return room

    def release(self, id: int) -> None:
        """Take back the segment of a parcel that has been received."""
        self._idle.append(self.in_use.pop(id))
        while _too_many(self._idle):
            del self._idle[0]

    def trim(self) -> None:
        self._idle.clear()
        self._attached.clear()

    def _has_ring(self, to: int) -> bool:
        """One in use also shows that the receiver can reach this rank's segments."""
        return to in self._mail.outlets and self._mail.outlets[to].count > 0

    def _send(self, to: int, id: int, carrier: int, label: bytes, rest: bytes = b"") -> None:
        self._mail.send(to, _head(carrier, label) + ID.pack(id) + rest)

    def _send_body(self, to: int, id: int, label: bytes, data: Array) -> None:
        self._send(to, id, BODY, label)
        self._mail.send_body(to, data)

    def _room_for(self, nbytes: int) -> Room | None:
        needed = max(nbytes, PIECE)
        for room in reversed(self._idle):
            if needed <= room.nbytes <= 2 * needed:
                self._idle.remove(room)
                return room
        # Each holds a file descriptor open.
        return Room.create(needed + needed // 8) if len(self.in_use) < _MOST_SEGMENTS else None


def _too_many(rooms: Collection[Room]) -> bool:
    return len(rooms) > _MOST_SEGMENTS or sum([room.nbytes for room in rooms]) > _MOST_IDLE_BYTES
