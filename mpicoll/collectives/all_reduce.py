"""Every member gets the elementwise combination of all members' arrays, in the same bits."""

from typing import Any

from ..arrays import Array, Shape
from ..runtime.plan import Call, Plan, Reader, deliver
from ..transport.steps import Steps
from .arguments import terms_of
from .reduction import Reduction, reduction_options


def describe(size: int, x: Array, hint: object, op: object, final_op: object = None) -> Call:
    return Call(
        AllReduce, terms_of("all_reduce", x, hint, **reduction_options(x.dtype, op, final_op))
    )


class AllReduce(Plan):
    result: Shape
    stretch = 1

    def prepare(self) -> None:
        size = self.link.size
        self.result, self._reduction = self.shape, Reduction(self.options, size)
        self.rides = self.rides_with(self.nbytes)

    def rides_with(self, nbytes: int) -> bool:
        # A rider is folded whole by every member, which pays only for two, or when it is small.
        total = nbytes * self.link.size
        return (self.link.size <= 2 or total <= 64 << 10) and self.link.can_ride(total, self.hint)

    def reader(self, table: Array) -> Reader:
        return self._reduction.reader(table)

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        source, target = self.stage(x, out, self.shape, in_place=True)
        if self.link.size == 1:
            target[...] = source
        else:
            route = yield from self.link.route(self.hint)
            yield from route.all_reduce(
                source.reshape(-1), target.reshape(-1), self._reduction.fold
            )
        return deliver(self._reduction.conclude(target), out)
