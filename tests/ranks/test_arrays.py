"""Any array arrives intact, or is refused with its cause."""

import ml_dtypes
import numpy as np
import pytest
from samples import assert_same, sample, samples

import mpicoll
from mpicoll.transport import mpi
from mpicoll.transport.neighbour import Neighbour

NESTED = np.dtype([("id", "u1"), ("at", "f8", (2,)), ("in", [("t", "M8[s]")])], align=True)
NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"]
NUMBERS.append(ml_dtypes.bfloat16)
LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "list": np.ndarray.tolist,
}


def through_a_channel(scope, x):
    send = mpicoll.XlaSend.create(scope, x, "ring", to=(scope.rank + 1) % scope.size)
    received = mpicoll.XlaRecv.create(scope, None, "ring").tensor()
    send.wait()
    return received


def test_dtypes(scope, world, hint):
    for dtype in [*NUMBERS, "?", "M8[ns]", "m8[D]", "S3", "U2", NESTED, ml_dtypes.float8_e5m2]:
        for rows in 2, 40_000:
            inputs = samples(world.size, rows, dtype)
            mine = inputs[world.rank]
            assert_same(world.all_gather(mine, **hint), np.concatenate(inputs))
            assert_same(world.broadcast(mine, **hint), inputs[0])
            assert_same(through_a_channel(scope, mine), inputs[world.rank - 1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_may_differ_in_layout(scope, world, hint, layout):
    for rows in 4, 4, 4, 2000, 30_000:
        inputs = samples(world.size, (rows, 3))
        mine = inputs[world.rank] if world.rank % 2 else LAYOUTS[layout](inputs[world.rank])
        assert_same(world.all_gather(mine, **hint), np.concatenate(inputs))
        assert_same(world.broadcast(mine, **hint), inputs[0])
        assert_same(world.all_reduce(mine, **hint), sum(inputs))
        assert_same(through_a_channel(scope, mine), inputs[world.rank - 1])
        op = mpicoll.CollectiveGather.create(scope, mine, world.size, 1, 1, **hint)
        assert_same(op.data(), np.concatenate(inputs))


def test_broadcast_views_and_swapped_fields(world, hint):
    spread = np.broadcast_to(np.float32(world.rank), (2, 50_000))
    assert_same(world.all_gather(spread, **hint)[::2, -1], np.arange(world.size, dtype="f4"))
    record = np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")])
    mine = record.astype([("a", ">i4"), ("b", ">f8")]) if world.rank == 0 else record
    assert_same(world.all_gather(mine, **hint), np.tile(record, world.size))


def test_out_may_be_strided_swapped_or_overlapping(world, hint):
    for rows in 4, 4, 4, 100_000:
        inputs = samples(world.size, rows)
        whole = np.concatenate(inputs)
        for out in np.empty(2 * len(whole))[::-2], np.empty(len(whole), ">f8"):
            assert world.all_gather(inputs[world.rank], out=out, **hint) is out
            np.testing.assert_array_equal(out, whole)
        room = np.empty(len(whole) + 1)
        room[1 : rows + 1] = inputs[world.rank]
        assert_same(world.all_gather(room[1 : rows + 1], out=room[:-1], **hint), whole)
        room[:rows] = inputs[world.rank]
        assert_same(world.all_reduce(room[:rows], out=room[1 : rows + 1], **hint), sum(inputs))
        room[:rows] = inputs[world.rank]
        assert_same(world.broadcast(room[:rows], out=room[1 : rows + 1], **hint), inputs[0])


def test_an_out_that_shows_some_fields_leaves_the_others_alone(world, hint):
    for rows in 4, 50_000:
        table = np.zeros(rows, [("x", "f8"), ("id", "i8"), ("z", "f8")])
        table["id"] = table["z"] = world.rank + 1
        view = table[["x", "z"]]
        world.broadcast(view, out=view, **hint)
        assert table[-1].item() == (0, world.rank + 1, 1)


def test_renaming_the_fields_of_a_result_changes_no_other(scope, world, hint):
    for rows in 1, 200_000:
        x = np.zeros(rows, [("a", "i4"), ("b", "i4")])
        for _ in range(4):
            results = world.all_gather(x, **hint), world.broadcast(x, shared=True, **hint)
            for result in *results, through_a_channel(scope, x):
                assert result.dtype.names == ("a", "b")
                result.dtype.names = "b", "a"


def test_the_layout_of_out_does_not_change_the_bits(world):
    x = np.full(101, np.nan if world.rank else -np.nan)
    total = world.all_reduce(x, out=np.empty(202)[::2] if world.rank else None)
    assert len({row.tobytes() for row in world.all_gather(total[None])}) == 1


def test_iterators_and_lists_of_ops_are_arrays(scope, world):
    ops = [mpicoll.CollectiveReduce.create(scope, n, scope.size, 1, n) for n in (1, 2)]
    assert world.broadcast([ops]).tolist() == [[scope.size, 2 * scope.size]]
    assert world.exact_sum(0.5 for _ in range(4)) == 2 * world.size


def test_a_root_that_is_no_integer_is_refused_on_all(world):
    error = mpicoll.MismatchError if world.rank else mpicoll.InvalidArgumentError
    for method in world.broadcast, world.scatter:
        for root in 0.0, np.array([0, 1]):
            method([1], 0)
            with pytest.raises(error, match="root must be an integer"):
                method([1], 0 if world.rank else root)


class LazyArray:
    def __array__(self, dtype=None, copy=None):
        raise OSError("disk gone")


def test_an_input_that_fails_to_load_is_quoted_by_every_interface(world):
    error = mpicoll.MismatchError if world.rank else mpicoll.InvalidArgumentError
    plan = world.index_plan(1, [0])
    for call in world.exact_sum, plan.gather, lambda x: world.index_plan(1, x):
        with pytest.raises(error, match="disk gone"):
            call([0] if world.rank else LazyArray())
    assert plan.gather([world.rank]).tolist() == [0]


class GpuTensor:
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"x": np.array([None, 1])}, "Python objects"),
        ({"x": np.ma.masked_equal([1.0, 2.0], 1)}, "mask"),
        ({"x": [np.ma.masked_equal([1.0, 2.0], 1)]}, "mask"),
        ({"x": GpuTensor()}, "GPU"),
        ({"x": [[1], [1, 2]]}, "cannot be read"),
        ({"x": None}, "None"),
        ({"x": LazyArray()}, "disk gone"),
        ({"x": np.zeros(2, ("i4", [("low", "i2"), ("high", "i2")]))}, "union"),
        ({"x": np.array(["a", "b"])}, "not defined"),
        ({"out": np.empty(3)}, r"float64\[3\]"),
        ({"out": np.empty(2, "f4")}, "float32"),
        ({"out": np.broadcast_to(0.0, 2)}, "read-only"),
        ({"out": [0.0, 0.0]}, "list"),
        ({"op": "avg"}, "avg"),
        ({"communication_hint": ["fast"]}, "fast"),
        ({"timeout_seconds": "soon"}, "soon"),
    ],
)
def test_a_refusal_on_one_member_is_quoted_to_the_others(world, keywords, cause):
    good = {"x": np.ones(2)}
    for _ in range(3):
        world.all_reduce(**good)
    error = mpicoll.MismatchError if world.rank else mpicoll.InvalidArgumentError
    with pytest.raises(error, match=cause):
        world.all_reduce(**(good if world.rank else good | keywords))
    assert world.all_reduce(**good).tolist() == [world.size] * 2


