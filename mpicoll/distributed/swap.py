"""Move parcels between the same members again and again, with sizes agreed once."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..arrays import Array
from ..buffers import BYTE, as_bytes, empty
from ..runtime.plan import Call, Link, Plan, Reader
from ..runtime.terms import Terms
from ..transport.steps import Steps
from .caller import Caller

_LINE = 64  # members' slots on the board share no cache line

# Fills the outbox that it was made for from a call's input.
Pack: TypeAlias = Callable[[Any], object]


class Traffic(NamedTuple):
    """Parcels lie end to end in rank order, in an outbox and in an inbox. All count in units.

    Attributes:
        sends: For each member that gets any, where its parcel starts and stops in the outbox.
        receives: The same for the inbox.
        origins: For each sender, where this member's parcel starts in the sender's outbox.
        largest: The size of the largest outbox in the group.
    """

    sends: dict[int, tuple[int, int]]
    receives: dict[int, tuple[int, int]]
    origins: dict[int, int]
    largest: int
    sent: int
    received: int

    def received_counts(self, size: int) -> Array:
        counts = np.zeros(size, np.int64)
        for peer, (start, stop) in self.receives.items():
            counts[peer] = stop - start
        return counts


def announce(caller: Caller, counts: Array) -> Traffic:
    """Tell each member how many units this one has for it."""
    table = np.empty((len(counts), 3), np.int64)
    table[:, 0], table[:, 1], table[:, 2] = counts, counts.cumsum() - counts, counts.sum()
    theirs, origins, totals = caller.all_to_all(table).T
    receives = _spans(theirs)
    return Traffic(
        _spans(counts),
        receives,
        {peer: int(origins[peer]) for peer in receives},
        int(totals.max()),
        int(counts.sum()),
        int(theirs.sum()),
    )


def _spans(counts: Array) -> dict[int, tuple[int, int]]:
    stops = counts.cumsum()
    return {
        peer: (int(stops[peer] - counts[peer]), int(stops[peer]))
        for peer in counts.nonzero()[0].tolist()
    }


class _Writer:
    """Stands in for a member's slot on the board, so that it is packed without a copy."""

    __slots__ = ("_pack",)

    def __init__(self, pack: Pack) -> None:
        self._pack = pack

    def __setitem__(self, everything: object, x: Any) -> None:
        self._pack(x)


class Swap(Plan):
    """Packs its input and returns a view of the inbox, which lasts until the group's next call.

    Args:
        unit: The bytes in a unit of `traffic`.
        packer: Makes the function that fills the given outbox.
        viewer: Makes the result for the given inbox, before there is anything in it.
        inbox: Bytes to receive in, unless they can be read where the sender put them.
    """

    def __init__(
        self,
        terms: Terms,
        link: Link,
        traffic: Traffic,
        unit: int,
        packer: Callable[[Array], Pack],
        viewer: Callable[[Array], Any],
        inbox: Array | None = None,
    ) -> None:
        super().__init__(terms, link)
        self._traffic, self._unit, self._packer, self._viewer = traffic, unit, packer, viewer
        self._inbox = inbox
        self._boxes: tuple[Pack, dict[int, Array], dict[int, Array], Any] | None = None
        self.nbytes = -(-traffic.largest * unit // _LINE) * _LINE
        self.shape, self.dtype = (self.nbytes,), BYTE
        self.rides = not self.nbytes or (
            self.hint == "auto" and link.can_ride(self.nbytes * link.size, self.hint)
        )

    def writer(self, mine: Array) -> Any:
        return _Writer(self._packer(mine[: self._traffic.sent * self._unit]))

    def reader(self, table: Array) -> Reader:
        parcels = self._parcels_on(table)
        if len(parcels) <= 1:
            in_place = self._viewer(parcels[0] if parcels else table[0, :0])
            return lambda x, out: in_place
        inbox = self._own_inbox()
        view = self._viewer(inbox)

        def join(x: Array, out: object) -> Any:
            np.concatenate(parcels, out=inbox)
            return view

        return join

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        if self._boxes is None:
            traffic, inbox = self._traffic, self._own_inbox()
            outbox = self._allocate(traffic.sent)
            parcels = self._cut(outbox, traffic.sends), self._cut(inbox, traffic.receives)
            self._boxes = self._packer(outbox), *parcels, self._viewer(inbox)
        pack, sends, receives, view = self._boxes
        pack(x)
        route = yield from self.link.route(self.hint, pairwise=True)
        yield from route.swap(sends, receives)
        return view

    def _parcels_on(self, table: Array) -> list[Array]:
        unit, origins = self._unit, self._traffic.origins
        return [
            table[peer, origins[peer] * unit :][: (stop - start) * unit]
            for peer, (start, stop) in self._traffic.receives.items()
        ]

    def _own_inbox(self) -> Array:
        if self._inbox is None:
            self._inbox = self._allocate(self._traffic.received)
        return self._inbox

    def _allocate(self, units: int) -> Array:
        return empty((units * self._unit,), BYTE)

    def _cut(self, box: Array, spans: dict[int, tuple[int, int]]) -> dict[int, Array]:
        return {peer: box[a * self._unit : b * self._unit] for peer, (a, b) in spans.items()}


class KeyedSwap(Swap):
    """Many may be under way, so the input comes packed and the result is bytes of its own."""

    def __init__(self, terms: Terms, link: Link, traffic: Traffic, unit: int) -> None:
        super().__init__(terms, link, traffic, unit, _copier, np.copy)

    def reader(self, table: Array) -> Reader:
        parcels = self._parcels_on(table) or [table[0, :0]]
        return lambda x, out: np.concatenate(parcels)

    def transfer(self, call: Call, x: Array, out: Array | None) -> Steps[Any]:
        traffic = self._traffic
        inbox = self._allocate(traffic.received)
        route = yield from self.link.route(self.hint, pairwise=True)
        yield from route.swap(
            self._cut(as_bytes(x), traffic.sends), self._cut(inbox, traffic.receives)
        )
        return inbox


def _copier(outbox: Array) -> Pack:
    return lambda packed: np.copyto(outbox, as_bytes(packed))
