"""Programs that make communicators while a group is making its own. Open MPI takes them in turn."""

import time

import numpy as np
import pytest
from launch import SETTINGS, setting, succeed

import mpicoll
from mpicoll import CollectiveGather


def wait_on_one_rank_then_make_one(threaded):
    from mpi4py import MPI

    scope = mpicoll.init()
    cases = [(mpicoll.init, "auto", 1), (mpicoll.init, "mpi", 100_000)]
    if threaded:
        cases.append((MPI.COMM_WORLD.Dup, "auto", 1))
    for key, (make, hint, length) in enumerate(cases):
        op = CollectiveGather.create(scope, np.ones(length), 2, key, 0, communication_hint=hint)
        if scope.rank:
            op.wait()
        make()
        assert op.data().sum() == 2 * length
        assert scope.group(key).comm.allreduce(1) == 2


@pytest.mark.parametrize("name", SETTINGS)
def test_a_first_op_ends_while_a_member_is_making_a_communicator(name):
    succeed(wait_on_one_rank_then_make_one, 2, "no thread" not in name, env=setting(name, 2))


def go_on_to_a_dup():
    from mpi4py import MPI

    scope = mpicoll.init(timeout_seconds=20)
    op = CollectiveGather.create(scope, np.ones(100_000), 2, 1, 0, communication_hint="mpi")
    end = time.monotonic() + 0.3 * scope.rank
    while time.monotonic() < end:
        op.done()
    MPI.COMM_WORLD.Dup().Free()
    assert op.data().sum() == 200_000


def test_a_stalled_communicator_does_not_hold_the_program():
    succeed(go_on_to_a_dup, 2)


def need_the_stalled_communicator():
    from mpi4py import MPI

    scope = mpicoll.init(timeout_seconds=1)
    op = CollectiveGather.create(scope, np.ones(100_000), 2, 1, 0, communication_hint="mpi")
    if scope.rank and MPI.get_vendor()[0] == "Open MPI":
        time.sleep(0.1)
        with pytest.raises(mpicoll.DeadlineExceededError, match="as in Dup") as caught:
            op.wait()
        assert caught.value.missing_ranks == [0]
    MPI.COMM_WORLD.Dup().Free()
    assert scope.group(2, 2, timeout_seconds=20).all_reduce(1) == 2


def test_an_op_that_needs_it_times_out_and_names_the_member():
    succeed(need_the_stalled_communicator, 2)


def leave_an_idup_pending():
    from mpi4py import MPI

    scope = mpicoll.init()
    if MPI.get_vendor()[0] == "Open MPI":
        pending = scope.rank == 0 and MPI.COMM_WORLD.Idup()
        scope.world.barrier()
        with pytest.raises(mpicoll.DeadlineExceededError, match="as in Dup"):
            scope.group(1, 2, timeout_seconds=1)
        (pending or MPI.COMM_WORLD.Idup())[1].Wait()
    assert scope.group(2, 2).all_reduce(1) == 2


def test_a_stall_times_out_although_all_members_wait():
    succeed(leave_an_idup_pending, 2)


def give_up_on_init():
    from mpi4py import MPI

    from mpicoll.runtime.process import open_engine

    comm, scope = MPI.COMM_WORLD.Dup(), mpicoll.init()
    if scope.rank == 0:
        with pytest.raises(mpicoll.DeadlineExceededError):
            open_engine(comm, 0.1, 60)  # as `init`, which would wait for 5 s
    assert scope.group(1, 2).all_reduce(1) == 2
    if scope.rank:
        with pytest.raises(mpicoll.DeadlineExceededError, match="after rank 0 had given up"):
            mpicoll.init(comm)
    assert mpicoll.init(comm).world.all_reduce(1) == 2


def test_an_init_that_timed_out_harms_nothing_and_can_be_repeated():
    succeed(give_up_on_init, 2)


def promise_too_late():
    from mpi4py import MPI

    from mpicoll.transport.communicators import PROMISE
    from mpicoll.transport.interfaces import Board

    scope, vote = mpicoll.init(), Board.vote

    def stall(*arguments):
        if PROMISE.until:
            Board.vote = vote
            MPI.COMM_WORLD.Barrier()
        return vote(*arguments)

    if scope.rank:
        Board.vote = stall
    with pytest.raises(mpicoll.DeadlineExceededError):
        scope.group(1, 2, timeout_seconds=0 if scope.rank else 0.5)
    if not scope.rank:
        MPI.COMM_WORLD.Barrier()
    assert scope.group(2, 2).all_reduce(1) == 2


def test_a_member_that_stalls_as_it_promises_does_not_enter_alone():
    succeed(promise_too_late, 2)
