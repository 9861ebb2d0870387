"""Ask other ranks what they are doing, and answer when they ask."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from .hub import Hub
from .tasks import AWAY, LEFT, Answer, Subject
from .terms import abridge

# Given a subject's items after its kind, says this rank's state and the kind's detail.
Witness: TypeAlias = Callable[..., tuple[str, Any]]

# What this process's threads are waiting in, in any scope.
WAITING: list[str] = []
ELSEWHERE = "is not waiting in mpicoll"


class Inquiry:
    """The questions of one wait, and the answers to its latest."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.serial = 0
        self.answers: dict[int, Answer] = {}
        self.left: dict[int, str] = {}  # with what each said that it was doing
        self.warns: bool | None = None  # None until some rank takes on the warning
        self.warned = False


class Census:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.witnesses: dict[str, Witness] = {}
        self.unfinished: list[Callable[[], Iterable[str]]] = []
        self._inquiries: weakref.WeakValueDictionary[int, Inquiry] = weakref.WeakValueDictionary()
        self.on_question: Callable[[Subject], None] = lambda subject: None
        self._answering = False
        self._serials = itertools.count(1)
        hub.mail.note_handlers.update(question=self._answer, answer=self._hear)

    def open(self, subject: Subject) -> Inquiry:
        inquiry = Inquiry(subject)
        self.ask(inquiry, ())
        return inquiry

    def ask(self, inquiry: Inquiry, ranks: Iterable[int], *, to_warn: bool = False) -> None:
        self._inquiries.pop(inquiry.serial, None)
        inquiry.serial, inquiry.answers = next(self._serials), {}
        self._inquiries[inquiry.serial] = inquiry
        # A closed scope ends once no letter is under way, so it must start no exchange.
        for rank in () if self.hub.closed and not self._answering else ranks:
            self.hub.mail.note(
                rank, "question", serial=inquiry.serial, subject=inquiry.subject, to_warn=to_warn
            )

    def _answer(self, source: int, serial: int, subject: Subject, to_warn: bool) -> None:
        warns = False
        for inquiry in list(self._inquiries.values()):
            if to_warn and inquiry.subject[:2] == subject[:2]:
                # The first rank to ask does the warning; of two at once, the lower.
                if not inquiry.warned and (not inquiry.warns or source < self.hub.rank):
                    inquiry.warns = False
                warns = warns or bool(inquiry.warns)
        kind, *items = subject
        absent = LEFT if self.hub.closed else AWAY, None
        state, detail = self.witnesses[kind](*items) if kind in self.witnesses else absent
        answer = Answer(state, detail, self._doing(), warns)
        self.hub.mail.note(source, "answer", serial=serial, answer=answer)
        try:
            self._answering = True
            self.on_question(subject)
        finally:
            self._answering = False

    def _hear(self, source: int, serial: int, answer: list[Any]) -> None:
        if inquiry := self._inquiries.get(serial):
            inquiry.answers[source] = heard = Answer(*answer)
            if heard.state == LEFT:
                inquiry.left[source] = heard.doing

    def _doing(self) -> str:
        if self.hub.closed:
            return self.hub.farewell
        if WAITING:
            return f"is waiting in {abridge(WAITING, ' and ')}"
        started = [label for listed in self.unfinished for label in itertools.islice(listed(), 3)]
        return ELSEWHERE + (f", with unfinished {abridge(started)}" if started else "")
