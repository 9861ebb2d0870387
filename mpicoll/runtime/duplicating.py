"""Make a scope's private copies of the caller's communicator, within a deadline."""

import math
import time

import numpy as np
from mpi4py import MPI

from ..errors import DeadlineExceededError
from ..transport.communicators import PROMISE, exhausted
from ..transport.steps import PULSE
from .waiting import LOG, idle_until, origin

_AWAITED = "for the communicator's other ranks to call mpicoll.init"

# Collectives cannot be cancelled: the communicator of each, and what MPI may yet write to.
_abandoned: list[tuple[MPI.Intracomm, object]] = []


def duplicate_twice(
    comm: MPI.Intracomm, timeout: float, warn: float
) -> tuple[MPI.Intracomm, MPI.Intracomm]:
    _assemble(comm, timeout, warn)
    with PROMISE.withheld():
        first = _duplicate(comm, timeout, warn)
        try:
            return first, _duplicate(first, timeout, warn)  # a rank may have given up on the first
        except BaseException:
            if not any(old == first for old, _ in _abandoned):
                first.Free()
            raise


def _assemble(comm: MPI.Intracomm, timeout: float, warn: float) -> None:
    """Return once all ranks have come, and none has given up.

    On Open MPI a pending duplication stalls the making of every group, which a rank may be waiting
    for before it comes here. So none is begun that could stay pending.
    """
    leaver, request = np.array([comm.size]), None
    try:
        _wait(comm.Ibarrier(), comm, timeout, warn)
        request = comm.Iallreduce(MPI.IN_PLACE, leaver, MPI.MIN)
        _wait(request, comm, timeout, warn)
    except BaseException:
        _abandoned.append((comm, leaver))
        if request is None:
            leaver[0] = comm.rank
            comm.Iallreduce(MPI.IN_PLACE, leaver, MPI.MIN)
        raise
    if leaver[0] < comm.size:
        raise DeadlineExceededError(
            f"init: rank {comm.rank} came at {origin()} after rank {leaver[0]} had given up "
            "waiting; allow a longer timeout",
            leaver.tolist(),
        )


def _duplicate(comm: MPI.Intracomm, timeout: float, warn: float) -> MPI.Intracomm:
    try:
        duplicate, request = comm.Idup()
    except MPI.Exception as error:
        raise exhausted(error) from error
    try:
        _wait(request, comm, timeout, warn)
    except MPI.Exception as error:
        raise exhausted(error) from error
    except BaseException:
        _abandoned.append((comm, (duplicate, request)))
        raise
    duplicate.Set_errhandler(MPI.ERRORS_RETURN)
    return duplicate


def _wait(request: MPI.Request, comm: MPI.Intracomm, timeout: float, warn: float) -> None:
    started = time.monotonic()
    warn_at = started + warn

    def finished(now: float) -> bool:
        nonlocal warn_at
        if now < started + 0.05:
            PULSE.beats += 1  # MPI needs several polls, and shows no progress between them
        if now > warn_at:
            warn_at = math.inf
            LOG.warning("init: rank %d is still waiting at %s %s", comm.rank, origin(), _AWAITED)
        return request.Test() or now > started + timeout

    idle_until(finished, crowded=True)
    if request:
        raise DeadlineExceededError(
            f"init: rank {comm.rank} timed out after {timeout:g} s at {origin()} {_AWAITED}; which "
            "have not cannot be learnt without sending on the caller's communicator",
            [rank for rank in range(comm.size) if rank != comm.rank],
        )
