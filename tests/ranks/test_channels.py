"""Named channels and remote handles."""

import numpy as np
import pytest
from mpi4py import MPI
from samples import assert_same, sample

import mpicoll
from mpicoll import XlaRecv, XlaSend

LENGTHS = [0, 3, 900, 5000, 300_000]


@pytest.mark.parametrize("to", [True, False])
@pytest.mark.parametrize("source", [True, False])
def test_messages_arrive_in_order(scope, to, source):
    after, before = (scope.rank + 1) % scope.size, (scope.rank - 1) % scope.size
    sends = []
    for step, length in enumerate(LENGTHS * 2):
        x = sample(scope.rank, length)
        sends.append(XlaSend.create(scope, x, f"é\0{after}", to=after if to and step % 3 else None))
        x[...] = -1
    name, source = f"é\0{scope.rank}", before if source else None
    receives = [XlaRecv.create(scope, "f8", name, [None], source=source) for _ in sends]
    for receive, length in zip(receives[::-1], LENGTHS[::-1] * 2, strict=True):
        assert_same(receive.tensor(), sample(before, length))
    for send in sends:
        send.wait()


def test_order_holds_while_bursts_overflow_shared_memory(scope):
    """Senders run ahead by up to 100 messages, of every size that travels differently."""
    random, everyone = np.random.default_rng(0), range(scope.size)
    for burst in random.choice([1, 1, 1, 3, 31, 33, 100], 25):
        lengths = random.choice([1, 1, 1, 1, 480, 520, 1100, 20_000], burst)
        early = [XlaRecv.create(scope, None, "burst", source=rank) for rank in everyone]
        sends = [
            XlaSend.create(scope, np.full(length, 1000 * scope.rank + step), "burst", to=rank)
            for step, length in enumerate(lengths)
            for rank in everyone
        ]
        for rank in everyone:
            for step, length in enumerate(lengths):
                receive = XlaRecv.create(scope, None, "burst", source=rank) if step else early[rank]
                assert_same(receive.tensor(), np.full(length, 1000 * rank + step))
        for send in sends:
            send.wait()


def test_a_channel_in_steady_use_still_checks_each_message(scope):
    after, before = (scope.rank + 1) % scope.size, (scope.rank - 1) % scope.size

    def relay(x, name="steady", dtype="i8"):
        receive = XlaRecv.create(scope, dtype, name, source=before)
        XlaSend.create(scope, x, name, to=after)
        return receive.tensor()

    kept = [relay(np.array([step, 7])) for step in range(80)]
    kept[-1][1] = 8
    assert np.array_equal(kept, [[step, 7 + (step == 79)] for step in range(80)])
    assert relay(np.array([[1], [2]])).tolist() == [[1], [2]]
    assert relay(np.array([1, 2], ">i8")).tolist() == [1, 2]
    assert relay(np.arange(4)[::-2]).tolist() == [3, 1]
    with pytest.raises(mpicoll.MismatchError, match="sent float64"):
        relay(np.array([1.5, 2.5]))
    assert XlaRecv.create(scope, "f8", "steady", source=before).tensor().tolist() == [1.5, 2.5]

    unwanted = XlaSend.create(scope, np.array([5, 5]), "steadz", to=after)
    assert relay(np.array([6, 6])).tolist() == [6, 6]
    assert not unwanted.done()
    scope.world.barrier()
    assert XlaRecv.create(scope, "i8", "steadz", source=before).tensor().tolist() == [5, 5]
    unwanted.wait()

    scope.close()
    with pytest.raises(mpicoll.InvalidArgumentError, match="closed"):
        XlaSend.create(scope, np.array([1, 2]), "steady", to=after)
    with pytest.raises(mpicoll.InvalidArgumentError, match="closed"):
        XlaRecv.create(scope, "i8", "steady", source=before)


def test_everyone_sends_much_and_only_then_receives(scope):
    after = (scope.rank + 1) % scope.size
    sends = [XlaSend.create(scope, np.full(1 << 18, step), "big", to=after) for step in range(16)]
    for step, send in enumerate(sends):
        assert (XlaRecv.create(scope, None, "big").tensor() == step).all()
        send.wait()


