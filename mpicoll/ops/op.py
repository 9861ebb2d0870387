"""What all Op objects have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ..arrays import Array, DType, Shape
from ..scope import Scope, make_handle

if TYPE_CHECKING:
    from ..proto import RemoteTensorHandle


# For `create` to fill in itself. Op.__init__ sees many types, which makes it slow.
new_op = object.__new__


class Operation(NamedTuple):
    """The record of one op. Its `op_id` is unique across the scope's ranks."""

    type: str
    op_id: int
    device: str


class Work(Protocol):
    id: int

    def test(self) -> bool: ...
    def outcome(self) -> Any: ...


class Op:
    """An operation that has been started. It can be the input of another, which waits for it.

    Two Ops are equal only if they are the same operation.
    """

    __slots__ = ("__weakref__", "_scope", "_work")
    OP_NAME: ClassVar[str]

    def __init__(self, scope: Scope, work: Work) -> None:
        self._scope, self._work = scope, work

    def wait(self) -> None:
        """Block until the op has ended. If it failed, raise its error, on every call."""
        self._work.outcome()

    def done(self) -> bool:
        """Advance the op without blocking; return whether `wait` would return or raise at once."""
        return self._work.test()

    def op(self) -> Operation:
        """The op's type, id and device."""
        return Operation(self.OP_NAME, self._work.id, self._scope.device)

    def as_output(self) -> Output:
        """The op's result as a symbolic tensor."""
        return Output(self)

    @property
    def handle(self) -> RemoteTensorHandle:
        """Names the result. It keeps nothing alive, and can be fetched once the Op is published."""
        return make_handle(self._work.id, self._scope.device, self.dtype)

    @property
    def dtype(self) -> DType:
        """The result's dtype. This waits only if it depends on another rank."""
        dtype = self._foresee()[0]
        return self._result().dtype if dtype is None else dtype

    @property
    def shape(self) -> Shape:
        """The result's shape. This waits only if it depends on another rank."""
        shape = self._foresee()[1]
        if shape is None or any(length is None or length < 0 for length in shape):
            return self._result().shape
        return tuple(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._result(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<mpicoll.{type(self).__name__} op_id={self._work.id}>"

    def _result(self) -> Array:
        result: Array = self._work.outcome()
        return result

    def _foresee(self) -> tuple[DType | None, Any]:
        """What is known of the result's dtype and shape without waiting."""
        return None, None


class Output:
    """An Op's one result. It has the Op's `shape`, `dtype` and `handle`, and converts like it."""

    __slots__ = ("_producer", "_scope")
    index = 0

    def __init__(self, producer: Op) -> None:
        self._producer, self._scope = producer, producer._scope

    def op(self) -> Operation:
        """The record of the op that makes this result."""
        return self._producer.op()

    def as_output(self) -> Output:
        return self

    @property
    def handle(self) -> RemoteTensorHandle:
        return self._producer.handle

    @property
    def dtype(self) -> DType:
        return self._producer.dtype

    @property
    def shape(self) -> Shape:
        return self._producer.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._producer.__array__(dtype, copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and other._producer is self._producer

    def __hash__(self) -> int:
        return hash(self._producer)
