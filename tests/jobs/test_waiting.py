"""Timeouts, warnings and signals."""

import contextlib
import logging.handlers
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
from launch import SETTINGS, run, setting, succeed

import mpicoll
from mpicoll import CollectiveGather, DeadlineExceededError, PeerExitedError, XlaRecv, XlaSend

everywhere = pytest.mark.parametrize("name", SETTINGS)
SHORT = {"timeout_seconds": 0.1}


def time_out(call, missing, *phrases):
    with pytest.raises(DeadlineExceededError) as caught:
        call()
    assert caught.value.missing_ranks == missing, caught.value
    for phrase in phrases:
        assert phrase in str(caught.value)


def be_patient():
    """On a loaded machine, a rank that is present may be slow to say so."""
    from mpicoll.runtime import waiting

    waiting._ANSWER_SECONDS = 20


def miss_collectives():
    be_patient()
    scope = mpicoll.init()
    rank, world = scope.rank, scope.world
    for key, hint in enumerate(["auto", "mpi"]):
        group, options = scope.group(key, 3), {"communication_hint": hint, **SHORT}
        for _ in range(3):
            group.all_gather(1, communication_hint=hint)
        if rank == 0:
            time.sleep(0.2)  # the others are waiting by now
            here = f"{__file__}:{sys._getframe().f_lineno + 1}"
            time_out(lambda: group.all_gather(1, **options), [2], here, "in barrier(world)")  # noqa: B023
        elif rank == 1:
            time_out(lambda: group.all_gather(1, communication_hint=hint), [2], f"group_key={key}")  # noqa: B023
        world.barrier()
        time_out(group.barrier, [2], "rank 0 timed out")
        group.close()
        assert scope.group(key, 3).all_reduce(1) == 3

    op = CollectiveGather.create(scope, 1, 3, 0, 7 + (rank == 2), timeout_seconds=0.3 * (rank == 0))
    phrases = "instance_key=7", "rank 2 is waiting in CollectiveGather(group_key=0, instance_key=8)"
    time_out(op.data, [0, 1] if rank == 2 else [2], *phrases)

    if rank == 0:
        time_out(lambda: scope.group(5, 3, **SHORT), [1, 2], "group_key=5", __file__)
        time_out(lambda: scope.group(5, ranks=[0, 2], **SHORT), [2], "barrier(world)")
        op = CollectiveGather.create(scope, 1, 2, 5, 9, **SHORT)
        while not op.done():
            pass
        time_out(op.data, [1, 2], "instance_key=9", "once 2 ranks have used group_key=5")
    world.barrier()
    assert scope.group(5, 3).all_reduce(1) == 3

    if rank == 0:
        time_out(XlaRecv.create(scope, None, "a", **SHORT).tensor, [1, 2], "'a'", __file__)
        time_out(XlaRecv.create(scope, None, "a", source=1, **SHORT).tensor, [1], "barrier(world)")
        time_out(XlaSend.create(scope, 5, "b", to=1, **SHORT).wait, [1], "stays queued")
    world.barrier()
    if rank == 1:
        assert XlaRecv.create(scope, None, "b").tensor() == 5
        XlaSend.create(scope, 6, "a").wait()
    if rank == 0:
        assert XlaRecv.create(scope, None, "a").tensor() == 6


@everywhere
def test_a_timeout_says_who_is_missing_and_breaks_only_its_group(name):
    succeed(miss_collectives, 3, env=setting(name, 3))


def stop_a_rank():
    from mpi4py import MPI

    scope = mpicoll.init()
    pid, handle = MPI.COMM_WORLD.bcast((os.getpid(), scope.publish([1])), root=1)
    if scope.rank == 1:
        os.kill(pid, signal.SIGSTOP)
        return
    while "stopped" not in open(f"/proc/{pid}/status").read():  # noqa: SIM115
        time.sleep(0.01)
    try:
        time_out(lambda: scope.fetch(handle, **SHORT), [1], "fetch", "rank 1 did not answer")
        time_out(lambda: scope.world.barrier(**SHORT), [1], "rank 1 did not answer")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert scope.fetch(handle) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_that_is_stopped():
    succeed(stop_a_rank, 2)


def work_longer_than_the_timeout():
    """Rank 0 soon has nothing left to do, while rank 1 goes on for a second."""
    from mpicoll.transport.neighbour import Neighbour

    world, x, copy = mpicoll.init().world, np.ones(1 << 21), Neighbour.copy
    world.all_reduce(x)
    if world.rank:
        Neighbour.copy = lambda *arguments: time.sleep(0.015) or copy(*arguments)
    assert (world.all_reduce(x, **SHORT) == 2).all()
    assert (world.all_gather(x, **SHORT) == 1).all()


