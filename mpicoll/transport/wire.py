"""A board for members on different nodes: one vote is ceil(log2 P) letters from each member."""

import struct
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .interfaces import Board
from .mail import VOTE, Mailbox

ADDRESS = struct.Struct("<BqB")  # the kind of letter, the group's id, the lane
_HEAD = struct.Struct(f"{ADDRESS.format}q")  # and the stamp; the riders follow
_RIDER_AT = _HEAD.size
_SPLIT = -1  # replaces the stamp as soon as two were seen to differ


@dataclass(slots=True)
class _Hop:
    """One step of a vote: whom to tell, how many members' riders to pass on, and whom to hear."""

    listener: int
    riders: int
    speaker: int
    inbox: deque[bytearray]
    next: "_Hop | None"


class WireBoard(Board):
    """Votes by dissemination: at distance d, tell rank - d all that is known and hear rank + d."""

    capacity = 32 << 10
    capacity_alone = 8 << 10  # each step passes all of it on

    def __init__(
        self, mail: Mailbox, ranks: Sequence[int], rank: int, group_id: int, lane: int
    ) -> None:
        self.ranks, self.rank, self.turn = ranks, rank, 0
        size = len(ranks)
        area = np.empty(max(self.capacity, 64 * size), np.uint8)
        self.sides, self.lengths = (area, area), [0, 0]
        self._area = area.data
        self._send, self._expect = mail.send, mail.expect
        self._address = ADDRESS.pack(VOTE, group_id, lane)
        self._head_for = partial(_HEAD.pack, VOTE, group_id, lane)
        self._split = self._head_for(_SPLIT)
        self._inboxes: dict[int, deque[bytearray]] = {}
        self._first: _Hop | None = None
        for step in reversed(range((size - 1).bit_length())):
            distance = 1 << step
            speaker, riders = ranks[(rank + distance) % size], min(distance, size - distance)
            inbox = self._inboxes[speaker] = deque()
            self._first = _Hop(ranks[rank - distance], riders, speaker, inbox, self._first)
        self._hop: _Hop | None = None  # None once the round is over
        self._head = self._held = b""
        self._each = 0  # the bytes of each member's rider, if all have one

    def deliver(self, source: int, letter: bytearray) -> None:
        self._inboxes[source].append(letter)

    def post(self, stamp: int, nbytes: int = 0, source: int | None = None) -> None:
        held, self._each = b"", 0
        if nbytes:
            if source is None:
                at, self._each = self.rank * nbytes, nbytes
                held = self._area[at : at + nbytes].tobytes()
            elif source == self.rank:
                held = self._area[:nbytes].tobytes()
        head = self._head = self._head_for(stamp)
        hop = self._hop = self._first
        self._held = held
        self.turn += 1
        if hop:
            self._send(hop.listener, head + held)

    def verdict(self) -> bool | None:
        return self.concurs(()) or (None if self._hop else False)

    def spin(self) -> bool:
        return self.concurs() or not self._hop

    def concurs(self, tries: Iterable[object] | None = None) -> bool:
        """Takes only this board's letters, as others' handlers must not run within a protocol."""
        hop, tries = self._hop, self.spins if tries is None else tries
        letter: bytearray | None
        while hop:
            if hop.inbox:
                letter = hop.inbox.popleft()
            elif not (tries and (letter := self._expect(hop.speaker, self._address, tries))):
                return False
            held, each = self._held, self._each
            if not letter.startswith(self._head):
                self._head, held = self._split, b""
            elif each or not held:
                held += letter[_RIDER_AT:]
            hop = self._hop = hop.next
            self._held = held
            if hop:
                self._send(hop.listener, self._head + (held[: hop.riders * each] if each else held))
            elif held:
                own = self.rank * each  # riders came in order from this member on
                self._area[: len(held)] = held[-own:] + held[:-own] if own else held
        return self._head is not self._split

    def awaited(self) -> list[int]:
        return [self._hop.speaker] if self._hop else []

    def stirred(self) -> bool:
        return any(self._inboxes.values())
