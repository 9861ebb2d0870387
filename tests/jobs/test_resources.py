"""Nothing grows with use, and running short of something is either harmless or a clear error."""

import gc
import os
import resource
import signal
import sys

import numpy as np
import pytest
from launch import is_mpich, launch, setting, succeed

import mpicoll
from mpicoll import CollectiveGather, XlaRecv, XlaSend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def usage():
    """Python objects, descriptors, mappings, and the place of the next communicator."""
    from mpi4py import MPI

    gc.collect()
    comm = MPI.COMM_SELF.Dup()
    handle = comm.py2f() & 0xFFFF
    comm.Free()
    with open("/proc/self/maps") as maps:
        mappings = len(maps.readlines())
    return np.array([sys.getallocatedblocks(), len(os.listdir("/proc/self/fd")), mappings, handle])


def assert_flat(step, turns):
    for turn in range(turns):
        if turn == turns // 5:  # by now the bounded caches are full
            before = usage()
        step(turn)
    growth = usage() - before
    assert (growth < [2000, 20, 50, 50]).all(), f"{step.__name__} grew by {growth}"


def use_much(keys, groups, scopes):
    scope = mpicoll.init()

    def key(turn):
        assert CollectiveGather.create(scope, turn, 2, -1, turn).data()[0] == turn

    def channel(turn):
        XlaSend.create(scope, turn, str(turn), to=1 - scope.rank)
        assert XlaRecv.create(scope, None, str(turn)).tensor() == turn

    def group(turn):
        with scope.group(turn, 2) as members:
            for hint in "auto", "auto", "auto", "mpi":
                members.all_gather(turn, communication_hint=hint)

    def whole_scope(turn):
        with mpicoll.init() as other:
            CollectiveGather.create(other, turn, 2, 1, 1).wait()
            for _ in range(10):
                XlaSend.create(other, turn, "enough for a ring", to=1 - other.rank)
                XlaRecv.create(other, None, "enough for a ring").wait()

    names = keys // 20_000 * 5 * 1024  # caches are emptied when full, so compare like with like
    for step, turns in (key, keys), (channel, names), (group, groups), (whole_scope, scopes):
        assert_flat(step, turns)


@pytest.mark.parametrize("name", ["together", "apart, no thread"])
def test_memory_descriptors_and_communicators_stay_flat(name):
    counts = (100_000, 5000, 5000) if os.environ.get("MPICOLL_TEST_HUGE") else (20_000, 200, 150)
    succeed(use_much, 2, *counts, env=setting(name, 2), timeout=300)


def run_out_of_communicators():
    from mpi4py import MPI

    scope, hoard = mpicoll.init(), []
    with pytest.raises(MPI.Exception):  # noqa: PT012
        while True:
            hoard.append(MPI.COMM_WORLD.Dup())
    for call in (
        lambda: scope.group(1, 2),
        lambda: CollectiveGather.create(scope, 1, 2, 1, 7).data(),
        lambda: CollectiveGather.create(scope, 1, 2, 1, 7, communication_hint="mpi").data(),
        lambda: scope.world.all_gather(np.ones(99_999), communication_hint="mpi"),
        mpicoll.init,
    ):
        with pytest.raises(mpicoll.Error, match="close the groups and scopes"):
            call()
    for comm in hoard:
        comm.Free()
    assert scope.group(1, 2).all_reduce(1) == 2
    assert scope.world.all_gather(np.ones(99_999), communication_hint="mpi").all()
    assert mpicoll.init().world.all_reduce(1) == 2


def test_running_out_of_communicators():
    if not is_mpich():
        pytest.skip("memory runs out first")
    succeed(run_out_of_communicators, 2)


def come_too_late():
    from mpi4py import MPI

    from mpicoll.runtime import waiting

    waiting._ANSWER_SECONDS = 0.001
    scope, options = mpicoll.init(), {"communication_hint": "mpi"}

    def miss(turn):
        with scope.group(turn, 2) as group:
            group.all_gather(1, **options)
            for _ in range(1 + scope.rank):
                MPI.COMM_WORLD.Barrier()
            with pytest.raises(mpicoll.DeadlineExceededError):
                group.all_gather(1, timeout_seconds=0.001, **options)
            if not scope.rank:
                MPI.COMM_WORLD.Barrier()

    assert_flat(miss, 100)


def test_a_member_that_comes_after_a_timeout_keeps_nothing():
    succeed(come_too_late, 2, env=setting("together, no thread", 2))


def use_shared_memory(scope):
    group, x = scope.group(1, scope.size), np.arange(400_000)
    assert np.array_equal(group.all_reduce(x), scope.size * x)
    for method, expected in (group.all_gather, np.tile(x, scope.size)), (group.broadcast, x):
        assert np.array_equal(method(x), expected)
        shared = method(x, shared=True)
        assert np.array_equal(shared, expected)
        assert not shared.flags.writeable
    for to in (scope.rank + 1) % scope.size, None:
        send = XlaSend.create(scope, x, f"from {scope.rank}", to=to)
        name = f"from {(scope.rank - 1) % scope.size}"
        assert np.array_equal(XlaRecv.create(scope, None, name).tensor(), x)
        send.wait()
    group.close()
    for step in range(50):
        send = XlaSend.create(scope, np.full(600, step), "many", to=1 - scope.rank)
        assert XlaRecv.create(scope, None, "many").tensor().tolist() == [step] * 600
        send.wait()


def lack_shared_memory():
    scopes = [mpicoll.init() for _ in range(4)]
    # Reserving more than this fails, as it does on a full file system.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for most in 3_200_000, 0:  # room for a group but not for its results; no room
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
        use_shared_memory(scopes.pop())
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    # As when the ranks are in different containers, where an address leads somewhere else.
    real = os.getpid
    os.getpid = lambda: 0 if scopes[0].rank == 0 else real()
    use_shared_memory(scopes.pop())
    os.getpid = real

    os.environ["MPICOLL_SHM_DIR"] += "/missing"
    use_shared_memory(scopes.pop())


def test_shared_memory_that_is_full_unreachable_or_missing(tmp_path):
    succeed(lack_shared_memory, 2, env={"MPICOLL_SHM_DIR": str(tmp_path)})


def talk_to_one_rank():
    scope = mpicoll.init(timeout_seconds=50)
    peers = [0] if scope.rank else range(1, scope.size)
    for step in range(20):
        sends = [XlaSend.create(scope, [scope.rank, step], "talk", to=peer) for peer in peers]
        for peer, send in zip(peers, sends, strict=True):
            found = XlaRecv.create(scope, None, "talk", source=peer).tensor()
            assert found.tolist() == [peer, step]
            send.wait()


def test_more_neighbours_than_rings():
    succeed(talk_to_one_rank, 10)


def test_processors_that_need_fences():
    code = (
        "import platform, sys; platform.machine = lambda: 'aarch64'; sys.path.insert(0, 'tests');"
        "from mpicoll.transport import segment; assert segment.fence;"
        "import stress; stress.main(500)"
    )
    job = launch(2, "-c", code)
    assert job.returncode == 0, job.stdout