def test_a_member_that_is_busy_with_the_op_keeps_answering():
    succeed(work_longer_than_the_timeout, 2)


def interrupt_a_receiver_of_changing_lengths():
    world = mpicoll.init().world
    for length in range(1, 8):
        world.broadcast(np.ones(length))
    if world.rank == 0:
        time.sleep(1)
        with contextlib.suppress(PeerExitedError):
            world.broadcast(np.ones(8))
        return

    def interrupt_the_wait(number, frame):
        if frame.f_code.co_name in ("overhear", "idle_until", "give_way"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt_the_wait)
    signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
    with pytest.raises(KeyboardInterrupt):
        world.broadcast()
    with pytest.raises(PeerExitedError, match="unfinished"):
        world.broadcast()


def test_an_interrupted_receiver_never_gets_the_array_of_that_call_later():
    succeed(interrupt_a_receiver_of_changing_lengths, 2)


def be_slow():
    log = logging.handlers.BufferingHandler(99)
    logging.getLogger("mpicoll").addHandler(log)
    scope = mpicoll.init()
    with mpicoll.init(warn_seconds=0.2) as slow:
        for call in (
            lambda: slow.group(1, 4),
            lambda: slow.world.all_gather(1),
            lambda: CollectiveGather.create(slow, 1, 4, 1, 7).data(),
        ):
            scope.world.barrier()
            log.flush()
            if slow.rank == 2:
                # Stay away until somebody has warned, and then long enough for a second warning.
                XlaRecv.create(scope, None, "warned").wait()
                time.sleep(0.4)
            log.emit = lambda record: (
                log.buffer.append(record),
                XlaSend.create(scope, 0, "warned", to=2),
            )
            call()
            assert scope.world.all_reduce(len(log.buffer)) == 1
            for record in log.buffer:
                assert "still waiting" in record.getMessage()
                assert "rank 2 is waiting in XlaRecv" in record.getMessage()
                assert __file__ in record.getMessage()


@pytest.mark.parametrize("name", ["together", "apart, no thread"])
def test_a_long_wait_warns_once_for_the_group_and_goes_on(name):
    succeed(be_slow, 4, env=setting(name, 4))


def never_come(to_init):
    from mpi4py import MPI

    scope = None if to_init and MPI.COMM_WORLD.rank else mpicoll.init()
    if MPI.COMM_WORLD.rank:
        time.sleep(600)
    scope.world.barrier()


@pytest.mark.parametrize(
    ("to_init", "phrase"),
    [(False, "for rank 1: rank 1 is not waiting"), (True, "to call mpicoll.init")],
)
def test_the_environment_sets_a_timeout_that_ends_the_job(to_init, phrase):
    job = run(never_come, 2, to_init, env={"MPICOLL_TIMEOUT": "0.2"})
    assert job.returncode
    assert "DeadlineExceededError" in job.stdout
    assert phrase in job.stdout


def race(rounds):
    """One rank comes about when the others give up. Either outcome is right, but no other."""
    from mpicoll.runtime import waiting

    waiting._ANSWER_SECONDS = 0.001
    scope, draw = mpicoll.init(), random.Random(0)
    for turn in range(rounds):
        late, delay = draw.randrange(scope.size), draw.uniform(0, 0.008)
        keyed, formed = draw.random() < 0.5, draw.random() < 0.7
        x = np.full(draw.choice([1, 100_000]), turn)
        options = {"communication_hint": draw.choice(["auto", "mpi"]), "timeout_seconds": 0.003}
        group = scope.group(turn, scope.size) if formed else None
        for _ in range(draw.choice([0, 3]) if formed else 0):
            group.all_gather(x - 1, communication_hint=options["communication_hint"])
        scope.world.barrier()
        time.sleep(delay * (scope.rank == late))
        try:
            if keyed:
                found = CollectiveGather.create(scope, x, scope.size, turn, 0, **options).data()
            else:
                found = scope.group(turn, scope.size, timeout_seconds=0.003).all_gather(
                    x, **options
                )
            assert found.shape == (scope.size * len(x),)
            assert (found == turn).all()
        except (DeadlineExceededError, PeerExitedError):
            pass
        scope.world.barrier()
        with contextlib.suppress(mpicoll.InvalidArgumentError):  # it never formed here
            scope.group(turn).close()


