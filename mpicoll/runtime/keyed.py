"""A group's asynchronous collectives, which members match by key, in any order.

Members first try their oldest op, with its key mixed into the stamp. Programs that create ops in
one order never need more. If the vote splits, all announce the keys that they hold. Every member
sees the same announcements, so all find the same ops ready, in the same order.
"""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from threading import get_ident
from time import monotonic
from typing import Any

from ..arrays import Array
from ..buffers import snapshot
from ..errors import Error, InvalidArgumentError
from ..transport.node import NodeBoard
from ..transport.steps import LOCK, PULSE, Steps
from .calls import CallCache
from .census import Census
from .following import Listener
from .lane import Lane
from .membership import Collective, Membership, Stepper
from .plan import NOTHING, Call, Reader
from .tasks import Task


class Ticket(Collective):
    key: int

    def __init__(self, queue: "Keyed", name: str, key: int, call: Call, x: Array) -> None:
        self.queue, self.name, self.key = queue, name, key
        self.call, self.input = call, x
        self.id, self.started = next(queue.ids), monotonic()

    @property
    def group(self) -> Membership:  # type: ignore[override]
        return self.queue.group

    @property
    def census(self) -> Census:  # type: ignore[override]
        return self.queue.group.census

    @property
    def timeout(self) -> float:  # type: ignore[override]
        return self.call.timeout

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
        self._hub, self.ids = group.hub, group.hub.ids
        self.lane: Lane | None = None
        self.formation: Task | None = None
        self.cache = CallCache(group)
        self.running: Ticket | None = None
        self._stepper = Stepper()
        self._listener: Listener | None = None
        self._idle: Lane | None = None  # the lane, while an op could be tried on it at once
        self._trying: Ticket | None = None  # the oldest fresh op, while a vote is cast for it
        self._tried: Any = None  # the plan that was voted for, if it had one
        self._reader: Reader | None = None  # and its reader, if its data rides
        self._fresh: deque[Ticket] = deque()
        self._announced: dict[int, deque[Ticket]] = {}
        self._ready: deque[Ticket] = deque()
        self._holders: dict[int, Counter[int]] = {}  # announced ops of each member, by key
        group.on_failure.append(self._stop)

    def start(self, lane: Lane) -> None:
        self.lane, self.formation = lane, None
        if isinstance(lane.board, NodeBoard):
            self._listener = Listener(lane, lane.board)
        self.advance()

    def release(self) -> None:
        self.lane = self._listener = None

    def submit(self, name: str, key: int, call: Call, x: Array) -> Ticket:
        """Start an op on a copy of `x`. A refused call is raised here, and quoted to the peers."""
        if x is not NOTHING and call.dtype is not None:
            x = snapshot(x, call.dtype)
        ticket = Ticket(self, name, key, call, x)
        with LOCK:
            if self._hub.only_thread or not self._idle:
                self._admit(ticket)
            self._jobs[self] = None
            self._fresh.append(ticket)
            lane, self._idle = self._idle, None
            # If a peer has announced this key, it will not vote for it, and the vote splits.
            if lane and (plan := call.plan) and not call.wary:
                self._reader = lane.post(plan, x, key)
                self._trying, self._tried = ticket, plan
                return ticket
            self.advance()
        if call.error and isinstance(call.error, InvalidArgumentError):
            raise self.group.labelled(call.error, name, key)
        return ticket

    def outcome(self, ticket: Ticket) -> Any:
        """As `ticket.outcome()`, but quicker where the vote that is cast for it is all it needs."""
        with LOCK:
            if self._trying is ticket and (read := self._reader) and not self._hub.trace:
                if self._hub.only_thread and self._hub.only_thread != get_ident():
                    self._hub.check_thread(ticket.label())
                lane: Any = self.lane
                try:
                    if lane.board.concurs():
                        if not ticket.call.steady:
                            ticket.call.learn(self._tried)
                        result = ticket.result = read(ticket.input, None)
                        ticket.done, ticket.input = True, NOTHING
                        self._trying = self._tried = self._reader = None
                        self._fresh.popleft()
                        if self._fresh or self._announced or self.group.closed:
                            self.advance()
                        else:
                            del self._jobs[self]
                            self._idle = lane
                        return result
                except BaseException as error:
                    self.group.interrupt("a keyed op", error)
                    raise
        return ticket.outcome()

    def close(self) -> None:
        self._idle = None
        self.cache.clear()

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

    def _admit(self, ticket: Ticket) -> None:
        group, hub = self.group, self._hub
        stranger = hub.only_thread not in (None, get_ident())
        if stranger or hub.closed or group.closed or group.failure:
            group.admit(ticket.label())

    def _choose(self, lane: Lane) -> bool:
        """Begin the next piece of work; return whether there is any."""
        if self._ready:
            ticket = self._ready[0]
            steps = lane.execute(ticket.call, ticket.input, None, ticket.key, False)
            self._stepper.steps = self._run(lane, self._ready, steps)
        elif self._fresh:
            if not self._is_time_to_try():
                return False
            self._try_oldest(lane)
        elif not self._announced:
            self._jobs.pop(self, None)
            if self.group.closed:
                self._on_idle()
            elif not self.group.failure:
                self._idle = lane
            return False
        elif lane.board.stirred():
            self._stepper.steps = self._announce(lane, voted=False)
        else:
            return False
        return True

    def _is_time_to_try(self) -> bool:
        """A receiver with no trusted guess lets its sender vote first, unless peers wait for it."""
        ticket = self._fresh[0]
        call = ticket.call
        if not call.open or (call.plan and not call.wary):
            return True
        if self._listener is None:
            call.wary = 0
            return True
        patient = self._fresh[-1].call.open and not self._holders
        return self._listener.is_ready(ticket, call, ticket.key, patient=patient)

    def _try_oldest(self, lane: Lane) -> None:
        ticket = self._fresh[0]
        # An earlier op with this key that is waiting somewhere must be paired first.
        waits = ticket.key in self._holders
        self._tried = None if waits else ticket.call.plan or lane.plan_for(ticket.call)
        self._reader = lane.post(self._tried, ticket.input, ticket.key)
        self._trying = ticket

    def _conclude_try(self, lane: Lane, agreed: bool) -> None:
        ticket, plan, read = self._fresh[0], self._tried, self._reader
        self._trying = self._tried = self._reader = None
        PULSE.beats += 1
        if not (agreed and plan):
            self._stepper.steps = self._announce(lane, voted=True)
            return
        lane.agree(ticket.call, plan)
        if read:
            ticket.end(lane, read(ticket.input, None), None)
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
        if self._listener and ticket.call.last:
            self._listener.known.note(ticket.call.last)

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
        self.running = self._idle = self._trying = self._tried = self._reader = None
        self._jobs.pop(self, None)
