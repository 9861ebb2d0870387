"""A scope's named channels as a whole, and what is reported of them when it closes."""

from collections.abc import Iterator
from itertools import chain

from ..transport.parcels import Parcels
from .census import Census
from .endpoints import Endpoint
from .inbox import Inbox
from .outbox import Outbox
from .tasks import Failure
from .terms import abridge
from .waiting import LOG


class Channels:
    def __init__(self, census: Census) -> None:
        hub, self.census = census.hub, census
        self._parcels = Parcels(hub.mail, hub.layout.neighbours(hub.rank))
        self.inbox, self.outbox = Inbox(census, self._parcels), Outbox(census, self._parcels)
        census.unfinished.append(self._unfinished)

    def close(self) -> None:
        """Report what was sent to this rank and will never be taken."""
        # Calls are checked again once they are forgotten, and then refused.
        self.outbox.envelopes.clear()
        self.inbox.addresses.clear()
        self._parcels.trim()
        for name, senders in self.inbox.unclaimed():
            LOG.warning(
                "rank %d closed its scope with unreceived messages on channel %r, from rank %s",
                *(self.census.hub.rank, name, abridge(list(map(str, senders)))),
            )

    def end(self, failure: Failure) -> None:
        """All ranks have closed. Report what this rank sent and nobody took."""
        if names := [repr(send.name) for send in self.outbox.undelivered()]:
            LOG.warning(
                "rank %d sent %d message(s) that were never received, on channel(s) %s",
                *(self.census.hub.rank, len(names), abridge(list(dict.fromkeys(names)))),
            )
        for endpoint in self._endpoints():
            endpoint.end(None, failure.error(endpoint.label()))
        self.outbox.sends.clear()
        self.inbox.clear()
        self._parcels.trim()

    def _endpoints(self) -> Iterator[Endpoint]:
        return chain(self.outbox.sends.values(), self.inbox.receives())

    def _unfinished(self) -> Iterator[str]:
        return (end.label() for end in self._endpoints() if isinstance(end.name, str))
