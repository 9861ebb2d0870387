"""A set of ranks, with its groups, channels and published tensors."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError

from . import buffers
from .arrays import Array, as_array, as_int_in, as_ints, native
from .errors import InvalidArgumentError
from .group import Group
from .proto import RemoteTensorHandle, data_type_of, device_name

if TYPE_CHECKING:
    from collections.abc import Iterable

    from .runtime.engine import Engine

_UNRECEIVED_SECONDS = 1.0


def as_key(value: object, name: str) -> int:
    return as_int_in(value, name, -(2**31), 2**31 - 1)


def make_handle(op_id: int, device: str, dtype: Any) -> RemoteTensorHandle:
    return RemoteTensorHandle(
        op_id=op_id, device=device, op_device=device, dtype=data_type_of(dtype)
    )


class Scope:
    """The ranks of one communicator. Get one from `mpicoll.init`.

    Attributes:
        rank: This process's rank.
        size: The number of ranks.
        device: This rank's TensorFlow device name.
        world: The group of all ranks. It takes up no group key.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hub, self._directory = engine, engine.hub, engine.directory
        self._inbox, self._outbox = engine.channels.inbox, engine.channels.outbox
        self.rank, self.size = self._hub.rank, self._hub.size
        self.device = device_name(self.rank)
        self._groups: WeakValueDictionary[int, Group] = WeakValueDictionary()
        everyone = self._directory.join(None, self.size, None, self._hub.timeout)
        self.world = Group(everyone, self._directory.close)

    def group(
        self,
        group_key: int,
        group_size: int | None = None,
        *,
        ranks: Iterable[int] | None = None,
        timeout_seconds: float | None = None,
    ) -> Group:
        """Return the group that has `group_key`, forming it on first use.

        Forming blocks until every member has used the key, here or in an Op. Other ranks make no
        call. To give a key to other members, close its group on all the old ones first.

        Args:
            group_key: Any int32.
            group_size: The number of members, which are the ranks that use the key.
            ranks: The members, in any order. This saves asking every rank of the scope.

        Raises:
            MismatchError: Members disagree on the size or the ranks, or the group is full.
        """
        key = as_key(group_key, "group_key")
        try:
            size, listed = self._members(key, group_size, ranks)
        except InvalidArgumentError:
            self._directory.refuse(f"group(group_key={key})", key)
            raise
        team = self._directory.join(key, size, listed, self._hub.seconds(timeout_seconds))
        assert team.id
        group = self._groups.get(team.id) or Group(team, self._directory.close)
        return self._groups.setdefault(team.id, group)

    def _members(
        self, key: int, group_size: object, ranks: object
    ) -> tuple[int | None, list[int] | None]:
        listed = None
        size = None if group_size is None else as_int_in(group_size, "group_size", 1, self.size)
        if ranks is not None:
            listed = sorted(as_ints(ranks, "ranks"))
            distinct = len(set(listed)) == len(listed) == (size or len(listed))
            if not (distinct and self.rank in listed and listed[0] >= 0 and listed[-1] < self.size):
                raise InvalidArgumentError(
                    f"group(group_key={key}): ranks must be {size or 'some'} distinct ranks below "
                    f"{self.size} that include the caller, rank {self.rank}, not {listed}"
                )
            size = len(listed)
        return size, listed

    def publish(self, tensor: Any) -> RemoteTensorHandle:
        """Keep a copy of an array or of an Op's result, until its handle is released.

        Local. Send the handle, or its `SerializeToString()`, to any rank by any means. For an
        Op, the handle equals `op.handle`, and publishing it again changes nothing.
        """
        self._hub.admit("publish")
        array = as_array(tensor, "the tensor to publish")
        own = getattr(tensor, "_scope", None) is self
        handle = (
            tensor.handle if own else make_handle(next(self._hub.ids), self.device, array.dtype)
        )
        self._engine.store.publish(handle.op_id, buffers.snapshot(array, native(array.dtype)))
        return handle

    def fetch(
        self, handle: RemoteTensorHandle | bytes, *, timeout_seconds: float | None = None
    ) -> Array:
        """Return a private copy of a published tensor. Its owner makes no call.

        Raises:
            InvalidArgumentError: The handle is released, malformed or from another scope.
        """
        return self._engine.store.request(
            "fetch", _as_handle(handle), self._hub.seconds(timeout_seconds)
        )

    def release(
        self, handle: RemoteTensorHandle | bytes, *, timeout_seconds: float | None = None
    ) -> None:
        """Free a published tensor, from any rank. Once this returns, no fetch finds it."""
        self._engine.store.request(
            "release", _as_handle(handle), self._hub.seconds(timeout_seconds)
        )

    def close(self) -> None:
        """Close the scope and its groups. Local and repeatable; done at exit otherwise.

        Ops that were started go on in the background, for the peers' sake. Ranks that wait for
        anything else of this one get `PeerExitedError`.
        """
        if not self._hub.closed:
            self._hub.check_thread("close")
            cause = sys.exc_info()[1]
            farewell = "has closed the scope" + (f", on {cause!r:.200}" if cause else "")
            self._engine.close("the scope is closed", farewell)
            buffers.trim()
            # Only when all have closed is it certain that a message will not be received. An
            # exception must not wait, or the peers' errors could end the job before it is shown.
            if not cause and self._outbox.undelivered():
                self._engine.linger(_UNRECEIVED_SECONDS)

    def __enter__(self) -> Scope:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mpicoll.Scope, rank {self.rank} of {self.size}>"


def _as_handle(handle: Any) -> RemoteTensorHandle:
    if type(handle) is RemoteTensorHandle:
        return handle
    # TensorFlow's own message class converts only through bytes.
    data = handle.SerializeToString() if hasattr(handle, "SerializeToString") else handle
    try:
        return RemoteTensorHandle.FromString(bytes(memoryview(data)))
    except (TypeError, DecodeError) as error:
        raise InvalidArgumentError(
            f"the handle must be a RemoteTensorHandle or its bytes: {error}"
        ) from error
