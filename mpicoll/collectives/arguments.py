"""Arguments that several collectives take."""

from typing import Any

from ..arrays import Array, Pattern, Shape, as_option, describe
from ..errors import InvalidArgumentError
from ..runtime.terms import FREE, Terms, encode_dtype, shape_fits

_ROUTES = {"auto": "auto", "mpi": "mpi", "ring": "mpi", "nccl": "auto"}


def terms_of(
    op: str, x: Array | None, hint: object, /, *, ragged: bool = False, **options: Any
) -> Terms:
    """The terms of a member that passes `x`, or of one that leaves dtype and shape open."""
    options["communication_hint"] = _ROUTES[as_option(hint, "communication_hint", _ROUTES)]
    if ragged:
        options["ragged"] = True
    listed = tuple(sorted(options.items()))
    if x is None:
        return Terms(op, listed, None, None)
    return Terms(op, listed, encode_dtype(x.dtype), (FREE, *x.shape[1:]) if ragged else x.shape)


def rows_of(x: Array) -> int:
    if not x.ndim:
        raise InvalidArgumentError("the input is a scalar, but must have an axis 0 to split")
    return len(x)


def joined(shape: Shape, size: int) -> Shape:
    """The shape of `size` arrays end to end. A scalar counts as one row."""
    return (size * shape[0], *shape[1:]) if shape else (size,)


def split(rows: int, size: int) -> list[int]:
    """Where `np.array_split` cuts, both ends included."""
    each, extra = divmod(rows, size)
    return [member * each + min(member, extra) for member in range(size + 1)]


def check_shape(expected: Pattern, shape: Shape, dtype: object) -> bool:
    """Return whether `expected` fixes the length of axis 0."""
    if not shape_fits(expected, shape):
        raise InvalidArgumentError(
            f"shape= expects {describe(dtype, expected)} but the result is "
            f"{describe(dtype, shape)}; pass the shape of the result, or None"
        )
    return bool(expected and expected[0] is not None)
