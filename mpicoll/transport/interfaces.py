"""The two things a group needs of a transport: a board to agree on, and a route for bulk data."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ..arrays import Array
from .steps import Steps

STAMP_BITS = 56

# Combines its first two arguments into the third, element by element.
Fold: TypeAlias = Callable[[Array, Array, Array], object]
# Bytes to or from each member, by rank in the group. Members left out exchange nothing.
Parcels: TypeAlias = Mapping[int, Array]
# All members' numbers in one list, and for each a slot that begins with its data.
Pooled: TypeAlias = tuple[list[int], list[memoryview]]
Own: TypeAlias = tuple[Array, Array] | None


class Board(ABC):
    """Rounds of voting. Each member posts a stamp, and all learn whether the stamps were equal.

    A little data can ride along in `sides[turn & 1]`. Each member writes its `nbytes` at
    `rank * nbytes` before it posts, or only `source` writes, at 0. After an agreed round every
    member can read them all, until it next posts.
    """

    ranks: Sequence[int]
    rank: int
    turn: int
    spins: Sequence[None] = ()  # raised by whoever knows that each member has a core
    sides: Sequence[Array]
    lengths: Any  # for each side, the source's rows, as a hint to those that can see it early
    capacity: int  # the most bytes that are worth carrying in one round
    capacity_alone: int  # the same, if only `source` writes
    pool_bytes = -1  # the room that each member has for data of any length, if any

    @abstractmethod
    def post(self, stamp: int, nbytes: int = 0, source: int | None = None) -> None:
        """Cast this member's vote and count the turn."""

    @abstractmethod
    def verdict(self) -> bool | None:
        """Whether the votes were equal, or None while some are missing. Ask until it is known."""

    @abstractmethod
    def awaited(self) -> list[int]:
        """The scope ranks that the verdict is directly waiting for."""

    @abstractmethod
    def stirred(self) -> bool:
        """Whether another member has begun the next round."""

    def known_present(self) -> list[int]:
        """The scope ranks that are seen, without asking, to have voted in this round."""
        return []

    @abstractmethod
    def spin(self) -> bool:
        """Wait a moment for all votes, as a pause would cost more than most waits take."""

    def concurs(self) -> bool:
        """Whether all are seen to agree within a moment. If not, the verdict must be asked for."""
        return self.spin() and bool(self.verdict())

    def collect(self) -> Steps[bool]:
        """Wait for the verdict."""
        self.spin()
        pause = self.awaited
        while (verdict := self.verdict()) is None:
            yield pause
        return verdict

    def vote(self, stamp: int = 0) -> Steps[bool]:
        self.post(stamp)
        return self.collect()

    def tally(self, *numbers: int) -> Steps[Array]:
        """Every member's few numbers, a row for each member."""
        listed, _ = yield from self.pool(numbers, b"")
        return np.array(listed, np.int64).reshape(len(self.ranks), -1)

    def pool(self, numbers: Sequence[int], data: bytes) -> Steps[Pooled]:
        """One round that carries few numbers, as many from each member, and up to `pool_bytes`."""
        count = len(numbers)
        words, slots = self._pools[self.turn & 1]
        words[self.rank * count : (self.rank + 1) * count] = array("q", numbers)
        if data:
            slots[self.rank][: len(data)] = data
        self.post(0, 8 * count)
        if not self.concurs():
            yield from self.collect()
        return words[: len(self.ranks) * count].tolist(), slots

    @cached_property
    def _pools(self) -> list[tuple[memoryview, list[memoryview]]]:
        """The numbers have the first half of a side, and the slots the second."""
        each, count = self.pool_bytes, len(self.ranks) if self.pool_bytes > 0 else 0
        starts = [self.capacity // 2 + member * each for member in range(count)]
        sides = [side.data for side in self.sides]
        return [(side.cast("q"), [side[at : at + each] for at in starts]) for side in sides]


class Route(ABC):
    """Bulk transfers. Every member makes the same call, on flat contiguous arrays."""

    rank: int

    @abstractmethod
    def all_gather(self, mine: Array, whole: Array, bounds: Sequence[int]) -> Steps[None]:
        """Put member i's bytes in `whole[bounds[i]:bounds[i + 1]]`."""

    @abstractmethod
    def broadcast(self, source: Array | None, target: Array | None, root: int) -> Steps[None]:
        """Copy the root's `source` bytes to every `target`. Only the root may have no target."""

    @abstractmethod
    def all_reduce(self, mine: Array, total: Array, fold: Fold) -> Steps[None]:
        """Fold typed elements in a fixed order. `total` may be the same memory as `mine`."""

    @abstractmethod
    def swap(self, sends: Parcels, receives: Parcels, own: Own = None) -> Steps[None]:
        """Send and receive non-empty parcels, none of them to oneself.

        `own`, a parcel and its place, is copied while the others are under way.
        """

    def exchange(self, sends: Parcels, receives: Parcels) -> Steps[None]:
        """Send and receive any parcels, whose sizes both ends know."""
        own = (sends[self.rank], receives[self.rank]) if self.rank in sends else None
        return self.swap(self._remote(sends), self._remote(receives), own)

    def _remote(self, parcels: Parcels) -> Parcels:
        return {peer: data for peer, data in parcels.items() if peer != self.rank and data.size}
