"""The board and route of a group whose members share one node's memory.

The memory has two sides, used in turn. A side is a row of flags, one for each member, and room
for data. To vote, a member writes its data and then its flag: the stamp above the turn's phase.
Nobody writes to a side again until all have voted in the round between, and so have read it.
"""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from ..arrays import Array
from .interfaces import Board, Fold, Own, Parcels, Route
from .segment import fence
from .steps import Pause, Steps

PHASES = 4  # enough to tell a turn from the last one on its side
_PHASE_BYTES = slice(0 if sys.byteorder == "little" else 7, None, 8)
_PAGE = 4096
# Large arrays begin 16 bytes into a page. Some CPUs copy ten times slower when the target lies
# just past the source within a page, so data in shared memory begins half a page away.
DATA_OFFSET = 2048 + 16
_PIECE = 256 << 10  # with its source and its target, a piece stays in the core's cache
_MORE = 2
_MOST_WATCHED = 4  # of more members, a copy of the whole row is the quicker look


def _slot_bytes(size: int) -> int:
    return max(_PAGE, min(_PIECE, (4 << 20) // size // _PAGE * _PAGE))


def _data_at(size: int) -> int:
    """The flags end where the data begins, so that a small vote is one cache line."""
    return 8 * size // _PAGE * _PAGE + _PAGE + DATA_OFFSET


def board_bytes(size: int) -> int:
    """The shared memory that a board of `size` members needs."""
    return 2 * (_data_at(size) - DATA_OFFSET + _PAGE + size * _slot_bytes(size))


class NodeBoard(Board):
    glances: Sequence[None] = (None,)  # like `spins`, for one flag

    def __init__(self, memory: memoryview, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.rank, self.turn = ranks, rank, 0
        size = self.size = len(ranks)
        self.slot_bytes = _slot_bytes(size)
        self.capacity = size * self.slot_bytes
        # One large rider would keep its readers idle while it is written; pieces overlap the two.
        self.capacity_alone = self.slot_bytes
        self.pool_bytes = min(self.slot_bytes // 2, 32 << 10)
        half = len(memory) // 2
        halves = memory[:half], memory[half:]
        at = _data_at(size)
        self.sides = [np.frombuffer(side, np.uint8, self.capacity, at) for side in halves]
        rows = [side[at - 8 * size : at] for side in halves]
        self.flags = [row.cast("Q") for row in rows]
        # Compare only copies. memcmp reads a differing byte again, and by then it may be equal.
        self._snapshots = [row.tobytes for row in rows]
        self._watched = [m for m in range(min(size, _MOST_WATCHED)) if m != rank]
        self.spare = halves[0][: at - 8 * size]  # zeroed, and of no use to the board
        self.lengths = halves[1][:16].cast("q")
        self._complete = [bytes([phase + 1]) * size for phase in range(PHASES)]

    @staticmethod
    def flag(stamp: int, turn: int) -> int:
        return stamp << 8 | (turn & 3) + 1

    def post(self, stamp: int, nbytes: int = 0, source: int | None = None) -> None:
        turn = self.turn
        if fence:
            fence()
        self.flags[turn & 1][self.rank] = stamp << 8 | (turn & 3) + 1
        self.turn = turn + 1

    def verdict(self) -> bool | None:
        turn = self.turn - 1
        snapshot, complete = self._snapshots[turn & 1], self._complete[turn & 3]
        if snapshot()[_PHASE_BYTES] != complete:
            return None
        if fence:
            fence()
        row = snapshot()  # the first copy may be torn, but it showed that the row is now still
        return row[8:] == row[:-8]

    def spin(self) -> bool:
        turn = self.turn - 1
        snapshot, complete = self._snapshots[turn & 1], self._complete[turn & 3]
        for _ in self.spins:  # noqa: SIM110 (a generator would be slower)
            if snapshot()[_PHASE_BYTES] == complete:
                return True
        return False

    def concurs(self) -> bool:
        if self.size > _MOST_WATCHED:
            return super().concurs()
        flags = self.flags[~self.turn & 1]
        flag = flags[self.rank]
        for member in self._watched:
            for _ in self.glances:
                if (theirs := flags[member]) == flag:
                    break
                if theirs & 255 == flag & 255:
                    return False
            else:
                return False
        if fence:
            fence()
        return True

    def meet(self) -> Iterable[Pause]:
        """Vote, where the verdict is of no interest. It makes no generator if it can."""
        self.post(0)
        return () if self.concurs() else self.collect()

    def has_voted(self, member: int) -> bool:
        """Whether `member` has voted in the round that this one has yet to."""
        return self.flags[self.turn & 1][member] & 255 == (self.turn & 3) + 1

    def overhear(self, member: int) -> int:
        """The stamp of that vote if it comes within a moment, or else 0."""
        flags, phase = self.flags[self.turn & 1], (self.turn & 3) + 1
        for _ in self.glances:
            if (flag := flags[member]) & 255 == phase:
                return flag >> 8
        return 0

    def first_stamp(self) -> int | None:
        """The stamp of any member that has voted in the round that this one has yet to."""
        side = self.turn & 1
        member = self._snapshots[side]()[_PHASE_BYTES].find(self.turn % PHASES + 1)
        return None if member < 0 else self.flags[side][member] >> 8

    def stamps(self) -> list[int]:
        """Every member's stamp in the round that has just ended."""
        return [flag >> 8 for flag in self.flags[~self.turn & 1]]

    def awaited(self) -> list[int]:
        return self._voters(self.turn - 1, False)

    def stirred(self) -> bool:
        return self.first_stamp() is not None

    def known_present(self) -> list[int]:
        return self._voters(self.turn - 1, True)

    def _voters(self, turn: int, voted: bool) -> list[int]:
        phases = zip(self.ranks, self._snapshots[turn & 1]()[_PHASE_BYTES], strict=True)
        return [rank for rank, phase in phases if (phase == turn % PHASES + 1) == voted]


class NodeRoute(Route):
    """Streams pieces through the board, so that one is written while the last is read."""

    def __init__(self, board: NodeBoard) -> None:
        self.rank, self._size, self._board = board.rank, board.size, board
        # Pieces that are no whole pages drift against the slot, so few can have an unlucky offset.
        self._piece = board.slot_bytes - 320
        self._slots = [side.reshape(board.size, -1) for side in board.sides]

    def all_gather(self, mine: Array, whole: Array, bounds: Sequence[int]) -> Steps[None]:
        board, piece = self._board, self._piece
        if len(whole) <= board.capacity:
            side = board.sides[board.turn & 1]
            side[bounds[self.rank] : bounds[self.rank + 1]] = mine
            yield from board.meet()
            whole[...] = side[: len(whole)]
            return
        parts = [whole[bounds[member] : bounds[member + 1]] for member in range(self._size)]
        for start in range(0, max(map(len, parts)), piece):
            slots = self._slots[board.turn & 1]
            own = mine[start : start + piece]
            slots[self.rank, : len(own)] = own
            board.post(0)
            parts[self.rank][start : start + piece] = slots[self.rank, : len(own)]
            yield from board.collect()
            for member, part in enumerate(parts):
                if member != self.rank:
                    target = part[start : start + piece]
                    target[...] = slots[member, : len(target)]

    def broadcast(self, source: Array | None, target: Array | None, root: int) -> Steps[None]:
        board, piece = self._board, self._piece
        whole = target if source is None else source
        assert whole is not None
        for start in range(0, len(whole), piece):
            part = whole[start : start + piece]
            slot = board.sides[board.turn & 1][: len(part)]
            if source is None:
                yield from board.meet()
                part[...] = slot
                continue
            slot[...] = part
            board.post(0)
            if target is not None:
                target[start : start + piece] = slot
            yield from board.collect()

    def all_reduce(self, mine: Array, total: Array, fold: Fold) -> Steps[None]:
        """Each member folds its share of a piece, in rank order, and shows it to the others."""
        board, rank, size = self._board, self.rank, self._size
        count = self._piece // mine.itemsize
        tables = [slots[:, : count * mine.itemsize].view(mine.dtype) for slots in self._slots]
        for start in range(0, len(mine), count):
            own, result = mine[start : start + count], total[start : start + count]
            low, high = len(own) * rank // size, len(own) * (rank + 1) // size
            table, folded = tables[board.turn & 1], tables[~board.turn & 1][0, : len(own)]
            table[rank, :low] = own[:low]
            table[rank, high : len(own)] = own[high:]
            yield from board.meet()
            terms = list(table[:, low:high])
            terms[rank] = own[low:high]
            share = folded[low:high]
            fold(terms[0], terms[1], share)
            for term in terms[2:]:
                fold(share, term, share)
            yield from board.meet()
            result[...] = folded

    def swap(self, sends: Parcels, receives: Parcels, own: Own = None) -> Steps[None]:
        if own:
            own[1][...] = own[0]
        yield from self._stream(sends, receives, 0)

    def _stream(self, sends: Parcels, receives: Parcels, last: int) -> Steps[list[int]]:
        """Move parcels through a cell for each pair, and end on the stamp `last`.

        Returns the stamps that all members ended on.
        """
        board, rank = self._board, self.rank
        cell = self._piece // max(1, self._size - 1) // 64 * 64
        longest = max(map(len, sends.values()), default=0)
        start, finished = 0, False
        while not finished:
            slots, stop = self._slots[board.turn & 1], start + cell
            for peer, data in sends.items():
                part, at = data[start:stop], (peer - (peer > rank)) * cell
                slots[rank, at : at + len(part)] = part
            board.post(last if longest <= stop else _MORE)
            yield from board.collect()
            stamps = board.stamps()
            finished = _MORE not in stamps
            for peer, data in receives.items():
                part, at = data[start:stop], (rank - (rank > peer)) * cell
                part[...] = slots[peer, at : at + len(part)]
            start = stop
        return stamps
