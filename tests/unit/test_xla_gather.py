"""`xla_gather` against the reference, and its promises about caches, memory and `out`."""

import random

import numpy as np
import pytest
import reference
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from xla_cases import INDEX_DTYPES, LAYOUTS, gather_case, in_layout, peak_bytes

from mpicoll.errors import InvalidArgumentError
from mpicoll.proto import GatherDimensionNumbers
from mpicoll.xla import addressing, gather, gather_kernels, repeats, xla_gather


def numbers(offset_dims, collapsed, index_map, index_vector_dim=1):
    return GatherDimensionNumbers(
        offset_dims=offset_dims,
        collapsed_slice_dims=collapsed,
        start_index_map=index_map,
        index_vector_dim=index_vector_dim,
    )


ELEMENTS = numbers([], [0], [0])
ROWS = numbers([1], [0], [0])
POINTS = numbers([], [0, 1], [0, 1])
WINDOWS = numbers([1], [], [0])
PATCHES = numbers([1, 2], [], [0, 1])

# Limits that send small cases down the paths of large ones.
LIMITS = {
    "usual": {},
    "small blocks": {"BLOCK_OFFSETS": 8, "_MOST_UNITS": 4, "_FEW_VECTORS": 1, "_TILE_OFFSETS": 6}
    | {"_MOST_LOOKED_UP": 1, "_FEW_POINTS": 0},
    "no tables": {"_LONGEST_TABLE": 0, "_FEW_POINTS": 0},
    "uncached": {"BLOCK_OFFSETS": 2, "_MOST_UNITS": 1, "_CACHED_BYTES": 0},
    "runs": {"_MOST_UNITS": 0, "BLOCK_BYTES": 200, "_HUGE_WINDOW_BYTES": 200},
    "slices": {"_HUGE_WINDOW_BYTES": 0},
}


@pytest.fixture(autouse=True)
def _empty_caches(monkeypatch):
    monkeypatch.setattr(gather, "_plans", {})
    monkeypatch.setattr(gather, "_calls", {})


@pytest.mark.parametrize("limits", LIMITS)
def test_random_cases_in_random_layouts(limits, monkeypatch):
    for name, value in LIMITS[limits].items():
        for module in (addressing, gather_kernels):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, value)
    if limits != "usual":
        monkeypatch.setattr(gather, "_FEW_BYTES", 0)
    rng = random.Random(limits)
    for _ in range(700):
        case = gather_case(rng.getrandbits(32), dtype=rng.choice(["u1", "f4", "f8"]))
        expected = reference.gather(*case)
        operand, indices, out = (
            in_layout(array, rng.choice(("C",) * 8 + LAYOUTS))
            for array in (*case[:2], np.full_like(expected, 255))
        )
        for _ in range(3):  # the third call reuses the offsets of the second
            result = xla_gather(operand, indices, *case[2:])
            assert (type(result), result.shape) == (np.ndarray, expected.shape), case
            assert result.dtype == operand.dtype, case
            assert result.flags.carray, case
            assert np.array_equal(result, expected), case
            assert not np.may_share_memory(result, operand), case
        assert xla_gather(operand, indices, *case[2:], out=out) is out
        assert np.array_equal(out, expected), case


