"""Things that a caller can wait for, and what waiting ranks tell each other about them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..errors import DeadlineExceededError, Error, MismatchError, PeerExitedError

# Names a task to other ranks, in JSON. Tasks with the same first two items share one warning.
Subject: TypeAlias = list[Any]

HERE, AWAY, LEFT = "here", "away", "left"


class Answer(NamedTuple):
    """A rank's reply when it is asked about a subject."""

    state: str  # LEFT promises that it will never take part
    detail: Any  # what the subject's kind wants to know
    doing: str
    warns: bool  # whether it has taken on the warning


class Failure(NamedTuple):
    """An error in a form that can be mailed, and raised under each caller's own label."""

    kind: str
    text: str
    missing: list[int]

    def error(self, label: str) -> Error:
        message = f"{label}: {self.text}"
        if self.kind == "deadline":
            return DeadlineExceededError(message, self.missing)
        if self.kind == "exited":
            return PeerExitedError(message, self.missing)
        return (MismatchError if self.kind == "mismatch" else Error)(message)


class Task(ABC):
    """All methods are called with the lock held."""

    done: bool

    def poll(self) -> None:  # noqa: B027 (letters alone finish some tasks)
        """Do what can be done now."""

    @abstractmethod
    def subject(self) -> Subject: ...

    @abstractmethod
    def peers(self) -> Sequence[int]:
        """The other ranks that might take part."""

    @abstractmethod
    def awaited(self, left: Collection[int]) -> list[int]:
        """The few ranks to watch, as the task cannot end if all that it needs have `left`."""

    def prompt(self, ranks: Sequence[int]) -> None:  # noqa: B027 (most tasks have nothing to add)
        """Called as the awaited `ranks` are asked whether they are still there."""

    def deserters(self, left: Collection[int]) -> list[int]:
        return [rank for rank in self.awaited(left) if rank in left]

    def missing(self, answers: Mapping[int, Answer]) -> list[int]:
        """Who has not come. None at all means that the task is only slow."""
        return [rank for rank in self.peers() if rank not in answers or answers[rank].state != HERE]

    def advice(self) -> str:
        return "every member must make the same call with the same keys"

    @abstractmethod
    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        """End the task, and release the peers that would wait for this rank."""
