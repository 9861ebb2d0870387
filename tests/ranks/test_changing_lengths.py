"""Lengths that change from call to call take paths of their own, with the same checks."""

import time

import numpy as np
import pytest
from samples import assert_same, sample, samples

import mpicoll
from mpicoll import BroadcastRecv, BroadcastSend, CollectiveGather, CollectiveReduce

# New lengths, lengths that come back, none at all, and some too long to ride on a vote.
LENGTHS = [*range(1, 40), *[5, 6, 7] * 12, 0, 41, 0, 700, 3000, 11_000, 40_000, 42]
LENGTHS += range(300, 0, -7)


@pytest.mark.parametrize("row", [(), (3,), (0,), (2, 2)])
def test_every_length_gives_the_right_result(world, row):
    for step, length in enumerate(LENGTHS):
        inputs = samples(world.size, (length, *row), "i4")
        # A member that swaps its bytes or its layout meets each length on another path.
        mine = inputs[world.rank].astype(">i4" if (world.rank + step) % 5 == 0 else "i4", "F")
        whole, total = np.concatenate(inputs), sum(inputs)
        for method, expected in (world.all_gather, whole), (world.all_reduce, total):
            out = [None, np.empty_like(expected), np.empty_like(expected)[::-1]][step % 3]
            result = method(mine, out=out)
            assert out is None or result is out
            assert_same(result, expected)
        out = np.empty_like(total) if (world.rank + step) % 4 == 1 else None
        assert_same(world.broadcast(mine, out=out), inputs[0])
        assert_same(world.scatter(mine), np.array_split(inputs[0], world.size)[world.rank])


def test_ragged_lengths_on_both_sides_of_what_rides(world, hint):
    random, rank = np.random.default_rng(0), world.rank
    for step in range(40):
        table = random.choice([0, 1, 2, 5, 4096 // world.size, 4097], (world.size, world.size))
        inputs = [sample(member, rows, "M8[s]") for member, rows in enumerate(table.sum(1))]
        mine = inputs[rank].astype(">M8[s]") if step % 2 else inputs[rank]
        whole = np.concatenate(inputs)
        parts = zip(inputs, table.cumsum(1), strict=True)
        arrived = np.concatenate([np.split(x, cuts)[rank] for x, cuts in parts])
        for method, keywords, expected, counts in (
            (world.all_gather, {"ragged": True}, whole, table.sum(1)),
            (world.all_to_all, {"counts": table[rank]}, arrived, table[:, rank]),
        ):
            outs = None, None, np.empty_like(expected), np.empty_like(expected)[::-1]
            out = outs[(step // 2 + rank * (step % 3)) % 4]
            result, found = method(mine, out=out, return_counts=True, **keywords, **hint)
            assert out is None or result is out
            assert_same(result, expected)
            assert_same(found, counts)


def test_a_ragged_out_of_the_wrong_length_fails_all(world):
    x, out = np.ones(world.size), np.empty(world.size**2 + 1) if world.rank == 0 else None
    for _ in range(3):
        with pytest.raises(mpicoll.Error, match="out is float64"):
            world.all_gather(x, ragged=True, out=out)
        with pytest.raises(mpicoll.Error, match="out is float64"):
            world.all_to_all(x, counts=[1] * world.size, out=out)


def test_members_may_come_late_to_a_new_length(world):
    for length in range(1, 30):
        time.sleep([0, 0.0005, 0.005][length % 3] * (world.rank == length % world.size))
        data = sample(0, length)
        assert_same(world.broadcast(None if world.rank else data), data)
        time.sleep(0.001 * (world.rank == length % world.size))
        assert_same(world.all_reduce(data, "max"), data)


@pytest.mark.parametrize("op", ["all_gather", "all_reduce"])
def test_new_lengths_that_differ_are_named(world, peers, op):
    method = getattr(world, op)
    for length in range(1, 9):
        method(np.ones(length))
    with pytest.raises(mpicoll.MismatchError, match=r"float64\[20\].*float64\[21\]"):
        method(np.ones(20 + (world.rank > 0)))
    with pytest.raises(mpicoll.Error, match=r"out is float64\[3\]"):
        method(np.ones(22), out=None if world.rank else np.empty(3))
    assert method(np.ones(23)).sum() == 23 * world.size


def test_a_receiver_that_follows_its_root_still_sees_disagreement(world, peers):
    def unsettle():
        for length in range(1, 9):
            assert world.broadcast(np.ones(length)).shape == (length,)

    unsettle()
    with pytest.raises(mpicoll.MismatchError, match="root"):
        world.broadcast(np.ones(9), root=int(world.rank == 0))
    unsettle()
    with pytest.raises(mpicoll.MismatchError, match="all_reduce"):
        (world.broadcast if world.rank else world.all_reduce)(np.ones(10))
    unsettle()
    for data in np.ones(11, "i8"), np.ones((12, 1)), np.float64(13), np.ones(14):
        assert_same(world.broadcast(data), np.asarray(data))


def keyed_broadcast(scope, sender, data, key=0, dtype=None, shape=None):
    if scope.rank == sender:
        return BroadcastSend.create(scope, data, scope.size, 1, key)
    return BroadcastRecv.create(scope, dtype, scope.size, 1, key, shape)


def test_ops_of_every_length(scope):
    for step, length in enumerate(LENGTHS):
        inputs, sender = samples(scope.size, (length, 2), "i4"), step // 20 % scope.size
        mine = inputs[scope.rank].astype(">i4" if step % 5 == scope.rank else "i4")
        gathered = CollectiveGather.create(scope, mine, scope.size, 1, step, (None, 2))
        assert_same(gathered.data(), np.concatenate(inputs))
        assert_same(CollectiveReduce.create(scope, mine, scope.size, 1, step).data(), sum(inputs))
        time.sleep(0.003 * (step % 16 == scope.rank))
        shape = [None, (None, 2), (length, 2)][(step // 10 + scope.rank) % 3]
        op = keyed_broadcast(scope, sender, mine, -step, "i4", shape)
        assert_same(op.data(), inputs[sender])


def test_members_may_all_receive_before_they_send(scope):
    senders = np.roll(range(scope.size), -1 - scope.rank).tolist()
    for length in range(1, 30):
        ops = [keyed_broadcast(scope, s, sample(s, length + s), key=s) for s in senders]
        for sender, op in zip(senders, ops, strict=True):
            assert_same(op.data(), sample(sender, length + sender))


@pytest.mark.parametrize("wanted", [{"shape": (5,)}, {"shape": (None, 1)}, {"dtype": "i8"}])
@pytest.mark.parametrize("length", [7, 20], ids=["seen before", "new"])
def test_a_receiver_that_knows_its_senders_vote_still_checks_it(scope, peers, wanted, length):
    for rows in range(1, 9):
        keyed_broadcast(scope, 0, np.ones(rows)).wait()
    time.sleep(0.01 * scope.rank)
    with pytest.raises(mpicoll.MismatchError, match=rf"float64\[{length}\]"):
        keyed_broadcast(scope, 0, np.ones(length), **wanted).wait()


def test_an_expected_shape_is_checked_at_each_length(scope):
    size = scope.size
    for _ in range(2):
        CollectiveGather.create(scope, np.ones(2), size, 1, 0, (2 * size,)).wait()
    with pytest.raises(mpicoll.InvalidArgumentError, match="shape= expects"):
        CollectiveGather.create(scope, np.ones(3), size, 1, 0, (2 * size,))
