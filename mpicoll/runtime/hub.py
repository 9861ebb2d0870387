"""What every part of one scope shares: its mail, its settings and its background jobs."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Protocol

from mpi4py import MPI

from ..arrays import as_seconds
from ..errors import InvalidArgumentError
from ..transport.communicators import PROMISE
from ..transport.mail import Mailbox
from ..transport.steps import PULSE
from .layout import Layout
from .trace import Trace

NO_THREAD = -1


def wrong_thread(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what}: MPI runs below the thread level MPI_THREAD_MULTIPLE, so only one thread may use "
        "mpicoll, and this is another; set mpi4py.rc.thread_level='multiple' before MPI starts"
    )


class Job(Protocol):
    """Work that goes on whenever any thread of the process is free to poll."""

    def advance(self) -> None: ...


class Hub:
    def __init__(
        self,
        mail: MPI.Intracomm,
        parent: MPI.Intracomm,
        layout: Layout,
        timeout: float,
        warn: float,
    ) -> None:
        self.rank, self.size = mail.Get_rank(), mail.Get_size()
        self.mail = Mailbox(mail, layout.neighbours(self.rank))
        self.parent = parent  # apart from the mail, as Open MPI's Create_group sends on it
        self.layout, self.timeout, self.warn = layout, timeout, warn
        self.jobs: dict[Job, None] = {}
        self.closed: str | None = None  # why the scope takes no more calls
        self.farewell = ""  # how it came to close, for the ranks that still wait for this one
        self.trace: Trace | None = None
        # The random start keeps the handles of other scopes and jobs from meaning anything here.
        start = 1 + secrets.randbelow(2**62 // self.size)
        self.ids = itertools.count(start * self.size + self.rank, self.size)
        threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.only_thread = None if threaded else threading.get_ident()

    def admit(self, what: str) -> None:
        """Refuse a call that the scope cannot take now, or from this thread."""
        if self.closed:
            raise InvalidArgumentError(f"{what}: {self.closed}")
        self.check_thread(what)

    def check_thread(self, what: str) -> None:
        if self.only_thread == NO_THREAD:
            raise InvalidArgumentError(f"{what}: {self.closed}")
        if self.only_thread and self.only_thread != threading.get_ident():
            raise wrong_thread(what)

    def seconds(self, timeout_seconds: object) -> float:
        """The time that a call may wait."""
        if timeout_seconds is None:
            return self.timeout
        return as_seconds(timeout_seconds, "timeout_seconds")

    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


HUBS: list[Hub] = []


def progress(poll: Callable[[], None] | None = None) -> None:
    """Serve all scopes of this process, and the caller's own `poll`. The caller holds the lock.

    One pass is enough, unless it makes a promise. That is seen through before anything else.
    """
    try:
        PROMISE.allowed = True
        while True:
            began = time.monotonic()
            for hub in HUBS.copy():
                while hub.mail.poll():
                    PULSE.beats += 1
                for job in list(hub.jobs):
                    job.advance()
            if poll:
                poll()
            if not PROMISE.binds(began):
                return
            os.sched_yield()
    finally:
        PROMISE.allowed = False
