"""The root gets all members' arrays, joined on axis 0."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..arrays import Array, Shape, as_int_in
from ..buffers import as_bytes
from ..runtime.plan import Call, Plan, Reader, copier, deliver
from ..transport.steps import Steps
from .arguments import joined, terms_of
from .ragged import Ragged, byte_bounds, count_rows, join


def describe(size: int, x: Array, hint: object, root: object, ragged: object) -> Call:
    terms = terms_of(
        "gather", x, hint, ragged=bool(ragged), root=as_int_in(root, "root", 0, size - 1)
    )
    return Call(RaggedGather if ragged else Gather, terms)


class Gather(Plan):
    def prepare(self) -> None:
        if self.link.rank == self.options["root"]:
            self.result = joined(self.shape, self.link.size)
        self.rides = self.link.can_ride(self.nbytes * self.link.size, self.hint)

    def reader(self, table: Array) -> Reader:
        return (lambda x, out: None) if self.result is None else copier(table.reshape(self.result))

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        return self._join(
            x, out, self.result, range(0, self.nbytes * self.link.size + 1, self.nbytes)
        )

    def _join(
        self, x: Array, out: Array | None, shape: Shape | None, bounds: Sequence[int]
    ) -> Steps[Array | None]:
        source, target = self.stage(x, out, shape)
        whole = as_bytes(target)
        parts = () if shape is None else (whole[a:b] for a, b in pairwise(bounds))
        route = yield from self.link.route(self.hint, pairwise=True)
        yield from route.exchange({self.options["root"]: as_bytes(source)}, dict(enumerate(parts)))
        return None if shape is None else deliver(target, out)


class RaggedGather(Gather):
    def prepare(self) -> None:
        pass

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        is_root = self.link.rank == self.options["root"]
        counts, shape, parts = yield from count_rows(self, x, out if is_root else None, None)
        if parts is not None:
            return Ragged(join(self, parts, shape, out) if is_root else None, counts)
        bounds = byte_bounds(self, counts)
        return Ragged((yield from self._join(x, out, shape if is_root else None, bounds)), counts)
