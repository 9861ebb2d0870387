"""Who is in a group, and whether it still works."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..errors import Error, InvalidArgumentError
from ..transport.steps import PULSE, Pause, Steps, nobody
from .census import Census
from .lane import Lane
from .pending import Pending
from .plan import Call
from .tasks import Answer, Failure, Subject
from .waiting import origin


class Membership:
    def __init__(self, census: Census, key: int | None, size: int) -> None:
        self.census, self.hub = census, census.hub
        self.key, self.size = key, size  # the world has no key
        self.name = "world" if key is None else f"group_key={key}"
        self.ranks: Sequence[int] = ()  # empty until the members are known
        self.id: int | None = None  # tells this group from others that had its key
        self.closed = False
        self.failure: Failure | None = None
        self.on_failure: list[Callable[[], None]] = []
        self._holders: Mapping[str, Sequence[int]] = {}

    def label(self, op: str, key: int | None = None) -> str:
        """An op and its keys, to begin a message with. Plans' keys lie beyond int32."""
        return (
            f"{op}({self.name}{f', instance_key={key}' if key is not None and key < 2**31 else ''})"
        )

    def labelled(self, error: Error, op: str, key: int | None = None) -> Error:
        labelled = copy.copy(error)
        labelled.args = (f"{self.label(op, key)}: {error}",)
        return labelled

    def admit(self, label: str) -> None:
        self.hub.admit(label)
        if self.closed:
            raise InvalidArgumentError(f"{label}: the group is closed")
        if self.failure:
            remedy = "open a new scope" if self.key is None else "close it and form it again"
            raise self.failure.error(
                f"{label} at {origin()}: the group takes no more ops ({remedy}) after this failure"
            )

    def fail(self, failure: Failure, holders: Mapping[str, Sequence[int]]) -> None:
        """`holders` lists the ranks that were known to be in each of the group's other ops."""
        if not self.failure:
            self.failure, self._holders = failure, holders
            for react in self.on_failure:
                react()

    def abandon(self, failure: Failure, holders: Mapping[str, Sequence[int]]) -> None:
        """Fail here and on every other member."""
        if not self.failure:
            news = {"id": self.id, "failure": failure, "holders": holders, "turns": self.turns()}
            for rank in self.others() if self.id else ():
                self.hub.mail.note(rank, "abandon", **news)
            self.fail(failure, holders)

    def turns(self) -> list[int]:
        """The votes cast on the lane of the methods and on that of the Ops."""
        raise NotImplementedError

    def interrupt(self, label: str, cause: BaseException) -> None:
        """Fail because this rank dropped out in the middle of an op."""
        text = f"rank {self.hub.rank} left {label} unfinished, on {cause!r}"
        self.abandon(Failure("exited", text, [self.hub.rank]), {})

    def error(self, label: str, key: int | None) -> Error:
        """The group's failure as one of its ops sees it."""
        assert self.failure
        present = set(self._holders.get(str(key), self.ranks))
        missing = [rank for rank in self.others() if rank not in present]
        if self.failure.kind == "deadline" and missing:
            return self.failure._replace(missing=missing).error(label)
        return self.failure.error(label)

    def others(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.hub.rank]


class Stepper:
    """Drives one protocol at a time, and remembers whom it is waiting for."""

    def __init__(self) -> None:
        self.steps: Steps[Any] | None = None
        self.pause: Pause = nobody()

    def step(self) -> tuple[Any] | None:
        """Go as far as possible; if that is the end, return the result in a tuple."""
        steps, self.steps = self.steps, None
        assert steps
        try:
            pause = next(steps)
        except StopIteration as end:
            PULSE.beats += 1
            return (end.value,)
        except BaseException:
            steps.close()  # a signal handler may have raised just after the step
            raise
        self.steps = steps
        if pause is not self.pause:
            self.pause = pause
            PULSE.beats += 1
        return None

    def stop(self) -> None:
        if self.steps:
            self.steps.close()
            self.steps = None


class Collective(Pending):
    """One member's part in one collective. Ops that pair by call order have no key."""

    call: Call
    group: Membership
    id: int
    key: int | None
    name: str

    def running_on(self) -> Lane | None:
        """The lane, once it is this op's turn there."""
        raise NotImplementedError

    def label(self) -> str:
        return self.group.label(self.name, self.key)

    def subject(self) -> Subject:
        return ["group", self.group.id, self.key]

    def peers(self) -> Sequence[int]:
        return self.group.others()

    def missing(self, answers: Mapping[int, Answer]) -> list[int]:
        lane = self.running_on()
        if lane and lane.met:
            # All came, and some may have finished. Only one that is stuck and silent is missing.
            return [rank for rank in self.awaited(()) or self.peers() if rank not in answers]
        seen: Collection[int] = lane.board.known_present() if lane and self.key is None else ()
        return [rank for rank in super().missing(answers) if rank not in seen]

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        holders: dict[str, list[int]] = {}
        for rank, answer in answers.items():
            for key in set(answer.detail or ()) - {self.key}:
                holders.setdefault(str(key), []).append(rank)
        text = f"{failure.text} [in {self.label()}]" if holders else failure.text
        self.group.abandon(failure._replace(text=text), holders)

    def end(self, lane: Lane | None, result: Any, error: BaseException | None) -> None:
        self.result, self.error, self.done = result, error, True
        if trace := self.census.hub.trace:
            plan = None if error else self.call.plan
            array = result[0] if isinstance(result, tuple) else result
            trace.op(
                self.name,
                self.started,
                lane.met if lane else None,
                op_id=self.id,
                group_key=self.group.key,
                instance_key=self.key,
                bytes=getattr(array, "nbytes", plan.nbytes if plan else 0),
                route=lane and (lane.route_name if lane.met else lane.home),
                # Members pass through the same turns, so this names the op on all of them.
                match=f"{self.group.id}/{self.key}/{lane.board.turn}" if lane else None,
                error=error and str(error),
            )
