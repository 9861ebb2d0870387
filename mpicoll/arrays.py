"""Turn what users pass into NumPy arrays, integers and options, or say why it cannot be done."""

import importlib
import math
import operator
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import numpy.typing as npt
from google.protobuf.message import Message

from .errors import Error, InvalidArgumentError

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Pattern: TypeAlias = tuple[int | None, ...] | None  # an expected shape, where None accepts any

_DLPACK_HOST_DEVICES = (1, 3)  # plain and pinned host memory
_SCALARS = int, float, complex, str, bytes, np.generic, type(None)
_ML_DTYPE = re.compile(r"bfloat|bcomplex|complex32|float[468]_|u?int[124]$")


def as_array(value: object, name: str) -> Array:
    """View `value` as a plain ndarray in whatever layout and byte order it has."""
    array = value if type(value) is np.ndarray else _convert(value, name)
    if array.dtype.hasobject:
        raise InvalidArgumentError(
            f"{name} has dtype {array.dtype}, whose items are pointers to Python objects; "
            "convert it to a numeric, fixed-width string or structured dtype"
        )
    if array.dtype.names and array.dtype.kind != "V":
        raise InvalidArgumentError(
            f"{name} has the union dtype {array.dtype}; view it as its number or as its fields"
        )
    return array


def _convert(value: Any, name: str) -> Array:
    if value is None:
        raise InvalidArgumentError(f"{name} is None; pass an array")
    if _is_masked(value):
        raise InvalidArgumentError(
            f"{name} is a masked array, whose mask would be lost; pass .filled() and .mask apart"
        )
    if hasattr(value, "__dlpack_device__") and not _on_host(value):
        raise InvalidArgumentError(
            f"{name} lives on a GPU or another device; copy it to the host first"
        )
    if isinstance(value, Message):
        return np.frombuffer(value.SerializeToString(), np.uint8)  # so that handles can be sent
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, list | tuple):
        value = _converted_items(value, name)
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):
            value = value.detach().resolve_conj().resolve_neg()
            if value.dtype == torch.bfloat16:
                value = value.view(torch.int16).numpy().view(as_dtype("bfloat16", name))
        return np.asarray(value)
    except Exception as error:  # a lazy array's own code may raise anything
        if isinstance(error, Error) and not isinstance(error, ValueError):
            raise  # the failure of an Op that was passed as input
        raise InvalidArgumentError(f"{name} cannot be read as an array: {error}") from error


def _converted_items(items: Any, name: str) -> Any:
    """NumPy would drop the items' masks, and cannot read scalar Ops or tensors as items."""
    if all(issubclass(kind, _SCALARS) for kind in set(map(type, items))):
        return items
    return [item if isinstance(item, _SCALARS) else _convert_item(item, name) for item in items]


def _convert_item(item: Any, name: str) -> Any:
    return _converted_items(item, name) if isinstance(item, list | tuple) else _convert(item, name)


def _is_masked(value: object) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def _on_host(tensor: Any) -> bool:
    try:
        return tensor.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    except (BufferError, ValueError):  # sharded or symbolic: np.asarray decides
        return True


def as_dtype(value: Any, name: str) -> DType:
    """Read a dtype, loading ml_dtypes if a name such as "bfloat16" needs it."""
    try:
        if isinstance(value, str) and _ML_DTYPE.match(value):
            importlib.import_module("ml_dtypes")
        dtype: DType = np.dtype(value)
    except ImportError as error:
        raise InvalidArgumentError(f"{name} is {value}, which needs ml_dtypes installed") from error
    except (TypeError, ValueError, SyntaxError) as error:
        raise InvalidArgumentError(f"{name} is not a dtype: {error}") from error
    return dtype


def native(dtype: DType) -> DType:
    """The same type in this machine's byte order."""
    return dtype.newbyteorder("=") if dtype.names or not dtype.isnative else dtype


def as_int(value: Any, name: str) -> int:
    """Read a Python or NumPy integer."""
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}") from None


def as_int_in(value: Any, name: str, low: int, high: int) -> int:
    """Read an integer from `low` to `high`, both included."""
    number = as_int(value, name)
    if not low <= number <= high:
        raise InvalidArgumentError(f"{name} must be from {low} to {high}, not {number}")
    return number


def as_ints(value: Any, name: str) -> list[int]:
    """Read a sequence of integers."""
    try:
        items = np.asarray(value).tolist() if hasattr(value, "__array__") else value
        return [operator.index(item) for item in items]
    except TypeError:
        raise InvalidArgumentError(f"{name} must be a list of integers, not {value!r}") from None


def as_pattern(value: Any) -> Pattern:
    """Read an expected shape. None, or TensorFlow's -1 for a length, accepts any."""
    if value is None:
        return None
    lengths = value if np.iterable(value) else [value]
    known = [-1 if n is None else as_int_in(n, "a length in shape", -1, 2**63) for n in lengths]
    return tuple(None if n < 0 else n for n in known)


def as_seconds(value: Any, name: str) -> float:
    """Read a duration. Zero or less means no limit, as in TensorFlow, and becomes infinity."""
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if math.isnan(seconds):
        raise InvalidArgumentError(f"{name} must be a number of seconds, not {value!r}")
    return seconds if seconds > 0 else math.inf


def as_option(value: object, name: str, choices: Collection[str]) -> str:
    """Read one of the lower-case `choices`, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def is_plain(out: object, shape: Shape, dtype: DType) -> TypeGuard[Array]:
    """Whether `out` is like a new result in every way."""
    return (
        type(out) is np.ndarray and out.shape == shape and out.dtype == dtype and out.flags.carray
    )


def check_out(out: object, shape: Shape, dtype: DType, name: str = "out") -> Array:
    """Check that a result can be stored in `out`. Layout and byte order are free."""
    if is_plain(out, shape, dtype):
        return out
    if not isinstance(out, np.ndarray) or _is_masked(out):
        problem = f"is a {type(out).__name__}"
    elif out.shape != shape or (out.dtype != dtype and native(out.dtype) != native(dtype)):
        problem = f"is {describe(out.dtype, out.shape)}"
    elif not out.flags.writeable:
        problem = "is read-only"
    elif out.size and _overlaps_itself(out):
        problem = "is a broadcast or window view, whose elements share memory"
    else:
        return np.asarray(out)
    raise InvalidArgumentError(
        f"{name} {problem}, but must be a writable NumPy array of {describe(dtype, shape)}"
    )


def _overlaps_itself(array: Array) -> bool:
    """Exact tests of each axis: does its first slice share memory with the rest?"""
    for axis in range(array.ndim):
        rows = np.moveaxis(array, axis, 0)
        if np.shares_memory(rows[:1], rows[1:]):
            return True
    return False


def describe(dtype: object, shape: Collection[int | None] | None) -> str:
    """Spell an array's type as in `float32[4, 3]`. An unknown or free length is `?`."""
    lengths = ("?" if n is None or n < 0 else str(n) for n in shape or ())
    sizes = "..." if shape is None else ", ".join(lengths)
    return f"{'any' if dtype is None else dtype}[{sizes}]"
