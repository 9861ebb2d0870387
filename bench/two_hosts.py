"""Count the bytes that cross a TCP link between two nodes of two ranks each. It needs root.

The nodes are the network namespaces of tests/over_tcp.py. Each has one core for its two ranks, and
the link is as fast as memory, so the times are rough and flatter whatever sends more.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import Table, compare

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import over_tcp
from launch import launch, mpiexec

STATISTICS = Path("/sys/class/net", over_tcp.LINK, "statistics")
COUNTERS = STATISTICS / "rx_bytes", STATISTICS / "tx_bytes"


def on_each_rank(placement):
    from mpi4py import MPI

    import mpicoll

    comm, world = MPI.COMM_WORLD, mpicoll.init().world
    vendor = MPI.get_vendor()[0]
    name = f"two-hosts-{placement}-{vendor.lower().replace(' ', '')}"
    results = Table(
        name, f"Two nodes over TCP, ranks dealt {placement}; {vendor}", silent=comm.rank > 0
    )

    def crossing(call):
        """The bytes that one call sends over the link, and its result."""
        call()
        world.barrier()
        before = sum(int(counter.read_text()) for counter in COUNTERS)
        world.barrier()
        result = call().copy()
        world.barrier()
        return sum(int(counter.read_text()) for counter in COUNTERS) - before, result

    for nbytes in 1 << 20, 4_500_000, 14_000_000:
        x = np.full(nbytes // 8, comm.rank, np.float64)
        whole, total, buffer = np.tile(x, comm.size), x.copy(), x.copy()
        forms = {
            "all_gather": (world.all_gather, comm.Allgather, x, whole),
            "broadcast": (world.broadcast, lambda x, out: comm.Bcast(out), buffer, buffer),
            "all_reduce": (world.all_reduce, comm.Allreduce, x, total),
        }
        for op, (ours, raw, source, out) in forms.items():
            calls = {
                "mpicoll": lambda f=ours, x=source, y=out: f(x, out=y),
                "hinted": lambda f=ours, x=source, y=out: f(x, out=y, communication_hint="mpi"),
                "raw": lambda f=raw, x=source, y=out: f(x, y) or y,
            }
            crossed, found = zip(*map(crossing, calls.values()), strict=True)
            assert all(np.array_equal(found[0], other) for other in found), op
            copies = dict(zip(calls, np.round(np.divide(crossed, nbytes), 1).tolist(), strict=True))
            samples = compare(calls, comm=comm, rounds=7)
            results.add(op, f"{nbytes} B", samples, bytes=nbytes, crossed=copies)
            results.say(f"    inputs' worth across the link: {copies}")
    results.finish()


def main():
    with over_tcp.two_hosts(), tempfile.TemporaryDirectory() as folder:
        launchers = [over_tcp.launcher(Path(folder, "ssh"), in_turn) for in_turn in (False, True)]
        for placement, launcher in zip(("by-node", "in-turn"), launchers, strict=True):
            os.environ["MPIEXEC"] = launcher
            mpiexec.cache_clear()
            env = over_tcp.ONLY_TCP | {"OMPI_MCA_btl": "tcp,sm,self"}
            job = launch(4, Path(__file__).resolve(), placement, env=env, timeout=600)
            print(job.stdout, flush=True)
            job.check_returncode()


if __name__ == "__main__":
    on_each_rank(sys.argv[1]) if sys.argv[1:] else main()