@everywhere
def test_coming_at_the_deadline(name):
    # Ranks give up so readily here that MPI may complain, at exit, of transfers left half done.
    job = run(race, 2 + ("nodes" in name), 60, env=setting(name, 3))
    assert job.returncode == 0, job.stdout


def take_signals():
    scope, rings = mpicoll.init(), []
    group = scope.group(1, 2)

    def ring(*_):
        rings.append(XlaSend.create(scope, 0, "rung", to=1))

    if scope.rank:
        XlaRecv.create(scope, None, "rung").wait()
        scope.world.barrier()
        XlaRecv.create(scope, None, "interrupted").wait()
        assert CollectiveGather.create(scope, 1, 2, 2, 7).data().tolist() == [0, 1]
        with pytest.raises(PeerExitedError, match="KeyboardInterrupt"):
            group.all_gather(1)
        return
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    scope.world.barrier()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    op = CollectiveGather.create(scope, 0, 2, 2, 7)
    for wait in op.data, group.barrier:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            wait()
    XlaSend.create(scope, 0, "interrupted").wait()
    assert op.data().tolist() == [0, 1]


@pytest.mark.parametrize("name", ["together", "apart, no thread"])
def test_a_waiting_rank_runs_signal_handlers(name):
    succeed(take_signals, 2, env=setting(name, 2))


def press_control_c():
    scope = mpicoll.init()
    if scope.rank:
        time.sleep(600)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    scope.world.barrier()


def test_control_c_ends_the_job():
    job = run(press_control_c, 2)
    assert job.returncode
    assert "KeyboardInterrupt" in job.stdout


def block_in_own_calls():
    """Groups begin to form in the background, and then the ranks meet outside mpicoll."""
    from mpi4py import MPI

    scope, draw = mpicoll.init(), random.Random(0)
    for key in range(0, 12, 3):
        op = CollectiveGather.create(scope, 1, 2, key, 0, communication_hint="mpi")
        for _ in range(key):
            if draw.random() < 0.5:
                op.done()
            MPI.COMM_WORLD.Barrier()
        assert op.data().tolist() == [1, 1]


@pytest.mark.parametrize("name", ["together, no thread", "apart, no thread"])
def test_polling_never_blocks_on_a_rank_that_is_in_its_own_mpi_call(name):
    succeed(block_in_own_calls, 2, env=setting(name, 2))


def send_much_and_then_block_in_mpi():
    from mpi4py import MPI

    scope = mpicoll.init(timeout_seconds=20)
    for count in 20, 500:  # the first burst sets up a ring, and the second overflows it
        if scope.rank == 0:
            for step in range(count):
                mpicoll.XlaSend.create(scope, step, "burst", to=1)
        else:
            time.sleep(0.1)
            found = [mpicoll.XlaRecv.create(scope, None, "burst").tensor() for _ in range(count)]
            assert found == list(range(count))
        MPI.COMM_WORLD.Barrier()


def test_small_messages_need_no_further_call_by_their_sender():
    succeed(send_much_and_then_block_in_mpi, 2, env=setting("together, no thread", 2))


def receive_and_then_block_in_mpi():
    from mpi4py import MPI

    scope = mpicoll.init(timeout_seconds=5)
    for step, length in enumerate([1, 2, 3, 3, 3, 3]):
        if scope.rank:
            op = mpicoll.BroadcastRecv.create(scope, None, 2, 1, 0)
        else:
            op = mpicoll.BroadcastSend.create(scope, np.ones(length), 2, 1, 0)
        if step < 4 or scope.rank == 0:
            op.wait()
        MPI.COMM_WORLD.Barrier()
        assert op.data().shape == (length,)


def test_a_receiver_votes_in_create_again_once_a_length_repeats():
    succeed(receive_and_then_block_in_mpi, 2, env=setting("together, no thread", 2))


def pass_a_busy_sender():
    from mpi4py import MPI

    scope = mpicoll.init(timeout_seconds=5)
    if scope.rank:
        XlaSend.create(scope, 1, "shared")
        scope.world.barrier()
    else:
        scope.world.barrier()
        MPI.COMM_WORLD.Barrier()
        slow = XlaRecv.create(scope, None, "shared", source=1)
        XlaSend.create(scope, 0, "shared", to=0)
        assert XlaRecv.create(scope, None, "shared", source=0).tensor() == 0
    for _ in range(1 + scope.rank):
        MPI.COMM_WORLD.Barrier()
    assert scope.rank or slow.tensor() == 1


def test_a_busy_sender_holds_up_no_other_source():
    succeed(pass_a_busy_sender, 2, env=setting("apart, no thread", 2))
