"""Several threads in one rank, at each of MPI's thread levels."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from launch import SETTINGS, setting, succeed

import mpicoll
from mpicoll import CollectiveGather, InvalidArgumentError, XlaRecv, XlaSend


def work_side_by_side():
    scope = mpicoll.init(timeout_seconds=30)
    size, after = scope.size, (scope.rank + 1) % scope.size

    def work(thread):
        group = scope.group(10 + thread, size)
        for turn in range(30):
            x = np.full(1 if turn % 5 else 50_000, 100 * thread + turn)
            hint = {"communication_hint": "mpi" if turn % 2 else "auto"}
            op = CollectiveGather.create(scope, x, size, 1, thread, **hint)
            XlaSend.create(scope, x, str(thread), to=after)
            assert np.array_equal(group.all_reduce(x, **hint), size * x)
            assert np.array_equal(op.data(), np.tile(x, size))
            assert np.array_equal(XlaRecv.create(scope, None, str(thread)).tensor(), x)
        group.close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))

        # Two threads in one group's methods have no order, so the second is refused.
        if scope.rank == 0:
            refused = threading.Event()
            calls = [pool.submit(scope.world.barrier) for _ in range(2)]
            for call in calls:
                call.add_done_callback(lambda _: refused.set())
            refused.wait()
        scope.group(1).barrier()
        if scope.rank:
            scope.world.barrier()
        else:
            assert sorted("another thread" in str(call.exception()) for call in calls) == [0, 1]


@pytest.mark.parametrize("name", SETTINGS)
def test_threads_on_different_keys_get_right_results(name):
    succeed(work_side_by_side, 2 + ("nodes" in name), env=setting(name, 3))


def call_from_another_thread():
    from mpi4py import MPI

    scope = mpicoll.init()
    if MPI.Query_thread() == MPI.THREAD_MULTIPLE:  # MPI may give more than was asked for
        return
    assert threading.active_count() == 1
    for _ in range(3):
        scope.world.all_reduce(1)
    op = CollectiveGather.create(scope, 1, 2, 1, scope.rank)
    with ThreadPoolExecutor(1) as pool:
        for call in (
            lambda: scope.world.all_reduce(1),
            lambda: CollectiveGather.create(scope, 1, 2, 1, 7),
            lambda: XlaSend.create(scope, 1, "a"),
            lambda: scope.group(2, 2),
            *(op.data, op.done, scope.world.close, scope.close, mpicoll.init),
        ):
            with pytest.raises(InvalidArgumentError, match="thread_level='multiple'"):
                pool.submit(call).result()
    CollectiveGather.create(scope, 1, 2, 1, 1 - scope.rank).wait()
    assert op.data().tolist() == [1, 1]
    assert scope.world.all_reduce(1) == 2


@pytest.mark.parametrize("level", ["single", "funneled", "serialized"])
def test_at_lower_levels_other_threads_are_refused(level):
    succeed(call_from_another_thread, 2, env={"MPI4PY_RC_THREAD_LEVEL": level})


def exit_while_a_thread_waits():
    scope = mpicoll.init()

    def wait():
        with pytest.raises(mpicoll.Error):
            scope.group(scope.rank, 2).barrier()

    threading.Thread(target=wait, daemon=True).start()
    scope.world.barrier()


def test_a_daemon_thread_does_not_hold_up_the_exit():
    succeed(exit_while_a_thread_waits, 2)


def share_the_checked_calls():
    sys.setswitchinterval(1e-6)
    scope, counter = mpicoll.init(), itertools.count()

    def work(thread):
        for _ in range(5000):
            shape = 2, next(counter) // 4 % 1500
            op = CollectiveGather.create(scope, np.ones(shape), 1, 1, thread)
            assert op.data().shape == shape

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_may_meet_a_new_shape_at_once():
    succeed(share_the_checked_calls, 1)