def test_each_offer_goes_to_one_receiver(scope):
    sends = [XlaSend.create(scope, n, "work") for n in range(10 * scope.size * (not scope.rank))]
    mine = [XlaRecv.create(scope, None, "work").tensor() for _ in range(10)]
    assert mine == sorted(mine)
    assert sorted(scope.world.all_gather(mine)) == list(range(10 * scope.size))
    assert all(send.wait() is None for send in sends)


def test_many_names_never_cross(scope):
    after = (scope.rank + 1) % scope.size
    names = [*map(str, range(2000)), "", " ", "x" * 20_000, "\ud83d\ude00", "\U0001f600"]
    sends = [XlaSend.create(scope, n, name, to=after) for n, name in enumerate(names)]
    found = [XlaRecv.create(scope, None, name).tensor() for name in reversed(names)]
    assert found[::-1] == list(range(len(names)))
    sends[0].wait()


def test_receives_from_one_source_pass_over_the_messages_of_another(scope, peers):
    count = 3000
    if scope.rank == 1:
        for n in range(count):
            XlaSend.create(scope, -n, "mixed", to=0)
    scope.world.barrier()
    if scope.rank == 0:
        own = [XlaRecv.create(scope, None, "mixed", source=0) for _ in range(count)]
        for n in range(count):
            XlaSend.create(scope, n, "mixed", to=0)
            assert XlaRecv.create(scope, None, "mixed", source=1).tensor() == -n
        assert [receive.tensor() for receive in own] == list(range(count))


def test_a_wrong_receive_loses_no_message(scope):
    send = XlaSend.create(scope, np.ones((2, 3), "f4"), "mine", to=scope.rank)
    for dtype, shape in ("i4", None), (None, (3, 2)):
        with pytest.raises(mpicoll.MismatchError, match=r"sent float32\[2, 3\]"):
            XlaRecv.create(scope, dtype, "mine", shape).tensor()
    with pytest.raises(mpicoll.DeadlineExceededError, match="pending here: 'mine'"):
        XlaRecv.create(scope, None, "mien", timeout_seconds=0.05).tensor()
    assert not send.done()
    assert XlaRecv.create(scope, ">f4", "mine", (2, None)).tensor().sum() == 6
    send.wait()
    scope.world.barrier()


def test_unreceived_messages_are_reported_at_close(scope, caplog):
    XlaSend.create(scope, 1, "forgotten", to=scope.rank)
    scope.close()
    assert "forgotten" in caplog.text


def test_a_fetch_needs_no_call_by_the_owner(scope):
    for length in LENGTHS:
        x = sample(scope.rank, length)
        handles = MPI.COMM_WORLD.allgather(scope.publish(x))
        x[...] = -1
        if scope.rank:
            scope.fetch(handles[0])[...] = -2
            assert_same(scope.fetch(handles[0].SerializeToString()), sample(0, length))
        MPI.COMM_WORLD.Barrier()
        assert_same(scope.fetch(handles[scope.rank]), sample(scope.rank, length))


def test_a_handle_travels_as_an_array(scope):
    handle = scope.world.broadcast(scope.publish([scope.rank, 5]))
    assert scope.fetch(handle).tolist() == [0, 5]


def test_only_a_live_handle_of_this_scope_fetches(scope):
    op = mpicoll.CollectiveGather.create(scope, scope.rank, scope.size, 1, 1)
    with mpicoll.init() as other:
        foreign = other.publish([1])
    with pytest.raises(mpicoll.InvalidArgumentError, match="never published"):
        scope.fetch(op.handle)
    assert scope.publish(op) == op.handle
    handle = MPI.COMM_WORLD.allgather(op.handle)[scope.rank - 1]
    assert scope.fetch(handle).tolist() == list(range(scope.size))
    altered = [mpicoll.RemoteTensorHandle.FromString(handle.SerializeToString()) for _ in range(3)]
    altered[0].output_num, altered[1].dtype, altered[2].device = 1, 1, "/cpu:0"
    for bad in [foreign, b"", b"\xff", "text", None, *altered]:
        with pytest.raises(mpicoll.InvalidArgumentError):
            scope.fetch(bad)
    scope.release(handle)
    for use in scope.fetch, scope.release:
        with pytest.raises(mpicoll.InvalidArgumentError, match="released"):
            use(handle)
