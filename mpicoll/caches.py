"""Bound the dictionaries that repeated calls are looked up in."""

from typing import TypeVar

import numpy as np

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_CONSTANTS = int, float, str, bytes, range, type, type(None), np.generic, np.dtype


def is_constant(value: object) -> bool:
    """A tensor, say, hashes by identity, and could hold other numbers when it is passed again."""
    if type(value) is not tuple:
        return isinstance(value, _CONSTANTS)
    for item in value:
        if not (isinstance(item, _CONSTANTS) or (type(item) is tuple and is_constant(item))):
            return False
    return True


def keep(cache: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> _Value:
    """Store and return `value`. Emptying a full cache needs no lock, and no work on a hit."""
    if len(cache) >= most:
        cache.clear()
    cache[key] = value
    return value
