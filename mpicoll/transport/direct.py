"""Copy straight between the memories of a few processes on one node, with no buffer between.

For large arrays this halves the bytes moved. It needs the kernel's leave (process_vm_readv), so
each group tries it once, and keeps to the shared buffers if any member is refused.

A large copy leaves the caches cold, and each kind of NumPy call then costs microseconds. So the
work here is done on addresses where it can be.
"""

import math
import os
import sys
from collections.abc import Sequence
from time import monotonic

import numpy as np

from ..arrays import Array, DType
from ..errors import Error
from .interfaces import Fold, Own, Parcels
from .neighbour import LINK_BYTES, Neighbour, address, bar, copy_here
from .node import NodeBoard, NodeRoute
from .steps import Steps, nobody

# With more members, all would pin the root's pages at once, and they share one written piece well.
MOST_MEMBERS = 4
_SMALLEST, _SMALLEST_PARCEL = 256 << 10, 128 << 10
_SMALLEST_PUSHED = 2 << 20  # below this, a gather's input is still in the cache for its second use
_PIECE = 256 << 10
_STINT_SECONDS = 0.01
_INWARD, _OUTWARD = False, True

# A write to these may be under way, because this rank left before the transfer's last vote.
_abandoned: list[Array] = []
# Peers read this and write it back. It is never freed, as they may do so after a timeout here.
_TOKEN = np.frombuffer(bytearray(os.urandom(8)), np.int64)


def _breathe() -> Steps[float]:
    """Pause to answer peers, who might take this rank for stuck. Return when to do so again."""
    yield nobody()
    return monotonic() + _STINT_SECONDS


