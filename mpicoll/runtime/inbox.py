"""The receiving side of named channels: match each message with a receive, first in, first out."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, count
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..arrays import Array, DType, Pattern
from ..buffers import BYTE, empty
from ..transport import parcels
from ..transport.mail import PARCEL
from ..transport.parcels import INSIDE
from ..transport.ring import Inlet
from ..transport.room import PIECE, Inflow
from ..transport.steps import LOCK
from .census import Census
from .endpoints import Address, Message, Name, Receive, read_label

_Peer = TypeVar("_Peer")
_Item = TypeVar("_Item")
_Lines: TypeAlias = dict[Name, dict[_Peer, deque[_Item]]]  # a queue for each name and source


class Inbox:
    def __init__(self, census: Census, carrier: parcels.Parcels) -> None:
        hub, self._census = census.hub, census
        self._hub, self._parcels = hub, carrier
        self._inlets: Mapping[Any, Inlet] = hub.mail.inlets
        self._unread = hub.mail.unread
        self._glances = (None,) * (1 if hub.layout.crowded else 200)
        self.addresses: dict[object, Address] = {}
        self._receives: _Lines[int | None, Receive] = {}
        # The usual case skips the queues: a receive whose name no message or other receive has.
        self._lone: dict[Name, Receive] = {}
        self._messages: _Lines[int, Message] = {}
        self._unshipped: dict[int, Message] = {}  # by id, for those that need a claim
        self._serials = count(1)
        hub.mail.handlers[PARCEL] = self._on_parcel
        hub.mail.note_handlers.update(retract=self._on_retract)

    def address(
        self, name: Name, source: int | None, timeout: float, dtype: DType | None, shape: Pattern
    ) -> Address:
        return Address(self._census, self, name, source, timeout, dtype, shape)

    def enqueue(self, address: Address, receive: Receive | None = None) -> Receive:
        """Queue `receive`, or a new one."""
        receive, name = receive or Receive(address, next(self._hub.ids)), address.name
        with LOCK:
            if name in self._lone or name in self._receives or name in self._messages:
                self._file(name)
                _append(self._receives, name, receive.peer, receive)
                self._match(name)
            else:
                self._lone[name] = receive
        return receive

    def expect(self, receive: Receive) -> Array | None:
        """Finish a lone receive from its source's ring, if a message like the last comes soon."""
        address, hub = receive.address, self._hub
        label, inlet = address.accepted, self._inlets.get(address.peer)
        # Now and then the general path must run, as it serves the other ranks.
        if not (label and inlet and inlet.count & 63) or label.carrier != INSIDE or hub.trace:
            return None
        if hub.only_thread:
            hub.check_thread(receive.OP_NAME)
        with LOCK:
            if self._unread or self._lone.get(address.name) is not receive:
                return None
            del self._lone[address.name]
            try:
                if letter := inlet.expect(label.head, self._glances):
                    array: Array = np.ndarray(label.shape, label.dtype, letter, label.start)
                    receive.result, receive.done = array, True
                    return array
            finally:
                if not receive.done:
                    self.enqueue(address, receive)
        return None

    def cancel(self, receive: Receive) -> None:
        self._file(receive.name)
        # An exception from a signal handler can have dropped it.
        if receive in self._receives.get(receive.name, {}).get(receive.peer, ()):
            _remove(self._receives, receive.name, receive.peer, receive)
        self._match(receive.name)

    def lone(self, name: Name) -> Receive | None:
        return self._lone.get(name)

    def pending_names(self) -> list[str]:
        return [name for name in self._messages if isinstance(name, str)]

    def has_message(self, name: Name, source: int | None) -> bool:
        return name in self._messages and (source is None or source in self._messages[name])

    def receives(self) -> Iterator[Receive]:
        queued = (line for lines in self._receives.values() for line in lines.values())
        return chain(self._lone.values(), *queued)

    def unclaimed(self) -> Iterator[tuple[str, list[int]]]:
        """The channels on which no receive waits, with the sender of each message for this rank."""
        for name in self.pending_names():
            messages = chain.from_iterable(self._messages[name].values())
            senders = [m.source for m in messages if m.label.carrier != parcels.OFFERED]
            if senders and name not in self._receives:
                yield name, senders

    def clear(self) -> None:
        for table in self._lone, self._receives, self._messages, self._unshipped:
            table.clear()

    def _file(self, name: Name) -> None:
        """Move a lone receive into the queues, as it is about to get company."""
        if lone := self._lone.pop(name, None):
            _append(self._receives, name, lone.peer, lone)

    def _match(self, name: Name) -> None:
        # A message whose data is on its way holds up its source's line and its receive's, no more.
        held: list[tuple[int, int | None]] = []
        while name in self._messages and name in self._receives:
            pair = _first_pair(self._messages[name], self._receives[name], held)
            if pair is None:
                return
            receive, message = pair
            if (dtype := receive.accept(message.source, message.label)) is not None:
                if message.data is None:
                    self._request(receive, message)
                if message.data is None:
                    held.append((message.source, receive.peer))
                    continue
                receive.message, receive.streamed = None, message.label.carrier == parcels.SEGMENT
                array: Array = np.ndarray(message.label.shape, dtype, message.data, message.start)
                receive.end(array, None)
                self._hub.mail.acknowledge(message.source, message.id)
                _remove(self._messages, name, message.source, message)
            _remove(self._receives, name, receive.peer, receive)

    def _request(self, receive: Receive, message: Message) -> None:
        receive.message, receive.met = message, time.monotonic()
        if message.asked:
            return
        message.asked = True
        if message.room:
            nbytes = message.label.nbytes
            inflow = Inflow(message.room, data := empty((nbytes,), BYTE))
            try:
                if inflow.pull(self._glances):
                    message.data = data
            finally:
                if message.data is None:
                    self._hub.mail.watch(inflow.pull, nbytes, partial(self._arrived, message, data))
        else:
            self._hub.mail.note(message.source, "claim", id=message.id)

    def _arrived(self, message: Message, data: Array) -> None:
        message.data = data
        self._match(message.name)

    def _on_parcel(self, source: int, letter: bytearray) -> int | None:
        """Returns the id as a receipt, if a receive has taken the message at once."""
        length = parcels.HEADER.unpack_from(letter)[2]
        label = read_label(bytes(letter[:length]))
        id: int = parcels.ID.unpack_from(letter, length)[0]
        name = id if label.name is None else label.name
        room = (
            self._parcels.attach(letter, label.start) if label.carrier == parcels.SEGMENT else None
        )
        if lone := self._lone.get(name):
            is_here = label.nbytes <= PIECE if room else label.carrier == INSIDE
            if is_here and lone.address.peer in (source, None):
                del self._lone[name]
                if (dtype := lone.accept(source, label)) is not None:
                    if room:
                        lone.streamed = True
                        lone.end(np.ndarray(label.shape, dtype, room.data).copy(), None)
                    else:
                        lone.end(np.ndarray(label.shape, dtype, letter, label.start), None)
                    return id
            self._file(name)
        message = self._unshipped.pop(id, None) or Message(source, id, name, label)
        message.label, message.room = label, room
        self._queue(message, letter)
        return None

    def _queue(self, message: Message, letter: bytearray) -> None:
        source, label = message.source, message.label
        if label.carrier == INSIDE:
            message.data, message.start = letter, label.start
        elif label.carrier == parcels.BODY:
            message.asked, body = True, empty((label.nbytes,), BYTE)
            self._hub.mail.receive_body(source, body, partial(self._arrived, message, body))
        else:
            message.asked = False
            if message.room is None:
                self._unshipped[message.id] = message
        if not message.serial:
            message.serial = next(self._serials)
            _append(self._messages, message.name, source, message)
        if message.name in self._receives:
            self._match(message.name)

    def _on_retract(self, source: int, id: int) -> None:
        message = self._unshipped.pop(id)
        _remove(self._messages, message.name, source, message)
        for line in self._receives.get(message.name, {}).values():
            if line[0].message is message:
                line[0].message = None
        self._match(message.name)


