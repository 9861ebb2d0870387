"""A group's blocking collectives, which members match by the order of their calls."""

import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from ..arrays import Array
from ..errors import Error, InvalidArgumentError
from ..transport.node import NodeBoard
from ..transport.steps import LOCK, Steps
from .calls import CallCache
from .express import express
from .following import Follower
from .lane import Lane
from .membership import Collective, Membership, Stepper
from .plan import NOTHING, Call


class Ordered:
    def __init__(self, group: Membership) -> None:
        self.group = group
        self.lane: Lane | None = None
        self.cache = CallCache(group, self)
        # Holds one item while no op is under way. Popping it is the cheapest lock there is.
        self.idle = [True]
        self._turn: _Turn | None = None
        group.on_failure.append(self._stop)

    def invoke(
        self, build: Callable[..., Call], x: object, out: object, timeout: object, *options: object
    ) -> Any:
        """Run the collective that `build(size, array, *options)` describes."""
        call, array = self.cache.find(build, x, timeout, options)
        return call.run(call, array, out)

    def refuse(self, op: str, error: Error, timeout: object) -> NoReturn:
        """Raise `error` under the op's label, once the peers have been told."""
        call = Call.refused(op, error)
        call.general, call.timeout = self.perform, self.group.hub.seconds(timeout)
        self.perform(call, NOTHING, None)
        raise error

    def perform(self, call: Call, x: Array, out: Any) -> Any:
        """The general path, which every call takes at first."""
        group, hub, lane, known = self.group, self.group.hub, self.lane, call.plan
        if hub.only_thread or hub.closed or group.closed or group.failure:
            group.admit(group.label(call.terms.op))
        try:
            self.idle.pop()
        except IndexError:
            raise InvalidArgumentError(
                f"{group.label(call.terms.op)}: another thread is in a method of this group; "
                "methods match by call order, so give each thread its own group or use keyed Ops"
            ) from None
        assert lane
        result = self.drive(call, lane, lane.execute(call, x, out, 0, False))
        if (plan := call.plan) and not hub.trace:
            # A call that comes again is worth a path of its own.
            if known and not plan.express:
                plan.express = express(plan, lane, self)
            if call.open and not call.follower and isinstance(lane.board, NodeBoard):
                assert plan.source is not None
                call.follower = Follower(lane, lane.board, plan.source, self).run
        call.follow_plan()
        return result

    def begin(self) -> bool:
        """Take the item from `idle`, unless `perform` has a refusal to make."""
        if self.group.hub.only_thread not in (None, threading.get_ident()):
            return False
        try:
            return self.idle.pop()
        except IndexError:
            return False

    def resume(self, call: Call, x: Array, out: Any) -> Any:
        """Take over an op from a faster path, which has voted for the call's plan."""
        assert self.lane
        self.lane.met = None
        try:
            return self.drive(call, self.lane, self.lane.execute(call, x, out, 0, True))
        finally:
            call.follow_plan()

    def drop_out(self, call: Call, error: BaseException) -> None:
        """Fail the group if a faster path was interrupted in the middle of an op."""
        if not self.idle:
            with LOCK:
                self.group.interrupt(self.group.label(call.terms.op), error)

    def drive(self, call: Call, lane: Lane, steps: Steps[Any]) -> Any:
        """Run the rest of an op, and give back the item that its caller took from `idle`."""
        group, turn = self.group, None
        ends: list[Any] = []
        steps = _keeping(steps, ends)
        try:
            with LOCK:
                if group.hub.trace or group.failure:
                    turn = self._begin_wait(call, lane, steps)
                else:
                    # Within a node, most ops end without one pause.
                    try:
                        for _ in steps:
                            break
                        else:
                            return ends[0]
                    except Error as error:
                        raise group.labelled(error, call.terms.op) from None
                    turn = self._begin_wait(call, lane, steps)
            return turn.outcome()
        except BaseException as error:
            if not (turn.done if turn else isinstance(error, Error)):
                with LOCK:
                    steps.close()  # now, as the traceback would keep it from cleaning up
                    group.interrupt(group.label(call.terms.op), error)
            raise
        finally:
            self._turn = None
            self.idle.append(True)

    def _begin_wait(self, call: Call, lane: Lane, steps: Steps[Any]) -> "_Turn":
        turn = self._turn = _Turn(self.group, call, lane, steps)
        if self.group.failure:
            self._stop()
        return turn

    def _stop(self) -> None:
        self.cache.clear()
        if (turn := self._turn) and not turn.done:
            turn.stepper.stop()
            refusal = turn.call.error and self.group.labelled(turn.call.error, turn.name)
            turn.end(None, None, refusal or self.group.error(turn.label(), None))


def _keeping(steps: Steps[Any], ends: list[Any]) -> Steps[Any]:
    """Leave the result in `ends` too, as catching StopIteration is slow with cold caches."""
    ends.append((yield from steps))
    return ends[0]


class _Turn(Collective):
    def __init__(self, group: Membership, call: Call, lane: Lane, steps: Steps[Any]) -> None:
        self.census, self.timeout, self.started = group.census, call.timeout, time.monotonic()
        self.group, self.call, self.key, self.name = group, call, None, call.terms.op
        self.id, self.lane, self.stepper = next(group.hub.ids), lane, Stepper()
        self.stepper.steps = steps

    def poll(self) -> None:
        if self.stepper.steps:
            try:
                if end := self.stepper.step():
                    self.end(self.lane, end[0], None)
            except Error as error:
                self.end(self.lane, None, self.group.labelled(error, self.name))

    def running_on(self) -> Lane | None:
        return self.lane

    def awaited(self, left: Collection[int]) -> list[int]:
        return self.stepper.pause()
