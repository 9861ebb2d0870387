"""Every member gets one member's array."""

from typing import Any

from ..arrays import Array, Shape, as_dtype, as_int_in, as_pattern
from ..buffers import as_bytes
from ..runtime.plan import NOTHING, Call, Reader, copier, deliver
from ..runtime.terms import encode_dtype
from ..transport.steps import Steps
from .arguments import check_shape, terms_of
from .sharing import Shareable


def describe(size: int, x: Array | None, hint: object, root: object, shared: object) -> Call:
    """Off the root, `x` is the member's `out`."""
    options: dict[str, Any] = {"root": as_int_in(root, "root", 0, size - 1), "shared": bool(shared)}
    return Call(Broadcast, terms_of("broadcast", x, hint, **options))


def describe_receive(
    size: int, x: Array | None, hint: object, root: object, shared: object
) -> Call:
    return describe(size, None, hint, root, shared)


def describe_keyed_send(size: int, x: Array, hint: object, sender: int, shape: object) -> Call:
    pinned = check_shape(as_pattern(shape), x.shape, x.dtype)
    return Call(Broadcast, terms_of("broadcast", x, hint, sender=sender), pinned=pinned)


def describe_keyed_receive(size: int, x: Array, hint: object, dtype: object, shape: object) -> Call:
    terms = terms_of("broadcast", None, hint, sender=None)
    code = None if dtype is None else encode_dtype(as_dtype(dtype, "dtype"))
    return Call(Broadcast, terms._replace(dtype=code, shape=as_pattern(shape)))


class Broadcast(Shareable):
    source: int
    result: Shape
    stretch = 1

    def prepare(self) -> None:
        sender = self.options.get("sender")  # a scope rank, known before the group is formed
        self.source = self.options["root"] if sender is None else self.link.ranks.index(sender)
        self.result = self.shape
        self.rides, self._owns_input = self.rides_with(self.nbytes), sender is not None

    def rides_with(self, nbytes: int) -> bool:
        return not self.shared and self.link.can_ride(nbytes, self.hint, alone=True)

    def reader(self, table: Array) -> Reader:
        copy = copier(table)
        if self.link.rank != self.source:
            return copy
        if self._owns_input:
            return lambda x, out: x
        return lambda x, out: out if out is x else copy(x, out)

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        link, is_root = self.link, self.link.rank == self.source
        x = x if is_root else NOTHING
        if self.shared:
            bounds = [0] * (self.source + 1) + [self.nbytes] * (link.size - self.source)
            mine = as_bytes(self.stage(x, None, None)[0])
            if (
                result := (yield from link.assemble(mine, bounds, self.shape, self.dtype))
            ) is not None:
                return result
        if is_root and self._owns_input:
            out = x
        source, target = self.stage(x, out, self.shape, in_place=True)
        route = yield from link.route(self.hint)
        yield from route.broadcast(
            as_bytes(source) if is_root else None,
            None if target is source else as_bytes(target),
            self.source,
        )
        return self.seal(deliver(target, out))