def _append(lines: _Lines[_Peer, _Item], name: Name, peer: _Peer, item: _Item) -> None:
    by_peer = lines.get(name)
    if by_peer is None:
        lines[name] = {peer: deque((item,))}
    else:
        by_peer.setdefault(peer, deque()).append(item)


def _remove(lines: _Lines[_Peer, _Item], name: Name, peer: _Peer, item: _Item) -> None:
    by_peer = lines[name]
    if len(by_peer[peer]) > 1:
        by_peer[peer].remove(item)
    elif len(by_peer) > 1:
        del by_peer[peer]
    else:
        del lines[name]


def _first_pair(
    messages: dict[int, deque[Message]],
    receives: dict[int | None, deque[Receive]],
    held: list[tuple[int, int | None]],
) -> tuple[Receive, Message] | None:
    """The oldest receive that has a message to take, and the oldest such message."""
    first = None
    if held:
        sources, peers = map(set, zip(*held, strict=True))
        messages = {source: line for source, line in messages.items() if source not in sources}
        receives = {peer: line for peer, line in receives.items() if peer not in peers}
    for source, line in messages.items():
        for peer in source, None:
            if peer in receives:
                pair = receives[peer][0], line[0]
                if not first or (pair[0].id, pair[1].serial) < (first[0].id, first[1].serial):
                    first = pair
    return first
