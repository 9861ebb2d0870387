"""Run a group's collectives one after another: agree on each, then move its data."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Array, DType, Shape, is_plain
from ..errors import Error, InvalidArgumentError, MismatchError
from ..transport import communicators, direct
from ..transport.interfaces import Board, Pooled, Route
from ..transport.mpi import MpiRoute
from ..transport.node import NodeBoard, NodeRoute
from ..transport.steps import Steps
from .hub import HUBS, Hub
from .plan import Call, Plan, Reader, deliver, owning
from .shelf import Shelf
from .terms import STAMP_MASK, Terms, settle

_MOST_PLANS = 512
_SPINS, _GLANCES = (None,) * 500, (None,) * 1500
_MOST_PAIRWISE = 8  # beyond this many members, the node route's cell for each pair is too small


class Lane:
    def __init__(self, hub: Hub, board: Board) -> None:
        self.hub, self.board = hub, board
        self.ranks, self.rank, self.size = board.ranks, board.rank, len(board.ranks)
        self.met: float | None = None  # when all members agreed on the op that is under way
        self.route_name = self.home = "node" if isinstance(board, NodeBoard) else "mpi"
        self._node: Route | None = None
        board.spins = () if hub.layout.crowded else _SPINS
        if isinstance(board, NodeBoard):
            board.glances = _GLANCES[: 1 if hub.layout.crowded else None]
            few = 1 < self.size <= direct.MOST_MEMBERS
            self._node = direct.DirectRoute(board) if few else NodeRoute(board)
        self._timed = False
        self._mpi: MpiRoute | None = None
        self._shelf = Shelf(hub, board)
        self._plans: dict[Terms, Plan] = {}

    def execute(self, call: Call, x: Array, out: Any, salt: int, posted: bool) -> Steps[Any]:
        """Agree on `call` and carry it out. `salt` tells apart calls with equal terms."""
        plan, certain = call.plan, not call.open
        while True:
            if not posted:
                try:
                    plan = plan or self.plan_for(call)
                    if plan and out is not None:
                        plan.check(out)
                except InvalidArgumentError as error:
                    plan = None
                    if certain:
                        call = Call.refused(call.terms.op, error)
                self.post(plan, x, salt)
            if (yield from self.board.collect()) and plan:
                self.agree(call, plan)
                if plan.rides:
                    return self.read(plan, x, out)
                return (yield from plan.transfer(call, x, out))
            terms = yield from self._negotiate(call)
            posted, certain = False, True
            try:
                plan = self.plan(call.kind, terms)
            except InvalidArgumentError as error:
                plan, call = None, Call.refused(terms.op, error)

    def plan_for(self, call: Call) -> Plan | None:
        """The call's own plan, or its guess, or None if it has neither."""
        if call.plan is None and not call.open and not call.error:
            call.plan = self.plan(call.kind, call.terms)
        return call.plan

    def post(self, plan: Plan | None, x: Array, salt: int) -> Reader | None:
        """Vote for `plan`. If its data rides, return the reader that applies if all agree."""
        board, self.met = self.board, None
        if plan and plan.source == self.rank:
            board.lengths[board.turn & 1] = plan.rows
        if plan and plan.rides:
            mine, read = plan.seats[board.turn & 1] or self.seat(plan, board.turn & 1)
            if mine is not None:
                mine[...] = x
            board.post(plan.stamp + salt & STAMP_MASK, plan.nbytes, plan.source)
            return read
        board.post(plan.stamp + salt & STAMP_MASK if plan else 0)
        return None

    def agree(self, call: Call, plan: Plan) -> None:
        """Note that all have just voted for `plan`."""
        self.met, self._timed = time.monotonic(), call.timeout < math.inf
        self.route_name = self.home
        if call.open and not (call.steady and call.plan is plan):
            call.learn(plan)

    def read(self, plan: Plan, x: Array, out: Any) -> Any:
        """The result of a plan whose data rode on that vote."""
        side = ~self.board.turn & 1
        read = (plan.seats[side] or self.seat(plan, side))[1]
        if out is None or plan.result is None or is_plain(out, plan.result, plan.dtype):
            return read(x, out)
        # NumPy's loops for other layouts can round differently from the other members'.
        return deliver(read(x, None), out)

    def seat(self, plan: Plan, side: int) -> tuple[Any, Reader]:
        seat = plan.seats[side]
        if seat is None:
            everyone = plan.source is None
            shape = (self.size, *plan.shape) if everyone else plan.shape
            table: Array = np.ndarray(shape, plan.dtype, self.board.sides[side])
            mine = table[self.rank, ...] if everyone else table
            gives = plan.nbytes and (everyone or plan.source == self.rank)
            read = owning(plan.reader(table)) if plan.dtype.names else plan.reader(table)
            seat = plan.seats[side] = plan.writer(mine) if gives else None, read
        return seat

    def can_ride(self, nbytes: int, hint: str, *, alone: bool = False) -> bool:
        if hint != "auto" and self._node:
            return not nbytes
        return nbytes <= (self.board.capacity_alone if alone else self.board.capacity)

    def route(self, hint: str, *, pairwise: bool = False) -> Steps[Route]:
        if self._node and hint == "auto" and not (pairwise and self.size > _MOST_PAIRWISE):
            return self._node
        if self._mpi is None:
            comm = yield from communicators.create(self.hub.parent, self.board, self.ranks)
            nodes = self.hub.layout.nodes[list(self.ranks)]
            self._mpi = MpiRoute(comm, self.board, self._may_block, nodes)
        self.route_name = "mpi"
        return self._mpi

    def tally(self, *numbers: int) -> Steps[Array]:
        return self.board.tally(*numbers)

    def pool(self, numbers: Sequence[int], data: bytes) -> Steps[Pooled]:
        return self.board.pool(numbers, data)

    def pool_bytes(self, hint: str) -> int:
        return self.board.pool_bytes if hint == "auto" else -1

    def share(self, text: bytes) -> Steps[list[bytes]]:
        board = self.board
        lengths = (yield from self.tally(len(text)))[:, 0].tolist()
        longest = max(lengths)
        width = max(1, min(longest, len(board.sides[0]) // self.size))
        parts: list[list[bytes]] = [[] for _ in lengths]
        for start in range(0, longest, width):
            side = board.sides[board.turn & 1].data
            part = text[start : start + width]
            side[self.rank * width : self.rank * width + len(part)] = part
            board.post(0, width)
            yield from board.collect()
            for member, heard in enumerate(parts):
                heard.append(side[member * width : (member + 1) * width].tobytes())
        return [b"".join(heard)[:length] for heard, length in zip(parts, lengths, strict=True)]

    def confirm(self, op: str, problem: Error | None) -> Steps[None]:
        if not (yield from self.board.vote(problem is None)) or problem:
            call = Call.refused(op, problem) if problem else Call(Plan, Terms(op))
            yield from self._negotiate(call)

    def saves_traffic(self, nbytes: int) -> bool:
        return self._shelf.saves_traffic(nbytes)

    def assemble(
        self, mine: Array, bounds: Sequence[int], shape: Shape, dtype: DType
    ) -> Steps[Array | None]:
        result = yield from self._shelf.assemble(self, mine, bounds, shape, dtype)
        if result is not None:
            self.route_name = "shared"
        return result

    def busy(self) -> bool:
        """Whether MPI is moving this lane's data."""
        return bool(self._mpi and self._mpi.is_engaged())

    def note_leaver(self, turn: int) -> None:
        """A member has given up after casting `turn` votes."""
        if turn < self.board.turn:
            self._shelf.stand_down()
            if self._mpi:
                self._mpi.stand_down()

    def close(self) -> None:
        self._forget_plans()
        self._shelf.close()
        if self._mpi:
            self._mpi.close()

    def _negotiate(self, call: Call) -> Steps[Terms]:
        texts = yield from self.share(call.terms.encode())
        try:
            return settle(texts, self.ranks)
        except MismatchError:
            if call.error:
                raise call.error from None
            raise

    def plan(self, kind: type[Plan], terms: Terms) -> Plan:
        plan = self._plans.get(terms)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._forget_plans()
            plan = self._plans[terms] = kind(terms, self)
        return plan

    def _forget_plans(self) -> None:
        for plan in self._plans.values():
            plan.express = None  # a cycle, which would keep the board mapped until collected
        self._plans.clear()

    def _may_block(self) -> bool:
        # A keyed op is itself a job, so it never blocks whoever happens to be polling.
        # A member with a timeout might give up after its vote, and leave the others blocked.
        for hub in HUBS:
            if hub.jobs:
                return False
        return not (self._timed or self.hub.layout.crowded)
