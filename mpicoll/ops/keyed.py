"""What the collective Ops have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from numpy import ndarray

from ..arrays import Array, DType, as_int_in
from ..errors import Error, MismatchError
from ..runtime.plan import NOTHING, Call
from ..scope import Scope, as_key
from .op import Op, new_op

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..runtime.keyed import Ticket
    from ..runtime.team import Team

_Self = TypeVar("_Self", bound="KeyedOp")


class KeyedOp(Op):
    """A collective whose members pair by `(group_key, instance_key)`, in any order.

    Every member of the group creates the op. The members are the `group_size` ranks that use
    `group_key`. The input may be changed once `create` has returned. A key can be used again:
    each member's first use pairs with the others' first. `timeout_seconds` counts from `create`;
    it and `communication_hint` mean what they do for `Group`.

    `create` raises `InvalidArgumentError` for a call that is wrong by itself. The accessor raises
    `MismatchError` on every member if they disagree, or if another's call was refused.
    """

    __slots__ = ()
    _work: Ticket

    def data(self) -> Array:
        """Wait, and return the result: the same private array on every call."""
        result: Array = self._work.queue.outcome(self._work)
        return result

    def _foresee(self) -> tuple[DType | None, Any]:
        call = self._work.call
        return (None, None) if call.error else (call.dtype, call.terms.shape)

    @classmethod
    def _start(
        cls: type[_Self],
        scope: Scope,
        build: Callable[..., Call],
        x: Any,
        group_size: Any,
        group_key: Any,
        instance_key: Any,
        timeout_seconds: object,
        options: tuple[object, ...],
    ) -> _Self:
        call = None
        if type(x) is ndarray and type(group_key) is type(group_size) is type(instance_key) is int:
            try:
                queue = scope._directory.by_key[group_key].keyed
                if queue.group.size == group_size and instance_key.bit_length() < 32:
                    passed = build, x.dtype, x.shape, timeout_seconds
                    if not (call := queue.cache.calls.get(passed + options)):
                        call, x = queue.cache.find(build, x, timeout_seconds, options)
            except (KeyError, TypeError):
                pass
        if call is None:
            instance_key = as_key(instance_key, f"{cls.OP_NAME}: instance_key")
            queue = cls._team(scope, group_size, group_key, instance_key).keyed
            call, x = queue.cache.find(build, x, timeout_seconds, options)
            if error := _wrong_size(group_size, queue.group.size):
                call, x, timeout = Call.refused(cls.OP_NAME, error), NOTHING, call.timeout
                call.timeout = timeout
        op = new_op(cls)
        op._work, op._scope = queue.submit(cls.OP_NAME, instance_key, call, x), scope
        return op

    @classmethod
    def _team(cls, scope: Scope, group_size: object, group_key: object, instance_key: int) -> Team:
        key = as_key(group_key, f"{cls.OP_NAME}: group_key")
        if team := scope._directory.by_key.get(key):
            return team
        label = f"{cls.OP_NAME}(group_key={key}, instance_key={instance_key})"
        try:
            size = as_int_in(group_size, f"{label}: group_size", 1, scope.size)
        except Error:
            scope._directory.refuse(label, key)
            raise
        return scope._directory.find(label, key, size, None)


def _wrong_size(passed: object, size: int) -> Error | None:
    try:
        if as_int_in(passed, "group_size", 1, 2**31) == size:
            return None
    except Error as error:
        return error
    return MismatchError(f"group_size={passed} was passed, but the group has group_size={size}")
