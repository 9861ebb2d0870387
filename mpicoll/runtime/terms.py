"""What members must agree on, and how to tell them when they do not."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..arrays import DType, Pattern, Shape, as_dtype, describe, native
from ..errors import MismatchError
from ..transport.interfaces import STAMP_BITS

FREE = -1  # a length in which members may differ
STAMP_MASK = (1 << STAMP_BITS) - 1
_MOST_LISTED = 8


class Terms(NamedTuple):
    """One member's view of a collective. None stands for what it leaves to another member."""

    op: str
    options: tuple[tuple[str, Any], ...] = ()
    dtype: str | None = '"uint8"'
    shape: Pattern = (0,)
    fault: str | None = None  # why this member's call was refused

    def is_open(self) -> bool:
        unknown = self.dtype is None or self.shape is None or None in self.shape
        return unknown or None in dict(self.options).values()

    def accepts(self, other: "Terms") -> bool:
        return (
            self.op == other.op
            and _fits(self.options, other.options)
            and _fits(self.dtype, other.dtype)
            and _fits(self.shape, other.shape)
        )

    def with_rows(self, rows: int) -> "Terms":
        op, options, dtype, shape, fault = self
        return Terms(op, options, dtype, shape and (rows, *shape[1:]), fault)

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def _fits(pattern: object, value: object) -> bool:
    if pattern is None or pattern == value:
        return True
    if isinstance(pattern, tuple) and isinstance(value, tuple):
        return len(pattern) == len(value) and all(map(_fits, pattern, value))
    return False


def shape_fits(pattern: Pattern, shape: Shape) -> bool:
    return _fits(pattern, shape)


def digest(text: bytes) -> int:
    """A stamp that stands for `text` in a vote."""
    return int.from_bytes(hashlib.blake2b(text, digest_size=STAMP_BITS // 8).digest(), "little")


class Family:
    """What complete terms have in common if they differ only in the length of axis 0."""

    def __init__(
        self, op: str, options: tuple[tuple[str, Any], ...], dtype: str, row: Shape, ndim: int
    ) -> None:
        self.options, self.dtype = dict(options), decode_dtype(dtype)
        self.row_bytes = math.prod(row) * self.dtype.itemsize
        text = repr((op, options, dtype, row, ndim)).encode()
        # The step is odd, so no two lengths share a stamp.
        self._first, self._step = digest(text), digest(text + b" step") | 1

    def stamp(self, rows: int) -> int:
        return self._first + rows * self._step & STAMP_MASK


family_of = lru_cache(256)(Family)


@lru_cache(256)
def decode_terms(text: bytes) -> Terms:
    return Terms(*_frozen(json.loads(text)))


def _frozen(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_frozen(item) if type(item) is list else item for item in items])


@lru_cache(256)
def encode_dtype(dtype: DType) -> str:
    """Text from which any rank can rebuild the dtype, in its own byte order."""
    return json.dumps(_outline(native(dtype)))


@lru_cache(256)
def decode_dtype(text: str) -> DType:
    return _rebuild(json.loads(text))


def _outline(dtype: DType) -> Any:
    if dtype.subdtype:
        return [_outline(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.fields is None or dtype.names is None:
        sized = issubclass(dtype.type, np.flexible) or dtype.kind in "mM"
        return dtype.str[1:] if sized else dtype.name
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_outline(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [str(field[2]) if len(field) == 3 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def _rebuild(outline: Any) -> DType:
    if isinstance(outline, list):
        outline = _rebuild(outline[0]), tuple(outline[1])
    elif isinstance(outline, dict):
        outline = {**outline, "formats": [_rebuild(part) for part in outline["formats"]]}
    return as_dtype(outline, "a peer's dtype")


def settle(texts: Sequence[bytes], ranks: Sequence[int]) -> Terms:
    """The terms that all members accept. Every member reaches the same verdict."""
    views = {text: decode_terms(text) for text in dict.fromkeys(texts)}
    agreed = next((terms for terms in views.values() if not terms.is_open()), None)
    if any(terms.fault for terms in views.values()):
        remedy = "correct the refused call"
    elif agreed is None:
        remedy = "no member sends; exactly one must be the root or sender"
    elif all(terms.accepts(agreed) for terms in views.values()):
        return agreed
    else:
        remedy = f"all members must agree on {_differences(views.values(), agreed)}"
    calls = {rank: _spell(views[text]) for rank, text in zip(ranks, texts, strict=True)}
    raise MismatchError(f"members disagree: {by_rank(calls)}; {remedy}")


def _differences(views: Iterable[Terms], agreed: Terms) -> str:
    wanted = {"dtype": agreed.dtype, "shape": agreed.shape, **dict(agreed.options)}
    names: dict[str, None] = {}
    for terms in views:
        if terms.op != agreed.op:
            return "the op, and call collectives in the same order"
        found = {"dtype": terms.dtype, "shape": terms.shape, **dict(terms.options)}
        names.update((name, None) for name in found if not _fits(found[name], wanted.get(name)))
    return " and ".join(names)


def _spell(terms: Terms) -> str:
    if terms.fault:
        return f"was refused ({terms.fault})"
    unremarkable = ("None", "False", "'auto'")
    parts = [
        f"{name}={value!r}" for name, value in terms.options if repr(value) not in unremarkable
    ]
    if terms[2:] != Terms(terms.op)[2:] or parts:
        parts.insert(0, describe(terms.dtype and _spell_dtype(terms.dtype), terms.shape))
    return f"called {terms.op}({', '.join(parts)})"


def _spell_dtype(text: str) -> str:
    """Works from the text alone, as this rank may lack the library that defines the dtype."""

    def spell(outline: Any) -> str:
        if isinstance(outline, dict):
            fields = zip(outline["names"], outline["formats"], outline["offsets"], strict=True)
            listed = ", ".join(f"{name}: {spell(part)} at {at}" for name, part, at in fields)
            return f"{{{listed}; {outline['itemsize']} bytes}}"
        return f"{spell(outline[0])}{outline[1]}" if isinstance(outline, list) else str(outline)

    return spell(json.loads(text))


def by_rank(statements: Mapping[int, str]) -> str:
    """Say each distinct statement once, after the ranks that it holds for."""
    groups: dict[str, list[int]] = {}
    for rank, statement in sorted(statements.items()):
        groups.setdefault(statement, []).append(rank)
    lines = [f"{name_ranks(ranks)} {statement}" for statement, ranks in groups.items()]
    return abridge(lines, "; ")


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0, 1, 8-500"."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        spans += run if len(run) <= 4 else [f"{run[0]}-{run[-1]}"]
    return f"rank{'s' * (len(ordered) != 1)} {abridge(spans)}"


def abridge(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
