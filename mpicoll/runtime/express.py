"""The path of a call that repeats. Within a node it is one copy in, one flag and one copy out.

This is `Lane.execute` for a vote that succeeds at once, with everything worked out beforehand.
Whatever else happens, the general path takes over.
"""

import threading
from typing import Any, Protocol

from numpy import ndarray

from ..arrays import Array
from ..transport.node import PHASES, NodeBoard
from ..transport.segment import fence
from ..transport.steps import LOCK, Steps
from .lane import Lane
from .membership import Membership
from .plan import Call, Plan, Runner

_GLANCES = (None,) * 24


class General(Protocol):
    group: Membership
    lane: Lane | None
    idle: list[bool]

    def begin(self) -> bool: ...
    def drop_out(self, call: Call, error: BaseException) -> None: ...
    def resume(self, call: Call, x: Array, out: Any) -> Any: ...
    def perform(self, call: Call, x: Array, out: Any) -> Any: ...
    def drive(self, call: Call, lane: Lane, steps: Steps[Any]) -> Any: ...


def express(plan: Plan, lane: Lane, general: General) -> Runner:
    board, rank, dtype, idle = lane.board, lane.rank, plan.dtype, general.idle
    shape = plan.result if plan.takes_out() else None
    only_thread = general.group.hub.only_thread
    phases = [_phase(plan, lane, turn) for turn in range(PHASES)]
    # Of two members, one word tells all.
    other, glances = lane.size - 1 - rank, _GLANCES if lane.size <= 2 else ()

    def run(call: Call, x: Array, out: Any) -> Any:
        if out is not None and not (
            type(out) is ndarray and out.shape == shape and out.dtype == dtype and out.flags.carray
        ):
            return general.perform(call, x, out)
        if only_thread and only_thread != threading.get_ident():
            return general.perform(call, x, out)
        try:
            idle.pop()
        except IndexError:
            return general.perform(call, x, out)
        try:
            turn = board.turn
            mine, read, flags, flag = phases[turn & 3]
            if mine is not None:
                mine[...] = x
            if flags is None:
                with LOCK:
                    board.post(plan.stamp, plan.nbytes if read else 0, plan.source)
                    agreed = board.concurs()
            else:
                if fence:
                    fence()
                flags[rank] = flag
                board.turn = turn + 1
                for _ in glances:
                    if agreed := flags[other] == flag:
                        if fence:
                            fence()
                        break
                else:
                    agreed = board.concurs()
            if agreed:
                if read is None:
                    lane.agree(call, plan)
                    call.follow_plan()
                    return general.drive(call, lane, plan.transfer(call, x, out))
                if not call.steady:
                    call.learn(plan)
                    call.follow_plan()
                result = read(x, out)
                idle.append(True)
                return result
        except BaseException as error:
            general.drop_out(call, error)
            raise
        call.plan = plan
        return general.resume(call, x, out)

    return run


def _phase(plan: Plan, lane: Lane, turn: int) -> tuple[Any, Any, Any, int]:
    """Where the input goes, the reader, and within a node the row of flags and this plan's flag."""
    board = lane.board
    mine, read = lane.seat(plan, turn & 1) if plan.rides else (None, None)
    if isinstance(board, NodeBoard):
        return mine, read, board.flags[turn & 1], board.flag(plan.stamp, turn)
    return mine, read, None, 0
