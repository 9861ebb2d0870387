"""Short letters between any two ranks of a scope, delivered in order for each pair."""

import json
import struct
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mpi4py import MPI

from ..arrays import Array
from . import segment
from .mpi import pieces
from .ring import RING_BYTES, Handler, Inlet, Outlet
from .steps import PULSE

# A letter's first byte is its kind. The mailbox keeps those up to _INVITATION to itself, and
# those from PARCEL on count towards a ring.
_KINDS = range(8)
_FRAGMENT, _LAST_FRAGMENT, _INVITATION, _RECEIPT, _NOTE, VOTE, PARCEL, REQUEST = _KINDS
_RECEIPT_FORM = struct.Struct("<Bq")

_LETTER_TAG, _BODY_TAG = 0, 1
# Below common eager limits, so that a sender who has left cannot hold up its receiver.
LONGEST = 4000
_MOST_RINGS = 8  # each way, as every poll looks at all of them
_PARCELS_BEFORE_RING = 8  # a ring takes about as long to set up as these take to send


def _ignore(receipt: int) -> None:
    pass


class Mailbox:
    """Sends letters without waiting, and hands those that arrive to their handlers.

    A note is a letter in JSON, whose fields become its handler's arguments. A body is a large
    buffer that follows a letter; the letter's handler must receive it. Letters go through MPI, or
    through a ring to a neighbour, on this node, that gets many parcels or requests.
    """

    def __init__(self, comm: MPI.Intracomm, neighbours: Iterable[int]) -> None:
        self.comm = comm
        self._sent = self._received = 0  # through MPI
        self.handlers: dict[int, Handler] = {
            _FRAGMENT: self._keep,
            _LAST_FRAGMENT: self._keep,
            _RECEIPT: self._read_receipt,
            _NOTE: self._read_note,
        }
        self.unread: deque[tuple[int, bytearray]] = deque()
        self.note_handlers: dict[str, Callable[..., None]] = {}
        self.on_receipt: Callable[[int], None] = _ignore
        # For each neighbour that has not been offered a ring: the parcels still to come.
        self._until_ring = dict.fromkeys(neighbours, _PARCELS_BEFORE_RING)
        self.outlets: dict[int, Outlet] = {}
        self.inlets: dict[int, Inlet] = {}
        self._keepers: dict[int, Handler] = dict.fromkeys(_KINDS, self._keep)
        self._fragments: dict[int, bytearray] = {}
        self._sending: deque[MPI.Request] = deque()
        self._transfers: deque[tuple[Callable[[], bool], Callable[[], None]]] = deque()
        self._status = MPI.Status()
        self._probe = comm.Improbe

    def send(self, rank: int, letter: bytes) -> None:
        if len(letter) > LONGEST + 1:
            for start in range(0, len(letter), LONGEST):
                kind = _FRAGMENT if start + LONGEST < len(letter) else _LAST_FRAGMENT
                self.send(rank, bytes([kind]) + letter[start : start + LONGEST])
            return
        if rank in self.outlets:
            outlet = self.outlets[rank]
            outlet.collect()
            if outlet.put(letter):
                return
            outlet.bypassed += 1
        self._sent += 1
        request = self.comm.Isend(letter, rank, _LETTER_TAG)
        if not request.Test():
            self._sending.append(request)
        if letter[0] >= PARCEL and rank in self._until_ring:
            self._until_ring[rank] -= 1
            if not self._until_ring[rank]:
                self._invite(rank)

    def note(self, rank: int, topic: str, /, **fields: Any) -> None:
        self.send(rank, bytes([_NOTE]) + json.dumps([topic, fields]).encode())

    def acknowledge(self, rank: int, receipt: int) -> None:
        """Send a receipt that its letter's handler could not give at once."""
        self.send(rank, _RECEIPT_FORM.pack(_RECEIPT, receipt))

    def send_body(self, rank: int, body: Array) -> None:
        requests = [self.comm.Isend(piece, rank, _BODY_TAG) for piece in pieces(body)]
        self.watch(partial(MPI.Request.Testall, requests), body.nbytes, lambda: None)

    def receive_body(self, rank: int, body: Array, arrived: Callable[[], None]) -> None:
        requests = [self.comm.Irecv(piece, rank, _BODY_TAG) for piece in pieces(body)]
        self.watch(partial(MPI.Request.Testall, requests), body.nbytes, arrived)

    def watch(self, finished: Callable[[], bool], nbytes: int, then: Callable[[], None]) -> None:
        """Drive a transfer whenever there is no letter to deliver."""
        PULSE.transfer_began(finished, nbytes)
        self._transfers.append((finished, then))

    def expect(self, source: int, head: bytes, tries: Iterable[object]) -> bytearray | None:
        """The next letter from `source`, if it comes soon and begins with `head`.

        It runs no handler. Any other letter stays in `unread`, until the next `poll`.
        """
        unread, inlet = self.unread, self.inlets.get(source)
        for _ in () if unread else tries:
            if inlet:
                inlet.deliver(self._keepers)
            if not unread and (letter := self._fetch(source)):
                if letter.startswith(head):
                    return letter
                unread.append((source, letter))
            if unread:
                return unread.popleft()[1] if unread[0][1].startswith(head) else None
        return None

    def poll(self) -> bool:
        """Deliver one letter from MPI and from each ring; return whether there was any."""
        found = False
        for inlet in tuple(self.inlets.values()) if self.inlets else ():
            if not self.unread and inlet.deliver(self.handlers):
                found = True
        if not self.unread and (letter := self._fetch(MPI.ANY_SOURCE)):
            self.unread.append((self._status.source, letter))
        if self.unread:
            source, letter = self.unread.popleft()
            if receipt := self.handlers[letter[0]](source, letter):
                self.acknowledge(source, receipt)
            return True
        if self._sending or self._transfers:
            self._reap()
        if self.outlets:
            for outlet in tuple(self.outlets.values()):
                outlet.collect()
        return found

    def counts(self) -> tuple[int, int]:
        """How many letters have been sent, and how many received."""
        return (
            self._sent + sum(outlet.count for outlet in self.outlets.values()),
            self._received + sum(inlet.count for inlet in self.inlets.values()),
        )

    def busy(self) -> bool:
        return bool(self._sending or self._transfers or self.unread)

    def close(self) -> None:
        self.on_receipt = _ignore
        for table in self.handlers, self._keepers, self.note_handlers, self.outlets, self.inlets:
            table.clear()

    def _invite(self, rank: int) -> None:
        del self._until_ring[rank]
        if len(self.outlets) < _MOST_RINGS and (made := segment.create(RING_BYTES)):
            self.send(rank, bytes([_INVITATION]) + json.dumps(made.address).encode())
            self.outlets[rank] = Outlet(made, self.on_receipt)

    def _fetch(self, source: int) -> bytearray | None:
        """Take a letter from MPI. One that cannot be handled as it is goes the way of `_keep`."""
        # MPICH 5.0 can lose a message to a posted wildcard receive, if they come from both this
        # node and another. A probe is not affected, and leaves nothing to cancel.
        status = self._status
        while not self.unread and (message := self._probe(source, _LETTER_TAG, status)):
            letter = bytearray(status.count)
            message.Recv(letter)
            self._received += 1
            if self.inlets and status.source in self.inlets:
                self.inlets[status.source].make_way(self._keepers)
            elif letter[0] > _INVITATION:
                return letter
            self._keep(status.source, letter)
        return None

    def _keep(self, source: int, letter: bytearray) -> None:
        """Queue a letter for later, unless it is the mailbox's own."""
        kind = letter[0]
        if kind > _INVITATION:
            self.unread.append((source, letter))
        elif kind < _INVITATION:
            self._fragments.setdefault(source, bytearray()).extend(letter[1:])
            if kind == _LAST_FRAGMENT:
                self.unread.append((source, self._fragments.pop(source)))
        elif len(self.inlets) < _MOST_RINGS and (memory := segment.attach(json.loads(letter[1:]))):
            self.inlets[source] = Inlet(memory, source)
            self.inlets[source].make_way(self._keepers)

    def _reap(self) -> None:
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
            PULSE.beats += 1
        for _ in range(len(self._transfers)):
            finished, then = self._transfers[0]
            if finished():
                self._transfers.popleft()
                PULSE.transfer_ended(finished)
                then()
            else:
                self._transfers.rotate(-1)

    def _read_note(self, source: int, letter: bytearray) -> None:
        topic, fields = json.loads(letter[1:])
        self.note_handlers[topic](source, **fields)

    def _read_receipt(self, source: int, letter: bytearray) -> None:
        self.on_receipt(_RECEIPT_FORM.unpack(letter)[1])
