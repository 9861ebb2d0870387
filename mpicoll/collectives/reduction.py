"""The arithmetic of reductions. It stays in the input's dtype, as TensorFlow's does."""

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array, DType, as_option
from ..errors import InvalidArgumentError
from ..runtime.plan import Reader, deliver

_MERGES: dict[str, Any] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_METHOD_OPS = {"sum": "add", "prod": "mul", "min": "min", "max": "max", "mean": "add"}
# The kinds of dtype that each takes. Types from ml_dtypes count as floats.
_KINDS = {"add": "iufcm", "mul": "biufc", "min": "biufmM", "max": "biufmM", "div": "iufc"}

# A floating-point warning, made an error, would stop one member in the middle of an op. NumPy
# keeps its error state in a context, and entering one is far cheaper than np.errstate.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def reduction_options(dtype: DType, op: object, final_op: object) -> dict[str, Any]:
    """Check a method's `op`, or an Op's `merge_op` and `final_op`, and spell them one way."""
    if final_op is None:
        options = {"op": as_option(op, "op", _METHOD_OPS)}
    else:
        options = {
            "merge_op": as_option(op, "merge_op", _MERGES).capitalize(),
            "final_op": as_option(final_op, "final_op", ("id", "div")).capitalize(),
        }
    merge, divides = _steps(options)
    kind = "f" if dtype.kind == "V" and not issubclass(dtype.type, np.void) else dtype.kind
    if kind not in _KINDS[merge] or (divides and kind not in _KINDS["div"]):
        raise InvalidArgumentError(
            f"{' with '.join(options.values())} is not defined for {dtype}; "
            "convert the input to a number type that has it"
        )
    return options


def _steps(options: dict[str, Any]) -> tuple[str, bool]:
    if "op" in options:
        return _METHOD_OPS[options["op"]], options["op"] == "mean"
    return options["merge_op"].lower(), options["final_op"] == "Div"


class Reduction:
    def __init__(self, options: dict[str, Any], size: int) -> None:
        merge, self.divides = _steps(options)
        self._ufunc = _MERGES[merge]
        self._size = size
        quietly: Any = QUIET.copy().run  # a context takes one thread at a time
        self._quietly = quietly
        self.fold: Callable[[Array, Array, Any], Any] = (
            partial(quietly, self._ufunc)
            if merge in ("add", "mul")
            else lambda a, b, out: self._quietly(self._ufunc, a, b, out=out)
        )

    def reader(self, terms: Array) -> Reader:
        """Combines the members' `terms`, which are stacked on the board."""
        shape, dtype, empty = terms.shape[1:], terms.dtype, np.empty
        if len(terms) == 2 and not self.divides:
            fold, first, second = self.fold, terms[0, ...], terms[1, ...]
            return lambda x, out: fold(first, second, empty(shape, dtype) if out is None else out)
        return lambda x, out: deliver(self.combine(terms, empty(shape, dtype)), out)

    def combine(self, terms: Array | Sequence[Array], out: Array) -> Array:
        """Fold the members' `terms`, which `out` does not overlap, and apply the final op."""
        if isinstance(terms, np.ndarray) and len(terms) > 8:
            # One call, however many members. It would widen small integers unless told not to.
            dtype = out.dtype if out.dtype.kind in "biu" else None
            self._quietly(self._ufunc.reduce, terms, 0, dtype, out)
        elif len(terms) == 1:
            out[...] = terms[0]
        else:
            total = terms[0]
            for term in terms[1:]:
                total = self.fold(total, term, out)
        return self.conclude(out)

    def conclude(self, total: Array) -> Array:
        if not self.divides:
            return total
        if total.dtype.kind in "iu":
            # Toward zero, and in a type that holds the group's size.
            size = np.dtype(total.dtype.kind + "8").type(self._size)
            total[...] = (total - np.fmod(total, size)) // size
        else:
            self._quietly(np.divide, total, np.float32(self._size), out=total, casting="unsafe")
        return total