@pytest.mark.parametrize(
    "dtype", ["?", "f2", "c16", "g", "M8[s]", "S3", "U2", "i2,f4", "V5", "bfloat16"]
)
def test_any_dtype(dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    for seed, layout in enumerate(LAYOUTS * 5):
        case = gather_case(seed, dtype="S5" if dtype == "V5" else "i8")
        operand = case.operand.astype(dtype)
        if layout != "swapped" or dtype != "bfloat16":
            operand = in_layout(operand, layout)
        assert_array_equal(xla_gather(operand, *case[1:]), reference.gather(operand, *case[1:]))


@pytest.mark.parametrize("count", [1, 30_000])
@pytest.mark.parametrize("dtype", INDEX_DTYPES)
def test_extreme_indices_clamp_and_never_wrap(dtype, count):
    bounds, operand = np.iinfo(dtype), np.arange(1000)
    indices = np.array([bounds.min, 100, bounds.max] * count, dtype)
    for size, dimension_numbers in ((1, ELEMENTS), (2, WINDOWS), (20, WINDOWS)):
        firsts = xla_gather(operand, indices, [size], dimension_numbers).reshape(-1, size)[:, 0]
        assert_array_equal(firsts, [0, 100, min(bounds.max, 1000 - size)] * count)


def test_lists_and_scalars():
    assert xla_gather([10, 11, 12, 13, 14], [-1, 4], [2], WINDOWS).tolist() == [[10, 11], [13, 14]]
    assert xla_gather([10, 11], 1, np.array([1]), numbers([], [0], [0], 0)).tolist() == 11
    assert xla_gather([[1, 2]], [], (1, 2), ROWS).shape == (0, 2)
    assert xla_gather(7.5, np.zeros((2, 0), int), (), numbers([], [], [])).tolist() == [7.5, 7.5]


def test_size_zero_on_a_collapsed_axis_gives_zeros():
    assert xla_gather([5, 6], [0, 1, 1], [0], ELEMENTS).tolist() == [0, 0, 0]


def test_a_broadcast_operand_is_read_where_it_lies():
    operand = np.broadcast_to(np.arange(5), (10**15, 5))
    assert xla_gather(operand, [[10**14, 3]], (2, 2), PATCHES).tolist() == [[[3, 4], [3, 4]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operand": np.array([None] * 4)}, "operand has dtype object"),
        ({"operand": np.ma.arange(4)}, "operand is a masked array"),
        ({"start_indices": np.zeros(2)}, "float64, but must hold integers"),
        ({"start_indices": [True, False]}, "bool, but must hold integers"),
        ({"slice_sizes": [2.0]}, "slice_sizes must be an integer"),
        ({"slice_sizes": 2}, "slice_sizes must be a sequence"),
        ({"mode": "fill"}, "mode must be one of clip, raise"),
        ({"mode": "raise", "start_indices": [2, 3]}, r"holds \[3\] at batch position \[1\]"),
        ({"mode": "raise", "start_indices": [-1, 0]}, r"holds \[-1\] .* between 0 and \[2\]"),
        ({"out": np.zeros((2, 3))}, r"out is float64\[2, 3\]"),
        ({"out": np.zeros((2, 2), "f4")}, r"out is float32\[2, 2\]"),
        ({"out": np.frombuffer(bytes(32)).reshape(2, 2)}, "out is read-only"),
    ],
)
def test_errors_come_despite_a_cached_plan_and_write_nothing(change, message):
    out = np.zeros((2, 2))
    valid = {"operand": np.ones(4), "start_indices": [0, 2], "slice_sizes": [2], "mode": "raise"}
    xla_gather(dimension_numbers=WINDOWS, **valid)
    with pytest.raises(InvalidArgumentError, match=f"^xla_gather: .*{message}"):
        xla_gather(dimension_numbers=WINDOWS, **{**valid, "out": out, **change})
    assert not out.any()


def test_a_stray_in_the_last_block_is_found_before_the_first_is_written():
    indices, out = np.zeros((300, 500, 2), "i1"), np.zeros((300, 500))
    indices[299, 7, 1] = -128
    with pytest.raises(InvalidArgumentError, match=r"\[0, -128\] at batch position \[299, 7\]"):
        xla_gather(
            np.ones((200, 300)),
            indices,
            (1, 1),
            numbers([], [0, 1], [0, 1], 2),
            out=out,
            mode="raise",
        )
    assert not out.any()


@pytest.mark.parametrize("count", [6, 200_000])
def test_out_may_overlap_the_inputs(count):
    backwards = np.arange(count)[::-1]
    operand = np.arange(count)
    assert_array_equal(xla_gather(operand, backwards, [1], ELEMENTS, out=operand), backwards)
    indices = np.arange(count)
    xla_gather(np.arange(count) * 2, indices, [1], ELEMENTS, out=indices[::-1])
    assert_array_equal(indices, backwards * 2)


def test_changed_arguments_never_meet_a_stale_plan():
    operand, sizes, message = np.arange(12).reshape(3, 4), [1, 2], numbers([1], [0], [0])
    assert xla_gather(operand, [1], sizes, message).tolist() == [[4, 5]]
    sizes[1] = 3
    assert xla_gather(operand, [1], sizes, message).tolist() == [[4, 5, 6]]
    message.start_index_map[0] = 1
    assert xla_gather(operand, [1], sizes, message).tolist() == [[1, 2, 3]]
    xla_gather(operand, [[1], [2]], sizes, message)
    with pytest.raises(InvalidArgumentError, match="C3"):
        xla_gather(operand, [[1, 2]], sizes, message)


def test_indices_changed_in_place_never_meet_stale_offsets():
    operand, indices = np.arange(12).reshape(3, 4), np.zeros((1000, 2), int)
    for position in (0, 500, 999):
        for _ in range(3):
            assert_array_equal(xla_gather(operand, indices, (1, 1), POINTS), indices @ [4, 1])
        indices[position] = 2


def test_caches_are_bounded():
    for count in range(1, 3 * gather.MAX_PLANS):
        operand, indices = np.zeros((count, 2)), np.zeros((1000, 2), int)
        for _ in range(2):
            xla_gather(operand, indices, (1, 1), POINTS)
    assert max(len(gather._plans), len(gather._calls)) <= gather.MAX_PLANS
    assert len(repeats._large_slots) <= repeats._MAX_LARGE


@pytest.mark.parametrize("layout", ["C", "reversed"])
@pytest.mark.parametrize(
    ("window", "count"), [((1, 1), 2_000_000), ((2, 2), 600_000), ((40, 30), 2000), ((900, 999), 3)]
)
def test_temporary_memory_is_bounded_by_a_block(window, count, layout):
    rng = np.random.default_rng(0)
    operand = in_layout(rng.random((1000, 1000)), layout)
    indices = rng.integers(0, 1001 - np.array(window), (count, 2), np.int32)
    expected = sliding_window_view(operand, window)[indices[:, 0], indices[:, 1]]
    out = np.empty_like(expected, order="C")
    assert peak_bytes(lambda: xla_gather(operand, indices, window, PATCHES, out=out)) < 2**21
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_few_rows_do_not_copy_the_operand(layout):
    operand = in_layout(np.zeros((1000, 500)), layout)
    assert peak_bytes(lambda: xla_gather(operand, [3, 700], (1, 500), ROWS)) < 2**18


@pytest.mark.parametrize("count", [1, 20, 600, 5000])
@pytest.mark.parametrize("stray", [0, -1, -41, 30, 2**40])
def test_one_stray_among_points_is_clamped(count, stray):
    operand, rng = np.arange(1200.0).reshape(30, 40), np.random.default_rng(count)
    indices = rng.integers(0, 30, (2, count, 2))
    indices[1, -1, 0] = stray
    expected = operand[indices[..., 0].clip(0, 29), indices[..., 1]]
    for order in "CF":
        found = xla_gather(
            operand, np.asarray(indices, order=order), [1, 1], numbers([], [0, 1], [0, 1], 2)
        )
        assert found.flags.c_contiguous
        assert np.array_equal(found, expected)


def test_one_point_with_an_axis_left_is_a_private_array():
    operand = np.arange(60).reshape(4, 5, 3)
    found = xla_gather(operand, [1, 2], [1, 1, 3], numbers([0, 1], [0], [0, 1], 0))
    assert_array_equal(found, operand[1, 2:3], strict=True)
    assert not np.shares_memory(found, operand)
