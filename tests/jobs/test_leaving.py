"""Every way in which a rank can leave a job."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from launch import SETTINGS, run, setting, succeed

import mpicoll
from mpicoll import CollectiveGather, PeerExitedError, XlaRecv, XlaSend

everywhere = pytest.mark.parametrize("name", SETTINGS)
both_routes = pytest.mark.parametrize("name", ["together", "apart, no thread"])


def raise_on_one(inside_with):
    from mpi4py import MPI

    scope = mpicoll.init()
    if inside_with:
        with scope:
            XlaSend.create(scope, 1, "never received")
            assert scope.rank != 1, "the real cause"
            scope.world.barrier()
    assert scope.rank != 1, "the real cause"
    MPI.COMM_WORLD.Barrier()


@pytest.mark.parametrize(
    ("inside_with", "python"), [(False, ()), (True, ()), (False, ("-m", "mpi4py"))]
)
def test_an_uncaught_exception_ends_the_job(inside_with, python):
    job = run(raise_on_one, 3, inside_with, python=python)
    assert job.returncode
    assert "uncaught exception on rank 1" in job.stdout
    assert "in raise_on_one" in job.stdout
    assert "AssertionError: the real cause" in job.stdout


def raise_without_aborting():
    scope = mpicoll.init(abort_on_exception=False)
    assert scope.rank == 0, "the real cause"
    scope.world.barrier()


def test_without_the_abort_the_peers_hear_of_the_exception():
    job = run(raise_without_aborting, 2)
    assert job.returncode
    assert "rank 1 has exited, on AssertionError('the real cause')" in job.stdout


def exit_with_a_status(peers_use_mpicoll):
    from mpi4py import MPI

    scope = mpicoll.init()
    if scope.rank == 1:
        sys.exit(3)
    (scope.world.barrier if peers_use_mpicoll else MPI.COMM_WORLD.Barrier)()


def test_sys_exit_fails_those_who_wait():
    job = run(exit_with_a_status, 2, True)
    assert job.returncode
    assert "PeerExitedError: barrier(world): rank 1 left without taking part" in job.stdout


def test_the_mpi4py_runner_still_aborts_on_sys_exit():
    assert run(exit_with_a_status, 2, False, python=("-m", "mpi4py")).returncode


def assert_left(call, missing):
    with pytest.raises(PeerExitedError) as caught:
        call()
    assert caught.value.missing_ranks == missing, caught.value


def return_early():
    scope = mpicoll.init()
    rank, groups = scope.rank, [scope.group(key, 4) for key in range(3)]
    handle = bytes(scope.world.broadcast(list(scope.publish([5]).SerializeToString()), 2).tolist())
    if rank == 2:
        return
    assert_left(scope.world.barrier, [2])
    assert_left(lambda: groups[0].all_gather(np.ones(99_999), communication_hint="mpi"), [2])
    assert_left(lambda: CollectiveGather.create(scope, 1, 4, 1, 7).data(), [2])
    assert_left(lambda: scope.group(8, 4), [2])
    assert_left(XlaRecv.create(scope, None, "a", source=2).tensor, [2])
    assert scope.fetch(handle) == [5]
    assert scope.group(9, 3).all_gather(rank).tolist() == [0, 1, 3]

    # The others start ops and leave. They are all that rank 3 hears from directly.
    ops = [CollectiveGather.create(scope, 1, 4, key, 7) for key in (2, 10)] if rank != 3 else []
    scope.group(9).barrier()
    if rank == 3:
        for key in 2, 10:
            assert_left(lambda key=key: CollectiveGather.create(scope, 1, 4, key, 7).data(), [2])
        assert_left(XlaRecv.create(scope, None, "a").tensor, [0, 1, 2])
        assert_left(lambda: scope.group(11, 2), [0, 1, 2])
    del ops


@everywhere
def test_an_early_return_fails_exactly_those_who_wait(name):
    succeed(return_early, 4, env=setting(name, 4))


def leave_things_unfinished(finalize):
    from mpi4py import MPI

    scope, unclosed = mpicoll.init(), mpicoll.init()
    rank, large = scope.rank, np.arange(300_000)
    CollectiveGather.create(unclosed, large, 3, 1, rank)  # never matched
    CollectiveGather.create(unclosed, 1, 2, 10 + rank, 0)  # its group never forms
    XlaRecv.create(unclosed, None, "never sent")
    del unclosed
    gc.collect()
    if rank == 2:
        time.sleep(0.3)
    ops = [
        CollectiveGather.create(scope, large, 3, 1, 0, communication_hint=hint)
        for hint in ("auto", "mpi")
    ]
    if rank == 0:
        for x, to in (1, 2), (large, 2), (large, None):
            XlaSend.create(scope, x, "last words", to=to)
    if rank == 2:
        assert all(np.array_equal(op.data(), np.tile(large, 3)) for op in ops)
        for x in 1, large, large:
            assert np.array_equal(XlaRecv.create(scope, None, "last words").tensor(), x)
    if finalize:
        MPI.Finalize()
        with pytest.raises(mpicoll.InvalidArgumentError, match="finalized"):
            scope.world.barrier()
        with pytest.raises(mpicoll.Error, match="finalized"):
            mpicoll.init()
        scope.world.close()
        scope.close()


@pytest.mark.parametrize(("name", "finalize"), list(zip(SETTINGS, [0, 1, 0, 1], strict=True)))
def test_what_was_started_is_finished_for_the_peers_and_the_rest_is_dropped(name, finalize):
    succeed(leave_things_unfinished, 3, finalize, env=setting(name, 3))


def send_to_nobody():
    scope = mpicoll.init()
    if scope.rank == 0:
        XlaSend.create(scope, 1, "lost")
        assert_left(XlaSend.create(scope, np.ones(300_000), "lost", to=1).wait, [1])


@both_routes
def test_messages_that_nobody_takes_are_reported(name):
    job = run(send_to_nobody, 2, env=setting(name, 2))
    assert job.returncode == 0, job.stdout
    assert "rank 0 sent 2 message(s) that were never received, on channel(s) 'lost'" in job.stdout


def have_children():
    scope = mpicoll.init()
    for _ in range(3):
        scope.world.all_reduce(1)
    op = CollectiveGather.create(scope, scope.rank, 2, 1, scope.rank)

    def child():
        for call in lambda: scope.world.all_reduce(1), op.data, op.done, mpicoll.init:
            with pytest.raises(mpicoll.Error, match="child process"):
                call()
        scope.world.close()
        scope.close()

    forked = multiprocessing.get_context("fork").Process(target=child)
    forked.start()
    forked.join()
    assert forked.exitcode == 0
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    command = [sys.executable, "-c", "import mpicoll; mpicoll.init()"]
    assert "child process" in subprocess.run(command, capture_output=True, text=True).stderr
    assert CollectiveGather.create(scope, scope.rank, 2, 1, 1 - scope.rank).data().size == 2
    assert op.data().tolist() == [0, 1]
    assert scope.world.all_reduce(1) == 2


def test_children_never_touch_the_job():
    succeed(have_children, 2, python=("-W", "ignore::DeprecationWarning"))


def be_killed():
    scope = mpicoll.init()
    shared = scope.world.all_gather(np.ones(100_000), shared=True)
    XlaSend.create(scope, shared, "held", to=0)
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert os.environ["MPICOLL_SHM_DIR"] in maps.read()
    scope.world.barrier()
    if scope.rank:
        print("ready to be killed", flush=True)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    scope.world.barrier()


def test_sigkill_ends_the_job_and_leaves_no_shared_memory(tmp_path):
    job = run(be_killed, 2, env={"MPICOLL_SHM_DIR": str(tmp_path)})
    assert job.returncode
    assert "ready to be killed" in job.stdout
    assert not list(tmp_path.iterdir())


def close_during_a_long_copy():
    from mpicoll.transport import direct

    direct._STINT_SECONDS = 0  # as many pauses as a far larger array would have
    with mpicoll.init() as scope:
        op = mpicoll.CollectiveReduce.create(scope, np.ones(1 << 22), scope.size, 1, 0)
    assert (op.data() == scope.size).all()


def test_an_op_that_all_have_started_outlasts_the_scope():
    succeed(close_during_a_long_copy, 2)


def offer_and_exit():
    scope, count = mpicoll.init(), 2000
    for step in range(0 if scope.rank else count):
        mpicoll.XlaSend.create(scope, step, "left behind")
    scope.world.barrier()
    if scope.rank:
        receives = [mpicoll.XlaRecv.create(scope, None, "left behind") for _ in range(count)]
        assert [receive.tensor() for receive in reversed(receives)] == [*reversed(range(count))]


def test_receives_that_stand_in_line_outlast_their_sender():
    succeed(offer_and_exit, 2)
