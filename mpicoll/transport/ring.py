"""Letters from one rank to another on the same node, through a ring of slots in shared memory.

A slot begins with a mark. The sender writes a letter, then its length as the mark. The receiver
replaces that with zero or with minus a receipt, so that a receipt needs no letter of its own.

When the ring is full, letters bypass it through MPI. Two rules keep the order: the receiver empties
the ring before it takes such a letter, and the sender returns only once all those have been taken.

A signal handler or a finalizer can run at any call, and may use the ring itself. So no call stands
between the change of a mark and of its count, and a reader checks that the letter is still its own.
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from .segment import Segment, fence

# Takes a letter and its sender. A positive number that it returns goes back as a receipt.
Handler: TypeAlias = Callable[[int, bytearray], int | None]

RECEIPT = struct.Struct("<q")

_SLOTS = 32
_IN_HAND = 1 << 20  # the mark while a handler has the letter
_LINE = 64
_SLOT_BYTES = 63 * _LINE  # no power of two, so that the marks fall into different cache sets
RING_BYTES = _LINE + _SLOTS * _SLOT_BYTES


class _Ring:
    def __init__(self, memory: memoryview) -> None:
        self.count = 0  # the letters that have passed this end
        self._taken = memory[:8].cast("q")  # how many bypassing letters the receiver has taken
        self._slots = [
            (memory[at : at + 8].cast("q"), memory[at + 8 : at + _SLOT_BYTES])
            for at in range(_LINE, RING_BYTES, _SLOT_BYTES)
        ]


class Outlet(_Ring):
    """The sender's end. The invitation bypassed it, so it stays shut if the receiver declines."""

    def __init__(self, made: Segment, on_receipt: Callable[[int], None]) -> None:
        super().__init__(made.memory)
        self.bypassed, self._writing = 1, False
        self._made, self._on_receipt = made, on_receipt
        self._limit = _SLOTS  # the count at which the ring is full

    def put(self, letter: bytes) -> bool:
        """Return whether the letter went into the ring."""
        if self._writing:
            return False
        try:
            self._writing, count = True, self.count
            if count == self._limit or self._taken[0] != self.bypassed:
                return False
            mark, body = self._slots[count % _SLOTS]
            body[: (length := len(letter))] = letter
            if fence:
                fence()
            mark[0] = length
            self.count = count + 1
            return True
        finally:
            self._writing = False

    def collect(self) -> None:
        """Take back the slots that have been read, and pass on their receipts."""
        while (limit := self._limit) < self.count + _SLOTS:
            mark = self._slots[limit % _SLOTS][0][0]
            if mark > 0:
                return
            self._limit = limit + 1
            if mark:
                self._on_receipt(-mark)


class Inlet(_Ring):
    """The receiver's end."""

    def __init__(self, memory: memoryview, source: int) -> None:
        super().__init__(memory)
        self._source = source

    def deliver(self, handlers: Mapping[int, Handler]) -> bool:
        """Hand the next letter to the handler for its first byte; return whether there was one."""
        count = self.count
        mark, body = self._slots[count % _SLOTS]
        if not 0 < (length := mark[0]) < _IN_HAND:
            return False
        if fence:
            fence()
        letter, receipt = bytearray(body[:length]), None
        if fence:
            fence()
        if self.count == count:
            self.count, mark[0] = count + 1, _IN_HAND
            try:
                receipt = handlers[letter[0]](self._source, letter)
            finally:
                mark[0] = -receipt if receipt else 0
        return True

    def expect(self, head: bytes, glances: Iterable[None]) -> bytearray | None:
        """Wait a moment for the next letter. Take it if it begins with `head`, then its receipt."""
        count = self.count
        mark, body = self._slots[count % _SLOTS]
        for _ in glances:
            if 0 < (length := mark[0]) < _IN_HAND:
                if fence:
                    fence()
                letter = bytearray(body[:length])
                if not letter.startswith(head):
                    break
                (receipt,) = RECEIPT.unpack_from(letter, len(head))
                if fence:
                    fence()
                if self.count != count:
                    break
                self.count, mark[0] = count + 1, -receipt
                return letter
        return None

    def make_way(self, handlers: Mapping[int, Handler]) -> None:
        """Hand over all that was sent before the bypassing letter that has just come."""
        while self.deliver(handlers):
            pass
        self._taken[0] += 1
