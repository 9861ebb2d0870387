"""Time `xla_gather` on one core beside jitted XLA and the plain NumPy expression.

XLA's arrays are resident and its compilation is excluded. Indices are random and in range, so the
NumPy expression, which gets its window view and its index columns inside the timed call, need
not clamp them. Two sets of indices alternate from call to call, except in the series "same
indices", where `xla_gather` may keep their offsets. Run with words as arguments to time only the
cases whose names hold one.
"""

import functools
import itertools
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from timing import Table, compare, pin

from mpicoll.proto import GatherDimensionNumbers
from mpicoll.xla import gather, gather_kernels, xla_gather


class Case(NamedTuple):
    """`window` has an entry for each operand axis.

    "i" is indexed and collapsed, a number is the size of an indexed window, ":" is a whole axis
    and "b" is a batching axis. Whole axes before the first indexed one lead the result.
    """

    name: str
    dtype: str
    shape: tuple
    window: tuple
    batch: tuple
    index_dtype: str

    def axes(self, *roles):
        return tuple(axis for axis, role in enumerate(self.window) if role in roles)

    @property
    def indexed(self):
        return tuple(axis for axis, role in enumerate(self.window) if role not in (":", "b"))

    @property
    def sizes(self):
        pairs = zip(self.shape, self.window, strict=True)
        return tuple({":": n, "i": 1, "b": 1}.get(role, role) for n, role in pairs)

    @property
    def axis_lists(self):
        """Dimension numbers in the order of the messages' and of JAX's fields."""
        batching, collapsed = self.axes("b"), self.axes("i")
        leading = self.indexed[0] - len(batching)
        kept = len(self.shape) - len(batching) - len(collapsed)
        offset_dims = tuple(dim + len(self.batch) * (dim >= leading) for dim in range(kept))
        return offset_dims, collapsed, self.indexed, batching, batching

    def message(self, kind):
        fields = [f.name for f in kind.DESCRIPTOR.fields if f.name != "index_vector_dim"]
        lists = dict(zip(fields, self.axis_lists, strict=True))
        return kind(index_vector_dim=len(self.batch), **lists)

    def arrays(self):
        rng = np.random.default_rng(0)
        operand = rng.integers(0, 100, self.shape, np.uint8).astype(self.dtype)
        ends = [self.shape[axis] - self.sizes[axis] + 1 for axis in self.indexed]
        draws = [rng.integers(0, ends, (*self.batch, len(ends))) for _ in range(2)]
        return operand, [indices.astype(self.index_dtype) for indices in draws]

    def numpy_index(self):
        """A function that spells indices as a NumPy index into `numpy_view`."""
        grids = np.ix_(*map(range, self.batch))[: len(self.axes("b"))]
        prefix = grids or (slice(None),) * self.indexed[0]
        return {
            1: lambda i: (*prefix, i[..., 0]),
            2: lambda i: (*prefix, i[..., 0], i[..., 1]),
            3: lambda i: (*prefix, i[..., 0], i[..., 1], i[..., 2]),
        }[len(self.indexed)]

    def numpy_view(self, operand, **options):
        """A function that makes the array that NumPy indexes, laid out like the result."""
        sliding = [axis for axis in self.indexed if self.window[axis] != "i"]
        if not sliding:
            return lambda: operand
        sizes = [self.window[axis] for axis in sliding]
        whole = list(range(self.indexed[-1] + 1, len(self.shape)))
        last = list(range(-len(whole), 0))
        if not whole:
            return lambda: sliding_window_view(operand, sizes, sliding, **options)
        return lambda: np.moveaxis(
            sliding_window_view(operand, sizes, sliding, **options), whole, last
        )


