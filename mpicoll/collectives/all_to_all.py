"""Each member gets one run of rows from every member, joined in rank order."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..arrays import Array, Shape, as_ints
from ..buffers import as_bytes
from ..errors import InvalidArgumentError
from ..runtime.plan import Call, Plan, Reader, deliver
from ..transport.steps import Steps
from .arguments import rows_of, terms_of
from .ragged import ANY_LENGTH, Ragged, byte_bounds, confirm_shape, join, rider, wish

_MOST_TALLIED = 32  # up to this many members, all see the whole table of counts in one vote


def describe(size: int, x: Array, hint: object, counts: object = None) -> Call:
    rows = rows_of(x)
    if counts is None:
        if rows % size:
            raise InvalidArgumentError(
                f"the input's {rows} rows do not make {size} equal parts; "
                "pad it, or pass counts to Group.all_to_all"
            )
        return Call(AllToAll, terms_of("all_to_all", x, hint))
    listed = as_ints(counts, "counts")
    if len(listed) != size or min(listed) < 0 or sum(listed) != rows:
        raise InvalidArgumentError(
            f"counts must be {size} numbers, none negative, that add up to the input's {rows} "
            f"rows, not {listed}"
        )
    return Call(RaggedAllToAll, terms_of("all_to_all", x, hint, ragged=True), listed)


class AllToAll(Plan):
    def prepare(self) -> None:
        self.result = self.shape
        self.rides = self.link.can_ride(self.nbytes * self.link.size, self.hint)

    def reader(self, table: Array) -> Reader:
        size, shape = self.link.size, self.shape
        parts = table.reshape(size, size, shape[0] // size, *shape[1:])[:, self.link.rank]
        by_member = parts.shape

        def read(x: Array, out: Any) -> Any:
            if out is None:
                return parts.copy().reshape(shape)
            out.reshape(by_member)[...] = parts
            return out

        return read

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        counts = [self.shape[0] // self.link.size] * self.link.size
        return self._move(x, out, self.shape, counts, counts)

    def _move(
        self,
        x: Array,
        out: Array | None,
        shape: Shape,
        sent: Sequence[int],
        received: Sequence[int],
    ) -> Steps[Array]:
        source, target = self.stage(x, out, shape)
        route = yield from self.link.route(self.hint, pairwise=True)
        yield from route.exchange(self._cut(source, sent), self._cut(target, received))
        return deliver(target, out)

    def _cut(self, array: Array, counts: Sequence[int]) -> dict[int, Array]:
        data = as_bytes(array)
        return dict(enumerate(data[a:b] for a, b in pairwise(byte_bounds(self, counts))))


class RaggedAllToAll(AllToAll):
    def prepare(self) -> None:
        pass

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        link, sent, row = self.link, call.private, self.family.row_bytes
        if link.size > _MOST_TALLIED:
            counts, suits_all = (yield from self._swap_counts(sent)), False
        else:
            numbers, slots = yield from link.pool((*sent, wish(self, out, None)), rider(self, x))
            width, suits_all, parts = link.size + 1, True, []
            counts, most = numbers[link.rank :: width], link.pool_bytes(self.hint)
            for member, at in enumerate(range(0, len(numbers), width)):
                *theirs, wished = numbers[at : at + width]
                suits_all &= wished in (ANY_LENGTH, sum(numbers[member::width]))
                if sum(theirs) * row <= most:
                    start = sum(theirs[: link.rank]) * row
                    parts.append(slots[member][start : start + counts[member] * row])
            if suits_all and len(parts) == link.size:
                return Ragged(join(self, parts, (sum(counts), *self.shape[1:]), out), counts)
        shape = (sum(counts), *self.shape[1:])
        if not suits_all:
            yield from confirm_shape(self, shape, out, None)
        return Ragged((yield from self._move(x, out, shape, sent, counts)), counts)

    def _swap_counts(self, sent: list[int]) -> Steps[list[int]]:
        counts = np.empty(self.link.size, np.int64)
        route = yield from self.link.route(self.hint, pairwise=True)
        rows = (each.view(np.uint8).reshape(-1, 8) for each in (np.array(sent, np.int64), counts))
        yield from route.exchange(*(dict(enumerate(each)) for each in rows))
        received: list[int] = counts.tolist()
        return received
