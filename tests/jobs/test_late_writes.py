"""A rank stalls just before it writes to a peer's memory, and wakes after the peer has given up."""

import gc

import numpy as np
import pytest
from launch import succeed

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
