"""The two ends of a named channel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy import ndarray

from ..arrays import Array, DType, as_array, as_dtype, as_int_in, as_pattern, native
from ..caches import is_constant, keep
from ..errors import InvalidArgumentError
from .op import Op, new_op

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import ArrayLike, DTypeLike

    from ..runtime.endpoints import Endpoint, Receive
    from ..scope import Scope

_MOST_KEPT = 1024


class _ChannelOp(Op):
    __slots__ = ()
    _work: Endpoint

    def _foresee(self) -> tuple[DType | None, Any]:
        return self._work.address.dtype, self._work.address.shape

    @classmethod
    def _check(
        cls, scope: Scope, name: object, peer: Any, peer_name: str, timeout: object
    ) -> tuple[str, int | None, float]:
        hub = scope._hub
        if not isinstance(name, str):
            raise InvalidArgumentError(f"{cls.OP_NAME}: tensor_name must be a str, not {name!r}")
        if hub.closed:
            hub.admit(f"{cls.OP_NAME}(tensor_name={name!r})")
        if not (peer is None or (type(peer) is int and 0 <= peer < hub.size)):
            label = f"{cls.OP_NAME}(tensor_name={name!r}): {peer_name}"
            peer = as_int_in(peer, label, 0, hub.size - 1)
        return name, peer, hub.seconds(timeout)


class XlaSend(_ChannelOp):
    """Sends one array on a channel. `wait` returns once a rank has received it."""

    __slots__ = ()
    OP_NAME = "XlaSend"

    @classmethod
    def create(
        cls,
        scope: Scope,
        tensor: ArrayLike,
        tensor_name: str,
        *,
        to: int | None = None,
        timeout_seconds: float | None = None,
    ) -> XlaSend:
        """Queue a copy of `tensor`, without waiting for a receiver.

        Args:
            tensor_name: Any string. One sender's messages on a channel arrive in order.
            to: The receiver's scope rank. Without it, the message is offered to every rank.
        """
        outbox = scope._outbox
        x = tensor if type(tensor) is ndarray else as_array(tensor, "XlaSend: the tensor")
        passed = tensor_name, to, timeout_seconds, x.dtype, x.shape
        try:
            envelope = outbox.envelopes[passed]
        except (KeyError, TypeError):
            checked = cls._check(scope, tensor_name, to, "to", timeout_seconds)
            envelope = outbox.envelope(*checked, as_array(x, "XlaSend: the tensor"))
            if is_constant(passed):
                keep(outbox.envelopes, passed, envelope, _MOST_KEPT)
        if scope._hub.only_thread:
            scope._hub.check_thread("XlaSend")
        op = new_op(cls)
        op._work, op._scope = outbox.send(envelope, x), scope
        return op

    def _result(self) -> Array:
        raise InvalidArgumentError("XlaSend has no output; use the XlaRecv's, or the tensor itself")


class XlaRecv(_ChannelOp):
    """Receives the oldest message on a channel."""

    __slots__ = ()
    OP_NAME = "XlaRecv"
    _work: Receive

    @classmethod
    def create(
        cls,
        scope: Scope,
        dtype: DTypeLike | None,
        tensor_name: str,
        shape: Sequence[int | None] | None = None,
        *,
        source: int | None = None,
        timeout_seconds: float | None = None,
    ) -> XlaRecv:
        """Start receiving.

        Args:
            dtype: The expected dtype, or None for any.
            shape: The expected shape. None, for all or one length, accepts any.
            source: Take only messages from this scope rank.
        """
        inbox = scope._inbox
        passed = tensor_name, source, timeout_seconds, dtype, shape
        try:
            address = inbox.addresses[passed]
        except (KeyError, TypeError):
            checked = cls._check(scope, tensor_name, source, "source", timeout_seconds)
            expected = None if dtype is None else native(as_dtype(dtype, "XlaRecv: dtype"))
            key = *checked, expected, as_pattern(shape)
            address = inbox.addresses.get(key) or inbox.address(*key)
            keep(inbox.addresses, passed if is_constant(passed) else key, address, _MOST_KEPT)
        if scope._hub.only_thread:
            scope._hub.check_thread("XlaRecv")
        op = new_op(cls)
        op._work, op._scope = inbox.enqueue(address), scope
        return op

    def tensor(self) -> Array:
        """Wait, and return the array: the same private one on every call.

        Raises:
            MismatchError: The message has another dtype or shape. It stays in the channel.
        """
        result = self._scope._inbox.expect(self._work)
        return self._work.outcome() if result is None else result
