"""The route that leaves bulk data to MPI, as bytes on a private communicator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays import Array
from ..buffers import as_bytes, empty
from .interfaces import Board, Fold, Own, Parcels, Route
from .steps import LOCK, PULSE, Pause, Steps, nobody

# MPI 3.1 counts in C ints.
LONGEST_MESSAGE = 1 << 30
_WILL_BLOCK, _WILL_POLL = 1, 2

# Routes on which peers may be sending, with what MPI is using. One that is given up stays here for
# good: MPI cannot cancel, mpi4py's requests do not all keep their buffers alive, and a message left
# on a freed communicator could be matched on the one that takes its place.
_engaged: dict[object, object] = {}


def pieces(data: Array) -> list[Array]:
    if 0 < len(data) <= LONGEST_MESSAGE:
        return [data]
    return [data[at : at + LONGEST_MESSAGE] for at in range(0, len(data), LONGEST_MESSAGE)]


def _pair_up(nodes: Array, rank: int) -> tuple[int | None, int | None, list[tuple[int, bool]]]:
    """A member's part in a reduction: whose guest it is, its own guest, and its partners in turn.

    Members stand in line node by node, so that the first and largest exchanges stay within nodes.
    Guests hand their whole input to a neighbour, which leaves a power of two. With each partner
    comes whether this member keeps the upper half.
    """
    line = np.argsort(nodes, kind="stable")
    guests = len(line) - (1 << len(line).bit_length() - 1)
    place = int(np.argmax(line == rank))
    if place < 2 * guests and place % 2:
        return int(line[place - 1]), None, []
    paired = np.delete(line, np.s_[1 : 2 * guests : 2])
    index = place - min(place // 2, guests)
    bits = range(len(paired).bit_length() - 1)
    partners = [(int(paired[index ^ 1 << bit]), bool(index >> bit & 1)) for bit in bits]
    return None, int(line[place + 1]) if place < 2 * guests else None, partners


class MpiRoute(Route):
    """Each transfer opens with a vote on `board`.

    A member that timed out before the others came never casts it, and then MPI is handed nothing.
    """

    def __init__(
        self, comm: MPI.Intracomm, board: Board, may_block: Callable[[], bool], nodes: Array
    ) -> None:
        self.rank = comm.Get_rank()
        self._comm, self._board, self._may_block = comm, board, may_block
        self._blocking, self._key = False, object()  # the route itself would keep its board alive
        self._host, self._guest, self._partners = _pair_up(nodes, self.rank)

    def all_gather(self, mine: Array, whole: Array, bounds: Sequence[int]) -> Steps[None]:
        yield from self.commit()
        if isinstance(bounds, range) and len(whole) <= LONGEST_MESSAGE:
            yield from self._collective("Allgather", len(whole), mine, whole)
        else:
            whole[bounds[self.rank] : bounds[self.rank + 1]] = mine
            yield from self.fill(whole, bounds[:-1], bounds[1:])
        yield from self._part()

    def fill(self, whole: Array, starts: Sequence[int], stops: Sequence[int]) -> Steps[None]:
        """While engaged, give everyone member i's `whole[starts[i]:stops[i]]`, in place."""
        counts = np.subtract(stops, starts)
        if len(whole) <= LONGEST_MESSAGE and np.count_nonzero(counts) > 1:
            layout = [whole, counts.tolist(), list(starts), MPI.BYTE]
            yield from self._collective("Allgatherv", len(whole), MPI.IN_PLACE, layout)
            return
        for member in np.flatnonzero(counts).tolist():
            yield from self._spread(whole[starts[member] : stops[member]], member)

    def broadcast(self, source: Array | None, target: Array | None, root: int) -> Steps[None]:
        yield from self.commit()
        data = target if source is None else source
        assert data is not None
        yield from self._spread(data, root)
        if source is not None and target is not None:
            target[...] = source
        yield from self._part()

    def all_reduce(self, mine: Array, total: Array, fold: Fold) -> Steps[None]:
        yield from self.commit()
        yield from self._halve_and_double(mine, total, fold)
        yield from self._part()

    def _halve_and_double(self, mine: Array, total: Array, fold: Fold) -> Steps[None]:
        """MPI's own Allreduce would fix neither the order nor what NaN does."""
        if self._host is not None:
            yield from self._trade(self._host, mine, total[:0])
            yield from self._trade(self._host, mine[:0], total)
            return
        if self._guest is not None:
            yield from self._fold_in(self._guest, mine[:0], mine, total, fold)
            mine = total
        halves = []
        result = total
        for partner, keeps_upper in self._partners:
            cut = len(mine) // 2
            keep, give = slice(cut), slice(cut, None)
            if keeps_upper:
                keep, give = give, keep
            yield from self._fold_in(partner, mine[give], mine[keep], result[keep], fold)
            halves.append((partner, result[keep], result[give]))
            mine = result = result[keep]
        for partner, kept, given in reversed(halves):
            yield from self._trade(partner, kept, given)
        if self._guest is not None:
            yield from self._trade(self._guest, total, total[:0])

    def swap(self, sends: Parcels, receives: Parcels, own: Own = None) -> Steps[None]:
        yield from self.commit()
        transfer = self._swap(sends, receives)
        if own:
            own[1][...] = own[0]
        yield from transfer
        yield from self._part()

    def engage(self) -> None:
        """Call this before the vote that lets the peers begin a transfer."""
        _engaged[self._key] = None

    def disengage(self) -> None:
        del _engaged[self._key]

    def stand_down(self) -> None:
        """The last vote can never end. If it was to open a transfer, then no peer is sending."""
        if _engaged.get(self._key, True) is None:
            self.disengage()

    def is_engaged(self) -> bool:
        return self._key in _engaged

    def commit(self) -> Steps[None]:
        """Blocking collectives are the better tuned, but safe only if every member can wait."""
        board, willing = self._board, self._may_block()
        self.engage()
        board.post(_WILL_BLOCK if willing else _WILL_POLL)
        self._blocking = (board.concurs() or (yield from board.collect())) and willing

    def _part(self) -> Iterable[Pause]:
        """If a member may have timed out meanwhile, and reused its buffer, see that none did."""
        self.disengage()
        return () if self._blocking else self._board.vote()

    def close(self) -> None:
        if not self.is_engaged():
            self._comm.Free()

    def _fold_in(self, peer: int, give: Array, keep: Array, into: Array, fold: Fold) -> Steps[None]:
        theirs = empty(keep.shape, keep.dtype) if np.may_share_memory(keep, into) else into
        yield from self._trade(peer, give, theirs)
        fold(keep, theirs, into)

    def _trade(self, peer: int, give: Array, take: Array) -> Steps[None]:
        return self._swap({peer: as_bytes(give)}, {peer: as_bytes(take)})

    def _swap(self, sends: Parcels, receives: Parcels) -> Steps[None]:
        requests: list[MPI.Request] = []
        nbytes = 0
        _engaged[self._key] = requests, sends, receives
        for start, parcels in (self._comm.Irecv, receives), (self._comm.Isend, sends):
            for peer, data in parcels.items():
                requests += [start(piece, peer, 0) for piece in pieces(data)]
                nbytes += len(data)
        return self._complete(requests, nbytes)

    def _spread(self, data: Array, root: int) -> Steps[None]:
        for piece in pieces(data):
            yield from self._collective("Bcast", len(piece), piece, root)

    def _collective(self, name: str, nbytes: int, *arguments: Any) -> Iterable[Pause]:
        if not self._blocking:
            requests: list[MPI.Request] = []
            _engaged[self._key] = requests, arguments
            requests.append(getattr(self._comm, "I" + name.lower())(*arguments))
            return self._complete(requests, nbytes)
        LOCK.release()
        try:
            getattr(self._comm, name)(*arguments)
        finally:
            LOCK.acquire()
        return ()

    def _complete(self, requests: list[MPI.Request], nbytes: int) -> Steps[None]:
        if MPI.Request.Testall(requests):
            return
        pause = nobody()
        PULSE.transfer_began(requests, nbytes)
        try:
            while not MPI.Request.Testall(requests):
                yield pause
        finally:
            PULSE.transfer_ended(requests)
