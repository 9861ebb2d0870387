"""`whole[indices]` and its transpose, for an array that is split over a group on axis 0."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..arrays import Array, as_int_in
from ..buffers import as_bytes, may_overlap, snapshot
from ..caches import keep
from ..collectives.reduction import QUIET
from ..runtime.plan import Call, deliver
from .arguments import gather_arguments, in_range, read_indices, scatter_arguments, workable
from .caller import Caller
from .reading import Readings
from .routing import Routing
from .rows import Row, taker
from .swap import KeyedSwap, Swap, Traffic
from .writing import Writings

if TYPE_CHECKING:
    from ..runtime.keyed import Ticket
    from ..runtime.team import Team

_FIRST_KEY = 2**31  # above every instance key
_MOST_ROWS = 2**48
_MOST_KEPT = 16
_numbers = itertools.count(1)


class Transfer:
    """A gather or scatter that has been started. Every member must `wait` for it."""

    def __init__(self, ticket: Ticket, finish: Callable[[Array], Array]) -> None:
        self._ticket = ticket
        self._finish: Callable[[Array], Array] | None = finish

    def done(self) -> bool:
        """Move it along without blocking; return whether `wait` needs no more from the others."""
        return self._ticket.test()

    def wait(self) -> Array:
        """Block, then return what the blocking method would: the same array on every call.

        Raises:
            MismatchError: On every member, if they disagree or another's call was refused.
        """
        result: Array = self._ticket.outcome()
        if self._finish:
            finish, self._finish = self._finish, None
            result = self._ticket.result = finish(result)
        return result


class IndexPlan:
    """Fixed indices into an array that is split on axis 0. Get one from `Group.index_plan`.

    It serves any dtype and trailing shape. `gather` and `scatter` are collective like the group's
    methods: they block, match by call order and take the same keywords. A member with a bad
    argument raises `InvalidArgumentError` and the others `MismatchError`, as all do if they differ
    in plan, dtype, trailing shape or op. The shard is then unchanged and the group stays usable.

    Attributes:
        shape: The shape of this member's indices.
        local_rows: The rows in this member's shard.
        total_rows: The rows in the whole array.
    """

    def __init__(
        self, team: Team, local_rows: object, indices: object, timeout: object, hint: object
    ) -> None:
        caller = Caller(team, "index_plan", timeout, hint)
        with caller.checking():
            rows = self.local_rows = as_int_in(local_rows, "local_rows", 0, _MOST_ROWS)
            array = read_indices(indices)
        table = caller.meet(caller.terms(), lambda link: link.tally(rows, next(_numbers)))
        bounds = np.append(0, table[:, 0].cumsum())
        self.shape, self.total_rows = array.shape, int(bounds[-1])
        with caller.checking():
            flat = in_range(array, self.total_rows, team.hub.rank)
        routing = self._routing = Routing(caller, bounds, flat)
        self._team, self._number = team, int(table[0, 1])
        self._readings = Readings(routing, self.shape)
        self._writings = Writings(routing, caller.link.rank)
        self._gathers: dict[object, Callable[[Array, Any], Array]] = {}
        self._scatters: dict[object, Callable[[Array, Array], None]] = {}
        self._keyed_calls: dict[object, Call] = {}

    def __repr__(self) -> str:
        return f"<mpicoll.IndexPlan {self._number}, {list(self.shape)} of {self.total_rows} rows>"

    def gather(
        self,
        x: ArrayLike,
        *,
        out: Array | None = None,
        timeout_seconds: float | None = None,
        communication_hint: str = "auto",
    ) -> Array:
        """Return `whole[indices]`, where `x` is this member's shard of `whole`."""
        if type(x) is ndarray and x.flags.c_contiguous:
            try:
                run = self._gathers[x.dtype, x.shape, timeout_seconds, communication_hint]
            except (KeyError, TypeError):
                pass
            else:
                if out is None or (
                    type(out) is ndarray
                    and out.shape == self.shape + x.shape[1:]
                    and out.dtype == x.dtype
                    and out.flags.carray
                    and not (x.dtype.names or may_overlap(out, x))
                ):
                    return run(x, out)
        caller = Caller(self._team, "IndexPlan.gather", timeout_seconds, communication_hint)
        with caller.checking():
            shard, target = gather_arguments(self.local_rows, self.shape, x, out)
        key = shard.dtype, shard.shape, *caller.key
        run = self._gathers.get(key) or keep(
            self._gathers, key, self._bind_gather(caller, shard), _MOST_KEPT
        )
        return deliver(run(shard, target), out)

    def scatter(
        self,
        updates: ArrayLike,
        x: Array,
        op: str = "sum",
        *,
        timeout_seconds: float | None = None,
        communication_hint: str = "auto",
    ) -> Array:
        """Do `np.add.at(whole, indices, updates)` in place, for all members; return `x`.

        The order of the arithmetic is fixed, so a repeat gives the same bits.

        Args:
            updates: They broadcast to the shape of `gather`'s result, and are cast to `x`'s dtype.
            x: This member's shard: a writable NumPy array of any layout.
            op: "sum", "prod", "min", "max" or "replace". Under "replace" the last update wins,
                counting through the members in rank order.
        """
        if type(x) is ndarray is type(updates) and x.flags.carray and updates.flags.c_contiguous:
            types = x.dtype, x.shape, updates.dtype, updates.shape
            try:
                run = self._scatters[types, op, timeout_seconds, communication_hint]
            except (KeyError, TypeError):
                pass
            else:
                if not (x.dtype.names or may_overlap(x, updates)):
                    run(updates, x)
                    return x
        caller = Caller(self._team, "IndexPlan.scatter", timeout_seconds, communication_hint)
        with caller.checking():
            values, shard, name = scatter_arguments(self.local_rows, self.shape, updates, x, op)
        work = workable(shard)
        key = (work.dtype, work.shape, values.dtype, values.shape), op, *caller.key
        run = self._scatters.get(key) or keep(
            self._scatters, key, self._bind_scatter(caller, work, name), _MOST_KEPT
        )
        run(values.copy() if may_overlap(work, values) else values, work)
        return deliver(work, x)

    def start_gather(
        self,
        x: ArrayLike,
        *,
        out: Array | None = None,
        timeout_seconds: float | None = None,
        communication_hint: str = "auto",
    ) -> Transfer:
        """Begin `gather` and return at once. `x` may then change; leave `out` alone until `wait`.

        Members start one plan's transfers in the same order. Those of different plans, and the
        waits, may come in any order.
        """
        caller = self._keyed("IndexPlan.start_gather", timeout_seconds, communication_hint)
        with caller.checking():
            shard, target = gather_arguments(self.local_rows, self.shape, x, out)
        row, traffic = Row.of(shard), self._routing.answers
        outbox = taker(self._routing.served, row.empty(traffic.sent))(shard)
        ticket = self._submit(caller, traffic, outbox)
        begin, finish, _ = self._readings.for_rows(row)
        begun = begin(shard, target)
        return Transfer(
            ticket, lambda inbox: deliver(finish(row.view(traffic.received, inbox), begun), out)
        )

    def start_scatter(
        self,
        updates: ArrayLike,
        x: Array,
        op: str = "sum",
        *,
        timeout_seconds: float | None = None,
        communication_hint: str = "auto",
    ) -> Transfer:
        """Begin `scatter` and return at once. `updates` may then change; `x` changes in `wait`.

        Transfers pair as for `start_gather`.
        """
        caller = self._keyed("IndexPlan.start_scatter", timeout_seconds, communication_hint)
        with caller.checking():
            values, shard, name = scatter_arguments(self.local_rows, self.shape, updates, x, op)
        row, traffic = Row.of(shard), self._routing.asks
        arrange, packer, apply = self._writings.for_rows(row, name)
        values = values.reshape(self._routing.count, *row.shape)
        values = arrange(values) if arrange else snapshot(values, row.dtype)
        outbox, quietly = row.empty(traffic.sent), QUIET.copy().run
        quietly(packer(outbox), values)

        def finish(inbox: Array) -> Array:
            work = workable(shard)
            quietly(apply, work, values, row.view(traffic.received, inbox))
            return deliver(work, x)

        return Transfer(self._submit(caller, traffic, outbox, op=name), finish)

    def _bind_gather(self, caller: Caller, shard: Array) -> Callable[[Array, Any], Array]:
        team, served, traffic = self._team, self._routing.served, self._routing.answers
        row, terms = Row.of(shard), caller.terms(shard, plan=self._number)
        begin, finish, inbox = self._readings.for_rows(row)
        plan = Swap(
            terms,
            caller.link,
            traffic,
            row.nbytes,
            lambda outbox: taker(served, row.view(traffic.sent, outbox)),
            partial(row.view, traffic.received),
            None if inbox is None else as_bytes(inbox),
        )
        call = caller.call(terms, plan)

        def run(x: Array, out: Any) -> Array:
            swap = call.general if team.closed or team.failure else call.run
            return finish(swap(call, x, None), begin(x, out))

        return run

    def _bind_scatter(
        self, caller: Caller, shard: Array, op: str
    ) -> Callable[[Array, Array], None]:
        team, traffic = self._team, self._routing.asks
        row, terms = Row.of(shard), caller.terms(shard, plan=self._number, op=op)
        arrange, packer, apply = self._writings.for_rows(row, op)
        plan = Swap(
            terms,
            caller.link,
            traffic,
            row.nbytes,
            lambda outbox: packer(row.view(traffic.sent, outbox)),
            partial(row.view, traffic.received),
        )
        call = caller.call(terms, plan)
        flat = None if len(self.shape) == 1 else (self._routing.count, *row.shape)

        def run(updates: Array, x: Array) -> None:
            if flat:
                updates = updates.reshape(flat)
            if arrange:
                updates = arrange(updates)
            swap = call.general if team.closed or team.failure else call.run
            apply(x, updates, swap(call, updates, None))

        quietly: Callable[..., None] = QUIET.copy().run
        return partial(quietly, run)

    def _keyed(self, op: str, timeout: object, hint: object) -> Caller:
        return Caller(self._team, op, timeout, hint, _FIRST_KEY + self._number)

    def _submit(self, caller: Caller, traffic: Traffic, outbox: Array, **options: str) -> Ticket:
        row = Row.of(outbox)
        key = caller.op, row, *options.values(), *caller.key
        if not (call := self._keyed_calls.get(key)):
            terms = caller.terms(outbox, plan=self._number, **options)
            plan = KeyedSwap(terms, caller.link, traffic, row.nbytes)
            call = keep(self._keyed_calls, key, caller.call(terms, plan), _MOST_KEPT)
        return self._team.keyed.submit(caller.op, _FIRST_KEY + self._number, call, outbox)
