"""Published tensors, which any rank can fetch or release by handle."""

import struct
from collections.abc import Collection, Mapping
from functools import lru_cache

from ..arrays import Array
from ..caches import keep
from ..errors import InvalidArgumentError
from ..proto import RemoteTensorHandle, data_type_of, task_of
from ..transport.mail import REQUEST
from ..transport.steps import LOCK
from .channels import Channels
from .endpoints import Envelope, Receive
from .plan import NOTHING
from .tasks import Answer, Failure

# The kind of letter, whether to release, the tensor's id and DataType, and the request's own id.
_REQUEST = struct.Struct("<B?qqq")
_MOST_ENVELOPES = 256
_task_of = lru_cache(1024)(task_of)


class _Request(Receive):
    OP_NAME = "fetch"
    verb: str
    wanted: int

    def label(self) -> str:
        return f"{self.verb}(op_id={self.wanted})"

    def deserters(self, left: Collection[int]) -> list[int]:
        return []  # an owner serves its tensors until all ranks have closed

    def advice(self) -> str:
        return "the owner answers from its background thread, or else in its next mpicoll wait"

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        self.end(None, failure.error(self.label()))  # it stays queued, to take a late reply


class Store:
    def __init__(self, channels: Channels) -> None:
        self._hub = channels.census.hub
        self._inbox, self._outbox = channels.inbox, channels.outbox
        self._tensors: dict[int, tuple[Array, int]] = {}  # each with its DataType
        self._envelopes: dict[tuple[object, ...], Envelope] = {}
        self._hub.mail.handlers[REQUEST] = self._serve
        self._hub.mail.note_handlers.update(denial=self._on_denial)

    def publish(self, id: int, tensor: Array) -> None:
        """Keep `tensor`, which nothing else refers to. The first one under an id stands."""
        with LOCK:
            self._tensors.setdefault(id, (tensor, data_type_of(tensor.dtype)))

    def request(self, verb: str, handle: RemoteTensorHandle, timeout: float) -> Array:
        """Have the owner "fetch" or "release" the tensor."""
        hub, id, owner = self._hub, next(self._hub.ids), _task_of(handle.device)
        request = _Request(self._inbox.address(id, owner, timeout, None, None), id)
        request.verb, request.wanted = verb, handle.op_id
        if hub.closed or hub.only_thread:
            hub.admit(request.label())
        if owner != request.wanted % hub.size or handle.output_num:
            raise InvalidArgumentError(f"{request.label()}: {_unknown(owner)}")
        letter = _REQUEST.pack(REQUEST, verb == "release", request.wanted, handle.dtype, id)
        with LOCK:
            self._inbox.enqueue(request.address, request)
            hub.mail.send(owner, letter)
        tensor: Array = request.outcome()
        return tensor

    def clear(self) -> None:
        self._tensors.clear()
        self._envelopes.clear()

    def _serve(self, source: int, letter: bytearray) -> None:
        _, releases, id, data_type, request = _REQUEST.unpack(letter)
        tensor, published_as = self._tensors.get(id, (NOTHING, None))
        if published_as != data_type:
            self._hub.mail.note(source, "denial", request=request)
            return
        if releases:
            del self._tensors[id]
            tensor = NOTHING
        key = source, tensor.dtype, tensor.shape
        if not (envelope := self._envelopes.get(key)):
            envelope = self._outbox.envelope(None, source, self._hub.timeout, tensor)
            keep(self._envelopes, key, envelope, _MOST_ENVELOPES)
        self._outbox.send(envelope, tensor, request)

    def _on_denial(self, source: int, request: int) -> None:
        if receive := self._inbox.lone(request):
            receive.end(None, InvalidArgumentError(f"{receive.label()}: {_unknown(source)}"))
            self._inbox.cancel(receive)


def _unknown(owner: int) -> str:
    return (
        f"rank {owner} holds no such tensor: the handle was released, never published, altered, "
        "or made by another scope or job; use what scope.publish returned, before releasing it"
    )