# Two cases of each kind, most of them one that fits in the caches and one that does not.
CASES = [
    Case("tiny: 8 rows", "f4", (100, 16), ("i", ":"), (8,), "i4"),
    Case("tiny: 20 points", "f8", (30, 40), ("i", "i"), (20,), "i8"),
    Case("narrow rows: 12 B", "f4", (500_000, 3), ("i", ":"), (300_000,), "i4"),
    Case("narrow rows: 32 B", "f8", (20_000, 4), ("i", ":"), (10_000, 3), "i8"),
    Case("wide rows: 400 B", "f4", (50_000, 100), ("i", ":"), (5_000,), "i4"),
    Case("wide rows: 3 KiB", "f4", (30_000, 768), ("i", ":"), (32, 500), "i8"),
    Case("elements: of 10 k", "f8", (10_000,), ("i",), (10_000,), "i8"),
    Case("elements: of 5 M", "f4", (5_000_000,), ("i",), (1_000_000,), "i4"),
    Case("points: 2-D", "f8", (344, 403), ("i", "i"), (5_000,), "i8"),
    Case("points: 3-D", "f4", (150, 150, 150), ("i", "i", "i"), (500_000,), "i4"),
    Case("stencils: 3x3", "f8", (344, 403), (3, 3), (5_000,), "i8"),
    Case("stencils: 2x2x2", "f4", (150, 150, 150), (2, 2, 2), (100_000,), "i4"),
    Case("patches: 32x32", "f4", (1_000, 1_500), (32, 32), (2_000,), "i4"),
    Case("patches: 14x14 RGB", "u1", (480, 640, 3), (14, 14, ":"), (1_000,), "i4"),
    Case("1-D windows: 10", "f8", (100_000,), (10,), (20_000,), "i8"),
    Case("1-D windows: 400", "f4", (5_000_000,), (400,), (10_000,), "i4"),
    Case("inner axis: columns", "f4", (2_000, 1_000), (":", "i"), (300,), "i4"),
    Case("inner axis: middle", "f4", (50, 1_000, 24), (":", "i", ":"), (400,), "i8"),
    Case("batched: elements", "f4", (500, 2_000), ("b", "i"), (500, 100), "i4"),
    Case("batched: rows", "f4", (16, 2_000, 64), ("b", "i", ":"), (16, 500), "i4"),
]

# The name of a series, how many sets of indices take turns, and whether it passes `out=`.
SERIES = [("new indices", 2, False), ("new indices, out=", 2, True), ("same indices", 1, False)]


def start_jax():
    """Load JAX on one core; its thread pools take their size from the affinity that they find."""
    pin(-1)
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # On one core, handing each call to another thread would only slow XLA down.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def chosen(cases):
    return [case for case in cases if any(word in case.name for word in sys.argv[1:] or [""])]


def copy_alone(operand, indices, sizes, numbers):
    """The floor: the kernel's one NumPy call, on offsets that are ready, with no checks."""

    def once(compute, shape):
        kept = []
        return lambda indices: kept[0] if kept else kept.append(compute(indices)) or kept[0]

    indices = indices.astype(np.intp)
    with mock.patch.multiple(gather_kernels, BLOCK_OFFSETS=2**40, _FEW_POINTS=0, remembering=once):
        plan = gather._Plan(operand, indices, sizes, numbers.SerializeToString())
        run, _, _ = plan.bind(indices.shape)
    return lambda: run(operand, indices, None)


def time_case(jax, case):
    """Yield each series with its samples. XLA has no `out` and always makes a new result."""
    operand, index_sets = case.arrays()
    numbers, sizes = case.message(GatherDimensionNumbers), case.sizes
    jax_numbers = jax.lax.GatherDimensionNumbers(*case.axis_lists)
    jitted = jax.jit(
        functools.partial(
            jax.lax.gather, dimension_numbers=jax_numbers, slice_sizes=sizes, mode="clip"
        )
    )
    jax_operand, jax_index_sets = jax.device_put((operand, index_sets))
    view, index = case.numpy_view(operand), case.numpy_index()
    expected = [view()[index(indices)] for indices in index_sets]
    out = np.empty(expected[0].shape, operand.dtype)

    for series, set_count, into_out in SERIES:
        ours, numpys = (itertools.cycle(index_sets[:set_count]) for _ in range(2))
        xlas = itertools.cycle(jax_index_sets[:set_count])

        def numpy_into_out(numpys=numpys):
            out[...] = view()[index(next(numpys))]
            return out

        target = out if into_out else None
        calls = {
            "mpicoll": lambda i=ours, o=target: xla_gather(operand, next(i), sizes, numbers, out=o),
            "XLA": lambda i=xlas: jitted(jax_operand, next(i)).block_until_ready(),
            "NumPy": numpy_into_out if into_out else lambda i=numpys: view()[index(next(i))],
        }
        for name, call in calls.items():
            for result in expected[:set_count] * (4 // set_count):
                out.fill(0)
                assert np.array_equal(call(), result), f"{name} is wrong on {case.name}"
        yield series, compare(calls, rounds=7, round_seconds=0.005)

    floor = copy_alone(operand, index_sets[0], sizes, numbers)
    assert np.array_equal(floor(), expected[0])
    yield "floor", compare({"mpicoll": floor, "XLA": calls["XLA"]}, rounds=7, round_seconds=0.005)


def main(cases):
    jax = start_jax()
    table = Table("xla_gather", f"xla_gather, one core, JAX {jax.__version__}")
    for case in chosen(cases):
        for series, samples in time_case(jax, case):
            table.add(series, case.name, samples)
    table.finish()


if __name__ == "__main__":
    main(CASES)
