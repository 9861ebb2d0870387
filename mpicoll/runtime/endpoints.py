"""The two ends of a named channel, as things to wait for, and the messages between them."""

import json
import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from time import monotonic
from typing import Any, Protocol, TypeAlias

from ..arrays import Array, DType, Pattern, Shape, describe, native
from ..buffers import own
from ..errors import Error, MismatchError
from ..transport import parcels
from ..transport.room import Room
from .census import Census
from .pending import Pending
from .tasks import Answer, Failure, Subject
from .terms import abridge, decode_dtype, encode_dtype, shape_fits

# Users' channels have text for names. The reply to a fetch is named by its request's id.
Name: TypeAlias = str | int


class Label:
    """The head of a parcel, as its receiver reads it."""

    __slots__ = ("carrier", "dtype", "head", "name", "nbytes", "shape", "spelling", "start")
    name: str | None  # None for a reply
    spelling: str  # of the dtype, which this rank may lack the library for
    dtype: DType  # known once a receive has checked it

    def __init__(self, head: bytes) -> None:
        self.head, self.carrier = head, head[1]
        self.start = len(head) + parcels.ID.size  # where the rest of the letter begins
        self.name, self.spelling, shape, itemsize = json.loads(head[parcels.HEADER.size :])
        self.shape: Shape = tuple(shape)
        self.nbytes: int = math.prod(shape) * itemsize


read_label = lru_cache(1024)(Label)


class Message:
    """What a rank knows of a message that it may receive."""

    asked = False  # whether the data is on its way
    room: Room | None = None  # the sender's segment
    data: Array | bytearray | None = None
    serial = 0  # its place in the order of arrival
    start = 0  # where in `data` the array begins

    def __init__(self, source: int, id: int, name: Name, label: Label) -> None:
        self.source, self.id, self.label, self.name = source, id, label, name


class Queues(Protocol):
    def pending_names(self) -> list[str]: ...
    def has_message(self, name: Name, source: int | None) -> bool: ...
    def cancel(self, receive: "Receive") -> None: ...


@dataclass(slots=True)
class Address:
    """The checked arguments of a receive, kept for the next one that has the same."""

    census: Census
    inbox: Queues
    name: Name
    peer: int | None
    timeout: float
    dtype: DType | None
    shape: Pattern
    accepted: Label | None = None  # of the last message, unless that was structured


class Envelope:
    """The checked arguments of a send, with all that its messages have in common."""

    def __init__(
        self, census: Census, name: str | None, peer: int | None, timeout: float, x: Array
    ) -> None:
        self.census, self.name, self.peer, self.timeout = census, name, peer, timeout
        dtype = self.dtype = native(x.dtype)
        self.shape, self.nbytes = x.shape, x.nbytes
        text = json.dumps([name, encode_dtype(dtype), x.shape, dtype.itemsize], ensure_ascii=False)
        self.label = text.encode(errors="surrogatepass")
        as_it_is = peer is not None and dtype == x.dtype
        self.wrap = parcels.wrapper(self.label, x.nbytes) if as_it_is else None


class Endpoint(Pending):
    """A send or a receive."""

    OP_NAME: str
    address: Address | Envelope
    id: int
    met: float | None = None  # when a large message was found, and its data began to move

    @property
    def name(self) -> Name:
        return self.id if self.address.name is None else self.address.name

    @property
    def peer(self) -> int | None:
        """The other end, if it is known."""
        return self.address.peer

    def label(self) -> str:
        return f"{self.OP_NAME}(tensor_name={self.name!r})"

    def subject(self) -> Subject:
        return ["channel", self.id]

    def peers(self) -> Sequence[int]:
        return self.census.hub.others() if self.peer is None else [self.peer]

    def awaited(self, left: Collection[int]) -> list[int]:
        return list(islice((rank for rank in self.peers() if rank not in left), 1))

    def deserters(self, left: Collection[int]) -> list[int]:
        return [] if self.awaited(left) else sorted(left)

    def missing(self, answers: Mapping[int, Answer]) -> list[int]:
        return list(self.peers()) or [self.census.hub.rank]

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        self.end(None, failure.error(self.label()))

    def end(self, result: Array | None, error: Error | None) -> None:
        if self.done:
            return
        self.result, self.error, self.done = result, error, True
        if trace := self.census.hub.trace:
            name, facts = self.traced()
            if name:
                facts.update(op_id=self.id, peer=self.peer, error=error and str(error))
                trace.op(name, self.started, self.met, **facts)

    @abstractmethod
    def traced(self) -> tuple[str | None, dict[str, Any]]:
        """The op's name on the timeline, if it is to be shown, and its facts."""


