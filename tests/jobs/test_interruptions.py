"""Finalizers and signal handlers run in the middle of mpicoll's calls."""

import contextlib
import gc
import random
import signal
import sys
import weakref

import numpy as np
import pytest
from launch import run, succeed

import mpicoll
from mpicoll import XlaRecv, XlaSend


def trade(scope, step):
    send = XlaSend.create(scope, np.array([step]), "trade", to=1 - scope.rank)
    assert XlaRecv.create(scope, None, "trade", source=1 - scope.rank).tensor() == step
    send.wait()


def release_from_finalizers():
    scope, draw = mpicoll.init(timeout_seconds=20), random.Random(0)
    handles = scope.world.comm.bcast([scope.publish(step) for step in range(2000)], 1)

    class Holder:
        def __init__(self, handle):
            self.cycle = self
            weakref.finalize(self, scope.release, handle)

    for step, handle in enumerate(handles):
        if scope.rank == 0:
            Holder(handle)
            gc.set_threshold(draw.randint(3, 60))
        trade(scope, step)
    gc.collect()


def test_a_finalizer_may_release_a_handle_while_a_channel_is_in_use():
    succeed(release_from_finalizers, 2)


def interrupt_fetches():
    scope, draw = mpicoll.init(timeout_seconds=20), random.Random(0)
    handle = scope.world.comm.bcast(scope.publish([1, 2]), 1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(200 * (scope.rank == 0)):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 4e-4))
            for _ in range(1000):
                scope.fetch(handle)
        assert scope.fetch(handle).tolist() == [1, 2]
    scope.world.barrier()


def test_an_interrupted_fetch_does_not_disturb_the_next():
    job = run(interrupt_fetches, 2)  # MPI may remark on a letter that was left half received
    assert job.returncode == 0, job.stdout


def release_what_cannot_be_read():
    scope, handle = mpicoll.init(timeout_seconds=20), None
    if scope.rank:
        import ml_dtypes

        handle = scope.publish(np.ones(3, ml_dtypes.bfloat16))
    handle = scope.world.comm.bcast(handle, 1)
    if scope.rank == 0:
        sys.modules["ml_dtypes"] = None
        with pytest.raises(mpicoll.InvalidArgumentError, match="needs ml_dtypes"):
            scope.fetch(handle)
        scope.release(handle)
    scope.world.barrier()


def test_a_fetch_that_fails_does_not_disturb_a_release():
    succeed(release_what_cannot_be_read, 2)
