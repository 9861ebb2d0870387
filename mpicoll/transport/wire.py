"""A board for members on different nodes: one vote is ceil(log2 P) letters from each member."""

import struct
from collections import deque
from collections.abc import Sequence

import numpy as np

from .interfaces import Board
from .mail import VOTE, Mailbox

ADDRESS = struct.Struct("<BqB")  # the kind of letter, the group's id, the lane
_STAMP = struct.Struct("<q")
_SPLIT = -1  # replaces the stamp as soon as two were seen to differ
_RIDER_AT = ADDRESS.size + _STAMP.size


class WireBoard(Board):
    """Votes by dissemination: at distance d, tell rank - d all that is known and hear rank + d."""

    capacity = 32 << 10

    def __init__(
        self, mail: Mailbox, ranks: Sequence[int], rank: int, group_id: int, lane: int
    ) -> None:
        self.ranks, self.rank, self.turn = ranks, rank, 0
        size = len(ranks)
        area = np.empty(max(self.capacity, 64 * size), np.uint8)
        self.sides, self.lengths = (area, area), [0, 0]
        self._area = area.data
        self._mail, self._send = mail, mail.send
        self._address = ADDRESS.pack(VOTE, group_id, lane)
        distances = [1 << step for step in range((size - 1).bit_length())]
        self._inboxes: dict[int, deque[bytearray]] = {
            ranks[(rank + d) % size]: deque() for d in distances
        }
        # For each step: whom to tell, how many members' riders to pass on, and whom to hear.
        self._hops = [
            (ranks[rank - d], min(d, size - d), ranks[(rank + d) % size]) for d in distances
        ]
        self._step = self._stamp = self._nbytes = 0
        self._stacked, self._held = False, b""

    def deliver(self, source: int, letter: bytearray) -> None:
        self._inboxes[source].append(letter)

    def post(self, stamp: int, nbytes: int = 0, source: int | None = None) -> None:
        if source is None:
            held = self._area[self.rank * nbytes : (self.rank + 1) * nbytes].tobytes()
        else:
            held = self._area[: nbytes if source == self.rank else 0].tobytes()
        self._step, self._stamp, self._nbytes = 0, stamp, nbytes
        self._stacked, self._held = source is None, held
        self.turn += 1
        if self._hops:
            self._send(self._hops[0][0], self._address + _STAMP.pack(stamp) + held)

    def verdict(self) -> bool | None:
        hops, held = self._hops, self._held
        while self._step < len(hops):
            inbox = self._inboxes[hops[self._step][2]]
            if not inbox:
                self._held = held
                return None
            letter = inbox.popleft()
            if _STAMP.unpack_from(letter, ADDRESS.size)[0] != self._stamp:
                self._stamp, held = _SPLIT, b""
            elif self._stacked or not held:
                held += letter[_RIDER_AT:]
            self._step += 1
            if self._step < len(hops):
                listener, riders, _ = hops[self._step]
                told = held[: riders * self._nbytes]
                self._send(listener, self._address + _STAMP.pack(self._stamp) + told)
        self._held = b""
        if held:
            # Riders came in order from this member on.
            own = self.rank * self._nbytes if self._stacked else 0
            self._area[: len(held)] = held[-own:] + held[:-own] if own else held
        return self._stamp != _SPLIT

    def spin(self) -> bool:
        """Takes only this board's letters, as others' handlers must not run within a protocol."""
        mail, address = self._mail, self._address
        if (not self._hops or self._inboxes[self._hops[0][2]]) and self.verdict() is not None:
            return True
        for _ in self.spins:
            if received := mail.receive():
                source, letter = received
                if not letter.startswith(address):
                    mail.unread.appendleft(received)
                    break
                self._inboxes[source].append(letter)
                if self.verdict() is not None:
                    return True
        return False

    def awaited(self) -> list[int]:
        return [speaker for _, _, speaker in self._hops[self._step : self._step + 1]]

    def stirred(self) -> bool:
        return any(self._inboxes.values())
