"""Wait for a task: spin, then yield, then sleep, while watching the deadline and the peers."""

import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ..transport.communicators import PROMISE
from ..transport.steps import LOCK, PULSE
from .census import ELSEWHERE, WAITING, Census
from .hub import progress
from .tasks import Failure, Task
from .terms import by_rank, name_ranks

LOG = logging.getLogger("mpicoll")

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_QUICK_POLLS = range(200)
_SPIN_SECONDS, _YIELD_SECONDS = 200e-6, 2e-3
_SHORTEST_SLEEP, _LONGEST_SLEEP = 10e-6, 1e-3
_FIRST_PROBE, _LONGEST_PROBE = 0.02, 1.0
_ANSWER_SECONDS = 0.3  # how long a rank has to answer before it counts as absent
_PLURALS = {"is": "are", "has": "have"}
_SILENT = "did not answer (busy outside mpicoll, or stopped)"
_STALLED = (
    "MPI does not finish a communicator, most likely because another is being made "
    "on a member, as in Dup; make that one on all members before this call, or after it"
)

_hogged_until = 0.0
_watched: list[Task] = []  # those that a thread is waiting for


def origin() -> str:
    """The file and line of the user's call."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def give_way(now: float) -> None:
    """Let others run. Yielding to a process that never yields costs a time slice, so then sleep."""
    global _hogged_until
    if now < _hogged_until:
        time.sleep(_SHORTEST_SLEEP)
        return
    os.sched_yield()
    if (lost := time.monotonic() - now) > _YIELD_SECONDS:
        _hogged_until = now + min(16 * lost, 0.1)


def idle_until(
    finished: Callable[[float], bool], crowded: bool, poll: Callable[[], None] | None = None
) -> None:
    """Serve the process until `finished(now)`, which is called with the lock held."""
    beats, moved = -1, 0.0
    while True:
        with LOCK:
            progress(poll)
            now = time.monotonic()
            if finished(now):
                return
            if beats != (beats := PULSE.read()):
                moved = now
        still = now - moved
        if still > _YIELD_SECONDS:
            time.sleep(min(still / 16, _LONGEST_SLEEP))
        elif crowded or still > _SPIN_SECONDS:
            give_way(now)


def hurry(census: Census, task: Task) -> bool:
    """Poll for a moment, with none of a long wait's costs. Return whether the task is done."""
    hub = census.hub
    deliver, poll = hub.mail.poll, task.poll
    with LOCK:
        for _ in (0, 1) if hub.layout.crowded else _QUICK_POLLS:
            poll()
            if task.done:
                return True
            deliver()
    return task.done


def _tell(doings: dict[int, str]) -> str:
    counts = Counter(doings.values())
    for rank, doing in doings.items():
        verb, _, rest = doing.partition(" ")
        if counts[doing] > 1 and verb in _PLURALS:
            doings[rank] = f"{_PLURALS[verb]} {rest}"
    return by_rank(doings)


