"""The path of a receiver whose guesses fail, as its root sends ever new lengths or types.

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
from .waiting import idle_until

_MOST_SERIES, _MOST_PLANS = 16, 512
_WAIT_SECONDS = 2e-3  # beside a longer wait, a wrong guess costs little


class Follower:
    def __init__(self, lane: Lane, board: NodeBoard, root: int, general: General) -> None:
        self._lane, self._board, self._root, self._general = lane, board, root, general
        self._series: dict[object, Series] = {}
        self._plans: dict[int, Plan] = {}  # by stamp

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
        if call.last and call.last.stamp not in self._plans:
            self._note(call.last)
        stamp = self._board.overhear(self._root) or self._wait()
        if call.plan and call.plan.stamp == stamp:
            call.wary -= 1
        elif stamp in self._plans:
            call.plan, call.steady, call.wary = self._plans[stamp], False, PATIENCE
        else:
            # A root that repeats a length no longer writes it, and then no stamp matches.
            rows = self._board.lengths[self._board.turn & 1]
            for series in self._series.values():
                if series.plan.family.stamp(rows) == stamp:
                    call.wary = PATIENCE
                    if series.takes(rows):
                        return partial(series.run, expected=rows)
                    series.aim(call, rows)
                    break
        call.follow_plan()
        return (call.plan and call.plan.express) or call.general

    def _note(self, plan: Plan) -> None:
        keep(self._plans, plan.stamp, plan, _MOST_PLANS)
        if plan.family not in self._series:
            keep(self._series, plan.family, Series(plan, self._lane, self._general), _MOST_SERIES)

    def _wait(self) -> int:
        """The root's stamp, or 0. It may never vote first, if it takes another for the root."""
        hub, board, root = self._lane.hub, self._board, self._root
        end = time.monotonic() + _WAIT_SECONDS
        idle_until(lambda now: now > end or board.has_voted(root), hub.layout.crowded)
        return board.overhear(root)
