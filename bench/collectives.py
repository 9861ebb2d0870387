"""all_gather, broadcast and all_reduce beside raw mpi4py buffer calls.

Every timed call, ours and the peer's, sits in one lambda. Where we return a new array, the peer
allocates one too. A broadcast's receivers then pass us no shape, though the peer needs it.
"""

import itertools

import numpy as np
from job import KIB, MIB, cases, comm, measure, rank, size, table, world


def with_out(x, hint):
    whole, total, buffer = np.empty(size * len(x), x.dtype), np.empty_like(x), x.copy()
    return {
        "all_gather": (
            lambda: world.all_gather(x, out=whole, communication_hint=hint),
            lambda: comm.Allgather(x, whole) or whole,
        ),
        "broadcast": (
            lambda: world.broadcast(buffer, out=buffer, communication_hint=hint),
            lambda: comm.Bcast(buffer) or buffer,
        ),
        "all_reduce": (
            lambda: world.all_reduce(x, out=total, communication_hint=hint),
            lambda: comm.Allreduce(x, total) or total,
        ),
    }


def fresh(x):
    count, dtype, empty = len(x), x.dtype, np.empty
    return {
        "all_gather": (
            lambda: world.all_gather(x),
            lambda: comm.Allgather(x, y := empty(size * count, dtype)) or y,
        ),
        "broadcast": (
            lambda: world.broadcast(x),
            lambda: comm.Bcast(y := empty(count, dtype) if rank else x) or y,
        ),
        "all_reduce": (
            lambda: world.all_reduce(x),
            lambda: comm.Allreduce(x, y := empty(count, dtype)) or y,
        ),
    }


def changing(x):
    """Five calls with five lengths, in a cycle."""
    forms = [fresh(x[: len(x) - less]) for less in range(5)]

    def in_turn(op, side):
        calls = [form[op][side] for form in forms]
        return lambda: [call() for call in calls][-1]

    return {op: (in_turn(op, 0), in_turn(op, 1)) for op in forms[0]}


def never_repeating(x):
    """A new length on each call, so that nothing that is kept can help."""

    def in_turn(op, side):
        lengths = itertools.cycle(range(len(x), len(x) - 2000, -1))
        return lambda: fresh(x[: next(lengths)])[op][side]()

    return {op: (in_turn(op, 0), in_turn(op, 1)) for op in fresh(x)}


def in_use(x):
    """As a program would: each call's input is newly written, and all of its result is read."""
    x = x.copy()

    def step(op, call):
        writes = op != "broadcast" or rank == 0
        source = call() if op == "broadcast" else x
        return lambda: (writes and source.fill(rank + 1), call().max())[1]

    return {op: [step(op, call) for call in calls] for op, calls in with_out(x, "auto").items()}


def run(name, title, inputs, forms):
    results = table(name, title)
    for x in inputs:
        for op, (ours, raw) in forms(x).items():
            measure(results, f"{op} {name}", x, {"mpicoll": ours, "raw": raw})
    results.finish()


if __name__ == "__main__":
    run("out", "Group methods with out=", cases(), lambda x: with_out(x, "auto"))
    run("used", "With out=, inputs rewritten and results read", cases(16 * KIB), in_use)
    run("fresh", "Group methods that return a new array", cases(), fresh)
    run("cycling", "Five shapes in a cycle", cases(400, 200_000), changing)
    run("unique", "A new shape on every call", cases(16 * KIB, MIB), never_repeating)
    run("hinted", 'communication_hint="mpi"', cases(MIB), lambda x: with_out(x, "mpi"))