def test_an_out_whose_elements_overlap_is_refused(world):
    out = np.lib.stride_tricks.sliding_window_view(np.zeros(4), 2, writeable=True)
    with pytest.raises(mpicoll.InvalidArgumentError, match="share memory"):
        world.all_reduce(np.ones((3, 2)), out=out)


def test_reductions_stay_in_the_dtype(world, hint):
    for dtype in NUMBERS:
        for rows in 3, 150_000:
            inputs = [(sample(rank, rows) % 3).astype(dtype) for rank in range(world.size)]
            for op, ufunc in ("sum", np.add), ("prod", np.multiply):
                expected = ufunc.reduce(inputs).astype(dtype)
                assert_same(world.all_reduce(inputs[world.rank], op, **hint), expected)


def test_reduction_edge_values(world, hint):
    size, last = world.size, world.rank == world.size - 1
    for rows in 2, 200_000:
        for op in "min", "max":
            for dtype in "f2", "f8", ml_dtypes.bfloat16:
                x = np.full(rows, np.nan if last else 1, dtype)
                assert np.isnan(world.all_reduce(x, op, **hint)).all()
        wrapped = world.all_reduce(np.full(rows, 100, "i1"), **hint)
        assert_same(wrapped, np.full(rows, 100 * size).astype("i1"))
        mean = world.all_reduce(np.full(rows, -7 * last, "i4"), "mean", **hint)
        assert_same(mean, np.full(rows, int(-7 / size), "i4"))
        with np.errstate(all="raise"):
            total = world.all_reduce(np.full(rows, 60_000, "f2"), "mean", **hint)
        assert total[-1] == (np.inf if size > 1 else 60_000)


def test_all_members_get_the_same_bits_every_time(world, hint):
    for rows in 7, 300_001:
        x = np.random.default_rng(world.rank).standard_normal(rows).astype("f4")
        totals = [world.all_gather(world.all_reduce(x, **hint)[None]) for _ in range(3)]
        assert len({row.tobytes() for row in np.concatenate(totals)}) == 1


def test_messages_beyond_mpis_count_limit_are_cut(scope, world, monkeypatch):
    monkeypatch.setattr(mpi, "LONGEST_MESSAGE", 9001)
    hint, inputs = {"communication_hint": "mpi"}, samples(world.size, 7000)
    mine = inputs[world.rank]
    assert_same(world.all_gather(mine, **hint), np.concatenate(inputs))
    assert_same(world.broadcast(mine, **hint), inputs[0])
    assert_same(world.all_reduce(mine, **hint), sum(inputs))
    assert_same(through_a_channel(scope, mine), inputs[world.rank - 1])


