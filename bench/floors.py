"""How much faster could Python be? Each floor is the least code that does what the op must.

Floors use the library's shared memory and kernel copies, but none of its engine, and suit two ranks
alone. A ratio of 0.9 against one means that the op could gain a tenth at most.
"""

import os
from functools import partial

import numpy as np
from collectives import with_out
from job import KIB, MIB, cases, comm, measure, rank, table, world

from mpicoll.transport import segment
from mpicoll.transport.neighbour import Neighbour, address, copy_here
from mpicoll.transport.node import DATA_OFFSET

other = 1 - rank


def shared_memory(nbytes):
    made = None if rank else segment.create(nbytes)
    where = comm.bcast(made and made.address)
    memory = made.memory if made else segment.attach(where)
    comm.Barrier()
    return memory


def inlined(op, x, result):
    """A checked call in one function: look up the type, check `out`, exclude other threads."""
    sides = [shared_memory(DATA_OFFSET + 2 * x.nbytes) for _ in range(2)]
    phases, idle, turn, ndarray, add = [], [True], 0, np.ndarray, np.add
    for phase in range(4):
        both = ndarray((2, len(x)), x.dtype, sides[phase & 1], DATA_OFFSET)
        flags = sides[phase & 1][DATA_OFFSET - 16 : DATA_OFFSET].cast("Q")
        mine, first, second = {
            "all_gather": (both[rank], both.ravel(), None),
            "broadcast": (None, both[0], None) if rank else (both[0], None, None),
            "all_reduce": (both[rank], *both),
        }[op]
        phases.append((mine, first, second, flags, 1 << 60 | phase))
    calls = {(x.dtype, x.shape, None, "auto"): (phases, result.shape, x.dtype)}

    def call(x, *, out=None, timeout_seconds=None, communication_hint="auto"):
        nonlocal turn
        phases, shape, dtype = calls[x.dtype, x.shape, timeout_seconds, communication_hint]
        if not (type(x) is type(out) is ndarray and out.shape == shape):
            raise TypeError
        if not (out.dtype is dtype and out.flags.carray and idle.pop()):
            raise TypeError
        mine, first, second, flags, flag = phases[turn & 3]
        if mine is not None:
            mine[...] = x
        flags[rank] = flag
        turn += 1
        while flags[other] != flag:
            pass
        if second is not None:
            add(first, second, out)
        elif first is not None:
            out[...] = first
        idle.append(True)
        return out

    return lambda: call(x, out=result, communication_hint="auto")


words = shared_memory(4096)
turns, places = words[:16].cast("q"), words[64:96].cast("Q")
neighbour = Neighbour(comm.allgather(os.getpid())[other], words[128 + 64 * rank :][:64])


def meet():
    turn = turns[rank] = turns[rank] + 1
    while turns[other] < turn:
        pass


def copies_alone(op, x, out):
    """The copies of a large op, with no checks."""
    here, base, nbytes, width = address(x), address(out), x.nbytes, x.itemsize
    places[2 * rank], places[2 * rank + 1] = here, base
    meet()
    source, target, half = places[2 * other], places[2 * other + 1], nbytes // 2
    if op == "all_gather":
        copy_here(base + rank * nbytes, here, nbytes)
        neighbour.copy(base + other * nbytes, source, nbytes, False)
    elif op == "broadcast":
        neighbour.copy(base + other * half, target + other * half, half, rank == 0)
    else:
        end = (rank + 1) * half // width
        for low in range(rank * half // width, end, 256 * KIB // width):
            high, at = min(low + 256 * KIB // width, end), low * width
            neighbour.copy(base + at, source + at, (high - low) * width, False)
            np.add(x[low:high], out[low:high], out[low:high])
            neighbour.copy(base + at, target + at, (high - low) * width, True)
    meet()
    return out


def collectives(x):
    for op, (ours, raw) in with_out(x, "auto").items():
        out = ours()
        source = out if op == "broadcast" else x
        small = x.nbytes <= 256 * KIB
        floor = inlined(op, source, out) if small else partial(copies_alone, op, source, out)
        yield op, {"mpicoll": ours, "floor": floor, "raw": raw}


def shared_gathers(x):
    """All rewrite their input and read the whole result, as in family.py."""
    both = np.ndarray((2, len(x)), x.dtype, shared_memory(DATA_OFFSET + 2 * x.nbytes), DATA_OFFSET)
    whole = np.empty(2 * len(x), x.dtype)

    def one_copy():
        meet()
        both[rank] = x
        meet()
        return both

    gathers = {
        "mpicoll": lambda: world.all_gather(x, shared=True),
        "floor": one_copy,
        "raw": lambda: comm.Allgather(x, whole) or whole,
    }
    return {name: lambda f=f: x.fill(rank) or f().max() for name, f in gathers.items()}


results = table("floors", "Collectives beside their floors")
for x in cases():
    for op, calls in collectives(x):
        measure(results, op, x, calls)
    if x.nbytes >= MIB:
        measure(results, "shared all_gather", x, shared_gathers(x))
results.finish()
