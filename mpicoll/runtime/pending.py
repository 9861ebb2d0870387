"""The base of all that is started by one call and finished by a later one."""

import time
from abc import abstractmethod
from functools import partial
from typing import Any

from ..transport.steps import LOCK
from .census import Census
from .hub import progress
from .tasks import Task
from .waiting import Vigil, hurry


class Pending(Task):
    # Subclasses set these three themselves. A shared __init__ would see objects of several types,
    # which defeats the interpreter's caches and costs more than the rest of a small op.
    census: Census
    timeout: float
    started: float

    done = False
    result: Any = None
    error: BaseException | None = None
    _vigil: Vigil | None = None

    @abstractmethod
    def label(self) -> str:
        """The op and its keys or channel, to begin a message with."""

    def obstacle(self) -> Task:
        """What must end next, which may be something other than this."""
        return self

    def test(self) -> bool:
        """Whether the outcome is known. Repeated calls time out and warn as a wait does."""
        if not self.done:
            self.census.hub.check_thread(self.label())
            with LOCK:
                progress()
                if self.done or (self._watch().check(time.monotonic()) and self.done):
                    self._vigil = None
        return self.done

    def outcome(self) -> Any:
        """Wait, then return the result or raise the error."""
        if not self.done:
            if self.census.hub.only_thread:
                self.census.hub.check_thread(self.label())
            if not hurry(self.census, self):
                while not self.done:
                    vigil = self._watch()
                    vigil.wait(partial(self._is_behind, vigil.task))
                self._vigil = None
        if self.error:
            raise self.error
        return self.result

    def _is_behind(self, task: Task) -> bool:
        return self.obstacle() is task

    def _watch(self) -> Vigil:
        with LOCK:
            task = self.obstacle()
            if self._vigil is None or self._vigil.task is not task:
                self._vigil = Vigil(self.census, task, self.label(), self.started, self.timeout)
            return self._vigil
