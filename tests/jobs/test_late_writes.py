"""A rank stalls just before it moves data to a peer, and wakes after the peer has given up."""

import gc
import os
import sys
from functools import partial

import numpy as np
import pytest
from launch import run, succeed

import mpicoll


def outlive_a_timeout(scope, call, meanwhile):
    """Rank 0 stalls in `call`, until rank 1 has timed out and done `meanwhile`."""
    from mpi4py import MPI

    from mpicoll.transport.neighbour import Neighbour

    copy = Neighbour.copy

    def stall(neighbour, here, there, nbytes, outward):
        if outward:
            Neighbour.copy = copy
            MPI.COMM_WORLD.Barrier()
        return copy(neighbour, here, there, nbytes, outward)

    if scope.rank == 0:
        Neighbour.copy = stall
    with pytest.raises(mpicoll.DeadlineExceededError):
        call(timeout_seconds=0.1 * scope.rank)
    if scope.rank == 1:
        meanwhile()
        MPI.COMM_WORLD.Barrier()
    MPI.COMM_WORLD.Barrier()


def copies_directly(scope):
    scope.world.all_gather(np.ones(1 << 20))
    return bool(scope.world._team.ordered.lane._node._peers)


def reuse_out(op):
    scope, x = mpicoll.init(), np.ones(1 << 20)
    if copies_directly(scope):
        method = getattr(scope.world, op)
        out = method(x)
        outlive_a_timeout(scope, lambda **limit: method(x, out=out, **limit), lambda: out.fill(-1))
        assert scope.rank == 0 or (out == -1).all()


@pytest.mark.parametrize("op", ["all_gather", "broadcast", "all_reduce"])
def test_a_late_write_cannot_reach_out(op):
    succeed(reuse_out, 2, op)


def reuse_the_heap():
    scope, x, fresh = mpicoll.init(), np.ones(1 << 20), []

    def allocate():
        gc.collect()
        fresh.extend(bytearray(8) for _ in range(100_000))

    if copies_directly(scope):
        group = scope.group(1, 2)
        outlive_a_timeout(scope, lambda **limit: group.all_gather(x, **limit), allocate)
        assert not any(map(any, fresh))


def test_a_late_trial_write_cannot_reach_freed_memory():
    succeed(reuse_the_heap, 2)


def stall_in(method, scope, group, call):
    """Rank 0 waits for a Barrier before that method of the MPI route, and `call` times out."""
    from mpi4py import MPI

    from mpicoll.transport.mpi import MpiRoute

    call()
    proceed = getattr(MpiRoute, method)

    def stall(*arguments):
        setattr(MpiRoute, method, proceed)
        MPI.COMM_WORLD.Barrier()
        return proceed(*arguments)

    if scope.rank == 0:
        setattr(MpiRoute, method, stall)
    with pytest.raises(mpicoll.DeadlineExceededError):
        call(timeout_seconds=0.1)
    group.close()
    gc.collect()


def reuse_a_result(shared):
    from mpi4py import MPI

    scope, x = mpicoll.init(), np.ones(200_000)
    group, alone = scope.group(1, scope.size), scope.group(2 + scope.rank, 1)
    options = {"shared": True} if shared else {"ragged": True, "communication_hint": "mpi"}
    stall_in("fill", scope, group, partial(group.all_gather, x, **options))
    later = [alone.all_gather(np.zeros(scope.size * len(x))) for _ in range(3)]
    if scope.rank:
        MPI.COMM_WORLD.Barrier()
    for _ in range(100):
        MPI.COMM_WORLD.Barrier()
    assert not np.any(later)


@pytest.mark.parametrize("shared", [False, True])
def test_a_late_gather_cannot_reach_freed_memory(shared):
    job = run(reuse_a_result, 2 + shared, shared, env={"MPICOLL_RANKS_PER_NODE": "2"})
    assert job.returncode == 0, job.stdout


def reuse_a_communicator():
    from mpi4py import MPI

    scope, hint = mpicoll.init(), {"communication_hint": "mpi"}
    if scope.rank != 1:
        group = scope.group(1, ranks=[0, 2])
        stall_in("commit", scope, group, partial(group.all_to_all, np.full(4, -1), **hint))
    for _ in range(2 if scope.rank else 1):
        MPI.COMM_WORLD.Barrier()
    for step in range(3 if scope.rank else 0):
        found = scope.group(2, ranks=[1, 2]).all_to_all(np.full(4, step), **hint)
        assert found.tolist() == [step] * 4


def test_a_late_message_cannot_reach_a_later_group():
    job = run(reuse_a_communicator, 3)
    assert job.returncode == 0, job.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="segments need Linux")
def test_a_late_member_cannot_map_a_file_that_took_a_segments_number(tmp_path, monkeypatch):
    from mpicoll.transport import segment

    made, stat = segment.create(4096), os.stat
    (path := tmp_path / "results").write_bytes(bytes(4096))

    def stall(link):
        status = stat(link)
        os.dup2(file.fileno(), made.address.descriptor)
        return status

    with path.open("r+b") as file, monkeypatch.context() as patch:
        patch.setattr(os, "stat", stall)
        assert segment.attach(made.address) is None
