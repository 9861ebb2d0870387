"""Results that are held once per node, in segments that are reused when no member holds a view."""

import json
from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np

from ..arrays import Array, DType, Shape
from ..buffers import BYTE, Block
from ..transport import communicators, segment
from ..transport.interfaces import Board
from ..transport.mpi import MpiRoute
from ..transport.steps import Steps
from .hub import Hub
from .plan import Link

_SMALLEST = 16 << 10  # below this, a mapping for each result costs more than the copies
_SMALLEST_PRIVATE = 16 << 20
_MOST_BLOCKS = 8
_MOST_IDLE_BYTES = 256 << 20


class Shelf:
    """Every member keeps the same list of blocks, so that a position means the same to all.

    A block that is taken off the list lives on in its views, and ends with the last of them.
    """

    def __init__(self, hub: Hub, board: Board) -> None:
        self._hub, self._board = hub, board
        self._blocks: list[Block] = []
        self._between_nodes: MpiRoute | None = None
        # The first member on each node is its head. Nodes are numbered in their heads' order.
        nodes = hub.layout.nodes[list(board.ranks)]
        _, firsts, inverse = np.unique(nodes, return_index=True, return_inverse=True)
        self._heads = np.sort(firsts)
        self._node_of = np.searchsorted(self._heads, firsts[inverse])
        self._head = int(self._heads[self._node_of[board.rank]])
        self._is_nested = 1 < len(self._heads) < len(nodes)
        self._heads_linked = len(self._heads) == 1

    def saves_traffic(self, nbytes: int) -> bool:
        """Whether a gather of private results should pass through here too.

        MPI can bring each byte to a node several times. Below these sizes the extra votes cost more
        than that, and above them the block would be too large to keep.
        """
        return self._is_nested and _SMALLEST_PRIVATE <= nbytes <= _MOST_IDLE_BYTES

    def assemble(
        self, link: Link, mine: Array, bounds: Sequence[int], shape: Shape, dtype: DType
    ) -> Steps[Array | None]:
        if bounds[-1] < _SMALLEST or len(self._heads) == link.size:
            return None
        block = yield from self._take(link, bounds[-1])
        if block is None:
            return None
        if not self._heads_linked:
            yield from self._link_heads()
        block.memory[bounds[link.rank] : bounds[link.rank + 1]] = mine.data
        if self._between_nodes:
            self._between_nodes.engage()
        yield from self._meet()
        if len(self._heads) > 1:
            if self._between_nodes:
                whole = np.frombuffer(block.memory, BYTE, bounds[-1])
                yield from self._spread(self._between_nodes, whole, np.asarray(bounds))
                self._between_nodes.disengage()
            yield from self._meet()
        return block.lend(shape, dtype, writable=False)

    def stand_down(self) -> None:
        if self._between_nodes:
            self._between_nodes.stand_down()

    def close(self) -> None:
        self._blocks.clear()
        if self._between_nodes:
            self._between_nodes.close()

    def _take(self, link: Link, nbytes: int) -> Steps[Block | None]:
        blocks = self._blocks
        mine = sum([block.is_free() << at for at, block in enumerate(blocks)])
        masks, _ = yield from link.pool([mine], b"")
        mask = reduce(and_, masks)
        free = [block for at, block in enumerate(blocks) if mask >> at & 1]
        block = next((block for block in free if block.suits(nbytes)), None)
        idle = [other for other in free if other is not block]
        while sum(len(other.memory) for other in idle) > _MOST_IDLE_BYTES:
            blocks.remove(idle.pop(0))
        if block:
            return block
        block = yield from self._make(link, nbytes)
        if block is None and idle:
            while idle:
                blocks.remove(idle.pop())
            free.clear()
            yield from self._board.vote()
            block = yield from self._make(link, nbytes)
        if block:
            blocks[:] = [*blocks[1 - _MOST_BLOCKS :], block]
        return block

    def _make(self, link: Link, nbytes: int) -> Steps[Block | None]:
        made = segment.create(nbytes) if link.rank == self._head else None
        addresses = yield from link.share(json.dumps(made and made.address).encode())
        memory = made.memory if made else segment.attach(json.loads(addresses[self._head]))
        agreed = yield from self._board.vote(memory is not None)
        return Block(memory) if agreed and memory is not None else None

    def _link_heads(self) -> Steps[None]:
        heads = [self._board.ranks[head] for head in self._heads]
        comm = yield from communicators.create(self._hub.parent, self._board, heads)
        if comm:
            self._between_nodes = MpiRoute(comm, self._board, lambda: False, self._heads)
        self._heads_linked = True

    def _meet(self) -> Steps[None]:
        if segment.fence:
            segment.fence()
        self._board.post(0)
        if not self._board.concurs():
            yield from self._board.collect()
        if segment.fence:
            segment.fence()

    def _spread(self, heads: MpiRoute, whole: Array, bounds: Array) -> Steps[None]:
        """Each pass moves one run of neighbouring members from each node: one pass, as a rule."""
        firsts = np.flatnonzero(np.diff(self._node_of, prepend=-1))
        nodes, edges = self._node_of[firsts], np.append(bounds[firsts], bounds[-1])
        runs = np.flatnonzero(np.diff(edges))
        while runs.size:
            senders, picked = np.unique(nodes[runs], return_index=True)
            starts, stops = np.zeros((2, len(self._heads)), np.int64)
            starts[senders], stops[senders] = edges[runs[picked]], edges[runs[picked] + 1]
            yield from heads.fill(whole, starts.tolist(), stops.tolist())
            runs = np.delete(runs, picked)
