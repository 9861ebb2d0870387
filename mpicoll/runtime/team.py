"""One rank's state of one group, from the first call that names it until it is released."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from mpi4py import MPI

from ..transport.interfaces import Board
from ..transport.wire import WireBoard
from .census import Census
from .keyed import Keyed
from .lane import Lane
from .membership import Membership
from .ordered import Ordered
from .tasks import AWAY, HERE, LEFT


class Team(Membership):
    """Blocking methods and keyed ops have a lane each, so that neither holds up the other."""

    def __init__(
        self, census: Census, key: int | None, size: int, on_release: Callable[["Team"], None]
    ) -> None:
        super().__init__(census, key, size)
        self.comm = MPI.Intracomm()
        self.wires: list[WireBoard] = []
        self.formed = False
        self.ordered = Ordered(self)
        self.keyed = Keyed(self, self._release_if_idle)
        self._on_release = on_release
        self.on_failure.append(self._release_if_idle)

    def start(self, boards: list[Board], comm: MPI.Intracomm) -> None:
        self.ordered.lane, self.comm, self.formed = Lane(self.hub, boards[0]), comm, True
        if not self.keyed.lane:
            self.start_keyed(boards[1])
        self._release_if_idle()

    def start_keyed(self, board: Board) -> None:
        self.keyed.start(Lane(self.hub, board))

    def lanes(self) -> list[Lane]:
        return [lane for lane in (self.ordered.lane, self.keyed.lane) if lane]

    def turns(self) -> list[int]:
        return [lane.board.turn if lane else 0 for lane in (self.ordered.lane, self.keyed.lane)]

    def note_leaver(self, turns: list[int]) -> None:
        for lane, turn in zip((self.ordered.lane, self.keyed.lane), turns, strict=True):
            if lane:
                lane.note_leaver(turn)

    def witness(self, key: int | None) -> tuple[str, Any]:
        """Whether this rank is in the op with `key`, and the keys of its first few ops."""
        keys: list[int | None] = [ticket.key for ticket in self.keyed.tickets()]
        if not self.ordered.idle:
            keys.insert(0, None)
        state = HERE if key in keys else LEFT if self.closed else AWAY
        return state, list(islice(keys, 8))

    def close(self) -> None:
        """Take no more calls. Keyed ops that were started go on, for the peers' sake."""
        self.closed = True
        self.ordered.cache.clear()
        self.keyed.close()
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        working = not self.formed or not self.ordered.idle or any(self.keyed.tickets())
        if self.closed and (self.failure or not working):
            for lane in self.lanes():
                lane.close()
            self.ordered.lane = None
            self.keyed.release()
            self.wires.clear()
            self.comm.free()
            self._on_release(self)
