"""The two things a group needs of a transport: a board to agree on, and a route for bulk data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..arrays import Array
from .steps import Steps

STAMP_BITS = 56

# Combines its first two arguments into the third, element by element.
Fold: TypeAlias = Callable[[Array, Array, Array], object]
# Bytes to or from each member, by rank in the group. Members left out exchange nothing.
Parcels: TypeAlias = Mapping[int, Array]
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
        shape = len(self.ranks), len(numbers)
        table: Array = np.ndarray(shape, np.int64, self.sides[self.turn & 1])
        table[self.rank] = numbers
        self.post(0, 8 * len(numbers))
        yield from self.collect()
        return table.copy()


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
