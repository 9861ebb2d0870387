"""The path of a call that repeats. Within a node it is one copy in, one flag and one copy out.

This is `Lane.execute` for a vote that succeeds at once, with everything worked out beforehand.
Whatever else happens, the general path takes over.
"""

from threading import get_ident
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


class _Undecided(Exception):
    """The vote did not succeed at once. Raising this spares the usual case a test."""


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
    phases = [_phase(plan, lane, turn) for turn in range(PHASES)]
    # Of two members, one word tells all.
    other, glances = 1 - rank, _GLANCES if lane.size == 2 and phases[0][2] else ()

    def run(call: Call, x: Array, out: Any) -> Any:
        # As `is_plain` and `general.begin`, whose calls would add a tenth.
        if out is not None and not (
            type(out) is ndarray
            and out.shape == shape
            and (out.dtype is dtype or out.dtype == dtype)
            and out.flags.carray
        ):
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
            if flags is not None:
                flags[rank] = flag
                board.turn = turn + 1
                for _ in glances:
                    if flags[other] == flag:
                        break
                else:
                    if not board.concurs():
                        raise _Undecided
            else:
                with LOCK:
                    board.post(plan.stamp, plan.nbytes if read else 0, plan.source)
                    if not board.concurs():
                        raise _Undecided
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
        except _Undecided:
            call.plan = plan
        except BaseException as error:
            general.drop_out(call, error)
            raise
        return general.resume(call, x, out)

    if only_thread := general.group.hub.only_thread:
        return lambda *passed: (run if get_ident() == only_thread else general.perform)(*passed)
    return run


def _phase(plan: Plan, lane: Lane, turn: int) -> tuple[Any, Any, Any, int]:
    """Where the input goes, the reader, and if a bare store can vote, the flags and this flag."""
    board = lane.board
    mine, read = lane.seat(plan, turn & 1) if plan.rides else (None, None)
    if isinstance(board, NodeBoard) and not fence:
        return mine, read, board.flags[turn & 1], board.flag(plan.stamp, turn)
    return mine, read, None, 0
