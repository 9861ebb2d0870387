"""Make communicators for parts of a scope, without the risk of blocking on an absent rank."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeAlias

from mpi4py import MPI

from ..errors import Error
from .interfaces import Board
from .steps import Steps, nobody

_YES, _NO = 1, 2
_jitter = random.SystemRandom()
_LEASE_SECONDS, _SLACK_SECONDS = 0.05, 0.3
_USUAL_SECONDS, _SLOW_SECONDS, _STALLED_SECONDS = 0.05, 0.5, 1.0  # in Create_group

_Made: TypeAlias = tuple[MPI.Intracomm, MPI.Exception | None]


class Promise:
    """This process's word that it will enter one Create_group if all its members give theirs."""

    def __init__(self) -> None:
        self.allowed = False  # set by a poller that will stay for as long as the promise binds
        self.until = 0.0
        self.wanted: list[MPI.Intracomm] = []  # the parent of each creation under way
        self.threaded = False  # whether Create_group gets a thread of its own
        self._making: Future[_Made] | None = None
        self._entered = 0.0
        self._for: tuple[MPI.Intracomm | None, Sequence[int]] = None, ()
        self._holds: list[None] = []

    def binds(self, now: float) -> bool:
        return now < self.until

    def can_be_given(self) -> bool:
        return self.allowed and not self._holds and not self.is_being_kept()

    def is_being_kept(self) -> bool:
        return self._making is not None and not self._making.done()

    def stalled_with(self, parent: MPI.Intracomm, now: float) -> Sequence[int]:
        """The ranks of `parent` whose communicator has been in the making for too long."""
        stalled = self.is_being_kept() and now > self._entered + _STALLED_SECONDS
        return self._for[1] if stalled and self._for[0] is parent else ()

    @contextmanager
    def withheld(self) -> Iterator[None]:
        self._holds.append(None)
        try:
            yield
        finally:
            self._holds.pop()

    def keep(self, parent: MPI.Intracomm, ranks: Sequence[int]) -> Future[_Made]:
        """Enter Create_group, in a way that leaves the program free to go on.

        Open MPI 5.0 makes a process's communicators one at a time, the oldest parent's
        first. So a member in a `Dup` of its own stalls ours, until the others have joined that.
        """
        making: Future[_Made] = Future()

        def make() -> None:
            making.set_result(_create(parent, ranks))

        if not (self.threaded and _start(make)):
            make()
        self._making, self._entered, self._for = making, time.monotonic(), (parent, ranks)
        return making


PROMISE = Promise()


def exhausted(error: MPI.Exception | None) -> Error:
    cause = error.Get_error_string().splitlines()[-1] if error else "on another member"
    return Error(
        f"MPI could not make another communicator ({cause}); it has a limited number, "
        "so close the groups and scopes that are no longer in use"
    )


def create(
    parent: MPI.Intracomm,
    board: Board,
    ranks: Sequence[int],
    if_slow: Callable[[], None] | None = None,
) -> Steps[MPI.Intracomm]:
    """Make a communicator of `ranks`; the board's other members get a null one."""
    PROMISE.wanted.append(parent)
    try:
        yield from _meet(board)
    finally:
        PROMISE.wanted.remove(parent)
    making, pause, slow_at = PROMISE.keep(parent, ranks), nobody(), time.monotonic() + _SLOW_SECONDS
    try:
        wait([making], _USUAL_SECONDS)
        while not making.done():
            if if_slow and time.monotonic() > slow_at:
                if_slow()
                if_slow = None
            yield pause
        comm, cause = making.result()
        if (yield from board.vote(_NO if cause else _YES)) and not cause:
            return comm
        raise exhausted(cause)
    except BaseException:
        making.add_done_callback(lambda made: made.result()[0].free())
        raise


def _meet(board: Board) -> Steps[None]:
    """End on all members at once, or on none.

    Create_group blocks, so a member that has promised must not time out, return to the program
    or enter another. Nor can it wait for ever. It therefore promises only within a lease of its
    previous vote: then all promises of a round fall within one lease, or the round fails.
    """
    pause, voted = nobody(), time.monotonic()
    yield from board.vote()
    for attempt in itertools.count(1):
        while not PROMISE.can_be_given():
            yield pause
        previous, voted, lease = voted, time.monotonic(), attempt * _LEASE_SECONDS
        if voted > previous + lease or PROMISE.binds(voted):
            yield from board.vote(_NO)
        else:
            until = PROMISE.until = voted + lease + _SLACK_SECONDS
            try:
                if (yield from board.vote(_YES)):
                    if (now := time.monotonic()) > until:
                        # A member may have given up meanwhile, so read the mail before entering.
                        until = PROMISE.until = now + _SLACK_SECONDS
                        while time.monotonic() < now + _LEASE_SECONDS:
                            yield pause
                    return
            finally:
                if PROMISE.until == until:
                    PROMISE.until = 0.0
        # Members of overlapping groups would otherwise keep promising to different ones.
        retry = time.monotonic() + _jitter.uniform(0, 0.002) * (len(PROMISE.wanted) - 1)
        while time.monotonic() < retry:
            yield pause


def _start(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="mpicoll-communicator", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread once the program is exiting
        return False
    return True


def _create(parent: MPI.Intracomm, ranks: Sequence[int]) -> _Made:
    if parent.Get_rank() not in ranks:
        return MPI.Intracomm(), None
    everyone = parent.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        return parent.Create_group(members), None
    except MPI.Exception as error:
        return MPI.Intracomm(), error
    finally:
        members.Free()
        everyone.Free()