def refuse(*arguments):
    return False


def test_large_arrays_arrive_where_direct_copies_are_forbidden(scope, monkeypatch):
    if scope.rank == 0:
        monkeypatch.setattr(Neighbour, "copy", refuse)
    world, inputs = scope.group(1, scope.size), samples(scope.size, 200_004)
    mine, ring = inputs[world.rank], [(r, (r + 1) % world.size) for r in range(world.size)]
    assert_same(world.all_gather(mine), np.concatenate(inputs))
    assert_same(world.broadcast(mine), inputs[0])
    assert_same(world.all_reduce(mine), sum(inputs))
    assert_same(world.permute(mine, ring), inputs[world.rank - 1])


@pytest.mark.parametrize("op", ["all_gather", "broadcast", "all_reduce"])
def test_a_direct_copy_that_fails_raises_on_all_and_is_not_tried_again(world, monkeypatch, op):
    method, x = getattr(world, op), np.arange(200_000)
    expected = method(x)
    if not getattr(world._team.ordered.lane._node, "_peers", None):
        pytest.skip("makes no direct copies")
    if world.rank == 0:
        monkeypatch.setattr(Neighbour, "copy", refuse)
    with pytest.raises(mpicoll.Error, match="refused a copy"):
        method(x)
    assert_same(method(x), expected)


@pytest.mark.parametrize("length", [33_000, 270_001, 1_100_003])
def test_large_arrays_in_place_and_apart(world, length):
    inputs = samples(world.size, length)
    mine = inputs[world.rank]
    assert_same(world.all_gather(mine), np.concatenate(inputs))
    out = np.empty(world.size * length, ">f8")
    assert world.all_gather(mine[::-1], out=out[::-1]).base is out
    assert np.array_equal(out, np.concatenate(inputs[::-1]))
    ragged = world.all_gather(mine[world.rank :], ragged=True)
    assert_same(ragged, np.concatenate([x[rank:] for rank, x in enumerate(inputs)]))
    assert ragged.flags.writeable
    assert_same(world.broadcast(mine, world.size - 1), inputs[-1])
    assert_same(world.all_reduce(mine, "max"), np.max(inputs, axis=0))
    total = sum(inputs)
    assert_same(world.all_reduce(mine, out=mine), total)


@pytest.mark.parametrize("shift", [-16, 8, 16])
def test_large_arrays_that_lie_almost_alike_within_their_pages(world, shift):
    """Such copies take a detour."""

    def placed(array, offset):
        memory = np.empty(array.nbytes + 8192, np.uint8)
        start = -memory.ctypes.data % 4096 + 1024 + offset + shift * world.rank
        copy = np.ndarray(array.shape, array.dtype, memory, start)
        copy[...] = array
        return copy

    inputs = samples(world.size, 512 * 151)
    mine, whole = placed(inputs[world.rank], 0), np.concatenate(inputs)
    for method, expected in (
        (world.all_gather, whole),
        (world.broadcast, inputs[0]),
        (world.all_reduce, sum(inputs)),
    ):
        for offset in 0, 16:
            assert_same(method(mine, out=placed(expected * 0, offset)), expected)


def test_a_kept_slice_of_a_large_result_is_never_reused(world):
    kept = [world.all_gather(np.full(200_000, step))[5:7] for step in range(20)]
    assert [part.tolist() for part in kept] == [[step, step] for step in range(20)]


@pytest.mark.parametrize("rows", [4, 20_000])
def test_indexing_into_some_fields_leaves_the_others_alone(world, rows):
    def table(value, *shape):
        whole = np.full((rows, *shape), value, [("x", "f8"), ("id", "i8"), ("z", "f8")])
        return whole, whole[["x", "z"]]

    indices = np.arange(rows) * world.size
    plan, halo = world.index_plan(rows, indices), world.halo_plan((world.size, 1), 1, True)
    gather = mpicoll.GatherDimensionNumbers(
        offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1
    )
    scatter = mpicoll.ScatterDimensionNumbers(
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    _, x = table(-1, 3)
    for write in 3 * [
        lambda out: plan.gather(x, out=out),
        lambda out: plan.scatter(x, out, "replace"),
        lambda out: plan.start_scatter(x, out, "replace").wait(),
        lambda out: halo.exchange(out),
        lambda out: world.xla_gather(x, indices, [1, 3], gather, out=out),
        lambda out: mpicoll.xla_gather(x, indices, [1, 3], gather, out=out),
        lambda out: mpicoll.xla_scatter(out, indices, x, scatter, "replace", out=out),
    ]:
        whole, view = table(0, 3)
        whole["id"] = ids = np.arange(3 * rows).reshape(rows, 3) + world.rank
        write(view)
        assert_same(whole["id"], ids)
