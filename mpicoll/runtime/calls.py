"""Check each distinct set of arguments once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, as_array
from ..caches import is_constant, keep
from ..errors import Error, InvalidArgumentError
from .express import General
from .membership import Membership
from .plan import NOTHING, Call
from .series import Series
from .terms import FREE

_MOST_CALLS = 512


class CallCache:
    """With `ordered`, each call that is found can be run. Without, it is only described."""

    def __init__(self, group: Membership, ordered: General | None = None) -> None:
        self.calls: dict[tuple[Any, ...], Call] = {}
        self._group, self._ordered = group, ordered
        # By all arguments but the input's length: the first call, until a second length comes.
        self._series: dict[tuple[Any, ...], tuple[Call, Series | None]] = {}

    def find(
        self, build: Callable[..., Call], x: Any, timeout: object, options: tuple[Any, ...]
    ) -> tuple[Call, Array]:
        """The call and its input as an array. Bad arguments give a refused call, not an error."""
        hub = self._group.hub
        seconds = hub.timeout
        try:
            if type(x) is not np.ndarray:
                seconds = hub.seconds(timeout)
                x = as_array(x, "the input")
            key: Any = build, x.dtype, x.shape, timeout, *options
            try:
                call = self.calls.get(key)
            except TypeError:
                key = build, x.dtype, x.shape, _stand_in(timeout), *_frozen(options)
                call = self.calls.get(key)
            if call:
                return call, x
            kin = (build, key[1], key[2][1:], key[3:]) if key[2] else None
            if kin and (call := self._in_series(kin, key, len(x))):
                return call, x
            seconds = hub.seconds(timeout)
            call = self._readied(
                build(self._group.size, as_array(x, "the input"), *options), seconds
            )
            if is_constant(key[3:]):
                keep(self.calls, key, call, _MOST_CALLS)
                if kin and not call.pinned and kin not in self._series:
                    keep(self._series, kin, (call, None), _MOST_CALLS)
        except Exception as cause:  # the arguments' own methods may raise anything
            error = cause if isinstance(cause, Error) else _unreadable(cause)
            op = build.__module__.rpartition(".")[2]  # each collective's file is named after it
            call, x = self._readied(Call.refused(op, error), seconds), NOTHING
        return call, x

    def clear(self) -> None:
        self.calls.clear()
        self._series.clear()

    def _readied(self, call: Call, seconds: float) -> Call:
        """Complete `call` before it is kept, where another thread can find it."""
        call.timeout = seconds
        if self._ordered:
            call.run = call.general = self._ordered.perform
        return call

    def _in_series(self, kin: Any, key: Any, rows: int) -> Call | None:
        """A call for this length that needs no checks. With `ordered`, it needs no plan either."""
        if (known := self._series.get(kin)) is None:
            return None
        call, series = known
        if series is None:
            if call.terms.shape and call.terms.shape[0] == FREE and call.private is None:
                return call
            if not (call.plan and call.plan.stretch) or call.open:
                return None
            if self._ordered is None:
                return keep(self.calls, key, call.with_rows(rows), _MOST_CALLS)
            if not (lane := self._ordered.lane) or lane.hub.trace:
                return None
            series = Series(call.plan, lane, self._ordered)
            call = self._readied(call.with_rows(rows), call.timeout)
            call.run = series.run
            self._series[kin] = call, series
        return call if series.takes(rows) else None


def _unreadable(cause: Exception) -> Error:
    return InvalidArgumentError(f"an argument cannot be read: {cause!r}")


def _frozen(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Stand-ins for options that are lists or arrays. They are equal only if the values are."""
    return tuple([_stand_in(option) for option in options])


def _stand_in(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return np.ndarray, value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        try:
            hash(items := tuple(value))
        except TypeError:
            return _frozen(items)
        return items
    return value if value.__hash__ else object()  # no constant, so the call is not kept
