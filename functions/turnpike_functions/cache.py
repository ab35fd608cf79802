"""What a handler keeps on disk between a session's turns, and when that goes: deleted, expired, or least used."""

import asyncio
import logging
import os
import time
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnpike_core.errors import StoreUnavailable, TurnFailed
from turnpike_core.settings import KiB, Settings
from turnpike_core.store import Store
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.tasks import within
from turnpike_functions.agents.base import Agent
from turnpike_functions.health import is_full
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces

log = logging.getLogger(__name__)

_IDLE_SECONDS = 60
_LEAST_BYTES = 64 * KiB  # what a session is taken to weigh at least, so that their number is bounded too


@dataclass
class Entry:
    """A file that says whose files these are: the session's life, then each of its conversations, one a line.

    It is written before they are, so that we delete all that is ours in the agent's home, and nothing else.
    """

    path: Path
    life: str = ""
    native_ids: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Entry":
        with suppress(FileNotFoundError):
            life, *native_ids = path.read_text().split("\n")
            return cls(path, life, tuple(native_ids))
        return cls(path)

    def note(self, native_id: str | None) -> None:
        if native_id and native_id not in self.native_ids:
            with self.path.open("a") as file:
                file.write(f"\n{native_id}")
            self.native_ids += (native_id,)


class Cache:
    def __init__(
        self, settings: Settings, store: Store, agents: Mapping[str, Agent], workspaces: Workspaces, warm: WarmPool
    ) -> None:
        self._store, self._agents, self._workspaces, self._warm = store, agents, workspaces, warm
        self._folder = settings.data_dir.expanduser() / "sessions" / settings.prefix
        self._max_bytes, self._min_free = settings.max_cache_bytes, settings.min_free_bytes
        self._disks = [self._folder, settings.workspaces_dir, *(agents[name].home for name in settings.agents)]
        self._locks = weakref.WeakValueDictionary[SessionKey, asyncio.Lock]()
        self._sizes: dict[SessionKey, tuple[float, int]] = {}  # with the time of use that each was measured after
        self._removed: set[SessionKey] = set()
        self._used, self._urgent = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def using(self, session: SessionKey, life: str) -> AsyncIterator[Entry]:
        async with self._lock(session):
            entry = Entry.read(self._folder / session)
            if entry.life != life:
                if entry.life:
                    await self._forget(session)
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                entry = Entry(entry.path, life)
                entry.path.write_text(life)
            try:
                yield entry
            finally:
                with suppress(OSError):
                    os.utime(entry.path)
                self._used.set()

    def removed(self, session: SessionKey) -> None:
        self._removed.add(session)
        self.tidy_soon()

    def tidy_soon(self) -> None:
        self._used.set()
        self._urgent.set()

    async def keep(self) -> Any:
        while True:
            self._used.clear()
            self._urgent.clear()
            started = time.monotonic()
            try:
                await self._tidy()
            except (StoreUnavailable, TurnFailed, OSError) as error:
                log.warning("could not tidy the cache: %s", error)
            pause = max(2, 20 * (time.monotonic() - started))
            if not self._disk_is_full():
                await within(_IDLE_SECONDS, self._used)
            await within(pause, self._urgent)  # after the use, so that its turn has settled and is counted

    async def _tidy(self) -> None:
        removed, self._removed = self._removed, set()
        for session in removed:
            await self._drop(session, only_if_gone=True)
        entries = await asyncio.to_thread(self._by_last_use)
        self._sizes = {session: self._sizes[session] for session, _, _ in entries if session in self._sizes}
        idle = []
        for at in range(0, len(entries), 1000):
            some = entries[at : at + 1000]
            states = await self._store.sessions.lives([session for session, _, _ in some])
            for (session, entry, used), (life, live) in zip(some, states, strict=True):
                if life != entry.life:
                    await self._drop(session, only_if_gone=True)
                elif not live:
                    idle.append((session, await self._size(session, entry, used)))
        total = sum(size for _, size in idle) + await self._workspaces.trim_clones(self._max_bytes // 2)
        for session, size in idle:
            if total <= self._max_bytes and not self._disk_is_full():
                break
            await self._drop(session, only_if_gone=False)
            total -= size
        if self._disk_is_full():
            await self._workspaces.trim_clones(0)

    def _disk_is_full(self) -> bool:
        return any(is_full(folder, self._min_free) for folder in self._disks)

    def _by_last_use(self) -> list[tuple[SessionKey, Entry, float]]:
        entries = []
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                entries.append((SessionKey(path.name), Entry.read(path), path.stat().st_mtime))
        return sorted(entries, key=lambda entry: entry[2])

    async def _size(self, session: SessionKey, entry: Entry, used: float) -> int:
        if self._sizes.get(session, (None,))[0] != used:
            size = await self._workspaces.size(session) + await asyncio.to_thread(self._transcript_size, session, entry)
            self._sizes[session] = used, max(size, _LEAST_BYTES)
        return self._sizes[session][1]

    def _transcript_size(self, session: SessionKey, entry: Entry) -> int:
        agent = self._agents[agent_of(session)]
        names = [name for native_id in entry.native_ids for name in agent.transcript_files(native_id)]
        return sum((agent.home / name).stat().st_size for name in names)

    async def _drop(self, session: SessionKey, *, only_if_gone: bool) -> None:
        if (lock := self._lock(session)).locked() or not (self._folder / session).exists():
            return
        async with lock:
            # Asked again: a turn may have begun since, here or on a handler that shares this disk.
            ((life, live),) = await self._store.sessions.lives([session])
            if life != Entry.read(self._folder / session).life or not (live or only_if_gone):
                await self._forget(session)

    async def _forget(self, session: SessionKey) -> None:
        await self._warm.discard(session)
        entry = Entry.read(self._folder / session)
        for native_id in entry.native_ids:
            await asyncio.to_thread(self._agents[agent_of(session)].forget, native_id)
        await self._workspaces.forget(session)
        entry.path.unlink(missing_ok=True)

    def _lock(self, session: SessionKey) -> asyncio.Lock:
        return self._locks.setdefault(session, asyncio.Lock())