class Send(Endpoint):
    OP_NAME = "XlaSend"
    address: Envelope
    held: Array | None = None  # the data of an offer that nobody has claimed
    claimant: int | None = None

    def __init__(self, address: Envelope, id: int) -> None:
        self.census, self.timeout, self.started = address.census, address.timeout, monotonic()
        self.address, self.id = address, id

    @property
    def peer(self) -> int | None:
        return self.address.peer if self.claimant is None else self.claimant

    def traced(self) -> tuple[str | None, dict[str, Any]]:
        name = self.OP_NAME if isinstance(self.name, str) else None
        return name, {"tensor_name": self.name, "bytes": self.address.nbytes}

    def advice(self) -> str:
        if self.claimant is not None:
            return f"rank {self.claimant} has claimed the message, so only it can receive it now"
        return "the message stays queued until a rank creates an XlaRecv with this exact name"


class Receive(Endpoint):
    OP_NAME = "XlaRecv"
    address: Address
    message: Message | None = None  # the one that is on its way
    streamed = False  # whether it came through shared memory

    def __init__(self, address: Address, id: int) -> None:
        self.census, self.timeout, self.started = address.census, address.timeout, monotonic()
        self.address, self.id = address, id

    def accept(self, source: int, label: Label) -> DType | None:
        """The message's dtype if it is as expected. Otherwise this receive ends in an error."""
        wanted = self.address
        if wanted.accepted is label:
            return label.dtype
        try:
            dtype = label.dtype = decode_dtype(label.spelling)
            if (wanted.dtype is None or wanted.dtype == dtype) and shape_fits(
                wanted.shape, label.shape
            ):
                wanted.accepted = None if dtype.names else label
                return own(dtype)
            raise MismatchError(
                f"rank {self.census.hub.rank} expected {describe(wanted.dtype, wanted.shape)} but "
                f"rank {source} sent {describe(dtype, label.shape)}; the message is still "
                "first in the channel, so receive it with its own dtype and shape, or with None"
            )
        except Error as error:
            self.end(None, type(error)(f"{self.label()}: {error}"))
            return None

    def traced(self) -> tuple[str | None, dict[str, Any]]:
        facts = {
            "bytes": getattr(self.result, "nbytes", 0),
            "route": "node" if self.streamed else "mpi",
        }
        if isinstance(self.name, str):
            facts["tensor_name"] = self.name
        return self.OP_NAME, facts

    def awaited(self, left: Collection[int]) -> list[int]:
        return [self.message.source] if self.message else super().awaited(left)

    def deserters(self, left: Collection[int]) -> list[int]:
        # A rank that has left still hands over what it sent, one receive after another.
        if self.address.inbox.has_message(self.name, self.peer):
            return []
        return super().deserters(left)

    def missing(self, answers: Mapping[int, Answer]) -> list[int]:
        if self.message:
            return [
                rank for rank in self.awaited(()) if rank not in {*answers, self.census.hub.rank}
            ]
        return super().missing(answers)

    def advice(self) -> str:
        names = abridge([repr(name) for name in self.address.inbox.pending_names()]) or "none"
        return f"check the spelling against the names that are pending here: {names}"

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        super().give_up(failure, answers)
        self.address.inbox.cancel(self)
