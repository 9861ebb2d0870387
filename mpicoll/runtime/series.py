"""The path of small calls that differ from an earlier one only in their number of rows.

A plan takes ten times as long to build as to run, so a length that comes once gets none. It casts
the very vote that its plan would, and so members need not agree on which path they take.
"""

from bisect import bisect
from typing import Any

from numpy import ndarray

from ..arrays import Array, is_plain
from ..transport.steps import LOCK
from .express import General
from .lane import Lane
from .plan import Call, Plan

_MOST_RECENT = 256


class Series:
    def __init__(self, plan: Plan, lane: Lane, general: General) -> None:
        self.plan, self._lane, self._general = plan, lane, general
        self._row = plan.shape[1:]
        self._members = (lane.size,) if plan.source is None else ()
        self._recent: set[int] = set()
        self._most = 0
        if plan.stretch and plan.shape and plan.family.row_bytes and not plan.dtype.names:
            lengths = range(plan.family.row_bytes, 1 << 31, plan.family.row_bytes)
            self._most = bisect(lengths, False, key=lambda nbytes: not plan.rides_with(nbytes))

    def takes(self, rows: int) -> bool:
        """Whether `run` should have this length. One that has come lately is worth a plan."""
        if rows in self._recent or not 0 < rows <= self._most:
            return False
        if len(self._recent) == _MOST_RECENT:
            self._recent.clear()
        self._recent.add(rows)
        return True

    def run(self, call: Call, x: Array, out: Any, expected: int = 0) -> Any:
        """`call` is any of the series. A receiver has no `x`, and passes the rows `expected`."""
        plan, lane, general, rows = self.plan, self._lane, self._general, expected or len(x)
        shape = (plan.stretch * rows, *self._row)
        if not ((out is None or is_plain(out, shape, plan.dtype)) and general.begin()):
            return general.perform(self.aim(call, rows), x, out)
        board, family = lane.board, plan.family
        try:
            side, layout = board.turn & 1, (*self._members, rows, *self._row)
            table: Array = ndarray(layout, plan.dtype, board.sides[side])
            if plan.source is None:
                table[lane.rank] = x
            elif plan.source == lane.rank:
                table[...], board.lengths[side] = x, rows
            with LOCK:
                board.post(family.stamp(rows), rows * family.row_bytes, plan.source)
                read = plan.reader(table)
                agreed = board.concurs()
            if agreed:
                result = read(x, out)
                general.idle.append(True)
                return result
            call = self.aim(call, rows)
        except BaseException as error:
            general.drop_out(call, error)
            raise
        return general.resume(call, x, out)

    def aim(self, call: Call, rows: int) -> Call:
        """The call for this length, with its plan. An open call is the same for all lengths."""
        if call.open:
            terms = self.plan.terms.with_rows(rows)
        else:
            call = call.with_rows(rows)
            terms, call.general = call.terms, self._general.perform
        call.plan, call.steady = self._lane.plan(call.kind, terms), not call.open
        return call
