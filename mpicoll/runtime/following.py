"""The paths of a receiver whose guesses fail, as its root sends ever new lengths or types.

Within a node it can wait for the root's vote, and vote for the plan that matches. That is still
only a guess, which the vote then checks. But a right one saves the exchange of terms.
"""

import time
from functools import partial
from typing import Any

from ..arrays import Array
from ..caches import keep
from ..transport.node import NodeBoard
from .express import General
from .lane import Lane
from .plan import PATIENCE, Call, Plan, Runner
from .series import Series
from .terms import STAMP_MASK, Family
from .waiting import idle_until

_MOST_FAMILIES, _MOST_PLANS = 16, 512
_WAIT_SECONDS = 2e-3  # beside a longer wait, a wrong guess costs little


class Repertoire:
    """The plans that were agreed before, by which a root's stamp is known."""

    def __init__(self, board: NodeBoard) -> None:
        self.plans: dict[int, Plan] = {}  # by stamp
        self._board = board
        self._families: dict[Family, Plan] = {}

    def note(self, plan: Plan) -> None:
        keep(self.plans, plan.stamp, plan, _MOST_PLANS)
        if plan.family not in self._families:
            keep(self._families, plan.family, plan, _MOST_FAMILIES)

    def kin(self, stamp: int) -> tuple[Plan | None, int]:
        """A plan that has this stamp once it has the root's rows, and those rows."""
        # A root that repeats a length may no longer write it, and then no stamp matches.
        rows = self._board.lengths[self._board.turn & 1]
        for family, plan in self._families.items():
            if family.stamp(rows) == stamp:
                return plan, rows
        return None, rows


class Follower:
    """Runs one call of a group method."""

    def __init__(self, lane: Lane, board: NodeBoard, root: int, general: General) -> None:
        self._lane, self._board, self._root, self._general = lane, board, root, general
        self._known = Repertoire(board)
        self._series: dict[Plan, Series] = {}

    def run(self, call: Call, x: Array, out: Any) -> Any:
        general = self._general
        if not general.begin():
            return call.general(call, x, out)
        try:
            run = self._choose(call)
        except BaseException as error:
            general.drop_out(call, error)
            raise
        general.idle.append(True)
        return run(call, x, out)

    def _choose(self, call: Call) -> Runner:
        known = self._known
        if call.last and call.last.stamp not in known.plans:
            known.note(call.last)
        stamp = self._board.overhear(self._root) or self._wait()
        if call.plan and call.plan.stamp == stamp:
            call.wary -= 1
        elif stamp in known.plans:
            call.guess(known.plans[stamp])
        else:
            plan, rows = known.kin(stamp)
            if plan:
                series, call.wary = self._series.get(plan) or self._extend(plan), PATIENCE
                if series.takes(rows):
                    return partial(series.run, expected=rows)
                series.aim(call, rows)
        call.follow_plan()
        return (call.plan and call.plan.express) or call.general

    def _extend(self, plan: Plan) -> Series:
        return keep(self._series, plan, Series(plan, self._lane, self._general), _MOST_FAMILIES)

    def _wait(self) -> int:
        """The root's stamp, or 0. It may never vote first, if it takes another for the root."""
        hub, board, root = self._lane.hub, self._board, self._root
        end = time.monotonic() + _WAIT_SECONDS
        idle_until(lambda now: now > end or board.has_voted(root), hub.layout.crowded)
        return board.overhear(root)


class Listener:
    """Serves a lane's keyed receivers, which name no sender and may not block."""

    def __init__(self, lane: Lane, board: NodeBoard) -> None:
        self.known = Repertoire(board)
        self._lane, self._board = lane, board
        self._waiting: object = None
        self._until = 0.0

    def is_ready(self, op: object, call: Call, key: int, *, patient: bool) -> bool:
        """Whether `op` should vote now. If another member has, its call gets the best guess."""
        stamp = self._board.first_stamp()
        if stamp is None and patient and self.known.plans:
            if self._waiting is not op:
                self._waiting, self._until = op, time.monotonic() + _WAIT_SECONDS
            if time.monotonic() < self._until:
                return False
        # One right guess is enough to vote in `create` again, which spares the sender a wait.
        self._waiting, call.wary = None, 0
        if stamp is not None:
            self._recognise(call, stamp - key & STAMP_MASK)
        return True

    def _recognise(self, call: Call, stamp: int) -> None:
        if call.plan and call.plan.stamp == stamp:
            return
        if not (plan := self.known.plans.get(stamp)):
            kin, rows = self.known.kin(stamp)
            if kin is None:
                return
            self.known.note(plan := self._lane.plan(type(kin), kin.terms.with_rows(rows)))
        # The plan may have been another call's, and this one may expect other things.
        if call.terms.accepts(plan.terms):
            call.guess(plan)
