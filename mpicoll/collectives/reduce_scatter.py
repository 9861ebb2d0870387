"""Each member gets its own rows of the elementwise combination of all members' arrays."""

from typing import Any

from ..arrays import Array, Shape
from ..buffers import as_bytes, empty
from ..runtime.plan import Call, Plan, Reader, deliver
from ..transport.steps import Steps
from .arguments import rows_of, split, terms_of
from .reduction import Reduction, reduction_options


def describe(size: int, x: Array, hint: object, op: object, final_op: object = None) -> Call:
    rows_of(x)
    options = reduction_options(x.dtype, op, final_op)
    return Call(ReduceScatter, terms_of("reduce_scatter", x, hint, **options))


class ReduceScatter(Plan):
    result: Shape

    def prepare(self) -> None:
        rank, size = self.link.rank, self.link.size
        cuts = split(self.shape[0], size)
        self._rows = list(map(slice, cuts, cuts[1:]))
        self.result = (cuts[rank + 1] - cuts[rank], *self.shape[1:])
        self.rides = self.link.can_ride(self.nbytes * size, self.hint)
        self._reduction = Reduction(self.options, size)

    def reader(self, table: Array) -> Reader:
        return self._reduction.reader(table[:, self._rows[self.link.rank]])

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        link = self.link
        source, target = self.stage(x, out, self.result)
        others = [member for member in range(link.size) if member != link.rank]
        theirs = empty((len(others), *self.result), self.dtype)
        route = yield from link.route(self.hint, pairwise=True)
        yield from route.exchange(
            {member: as_bytes(source[self._rows[member]]) for member in others},
            dict(zip(others, map(as_bytes, theirs), strict=True)),
        )
        terms = list(theirs)
        terms.insert(link.rank, source[self._rows[link.rank]])
        return deliver(self._reduction.combine(terms, target), out)
