"""One scope's machinery, from duplicating the communicator to freeing it."""

import time

import numpy as np
from mpi4py import MPI

from ..arrays import Array
from ..transport.communicators import PROMISE
from ..transport.steps import LOCK, Steps, nobody
from .census import Census
from .channels import Channels
from .directory import Directory
from .duplicating import duplicate_twice
from .hub import HUBS, NO_THREAD, Hub
from .layout import layout_of
from .membership import Stepper
from .store import Store
from .tasks import Failure
from .waiting import idle_until

_LOST_SECONDS = 5.0

ENGINES: list["Engine"] = []
# MPI may still write to these if the process leaves in haste, and the request does not hold them.
_sums: dict["Engine", Array] = {}


class Engine:
    def __init__(self, comm: MPI.Intracomm, timeout: float, warn: float) -> None:
        mail, parent = duplicate_twice(comm, timeout, warn)
        layout = layout_of(comm, parent)
        with LOCK:
            self.hub = Hub(mail, parent, layout, timeout, warn)
            self.census = Census(self.hub)
            self.directory = Directory(self.census)
            self.channels = Channels(self.census)
            self.store = Store(self.channels)
            self._stepper = Stepper()
            HUBS.append(self.hub)
            ENGINES.append(self)

    def close(self, reason: str, farewell: str) -> None:
        """Take no more calls. Peers are still served, until all have closed too."""
        with LOCK:
            if self.hub.closed:
                return
            self.hub.closed, self.hub.farewell = reason, farewell
            for team in self.directory.teams():
                team.close()
            while self.hub.mail.poll():
                pass
            self.channels.close()
            if self.hub.trace:
                self.hub.trace.flush()
            self._stepper.steps = self._wind_down()
            self.hub.jobs[self] = None
            self.advance()

    def linger(self, seconds: float) -> None:
        """Serve the peers until all have closed, or for `seconds`."""
        end = time.monotonic() + seconds
        idle_until(lambda now: self not in ENGINES or now > end, self.hub.layout.crowded)

    def disown(self) -> None:
        """Refuse everything, and touch neither MPI nor shared memory."""
        self.hub.closed = "this is a forked child process, and only its parent is part of the job"
        self.hub.only_thread, self.hub.trace = NO_THREAD, None
        self.channels.inbox.clear()  # or a receive could take a message from the parent's ring
        for team in self.directory.teams():
            team.ordered.cache.clear()

    def advance(self) -> None:
        if self._stepper.steps and self._stepper.step():
            self._release()

    def _wind_down(self) -> Steps[None]:
        """Sum all ranks' counters until two sums in a row show that nothing moves any more.

        Only then is the communicator empty. MPI could deliver a letter that was left on a freed
        communicator to the one that takes its place.
        """
        mail, previous, changed = self.hub.mail, None, time.monotonic()
        while True:
            votes, busy = self.directory.activity()
            working = busy or mail.busy()
            working = working or self.hub.parent in PROMISE.wanted or PROMISE.is_being_kept()
            stalled = time.monotonic() > changed + _LOST_SECONDS
            counters = _sums[self] = np.array([*mail.counts(), votes, working, stalled])
            request, pause = mail.comm.Iallreduce(MPI.IN_PLACE, counters), nobody()
            while not request.Test():
                yield pause
            *totals, stalled = counters.tolist()
            sent, received, _, working = totals
            if totals != previous:
                changed = time.monotonic()
            # An exception from a signal handler can lose a letter between two statements.
            elif (sent == received or stalled) and not working:
                return
            previous = totals
            yield nobody()

    def _release(self) -> None:
        failure = Failure("exited", "all ranks closed the scope before its peers took part", [])
        for team in self.directory.teams():
            team.fail(failure, {})
        self.directory.by_key.clear()
        self.channels.end(failure)
        self.store.clear()
        self.hub.jobs.clear()
        self.hub.mail.close()
        self.hub.mail.comm.Free()
        self.hub.parent.Free()
        HUBS.remove(self.hub)
        ENGINES.remove(self)
        del _sums[self]
