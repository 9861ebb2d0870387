"""Form a group: learn who its members are, meet at the lowest, and set up its transports.

Without a list of ranks, a member greets every rank of the scope. Those that do not use the key
ignore it. A greeting counts only if it echoes this attempt's nonce, which proves that its sender
is forming the group now and is not an old letter.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ..errors import Error
from ..transport import communicators, segment
from ..transport.interfaces import Board
from ..transport.node import NodeBoard, board_bytes
from ..transport.steps import Steps, nobody
from ..transport.wire import WireBoard
from .membership import Stepper
from .tasks import HERE, Answer, Failure, Subject, Task
from .team import Team
from .terms import by_rank, digest, name_ranks

# A rank with a list may only be early for the key's next group, so it does not give up at once.
_PATIENCE_SECONDS = 1.0
REFUSED = 0  # the size claimed by a call that is wrong by itself, which conflicts with every claim


class Claim(NamedTuple):
    """What a rank says of the group that it is forming."""

    nonce: int
    size: int
    ranks: list[int] | None

    def spell(self) -> str:
        if self.size == REFUSED:
            return "passed a group_size or ranks that this scope cannot have"
        return f"passed group_size={self.size}" + (
            f" with {name_ranks(self.ranks)}" if self.ranks else ""
        )


class Dispute(NamedTuple):
    """A disagreement that some of the intended members have not yet come to hear of."""

    failure: Failure
    size: int
    told: list[int]
    culprits: list[int]  # the nonces of the attempts that disagreed, by which an echo is known


class Join(NamedTuple):
    """What a member tells the head, which is the lowest."""

    nonce: int
    roster: int  # a digest of the members
    retry: bool  # whether its last attempt ended in a dispute


class Formation(Task):
    def __init__(
        self,
        team: Team,
        ranks: list[int] | None,
        joins: dict[int, Join],
        retry: bool,
        on_welcome: Callable[[Team], None],
        on_end: Callable[["Formation"], None],
    ) -> None:
        self.team, self.hub, self.done = team, team.hub, False
        self.claim = Claim(next(self.hub.ids), team.size, ranks)
        self.joins = joins
        self._retry = retry
        self.dispute: Dispute | None = None
        self._listed, self._since = ranks is not None, time.monotonic()
        self._on_welcome, self._on_end = on_welcome, on_end
        self._heard: dict[int, int] = {}  # the latest nonce of each rank that has been in touch
        self._met: dict[int, Claim] = {}
        self._address: list[int] | None = None
        self._stepper = Stepper()
        self._stepper.steps = self._form()
        team.on_failure.insert(0, self._end)

    def advance(self) -> None:
        try:
            if self._stepper.steps and self._stepper.step():
                self._end()
        except Error as error:
            self.team.fail(Failure("error", str(error), []), {})
        except BaseException as error:
            self.interrupt(error)
            raise

    poll = advance

    def interrupt(self, cause: BaseException) -> None:
        text = f"rank {self.hub.rank} left while the group was forming, on {cause!r}"
        self.withdraw(Failure("exited", text, [self.hub.rank]))

    def _form(self) -> Steps[None]:
        team, hub, pause = self.team, self.hub, nobody()
        if self.claim.ranks is None:
            for rank in hub.others():
                self._greet(rank, None)
        while (ranks := self.claim.ranks) is None:
            yield pause
        team.ranks, rank = tuple(ranks), ranks.index(hub.rank)
        self._roster = digest(str(ranks).encode())
        made = None
        if rank:
            self.join()
            while team.id is None:
                yield pause
        else:
            yield from self._await_joins()
            if team.size > 1 and len(set(hub.layout.nodes[ranks].tolist())) == 1:
                made = segment.create(2 * board_bytes(team.size))
            id = next(hub.ids)
            for member in team.others():
                nonce = self._heard[member] = self.joins.pop(member).nonce
                self._note(member, "welcome", nonce=nonce, id=id, address=made and made.address)
            self.welcome(id, None)
        memory = made.memory if made else segment.attach(self._address)
        if team.size == 1:
            memory = memoryview(bytearray(2 * board_bytes(1)))
        boards: list[Board] = list(team.wires)
        if (yield from boards[0].vote(memory is not None)) and memory is not None:
            half = len(memory) // 2
            boards = [NodeBoard(part, team.ranks, rank) for part in (memory[:half], memory[half:])]
        # Ops need no communicator as a rule, so they do not wait for one that is held up.
        start_ops = partial(team.start_keyed, boards[1])
        comm = yield from communicators.create(hub.parent, boards[0], ranks, start_ops)
        team.start(boards, comm)

    def _await_joins(self) -> Steps[None]:
        """A first attempt among retries is most likely about to hear of their dispute, and fail."""
        pause, complete = nobody(), None
        while True:
            if len(self.joins) < self.team.size - 1 or self._absent():
                complete = None
            else:
                complete = complete or time.monotonic()
                if not self._out_of_step() or time.monotonic() > complete + _PATIENCE_SECONDS:
                    return
            yield pause

    def join(self) -> None:
        join = Join(self.claim.nonce, self._roster, self._retry)
        self._note(self.team.ranks[0], "join", join=join)

    def welcome(self, id: int, address: list[int] | None) -> None:
        team, self._address = self.team, address
        rank = team.ranks.index(self.hub.rank)
        team.id = id
        team.wires = [WireBoard(self.hub.mail, team.ranks, rank, id, lane) for lane in (0, 1)]
        self._on_welcome(team)

    def hear(self, source: int, claim: Claim, echo: int | None) -> None:
        """Take a greeting from a rank that may belong to the group."""
        if echo not in (None, self.claim.nonce) or (self._retry and claim.size == REFUSED):
            return
        self._heard[source] = claim.nonce
        known = source in self._met and self._met[source].nonce == claim.nonce
        if echo is None or not known:
            self._greet(source, claim.nonce)
        if echo is None:
            return
        self._met[source], mine = claim, self.claim
        lists_differ = claim.ranks and mine.ranks and claim.ranks != mine.ranks
        if claim.size != mine.size or claim.size == REFUSED or lists_differ:
            claims = {**self._met, self.hub.rank: mine}
            said = by_rank({rank: claim.spell() for rank, claim in claims.items()})
            text = f"members disagree: {said}; all must pass the same group_size and ranks"
            failure, size = Failure("mismatch", text, []), max(c.size for c in claims.values())
            culprits = [mine.nonce, claim.nonce]
            self.withdraw(failure, Dispute(failure, size or self.hub.size, [], culprits))
        elif mine.ranks is None and (claim.ranks or len(self._met) == mine.size - 1):
            self.claim = mine._replace(ranks=claim.ranks or sorted([*self._met, self.hub.rank]))

    def turned_away(self, source: int, ranks: list[int]) -> None:
        """Learn that `source` has the key for a group that this rank is not in."""
        early = self._listed and time.monotonic() < self._since + _PATIENCE_SECONDS
        if self.heeds(source) and self.team.id is None and not early:
            text = (
                f"rank {self.hub.rank} {self.claim.spell()}, but {name_ranks(ranks)} already "
                f"fill the group, with group_size={len(ranks)}; pass the right size, or another key"
            )
            self.withdraw(Failure("mismatch", text, []))

    def is_meant(self, source: int, theirs: int, mine: int) -> bool:
        """Whether a withdrawal concerns this attempt. `mine` is 0 if its sender cannot know."""
        known = theirs in (self._heard.get(source), self.joins.get(source, (None,))[0])
        return (mine == self.claim.nonce if mine else known) and self.heeds(source)

    def heeds(self, source: int) -> bool:
        return self.claim.ranks is None or source in self.claim.ranks

    def withdraw(self, failure: Failure, dispute: Dispute | None = None) -> None:
        """Fail, and tell all who count on this rank. A `dispute` is kept for latecomers."""
        if self.done:
            return
        team = self.team
        joined = (rank for rank in self.joins if dispute or rank in team.ranks)
        nonces = self._heard | {rank: self.joins[rank].nonce for rank in joined}
        if dispute:
            self.dispute = dispute._replace(told=sorted({*dispute.told, *nonces, self.hub.rank}))
        if team.ranks and team.ranks[0] != self.hub.rank:
            nonces.setdefault(team.ranks[0], 0)  # the head knows this rank by its join
        for rank, nonce in nonces.items():
            news = {"failure": failure, "dispute": self.dispute}
            dropped = self.joins.pop(rank, None) is not None
            self._note(rank, "withdraw", nonces=[self.claim.nonce, nonce], dropped=dropped, **news)
        team.abandon(failure, {})

    def subject(self) -> Subject:
        return ["forming", self.team.key, self.team.id]

    def peers(self) -> Sequence[int]:
        return self.team.others() if self.team.ranks else self.hub.others()

    def awaited(self, left: Collection[int]) -> list[int]:
        team = self.team
        if team.id:
            return self._stepper.pause()
        if team.ranks:
            head = team.ranks[0]
            return self._absent() or self._out_of_step() if head == self.hub.rank else [head]
        candidates = (r for r in self.hub.others() if r not in left and r not in self._met)
        return list(islice(candidates, max(0, team.size - 1 - len(self._met))))

    def prompt(self, ranks: Sequence[int]) -> None:
        if self.claim.ranks and not self.team.id:
            for rank in ranks:
                self._greet(rank, None)

    def deserters(self, left: Collection[int]) -> list[int]:
        if self.team.ranks:
            return super().deserters(left)
        return sorted(left) if self.hub.size - len(left) < self.team.size else []

    def missing(self, answers: Mapping[int, Answer]) -> list[int]:
        missing = super().missing(answers)
        enough = len(self.peers()) - len(missing) >= self.team.size - 1
        if not enough:
            return missing
        # Ranks that are all here settle on the members quickly, unless something is wrong.
        stuck = not self.team.id and time.monotonic() > self._since + 2 * _PATIENCE_SECONDS
        return self.awaited(()) if stuck else []

    def advice(self) -> str:
        return f"the group forms once {self.team.size} ranks have used {self.team.name}"

    def give_up(self, failure: Failure, answers: Mapping[int, Answer]) -> None:
        self._heard |= {r: a.detail for r, a in answers.items() if a.state == HERE and a.detail}
        self.withdraw(failure)

    def _absent(self) -> list[int]:
        joined = {rank for rank, join in self.joins.items() if join.roster == self._roster}
        return [rank for rank in self.team.others() if rank not in joined]

    def _out_of_step(self) -> list[int]:
        return [rank for rank in self.team.others() if self.joins[rank].retry != self._retry]

    def _greet(self, rank: int, echo: int | None) -> None:
        self._note(rank, "greet", claim=self.claim, echo=echo)

    def _note(self, rank: int, topic: str, **fields: Any) -> None:
        self.hub.mail.note(rank, topic, key=self.team.key, **fields)

    def _end(self) -> None:
        if not self.done:
            self.done = True
            self._stepper.stop()
            self._on_end(self)
