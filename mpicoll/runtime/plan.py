"""The contract between the engine and a collective."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..arrays import Array, DType, Shape, check_out
from ..buffers import empty, may_overlap, own, snapshot
from ..errors import Error
from ..transport.interfaces import Pooled, Route
from ..transport.steps import Steps
from .terms import Terms, decode_dtype, family_of

# Makes a result from this member's input, its `out`, and the board's data that it was made for.
Reader: TypeAlias = Callable[[Array, Any], Any]
Runner: TypeAlias = Callable[["Call", Array, Any], Any]

NOTHING: Array = np.empty(0, np.uint8)  # the input of a member that has none
PATIENCE = 8


class Link(Protocol):
    """What a plan may use of its group. Every member must take the same steps."""

    rank: int
    size: int
    ranks: Sequence[int]

    def can_ride(self, nbytes: int, hint: str, *, alone: bool = False) -> bool:
        """Whether `nbytes`, from all members or from one `alone`, should travel with the vote."""

    def route(self, hint: str, *, pairwise: bool = False) -> Steps[Route]: ...

    def tally(self, *numbers: int) -> Steps[Array]:
        """Every member's few numbers, a row for each member."""

    def pool(self, numbers: Sequence[int], data: bytes) -> Steps[Pooled]:
        """As `tally`, in one list. Also each member's `data`, at the start of its slot."""

    def pool_bytes(self, hint: str) -> int:
        """The most `data` that `pool` takes. It is negative if there are no slots."""

    def share(self, text: bytes) -> Steps[list[bytes]]:
        """Every member's text, of any length."""

    def confirm(self, op: str, problem: Error | None) -> Steps[None]:
        """Raise on all members if any has a problem."""

    def saves_traffic(self, nbytes: int) -> bool:
        """Whether to `assemble` so many bytes even for results that are private."""

    def assemble(
        self, mine: Array, bounds: Sequence[int], shape: Shape, dtype: DType
    ) -> Steps[Array | None]:
        """Join members' bytes in one read-only array for each node, or return None on all."""


class Plan:
    """One member's part in a collective whose terms are complete. It is built once and reused.

    A small collective rides on the vote: set `rides` and define `reader`. Otherwise `transfer`
    runs once all have agreed. An mpicoll error that it raises must be raised on every member.
    """

    rides = False
    source: int | None = None  # the only member whose input rides, if not all
    result: Shape | None = None  # None if there is no array, or its shape is not yet known
    # If not 0, the result's rows for each of the input's. `rides_with` and `reader` must then hold
    # for inputs of any length, which lets a new length do without a plan of its own.
    stretch = 0

    def __init__(self, terms: Terms, link: Link) -> None:
        shape: Any = terms.shape
        family = family_of(terms.op, terms.options, terms.dtype, shape[1:], len(shape))
        self.terms, self.link, self.family = terms, link, family
        self.shape: Shape = shape
        self.options, self.dtype = family.options, family.dtype
        rows = self.rows = shape[0] if shape else 1
        self.hint: str = self.options.get("communication_hint", "auto")
        self.nbytes: int = rows * family.row_bytes
        self.stamp = family.stamp(rows)
        # For each side of the board: where this member's input goes, and the reader.
        self.seats: list[tuple[Any, Reader] | None] = [None, None]
        self.express: Runner | None = None
        self.prepare()

    def prepare(self) -> None:
        """Work out `result`, `rides` and whatever else follows from the terms."""

    def rides_with(self, nbytes: int) -> bool:
        return False

    def takes_out(self) -> bool:
        return True

    def check(self, out: object) -> None:
        if self.result is not None:
            check_out(out, self.result, self.dtype)

    def writer(self, mine: Array) -> Any:
        """What the input is assigned to, with `[...]`. `mine` is its place on the board."""
        return mine

    def reader(self, table: Array) -> Reader:
        """`table` holds the source's input, or all inputs stacked on a new first axis."""
        raise NotImplementedError

    def transfer(self, call: "Call", x: Array, out: Array | None) -> Steps[Any]:
        raise NotImplementedError

    def stage(
        self, x: Array, out: Array | None, shape: Shape | None, *, in_place: bool = False
    ) -> tuple[Array, Array]:
        """Contiguous, native and separate memory to move from and to. Follow with `deliver`."""
        flags = x.flags
        plain = flags.c_contiguous and flags.aligned and (x.dtype == self.dtype or x is NOTHING)
        source = x if plain else snapshot(x, self.dtype)
        if shape is None:
            return source, NOTHING
        # The gaps of a structured `out` may be other fields of the array that it is a view of.
        if out is None or not out.flags.carray or out.dtype != self.dtype or self.dtype.names:
            return source, empty(shape, self.dtype)
        if not (in_place and source is out) and may_overlap(source, out):
            source = snapshot(source, self.dtype)
        return source, out if type(out) is np.ndarray else np.asarray(out)


