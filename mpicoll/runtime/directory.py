"""A scope's groups by key and by id, and the letters that concern them."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import InvalidArgumentError, MismatchError
from ..transport.mail import VOTE
from ..transport.steps import LOCK
from ..transport.wire import ADDRESS
from .census import Census
from .forming import REFUSED, Claim, Dispute, Formation, Join
from .lane import Lane
from .tasks import AWAY, HERE, LEFT, Failure, Subject, Task
from .team import Team
from .terms import name_ranks
from .waiting import Lookout, Vigil, idle_until

Key = int | None

_REFUSAL_SECONDS = 1.0


class Directory:
    def __init__(self, census: Census) -> None:
        self._census, self._hub = census, census.hub
        self.by_key: dict[Key, Team] = {}
        self._by_id: dict[int, Team] = {}
        self._forming: dict[Key, Formation] = {}
        self._joins: dict[Key, dict[int, Join]] = {}
        self._disputes: dict[Key, Dispute] = {}
        # Letters can overtake the welcome that gives their group its id.
        self._early: dict[int, list[Callable[[], None]]] = {}
        self._lookouts: dict[Task, Lookout] = {}
        mail = self._hub.mail
        mail.handlers[VOTE] = self._on_vote
        mail.note_handlers.update(
            greet=self._on_greet,
            taken=self._on_taken,
            join=self._on_join,
            welcome=self._on_welcome,
            withdraw=self._on_withdraw,
            abandon=self._on_abandon,
        )
        census.witnesses.update(forming=self._witness_forming, group=self._witness_group)
        census.unfinished.append(self._unfinished)
        census.on_question = self._look_out

    def find(self, label: str, key: Key, size: int | None, ranks: list[int] | None) -> Team:
        """The group that has `key`. If there is none yet, begin to form it."""
        with LOCK:
            self._hub.admit(label)
            if team := self.by_key.get(key):
                return team
            if size is None:
                raise InvalidArgumentError(
                    f"{label}: this rank has no such group yet; pass group_size or ranks"
                )
            if ranks is None and size in (1, self._hub.size):
                ranks = [self._hub.rank] if size == 1 else list(range(size))
            team = self.by_key[key] = Team(self._census, key, size, self._forget)
            joins = self._joins.setdefault(key, {})
            retry = key in self._disputes
            formation = Formation(team, ranks, joins, retry, self._register, self._end_forming)
            self._forming[key] = team.keyed.formation = formation
            self._hub.jobs[formation] = None
            formation.advance()
            return team

    def join(self, key: Key, size: int | None, ranks: list[int] | None, timeout: float) -> Team:
        """As `find`, but wait until the group is formed, and check it against the arguments."""
        label = "init(world)" if key is None else f"group(group_key={key})"
        with LOCK:
            team = self.find(label, key, size, ranks)
            formation = self._forming.get(key)
            vigil = formation and Vigil(self._census, formation, label, time.monotonic(), timeout)
        if formation and vigil:
            try:
                vigil.wait()
            except BaseException as error:
                with LOCK:
                    formation.interrupt(error)
                raise
        if not team.formed:
            raise team.error(label, None)
        if size not in (None, team.size) or ranks not in (None, list(team.ranks)):
            raise MismatchError(
                f"{label}: rank {self._hub.rank} {Claim(0, size or 0, ranks).spell()}, but the "
                f"group is {name_ranks(team.ranks)}, with group_size={team.size}; close it first, "
                "or use another key"
            )
        return team

    def refuse(self, label: str, key: int) -> None:
        """Give ranks that are forming the group a moment to learn that this one's call failed."""
        with LOCK:
            if key in self.by_key or self._hub.size == 1:
                return
            team = self.find(label, key, REFUSED, None)
        end = time.monotonic() + _REFUSAL_SECONDS
        try:
            idle_until(lambda now: bool(team.failure) or now > end, self._hub.layout.crowded)
        finally:
            with LOCK:
                team.fail(Failure("error", "a call that named the group was refused", []), {})

    def close(self, team: Team) -> None:
        with LOCK:
            if not team.closed and not self._hub.closed:
                self._hub.check_thread("close")
                del self.by_key[team.key]
                team.close()

    def teams(self) -> Collection[Team]:
        return {*self.by_key.values(), *self._by_id.values()}

    def activity(self) -> tuple[int, bool]:
        """The votes cast so far, and whether work is under way that casts none."""
        lanes = [lane for team in self._by_id.values() for lane in team.lanes()]
        starting = any(formation.team.id for formation in self._forming.values())
        running = any(team.keyed.running for team in self._by_id.values())
        busy = starting or running or any(map(Lane.busy, lanes))
        return sum(lane.board.turn for lane in lanes), busy

    def _register(self, team: Team) -> None:
        assert team.id
        self._by_id[team.id] = team
        for deliver in self._early.pop(team.id, ()):
            deliver()

    def _end_forming(self, formation: Formation) -> None:
        team = formation.team
        del self._forming[team.key], self._hub.jobs[formation]
        team.keyed.formation = None
        self._disputes.pop(team.key, None)
        if formation.dispute:
            self._disputes[team.key] = formation.dispute
        if not formation.joins:
            del self._joins[team.key]
        if not self._forming:
            self._early.clear()
        if not team.formed:
            del self.by_key[team.key]
            self._forget(team)

    def _forget(self, team: Team) -> None:
        self._by_id.pop(team.id or 0, None)

    def _on_vote(self, source: int, letter: bytearray) -> None:
        _, id, lane = ADDRESS.unpack_from(letter)
        if team := self._by_id.get(id):
            team.wires[lane].deliver(source, letter)
        elif self._forming:
            self._early.setdefault(id, []).append(partial(self._on_vote, source, letter))

    def _on_abandon(
        self,
        source: int,
        id: int,
        failure: list[Any],
        holders: Mapping[str, Sequence[int]],
        turns: list[int],
    ) -> None:
        if team := self._by_id.get(id):
            team.note_leaver(turns)
            team.fail(Failure(*failure), holders)
        elif self._forming:
            deliver = partial(self._on_abandon, source, id, failure, holders, turns)
            self._early.setdefault(id, []).append(deliver)

    def _on_greet(self, source: int, key: Key, claim: list[Any], echo: int | None) -> None:
        theirs, team, formation = Claim(*claim), self.by_key.get(key), self._forming.get(key)
        if self._is_latecomer(source, key, theirs.nonce, False) or team is None:
            return
        ranks = formation.claim.ranks if formation else team.ranks
        if ranks and source not in ranks:
            self._hub.mail.note(source, "taken", key=key, nonce=theirs.nonce, ranks=ranks)
        elif formation and team.id is None:
            formation.hear(source, theirs, echo)

    def _is_latecomer(self, source: int, key: Key, nonce: int, joins: bool) -> bool:
        """Give a late member the others' error, or its call would pair with their next."""
        dispute = self._disputes.get(key)
        if dispute and nonce in dispute.culprits:
            return True
        if not dispute or source in dispute.told or len(dispute.told) >= dispute.size:
            return False
        dispute.told.append(source)
        news = {"failure": dispute.failure, "dispute": dispute, "dropped": joins}
        self._hub.mail.note(source, "withdraw", key=key, nonces=[0, nonce], **news)
        return True

    def _attempt(self, key: Key, nonce: int) -> Formation | None:
        formation = self._forming.get(key)
        return formation if formation and formation.claim.nonce == nonce else None

    def _on_taken(self, source: int, key: Key, nonce: int, ranks: list[int]) -> None:
        if formation := self._attempt(key, nonce):
            formation.turned_away(source, ranks)

    def _on_join(self, source: int, key: Key, join: list[Any]) -> None:
        if not self._is_latecomer(source, key, join[0], True):
            self._joins.setdefault(key, {})[source] = Join(*join)

    def _on_welcome(
        self, source: int, key: Key, nonce: int, id: int, address: list[int] | None
    ) -> None:
        if formation := self._attempt(key, nonce):
            formation.welcome(id, address)

    def _on_withdraw(
        self,
        source: int,
        key: Key,
        nonces: list[int],
        failure: list[Any],
        dispute: list[Any] | None,
        dropped: bool,
    ) -> None:
        theirs = Dispute(Failure(*failure), *dispute[1:]) if dispute else None
        formation, ours = self._forming.get(key), self._disputes.get(key)
        # A dispute reaches a rank by several ways, and must not fail its next attempt as well.
        echo = ours and theirs and not set(ours.culprits).isdisjoint(theirs.culprits)
        meant = formation and not echo and formation.is_meant(source, *nonces)
        joins = self._joins.get(key, {})
        if joins.get(source, (None,))[0] == nonces[0]:
            del joins[source]
        if formation and meant:
            formation.withdraw(Failure(*failure), theirs)
        elif ours and theirs:
            ours.told.extend(set(theirs.told) - set(ours.told))
            if dropped and (retry := self._attempt(key, nonces[1])):
                retry.join()
        if key not in self._forming and not self._joins.get(key):
            self._joins.pop(key, None)

    def _witness_forming(self, key: Key, id: int | None) -> tuple[str, Any]:
        if formation := self._forming.get(key):
            return HERE, formation.claim.nonce
        if id in self._by_id:
            return HERE, None
        return LEFT if self._hub.closed or id else AWAY, None

    def _witness_group(self, id: int, key: int | None) -> tuple[str, Any]:
        return self._by_id[id].witness(key) if id in self._by_id else (LEFT, None)

    def _look_out(self, subject: Subject) -> None:
        """A waiting rank asks only those it hears from directly, so pass its question on."""
        task: Task | None = None
        if subject[0] == "forming":
            task = self._forming.get(subject[1])
        elif subject[0] == "group" and (team := self._by_id.get(subject[1])):
            tickets = (ticket for ticket in team.keyed.tickets() if ticket.key == subject[2])
            task = next((ticket.obstacle() for ticket in tickets), None)
        self._lookouts = {old: lookout for old, lookout in self._lookouts.items() if not old.done}
        if task:
            if task not in self._lookouts:
                self._lookouts[task] = Lookout(self._census, task)
            self._lookouts[task].check(time.monotonic())

    def _unfinished(self) -> Iterator[str]:
        return (ticket.label() for team in self.teams() for ticket in team.keyed.tickets())
