"""Published tensors, which any rank can fetch or release by handle."""

import struct
from collections.abc import Collection, Mapping

from ..arrays import Array
from ..caches import keep
from ..errors import InvalidArgumentError
from ..proto import RemoteTensorHandle, data_type_of, task_of
from ..transport.mail import REQUEST
from ..transport.steps import LOCK
from .channels import Channels
from .endpoints import Address, Envelope, Receive
from .plan import NOTHING
from .tasks import Answer, Failure

# The kind of letter, whether to release, the tensor's id and DataType, and the request's own id.
_REQUEST = struct.Struct("<B?qqq")
_MOST_KEPT = 256


class _Fetch(Receive):
    """The replies come, in the order of the requests, on a channel named by the tensor's id."""

    OP_NAME = "fetch"

    def label(self) -> str:
        return f"{self.OP_NAME}(op_id={self.name})"

    def deserters(self, left: Collection[int]) -> list[int]:
        return []  # an owner serves its tensors until all ranks have closed

    def advice(self) -> str:
        return "the owner answers from its background thread, or else in its next mpicoll wait"

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        self.end(None, failure.error(self.label()))  # it stays queued, to take a late reply


class _Release(_Fetch):
    OP_NAME = "release"


class Store:
    def __init__(self, channels: Channels) -> None:
        self._hub = channels.census.hub
        self._inbox, self._outbox = channels.inbox, channels.outbox
        self._tensors: dict[int, tuple[Array, int]] = {}  # each with its DataType
        self._addresses: dict[tuple[int, str, float], Address] = {}
        self._envelopes: dict[tuple[object, ...], Envelope] = {}
        self._hub.mail.handlers[REQUEST] = self._serve
        self._hub.mail.note_handlers.update(denial=self._on_denial)

    def publish(self, id: int, tensor: Array) -> None:
        """Keep `tensor`, which nothing else refers to. The first one under an id stands."""
        with LOCK:
            self._tensors.setdefault(id, (tensor, data_type_of(tensor.dtype)))

    def request(self, verb: str, handle: RemoteTensorHandle, timeout: float) -> Array:
        """Have the owner "fetch" or "release" the tensor."""
        hub, id, releases = self._hub, handle.op_id, verb == "release"
        key = id, handle.device, timeout
        if not (address := self._addresses.get(key)):
            address = self._inbox.address(id, task_of(handle.device), timeout, None, None)
            keep(self._addresses, key, address, _MOST_KEPT)
        if hub.closed or hub.only_thread:
            hub.admit(f"{verb}(op_id={id})")
        if (owner := id % hub.size) != address.peer or handle.output_num:
            raise InvalidArgumentError(f"{verb}(op_id={id}): {_unknown(address.peer)}")
        with LOCK:
            request = self._inbox.receive(address, _Release if releases else _Fetch)
            hub.mail.send(owner, _REQUEST.pack(REQUEST, releases, id, handle.dtype, request.id))
        tensor: Array = request.outcome()
        return tensor

    def clear(self) -> None:
        for table in self._tensors, self._addresses, self._envelopes:
            table.clear()

    def _serve(self, source: int, letter: bytearray) -> None:
        _, releases, id, data_type, request = _REQUEST.unpack(letter)
        tensor, published_as = self._tensors.get(id, (NOTHING, None))
        if published_as != data_type:
            self._hub.mail.note(source, "denial", id=id, request=request)
            return
        if releases:
            del self._tensors[id]
            tensor = NOTHING
        key = id, source, tensor.dtype, tensor.shape
        if not (envelope := self._envelopes.get(key)):
            envelope = self._outbox.envelope(id, source, self._hub.timeout, tensor)
            keep(self._envelopes, key, envelope, _MOST_KEPT)
        self._outbox.send(envelope, tensor, owned=True)

    def _on_denial(self, source: int, id: int, request: int) -> None:
        for receive in self._inbox.waiting(id, source):
            if receive.id == request:
                receive.end(None, InvalidArgumentError(f"{receive.label()}: {_unknown(source)}"))
                self._inbox.cancel(receive)


def _unknown(owner: int | None) -> str:
    return (
        f"rank {owner} holds no such tensor: the handle was released, never published, altered, "
        "or made by another scope or job; use what scope.publish returned, before releasing it"
    )
