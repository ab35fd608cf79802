"""Agents that are kept paused for their session's next turn."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NoReturn

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Background
from turnpike_core.store.keys import SessionKey
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.spares import Spares
from turnpike_functions.transcripts.mirror import Mirror


@dataclass(frozen=True)
class Conversation:
    """An agent's process, the mirror of the transcript that it writes, and the life of the session that it serves."""

    agent: RunningAgent
    mirror: Mirror
    incarnation: str
    directories: tuple[object, ...] = ()
    """What identifies the directories that its sandbox has mounted."""


@dataclass(frozen=True)
class _Parked:
    conversation: Conversation
    last_lease: str
    since: float = field(default_factory=time.monotonic)


class WarmPool:
    def __init__(self, settings: Settings) -> None:
        self.capacity = settings.warm_processes
        self.spares = Spares(settings)
        """Those that have no session yet. They are not counted among the warm ones."""
        self._seconds = settings.warm_seconds
        self._parked: dict[SessionKey, _Parked] = {}  # The oldest comes first.
        self._ending = Background()
        self._endings: dict[SessionKey, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._parked)

    def holds(self, session: SessionKey) -> bool:
        return session in self._parked

    def incarnations(self) -> dict[SessionKey, str]:
        return {session: parked.conversation.incarnation for session, parked in self._parked.items()}

    def park(self, session: SessionKey, last_lease: str, conversation: Conversation) -> None:
        """`last_lease` is the session's, for as long as no other process has been prompted for it."""
        self._parked[session] = _Parked(conversation, last_lease)
        while len(self._parked) > self.capacity:
            self._end(next(iter(self._parked)))

    async def take(self, session: SessionKey, incarnation: str, last_lease: str | None) -> Conversation | None:
        """The session's warm agent, if it is up to date. An agent that is behind has been ended on return."""
        parked = self._parked.get(session)
        if parked and (parked.conversation.incarnation, parked.last_lease) == (incarnation, last_lease):
            return self._parked.pop(session).conversation
        await self.discard(session)
        return None

    async def discard(self, session: SessionKey) -> None:
        """Waits for this session's process alone: another's may have many files to delete."""
        if session in self._parked:
            self._end(session)
        if ending := self._endings.get(session):
            await asyncio.wait([ending])

    async def close(self) -> None:
        self.capacity = 0
        for session in list(self._parked):
            self._end(session)
        await self.spares.close()
        await self._ending.finished()

    async def run(self) -> NoReturn:
        """End each process when it has been kept for `warm_seconds`."""
        while True:
            session, oldest = next(iter(self._parked.items()), (None, None))
            left = oldest.since + self._seconds - time.monotonic() if oldest else self._seconds
            if session and left <= 0:
                self._end(session)
            else:
                await asyncio.sleep(left)

    def _end(self, session: SessionKey) -> None:
        ending = self._ending.start("ending a warm agent", self._parked.pop(session).conversation.agent.end())
        self._endings[session] = ending
        ending.add_done_callback(lambda _: self._endings.pop(session, None))
