"""Every member gets all members' arrays, joined on axis 0."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..arrays import Array, Shape, as_pattern
from ..buffers import as_bytes, snapshot
from ..runtime.plan import Call, Reader, copier, deliver
from ..transport.steps import Steps
from .arguments import check_shape, joined, terms_of
from .ragged import Ragged, byte_bounds, count_rows, join
from .sharing import Shareable


def describe(
    size: int,
    x: Array,
    hint: object,
    ragged: object = False,
    shared: object = False,
    shape: object = None,
) -> Call:
    terms = terms_of("all_gather", x, hint, ragged=bool(ragged), shared=bool(shared))
    if ragged:
        return Call(RaggedAllGather, terms, as_pattern(shape))
    pinned = check_shape(as_pattern(shape), joined(x.shape, size), x.dtype)
    return Call(AllGather, terms, pinned=pinned)


class AllGather(Shareable):
    result: Shape

    def prepare(self) -> None:
        self.result = joined(self.shape, self.link.size)
        self.rides, self.stretch = self.rides_with(self.nbytes), self.link.size

    def rides_with(self, nbytes: int) -> bool:
        return not self.shared and self.link.can_ride(nbytes * self.link.size, self.hint)

    def reader(self, table: Array) -> Reader:
        return copier(table.reshape(joined(table.shape[1:], len(table))))

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        return self._join(x, out, self.result, self._bounds)

    @cached_property
    def _bounds(self) -> Sequence[int]:
        size, nbytes = self.link.size, self.nbytes
        return range(0, nbytes * size + 1, nbytes) if nbytes else [0] * (size + 1)

    def _join(
        self, x: Array, out: Array | None, shape: Shape, bounds: Sequence[int]
    ) -> Steps[Array]:
        if self.shared or (self.hint == "auto" and self.link.saves_traffic(bounds[-1])):
            mine = as_bytes(self.stage(x, None, None)[0])
            whole = yield from self.link.assemble(mine, bounds, shape, self.dtype)
            if whole is not None and self.shared:
                return whole
            if whole is not None:
                return snapshot(whole, self.dtype) if out is None else deliver(whole, out)
        source, target = self.stage(x, out, shape)
        route = yield from self.link.route(self.hint)
        yield from route.all_gather(as_bytes(source), as_bytes(target), bounds)
        return self.seal(deliver(target, out))


class RaggedAllGather(AllGather):
    def prepare(self) -> None:
        pass

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        counts, shape, parts = yield from count_rows(self, x, out, call.private)
        if parts is None or self.shared:
            return Ragged((yield from self._join(x, out, shape, byte_bounds(self, counts))), counts)
        return Ragged(join(self, parts, shape, out), counts)
