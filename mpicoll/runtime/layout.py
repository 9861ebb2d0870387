"""Find out where a scope's ranks run."""

import os
import socket
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np
from mpi4py import MPI

from ..arrays import Array, as_int_in
from .terms import digest


@dataclass(frozen=True)
class Layout:
    nodes: Array  # for each rank, the lowest rank that it shares memory with
    crowded: bool  # whether this machine has more ranks than cores, so that spinning hurts

    def neighbours(self, rank: int) -> list[int]:
        """The ranks on the node of `rank`, itself included."""
        ranks: list[int] = np.flatnonzero(self.nodes == self.nodes[rank]).tolist()
        return ranks


def layout_of(comm: MPI.Intracomm, duplicate: MPI.Intracomm) -> Layout:
    """Collective. The answer is kept on `comm`; the questions are asked on its `duplicate`."""
    layout: Layout | None = comm.Get_attr(_attribute())  # type: ignore[assignment]
    if layout is None:
        layout = Layout(_nodes(duplicate), _is_crowded(duplicate))
        comm.Set_attr(_attribute(), layout)
    return layout


@cache
def _attribute() -> int:
    return MPI.Comm.Create_keyval()


def _nodes(comm: MPI.Intracomm) -> Array:
    node = comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
    neighbours, position = _from_each(node, comm.rank), node.rank
    node.Free()
    name = "MPICOLL_RANKS_PER_NODE"
    setting = os.environ.get(name) or str(len(neighbours))
    most = as_int_in(int(setting) if setting.isdecimal() else setting, name, 1, 2**31)
    return _from_each(comm, neighbours[position - position % most])


def _is_crowded(comm: MPI.Intracomm) -> bool:
    # By host name, because ranks compete for cores even where MPI sees several nodes.
    hosts = _from_each(comm, digest(socket.gethostname().encode()))
    host = comm.Split(int(np.argmax(hosts == hosts[comm.rank])), comm.rank)
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    usable = np.zeros(_from_each(host, max(cores) + 1).max(), np.uint8)
    usable[list(cores)] = 1
    host.Allreduce(MPI.IN_PLACE, usable, MPI.BOR)
    crowded = host.size > int(usable.sum())
    host.Free()
    return crowded


def _from_each(comm: MPI.Comm, number: int) -> Array:
    numbers = np.empty(comm.size, np.int64)
    comm.Allgather(np.array(number, np.int64), numbers)
    return numbers
