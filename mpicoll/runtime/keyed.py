"""A group's asynchronous collectives, which members match by key, in any order.

Members first try their oldest op, with its key mixed into the stamp. Programs that create ops in
one order never need more. If the vote splits, all announce the keys that they hold. Every member
sees the same announcements, so all find the same ops ready, in the same order.
"""

import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any

from ..arrays import Array
from ..buffers import snapshot
from ..errors import Error, InvalidArgumentError
from ..transport.steps import LOCK, PULSE, Steps
from .calls import CallCache
from .lane import Lane
from .membership import Collective, Membership, Stepper
from .plan import NOTHING, Call, Plan
from .tasks import Task


class Ticket(Collective):
    key: int

    def __init__(self, queue: "Keyed", name: str, key: int, call: Call, x: Array) -> None:
        group = queue.group
        self.census, self.timeout, self.started = group.census, call.timeout, time.monotonic()
        self.queue, self.group, self.name, self.key, self.call = queue, group, name, key, call
        self.id, self.input = next(group.hub.ids), x

    def poll(self) -> None:
        self.queue.advance()

    def obstacle(self) -> Task:
        return self.queue.formation or self

    def running_on(self) -> Lane | None:
        return self.queue.lane if self.queue.running is self else None

    def awaited(self, left: Collection[int]) -> list[int]:
        return self.queue.awaited(self.key)


class Keyed:
    def __init__(self, group: Membership, on_idle: Callable[[], None]) -> None:
        self.group, self._jobs, self._on_idle = group, group.hub.jobs, on_idle
        self.lane: Lane | None = None
        self.formation: Task | None = None
        self.cache = CallCache(group)
        self.running: Ticket | None = None
        self._stepper = Stepper()
        self._trying = False  # whether a vote is cast for the oldest fresh op
        self._tried: Plan | None = None
        self._fresh: deque[Ticket] = deque()
        self._announced: dict[int, deque[Ticket]] = {}
        self._ready: deque[Ticket] = deque()
        self._holders: dict[int, Counter[int]] = {}  # announced ops of each member, by key
        group.on_failure.append(self._stop)

    def submit(self, name: str, key: int, call: Call, x: Array) -> Ticket:
        """Start an op on a copy of `x`. A refused call is raised here, and quoted to the peers."""
        group, hub, lane = self.group, self.group.hub, self.lane
        if x is not NOTHING and call.dtype is not None:
            x = snapshot(x, call.dtype)
        ticket = Ticket(self, name, key, call, x)
        with LOCK:
            if hub.only_thread or hub.closed or group.closed or group.failure:
                group.admit(ticket.label())
            self._fresh.append(ticket)
            if lane and self not in self._jobs:
                self._jobs[self] = None
                self._try_oldest(lane)
            else:
                self._jobs[self] = None
                self.advance()
        if call.error and isinstance(call.error, InvalidArgumentError):
            raise group.labelled(call.error, name, key)
        return ticket

    def advance(self) -> None:
        lane, stepper = self.lane, self._stepper
        if lane is None:
            return
        try:
            while self._trying or stepper.steps or self._choose(lane):
                if self._trying:
                    if (agreed := lane.board.verdict()) is None:
                        return
                    self._conclude_try(lane, agreed)
                elif not stepper.step():
                    return
        except BaseException as error:
            self.group.interrupt("a keyed op", error)
            if not isinstance(error, Exception):
                raise

    def tickets(self) -> Iterator[Ticket]:
        return chain(self._ready, chain.from_iterable(self._announced.values()), self._fresh)

    def awaited(self, key: int) -> list[int]:
        if self._trying and self.lane:
            return self.lane.board.awaited()
        if self._stepper.steps:
            return self._stepper.pause()
        holders = self._holders.get(key, ())
        return [rank for member, rank in enumerate(self.group.ranks) if member not in holders][:8]

    def _choose(self, lane: Lane) -> bool:
        """Begin the next piece of work; return whether there is any."""
        if self._ready:
            ticket = self._ready[0]
            steps = lane.execute(ticket.call, ticket.input, None, ticket.key, False)
            self._stepper.steps = self._run(lane, self._ready, steps)
        elif self._fresh:
            self._try_oldest(lane)
        elif not self._announced:
            self._jobs.pop(self, None)
            if self.group.closed:
                self._on_idle()
            return False
        elif lane.board.stirred():
            self._stepper.steps = self._announce(lane, voted=False)
        else:
            return False
        return True

    def _try_oldest(self, lane: Lane) -> None:
        ticket = self._fresh[0]
        # An earlier op with this key that is waiting somewhere must be paired first.
        waits = ticket.key in self._holders
        self._tried = None if waits else ticket.call.plan or lane.plan_for(ticket.call)
        lane.post(self._tried, ticket.input, ticket.key)
        self._trying = True

    def _conclude_try(self, lane: Lane, agreed: bool) -> None:
        ticket, plan = self._fresh[0], self._tried
        self._trying, self._tried = False, None
        PULSE.beats += 1
        if not (agreed and plan):
            self._stepper.steps = self._announce(lane, voted=True)
            return
        lane.agree(ticket.call, plan)
        if plan.rides:
            ticket.end(lane, lane.read(plan, ticket.input, None), None)
            self._fresh.popleft().input = NOTHING
        else:
            steps = plan.transfer(ticket.call, ticket.input, None)
            self._stepper.steps = self._run(lane, self._fresh, steps)

    def _run(self, lane: Lane, line: deque[Ticket], steps: Steps[Any]) -> Steps[None]:
        ticket = self.running = line[0]
        try:
            ticket.end(lane, (yield from steps), None)
        except Error as error:
            ticket.end(lane, None, self.group.labelled(error, ticket.name, ticket.key))
        self.running, line.popleft().input = None, NOTHING

    def _announce(self, lane: Lane, *, voted: bool) -> Steps[None]:
        if not voted:
            yield from lane.board.vote()
        keys = array("q", [ticket.key for ticket in self._fresh])
        while self._fresh:
            ticket = self._fresh.popleft()
            self._announced.setdefault(ticket.key, deque()).append(ticket)
        for member, text in enumerate((yield from lane.share(keys.tobytes()))):
            for key in array("q", text):
                self._count(key, member)

    def _count(self, key: int, member: int) -> None:
        holders = self._holders.setdefault(key, Counter())
        holders[member] += 1
        if len(holders) == self.group.size:
            holders -= Counter(holders.keys())
            self._ready.append(self._announced[key].popleft())
            if not holders:
                del self._holders[key]
            if not self._announced[key]:
                del self._announced[key]

    def _stop(self) -> None:
        self._stepper.stop()
        for ticket in list(self.tickets()):
            ticket.input = NOTHING
            ticket.end(None, None, self.group.error(ticket.label(), ticket.key))
        for collection in self._fresh, self._announced, self._ready, self._holders:
            collection.clear()
        self.running, self._trying, self._tried = None, False, None
        self._jobs.pop(self, None)