class Vigil:
    """One caller's wait. It ends the task if the deadline passes or a needed rank leaves."""

    def __init__(
        self, census: Census, task: Task, label: str, started: float, timeout: float
    ) -> None:
        self.task = task
        self._census, self._hub, self._label = census, census.hub, label
        self._since = now = time.monotonic()
        self._started, self._deadline = started, started + timeout
        # Higher ranks wait a little longer, so that one rank asks and the others only answer.
        self._warn_at = now + self._hub.warn + 0.002 * math.log2(1 + self._hub.rank)
        self._probe_at = now + _FIRST_PROBE
        self._poll_ends: float | None = None  # set while all peers are being asked
        self._asked = 0
        self._inquiry = census.open(task.subject())
        self._known_left = 0
        self._where = f"{label} at {origin()}"
        self._marked = False

    def wait(self, is_needed: Callable[[], bool] = lambda: True) -> None:
        where = self._where = f"{self._label} at {origin()}"
        WAITING.append(where)
        _watched.append(self.task)
        try:
            crowded = self._hub.layout.crowded
            idle_until(lambda now: not is_needed() or self._look(now), crowded, self.task.poll)
        finally:
            WAITING.remove(where)
            _watched.remove(self.task)

    def check(self, now: float) -> bool:
        """Take the next step without blocking; return whether the task is done."""
        self.task.poll()
        return self._look(now)

    def _look(self, now: float) -> bool:
        task = self.task
        if task.done or now < min(self._probe_at, self._deadline, self._warn_at):
            return task.done or self._notice_leavers(now)
        if (subject := task.subject()) != self._inquiry.subject:
            self._inquiry, self._poll_ends = self._census.open(subject), None
        inquiry = self._inquiry
        if self._poll_ends is not None:
            if now >= self._poll_ends or len(inquiry.answers) == self._asked:
                self._conclude(now)
        elif now >= self._deadline or (now >= self._warn_at and inquiry.warns is None):
            to_warn, peers = now < self._deadline, task.peers()
            inquiry.warns = to_warn or inquiry.warns
            self._poll_ends, self._asked = now + _ANSWER_SECONDS + 1e-4 * len(peers), len(peers)
            self._census.ask(inquiry, peers, to_warn=to_warn)
        elif now >= self._warn_at:
            self._warn_at = math.inf
        else:
            self._probe(now)
        return task.done or self._notice_leavers(now)

    def _probe(self, now: float) -> None:
        waited = now - self._since
        self._probe_at = now + min(max(waited, _FIRST_PROBE), _LONGEST_PROBE)
        awaited = self.task.awaited(self._inquiry.left)
        self.task.prompt(awaited)
        self._census.ask(self._inquiry, awaited)
        if self._hub.trace and waited >= _LONGEST_PROBE and not self._marked:
            self._marked = True
            self._hub.trace.mark("long wait", call=self._where, ranks=awaited)

    def _notice_leavers(self, now: float) -> bool:
        left = self._inquiry.left
        if not left or self.task.subject() != self._inquiry.subject:
            return False
        if gone := self.task.deserters(left):
            text = (
                f"{name_ranks(gone)} left without taking part{self._place()}: "
                f"{_tell({rank: left[rank] for rank in gone})}; {self.task.advice()}"
            )
            self._give_up(Failure("exited", text, gone))
        elif self._known_left != len(left):
            self._known_left, self._probe_at = len(left), now
        return self.task.done

    def _place(self) -> str:
        return f", while rank {self._hub.rank} waited at {origin()}"

    def _conclude(self, now: float) -> None:
        inquiry, self._poll_ends = self._inquiry, None
        answers, missing = inquiry.answers, self.task.missing(inquiry.answers)
        late, stallers = now >= self._deadline, [] if missing else self._stallers(now)
        if not (missing := missing or stallers):
            # All have come, so the op is only slow. Look again later.
            self._deadline = max(self._deadline, now + _ANSWER_SECONDS)
            self._warn_at, inquiry.warns = max(self._warn_at, now + self._hub.warn), None
            return
        doing = _tell({r: answers[r].doing if r in answers else _SILENT for r in missing})
        advice = _STALLED if stallers else self.task.advice()
        report = f"for {name_ranks(missing)}: {doing}; {advice}"
        rank, waited = self._hub.rank, now - (self._started if late else self._since)
        if late:
            text = f"rank {rank} timed out at {origin()} after waiting {waited:.3g} s {report}"
            self._give_up(Failure("deadline", text, missing))
            return
        self._warn_at = math.inf
        inquiry.warns = bool(inquiry.warns) and not any(a.warns for a in answers.values())
        if inquiry.warns:
            inquiry.warned = True
            LOG.warning(
                "%s: rank %d is still waiting at %s, after %.3g s, %s",
                *(self._label, rank, origin(), waited, report),
            )

    def _stallers(self, now: float) -> list[int]:
        """Who may be holding up a communicator that the task waits for, or waits behind."""
        hub, answers = self._hub, self._inquiry.answers
        others = [rank for rank in PROMISE.stalled_with(hub.parent, now) if rank != hub.rank]
        if others != list(self.task.peers()) and hub.parent not in PROMISE.wanted:
            return []
        away = [r for r in others if r not in answers or answers[r].doing.startswith(ELSEWHERE)]
        return away or others

    def _give_up(self, failure: Failure) -> None:
        if self._hub.trace:
            self._hub.trace.mark("failure", call=self._where, ranks=failure.missing)
        self.task.give_up(failure, self._inquiry.answers)


class Lookout(Vigil):
    """Watches for leavers on behalf of peers, as the program here may never wait for the task."""

    def __init__(self, census: Census, task: Task) -> None:
        super().__init__(census, task, "a peer's op", 0, math.inf)
        self._warn_at, self._probe_at = math.inf, 0

    def check(self, now: float) -> bool:
        return self.task not in _watched and super().check(now)

    def _place(self) -> str:
        return ""
