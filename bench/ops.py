"""Op objects, from `create` to `data()`, beside pickled mpi4py and, if installed, torch's gloo."""

import importlib.util
import itertools
import os
import tempfile

import numpy as np
from job import cases, comm, measure, rank, scope, size, table
from timing import pin

from mpicoll import BroadcastRecv, BroadcastSend, CollectiveGather, CollectiveReduce


def ours(x):
    keys, dtype = itertools.count(), x.dtype
    return {
        "gather": lambda: CollectiveGather.create(scope, x, size, 1, next(keys)).data(),
        "broadcast": (
            (lambda: BroadcastRecv.create(scope, dtype, size, 1, next(keys)).data())
            if rank
            else (lambda: BroadcastSend.create(scope, x, size, 1, next(keys)).data())
        ),
        "reduce": lambda: CollectiveReduce.create(scope, x, size, 1, next(keys)).data(),
    }


def pickled(x):
    return {
        "gather": lambda: np.concatenate(comm.allgather(x)),
        "broadcast": lambda: comm.bcast(x),
        "reduce": lambda: comm.allreduce(x),
    }


def never_repeating(x, op):
    """A new length on each call."""

    def in_turn(make):
        lengths = itertools.cycle(range(len(x), len(x) - 2000, -1))
        return lambda: make(x[: next(lengths)])[op]()

    return {"mpicoll": in_turn(ours), "pickled": in_turn(pickled)}


def start_gloo(folder):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(comm.bcast(folder), "store"), size)
    # Gloo's own threads inherit this, and would starve if they shared our one core.
    os.sched_setaffinity(0, range(os.cpu_count()))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    pin(rank)

    def gloo(x):
        tensor, buffer = torch.from_numpy(x), torch.from_numpy(x.copy())
        whole, total = tensor.repeat(size), tensor.clone()
        parts, arrays = list(whole.chunk(size)), [t.numpy() for t in (whole, buffer, total)]
        return {
            "gather": lambda: (dist.all_gather(parts, tensor), arrays[0])[1],
            "broadcast": lambda: dist.broadcast(buffer, 0) or arrays[1],
            "reduce": lambda: dist.all_reduce(total) or arrays[2],
        }

    return gloo


def main(folder):
    makers = {"mpicoll": ours, "pickled": pickled}
    if importlib.util.find_spec("torch"):
        makers["gloo"] = start_gloo(folder)
    results = table("ops", "Op objects")
    for x in cases():
        forms = {name: make(x) for name, make in makers.items()}
        for op in forms["mpicoll"]:
            measure(results, op, x, {name: form[op] for name, form in forms.items()})
    for x in cases(20_000, 200_000):
        for op in forms["mpicoll"]:
            measure(results, f"{op} unique", x, never_repeating(x, op))
    results.finish()
    comm.Barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