class DirectRoute(NodeRoute):
    """A transfer opens with a vote that carries each member's addresses, and ends in `_part`."""

    def __init__(self, board: NodeBoard) -> None:
        super().__init__(board)
        self._tried = self._failed = False
        self._peers: dict[int, Neighbour] = {}  # empty if direct copies are not allowed
        self._words = [side.data.cast("Q") for side in board.sides]
        self._scratch: tuple[DType, list[Array], list[int]] | None = None

    def all_gather(self, mine: Array, whole: Array, bounds: Sequence[int]) -> Steps[None]:
        board, rank, total = self._board, self.rank, len(whole)
        if total <= board.capacity or not (peers := self._peers or (yield from self._connect())):
            return (yield from super().all_gather(mine, whole, bounds))
        here, base, own, nbytes = address(mine), address(whole), bounds[rank], len(mine)
        try:
            places = yield from self._open(here, base)
            if total < _SMALLEST_PUSHED * self._size:
                copy_here(base + own, here, nbytes)
                for member, peer in peers.items():
                    start, stop = bounds[member], bounds[member + 1]
                    if not peer.copy(base + start, places[2 * member], stop - start, _INWARD):
                        self._failed = True
            else:
                pause_at = monotonic() + _STINT_SECONDS
                for at in range(0, nbytes, _PIECE):
                    length = min(_PIECE, nbytes - at)
                    copy_here(base + own + at, here + at, length)
                    self._push(here + at, places, own + at, length)
                    if monotonic() > pause_at:
                        pause_at = yield from _breathe()
            yield from self._part()
        except BaseException:
            self._leave(whole)
            raise

    def broadcast(self, source: Array | None, target: Array | None, root: int) -> Steps[None]:
        """Receivers read the start. The root writes the end: less, if it has a copy to make."""
        data = target if source is None else source
        assert data is not None
        nbytes = len(data)
        if nbytes < _SMALLEST or not (peers := self._peers or (yield from self._connect())):
            return (yield from super().broadcast(source, target, root))
        here = address(data)
        try:
            if source is None:
                places = yield from self._open(0, here)
                if not peers[root].copy(here, places[2 * root], places[2 * root + 1], _INWARD):
                    self._failed = True
            else:
                pulled = nbytes - nbytes // (self._size if target is None else 2 * self._size)
                places = yield from self._open(here, pulled)
                self._push(here + pulled, places, pulled, nbytes - pulled)
                if target is not None:
                    copy_here(address(target), here, nbytes)
            yield from self._part()
        except BaseException:
            self._leave(data)
            raise

    def all_reduce(self, mine: Array, total: Array, fold: Fold) -> Steps[None]:
        """Each member reads its share from all, folds it in rank order, and writes it to all."""
        if mine.nbytes < _SMALLEST or not (peers := self._peers or (yield from self._connect())):
            return (yield from super().all_reduce(mine, total, fold))
        rank, size, width, base = self.rank, self._size, mine.itemsize, address(total)
        rows, starts = self._rows_for(mine.dtype)
        low, end = len(mine) * rank // size, len(mine) * (rank + 1) // size
        try:
            places = yield from self._open(address(mine), base)
            pause_at = monotonic() + _STINT_SECONDS
            while low < end:
                high = min(low + len(rows[0]), end)
                at, nbytes = low * width, (high - low) * width
                for member, peer in peers.items():
                    if not peer.copy(starts[member], places[2 * member] + at, nbytes, _INWARD):
                        self._failed = True
                terms = [row[: high - low] for row in rows]
                terms[rank] = mine[low:high]
                # Sums so far go to a peer's row, as `total` may be `mine`, which is still needed.
                folded, spare = terms[0], terms[0 if rank else 1]
                for term in terms[1:-1]:
                    fold(folded, term, spare)
                    folded = spare
                fold(folded, terms[-1], total[low:high])
                self._push(base + at, places, at, nbytes)
                low = high
                if monotonic() > pause_at:
                    pause_at = yield from _breathe()
            yield from self._part()
        except BaseException:
            self._leave(total)
            raise

    def swap(self, sends: Parcels, receives: Parcels, own: Own = None) -> Steps[None]:
        """Large parcels are replaced by their addresses, and fetched from there."""
        peers = self._peers or (yield from self._connect())
        least = _SMALLEST_PARCEL if peers else math.inf
        lent = {member: data for member, data in sends.items() if len(data) >= least}
        wanted = {member: data for member, data in receives.items() if len(data) >= least}
        if lent:
            places = {p: np.array([address(data)]).view(np.uint8) for p, data in lent.items()}
            sends = {**sends, **places}
        if wanted:
            receives = {**receives, **{p: np.empty(8, np.uint8) for p in wanted}}
        lenders = yield from self._stream(sends, receives, bool(lent))
        for member, data in wanted.items():
            there = receives[member].view(np.int64).item()
            if not peers[member].copy(address(data), there, len(data), _INWARD):
                self._failed = True
        if own:
            own[1][...] = own[0]
        if any(lenders):
            yield from self._part()

    def _open(self, source: int, target: int) -> Steps[memoryview]:
        places = self._words[self._board.turn & 1]
        places[2 * self.rank], places[2 * self.rank + 1] = source, target
        yield from self._board.meet()
        return places

    def _push(self, here: int, places: memoryview, at: int, nbytes: int) -> None:
        """Write to the same offset of every peer's target, unless a copy has gone wrong."""
        for member, peer in self._peers.items():
            if self._failed or not peer.copy(here, places[2 * member + 1] + at, nbytes, _OUTWARD):
                self._failed = True

    def _part(self) -> Steps[None]:
        """The first vote says that all have copied. The second, that none left while being read."""
        board, failed, self._failed = self._board, self._failed, False
        board.post(failed)
        if not board.concurs():
            failed = not (yield from board.collect()) or failed
        yield from board.meet()
        if failed:
            self._peers = {}
            raise Error(
                "the kernel refused a copy between the members' memories; the op will go through "
                "shared memory if it is repeated, but first restore an input that was also out="
            )

    def _leave(self, target: Array) -> None:
        """Keep a peer that wakes up later from writing to what the program has back."""
        if self._peers:  # or else all have seen the end together
            _abandoned.append(target)
            for member in self._peers:
                bar(self._link(member, self.rank))

    def _link(self, user: int, owner: int) -> memoryview:
        at = (user * self._size + owner) * LINK_BYTES
        return self._board.spare[at : at + LINK_BYTES]

    def _rows_for(self, dtype: DType) -> tuple[list[Array], list[int]]:
        """Room for a piece from each member, and its address."""
        if self._scratch is None or self._scratch[0] != dtype:
            rows = list(np.empty((self._size, _PIECE // dtype.itemsize), dtype))
            self._scratch = dtype, rows, list(map(address, rows))
        return self._scratch[1], self._scratch[2]

    def _connect(self) -> Steps[dict[int, Neighbour]]:
        """Read a random number from every member, which also proves whose pid each one is."""
        if not self._tried:
            self._tried = True
            seen = np.zeros(1, np.int64)
            table = yield from self._board.tally(os.getpid(), address(_TOKEN), _TOKEN[0])
            allowed, peers = sys.platform == "linux", {}
            # Each begins with the next member, so that they do not all go for the same one.
            for member in [*range(self.rank + 1, self._size), *range(self.rank)] if allowed else ():
                pid, there, expected = table[member].tolist()
                peer = peers[member] = Neighbour(pid, self._link(self.rank, member))
                allowed = (
                    allowed
                    and peer.copy(address(seen), there, 8, _INWARD)
                    and seen[0] == expected
                    and peer.copy(address(seen), there, 8, _OUTWARD)
                )
            if (yield from self._board.vote(bool(allowed))) and allowed:
                self._peers = peers
        return self._peers
