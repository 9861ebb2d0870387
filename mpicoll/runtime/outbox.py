"""The sending side of named channels: each message, from its `create` until its receipt.

A message with a destination goes there at once. One without is offered to every rank, and goes to
the first that claims it.
"""

from functools import partial

from ..arrays import Array
from ..buffers import snapshot
from ..transport.parcels import Parcels
from ..transport.steps import LOCK
from .census import Census
from .endpoints import Envelope, Send


class Outbox:
    def __init__(self, census: Census, parcels: Parcels) -> None:
        hub, self.envelope = census.hub, partial(Envelope, census)
        self._hub, self._parcels, self._outlets = hub, parcels, hub.mail.outlets
        self.envelopes: dict[object, Envelope] = {}
        self.sends: dict[int, Send] = {}
        # Receipts that a signal handler collected before their sends were listed.
        self._early: set[int] = set()
        hub.mail.on_receipt = self._on_receipt
        hub.mail.note_handlers.update(claim=self._on_claim)

    def send(self, envelope: Envelope, x: Array, request: int = 0) -> Send:
        """The caller may change `x` afterwards, unless it answers a `request` and takes its id."""
        id, to = request or next(self._hub.ids), envelope.peer
        if to is None:
            return self._offer(Send(envelope, id), x)
        with LOCK:
            outlet = self._outlets.get(to)
            if wrap := envelope.wrap:
                letter = wrap(id, x.tobytes())
                if not (outlet and outlet.put(letter)):
                    self._hub.mail.send(to, letter)
            else:
                self._parcels.ship(to, id, envelope.label, x, envelope.dtype, bool(request))
            send = self.sends[id] = Send(envelope, id)
            if id in self._early:
                self._early.remove(id)
                self._on_receipt(id)
            if outlet:
                outlet.collect()
        return send

    def undelivered(self) -> list[Send]:
        return [send for send in self.sends.values() if isinstance(send.name, str)]

    def _offer(self, send: Send, x: Array) -> Send:
        send.held = snapshot(x, send.address.dtype)
        with LOCK:
            for rank in range(self._hub.size):
                self._parcels.offer(rank, send.id, send.address.label)
            self.sends[send.id] = send
        return send

    def _on_claim(self, source: int, id: int) -> None:
        if not (send := self.sends.get(id)):
            return
        label = send.address.label
        if send.held is not None:
            held, send.held, send.claimant = send.held, None, source
            self._parcels.ship(source, id, label, held, send.address.dtype, True)
            for rank in range(self._hub.size):
                if rank != source:
                    self._hub.mail.note(rank, "retract", id=id)
        elif send.peer == source:
            self._parcels.reship(source, id, label, send.address.nbytes)

    def _on_receipt(self, id: int) -> None:
        if id in self._parcels.in_use:
            self._parcels.release(id)
        send = self.sends.pop(id, None)
        if send is None:
            self._early.add(id)
        elif self._hub.trace:
            send.end(None, None)
        else:
            send.done = True  # all that is left of `end`