def deliver(target: Array, out: Array | None) -> Array:
    if out is None or out is target:
        return target
    if not may_overlap(target, out):
        out[...] = target
    return out


def copier(view: Array) -> Reader:
    """A reader whose result is a copy of `view`."""

    def read(x: Array, out: Any) -> Any:
        if out is None:
            return view.copy()
        out[...] = view
        return out

    return read


def owning(read: Reader) -> Reader:
    """A reader of structured data whose results do not share the plan's dtype object."""

    def read_own(x: Array, out: Any) -> Any:
        result = read(x, out)
        return (
            result.view(own(result.dtype)) if out is None and type(result) is np.ndarray else result
        )

    return read_own


class Call:
    """One member's checked arguments, kept for the next time that it passes the same.

    Open terms, such as a receiver's, leave the plan to a guess: whichever plan followed the
    last one before. A wrong guess only loses the vote, and the members then compare terms.
    """

    __slots__ = (
        *("_successors", "dtype", "error", "follower", "general", "kind", "last", "open"),
        *("pinned", "plan", "private", "run", "steady", "terms", "timeout", "wary"),
    )
    run: Runner
    general: Runner
    timeout: float

    def __init__(
        self, kind: type[Plan], terms: Terms, private: Any = None, *, pinned: bool = False
    ) -> None:
        self.kind, self.terms = kind, terms
        self.pinned = pinned  # whether the arguments hold for this length of input alone
        self.private = private  # what the plan needs and other members need not share
        self.dtype = None if terms.dtype is None else decode_dtype(terms.dtype)
        self.error: Error | None = None
        self.open = terms.is_open()
        self.steady = not self.open
        self.plan: Plan | None = None
        self.last: Plan | None = None  # the plan that an open call last agreed to
        self.wary = 0  # how many more guesses must prove right before they are trusted
        self.follower: Runner | None = None  # the path to take until then
        self._successors: dict[Plan | None, Plan] = {}

    @staticmethod
    def refused(op: str, error: Error) -> "Call":
        """A call that takes its turn only to tell the others why it failed."""
        call = Call(Plan, Terms(op, fault=str(error)))
        call.error = error
        return call

    def with_rows(self, rows: int) -> "Call":
        """The same call for an input of another length. It is yet to be told how to run."""
        call = Call(self.kind, self.terms.with_rows(rows), self.private)
        call.timeout = self.timeout
        return call

    def guess(self, plan: Plan) -> None:
        """Vote for `plan` next, in place of what the call had foreseen."""
        self.plan, self.steady, self.wary = plan, False, PATIENCE

    def follow_plan(self) -> None:
        """Take the fastest path that the plan has, next time."""
        if self.wary and self.follower:
            self.run = self.follower
        else:
            self.run = (self.plan and self.plan.express) or self.general

    def learn(self, plan: Plan) -> None:
        """Note the plan that was agreed, and guess the next."""
        if self.plan and self.plan is not plan:
            self.wary = PATIENCE
        if len(self._successors) > 64:
            self._successors.clear()
        self._successors[self.last], self.last = plan, plan
        self.plan = self._successors.get(plan, plan)
        self.steady = self._successors.get(plan) is plan
