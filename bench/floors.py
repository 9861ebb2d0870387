"""How much faster could Python be? Each floor is the least code that does what the op must.

Floors use the library's shared memory and kernel copies, but none of its engine, and suit two ranks
alone. A ratio of 0.9 against one means that the op could gain a tenth at most.
"""

import os

import numpy as np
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


class Inlined:
    """A checked gather in one function: look up the type, check `out`, exclude other threads."""

    def __init__(self, x):
        self.turn, self.idle, phases = 0, [True], []
        sides = [shared_memory(DATA_OFFSET + 2 * x.nbytes) for _ in range(2)]
        for turn in range(4):
            side = sides[turn & 1]
            both = np.ndarray((2, len(x)), x.dtype, side, DATA_OFFSET)
            flags = side[DATA_OFFSET - 16 : DATA_OFFSET].cast("Q")
            phases.append((both[rank], both.ravel(), flags, 1 << 60 | turn))
        self.calls = {(x.dtype, x.shape, None, "auto"): (phases, (2 * len(x),), x.dtype)}

    def all_gather(self, x, *, ragged=False, shared=False, out=None, timeout=None, hint="auto"):
        assert type(x) is np.ndarray and not (ragged or shared)  # noqa: PT018
        phases, shape, dtype = self.calls[x.dtype, x.shape, timeout, hint]
        assert type(out) is np.ndarray and out.shape == shape  # noqa: PT018
        assert out.dtype is dtype and out.flags.carray  # noqa: PT018
        self.idle.pop()
        mine, whole, flags, flag = phases[self.turn & 3]
        mine[...] = x
        flags[rank] = flag
        self.turn += 1
        while flags[other] != flag:
            pass
        out[...] = whole
        self.idle.append(True)
        return out


words = shared_memory(4096)
turns, places = words[:16].cast("q"), words[64:80].cast("Q")
neighbour = Neighbour(comm.allgather(os.getpid())[other], words[128 + 64 * rank :][:64])


def meet():
    turn = turns[rank] = turns[rank] + 1
    while turns[other] < turn:
        pass


def two_copies(x, whole):
    """No checks: copy this rank's part, and have the kernel copy the other's."""
    here, base, nbytes = address(x), address(whole), x.nbytes
    places[rank] = here
    meet()
    copy_here(base + rank * nbytes, here, nbytes)
    neighbour.copy(base + other * nbytes, places[other], nbytes, False)
    meet()
    return whole


def gathers(x):
    whole = np.empty(2 * len(x), x.dtype)
    calls = {"mpicoll": lambda: world.all_gather(x, out=whole)}
    calls["floor"] = lambda: two_copies(x, whole)
    if x.nbytes <= 256 * KIB:
        inlined = Inlined(x)
        calls["floor"] = lambda: inlined.all_gather(x, out=whole)
    return calls | {"raw": lambda: comm.Allgather(x, whole) or whole}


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


results = table("floors", "Gathers beside their floors")
for x in cases():
    measure(results, "all_gather", x, gathers(x))
    if x.nbytes >= MIB:
        measure(results, "shared all_gather", x, shared_gathers(x))
results.finish()
