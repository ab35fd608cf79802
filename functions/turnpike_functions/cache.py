"""The files that a handler keeps between a session's turns, and their eviction."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, NoReturn

from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed, StoreUnavailable, TurnpikeError
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import together, within
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.store import Store
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.values.units import DAY, KiB
from turnpike_functions.agents.driver import Driver
from turnpike_functions.cache_entry import SESSION_KEY, CacheEntry, locked
from turnpike_functions.disk import disk_usage
from turnpike_functions.health import is_full
from turnpike_functions.transcripts import homes
from turnpike_functions.transcripts.staging import remove_abandoned
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces

__all__ = ["Cache", "CacheEntry"]

log = logging.getLogger(__name__)

_IDLE_SECONDS = 60
_DELETION_SECONDS = 120  # A turn waits this long for another handler on the disk to delete its session's old files.
_UNSAVED_SECONDS = DAY  # For this long, the only copy of unsaved work is evicted only when the disk is full.
_LEAST_BYTES = 64 * KiB  # Each session counts as at least this size, which bounds the number of sessions too.


class _IdleSession(NamedTuple):
    session: SessionKey
    used: float
    size: int
    unsaved: bool


class Cache:
    """Deletes a session's local files once it is deleted or rewound, or to make room, least recently used first.

    Only an agent's driver knows its transcripts, and a handler loads no driver of an agent that it does not serve. Of
    such an agent's sessions it deletes the workspaces and the sandboxes' homes, and leaves the rest to a handler that
    serves the agent. Both kinds of home are looked at, since `isolation` may have been switched.
    """

    def __init__(
        self, settings: Settings, store: Store, drivers: Mapping[str, Driver], workspaces: Workspaces, warm: WarmPool
    ) -> None:
        self._store, self._drivers, self._workspaces, self._warm = store, drivers, workspaces, warm
        self._agents = settings.agents
        self._folder = settings.data_dir.expanduser() / "sessions" / settings.prefix
        self._homes, self._is_sandboxed = settings.homes_dir, settings.isolation == "sandbox"
        self._max_bytes, self._min_free = settings.max_cache_bytes, settings.min_free_bytes
        self._disks = [self._folder, settings.workspaces_dir, *(drivers[name].home for name in settings.agents)]
        self._locks = weakref.WeakValueDictionary[SessionKey, asyncio.Lock]()
        self._measured: dict[SessionKey, _IdleSession] = {}
        self._removed: set[SessionKey] = set()
        self._used, self._urgent = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def using(self, session: SessionKey, incarnation: str) -> AsyncIterator[CacheEntry]:
        """Hold a session's entry for a turn, which protects the session's files from eviction."""
        async with self._lock(session):
            entry = await self._current_entry(session, incarnation)
            entry.is_sandboxed = self._is_sandboxed
            try:
                yield entry
            finally:
                self._used.set()
                await entry.close()

    async def _current_entry(self, session: SessionKey, incarnation: str) -> CacheEntry:
        """The session's entry, once the files of any earlier incarnation are deleted."""
        async with locked(self._folder / session, _DELETION_SECONDS) as entry:
            if not entry:
                raise AgentStartFailed(
                    f"another handler on this disk has spent {_DELETION_SECONDS} s deleting the session's old files; "
                    "if it is frozen, end it, and send the turn again"
                )
            if entry.incarnation and entry.incarnation != incarnation:
                with boundary(f"deleting the cached session {session}"):
                    await self._delete(session, entry)
                    entry = CacheEntry(entry.path)
            if entry.incarnation != incarnation or entry.damaged:
                await in_thread(entry.begin, incarnation)
            return entry

    def removed(self, session: SessionKey) -> None:
        if self._is_ours(session):
            self._removed.add(session)
        self.tidy_soon()

    def tidy_soon(self) -> None:
        self._used.set()
        self._urgent.set()

    async def run(self) -> NoReturn:
        while True:
            self._used.clear()
            self._urgent.clear()
            started = time.monotonic()
            try:
                await self.tidy()
            except StoreUnavailable as error:
                log.warning("could not tidy the cache: %s", error)
            pause = max(2, 20 * (time.monotonic() - started))
            if not await self._disk_is_full():
                await within(_IDLE_SECONDS, self._used)
            # The pause lets the turn that used the cache settle, so that its session counts as idle.
            await within(pause, self._urgent)

    async def tidy(self) -> None:
        """Delete the sessions that are gone from the store, then the least recently used until the rest fit."""
        removed, self._removed = self._removed, set()
        await self._end_stale_agents()
        for session in removed:
            await self._try_delete(session, only_if_gone=True)
        idle = await self._idle_sessions()
        since = time.time() - _UNSAVED_SECONDS
        spared = [found for found in idle if found.unsaved and found.used > since]
        counted = [found for found in idle if not (found.unsaved and found.used > since)]
        clones = await self._trim_clones(self._max_bytes // 2)
        excess = sum(found.size for found in counted) + clones - self._max_bytes
        # A session that alone is too large goes first, since deleting all the others would not make it fit.
        excess = await self._evict([found for found in counted if found.size > self._max_bytes], excess)
        fitting = [found for found in counted if found.size <= self._max_bytes]
        excess = await self._evict([found for found in fitting if not found.unsaved], excess)
        if excess > 0 or await self._disk_is_full():
            excess -= clones - await self._trim_clones(0)
        await self._evict([found for found in fitting if found.unsaved], excess)
        await self._evict(spared, 0)

    async def _end_stale_agents(self) -> None:
        """A warm agent may have no entry to show that it is stale, since a handler that shares the disk came first."""
        if warm := self._warm.incarnations():
            states = await self._store.sessions.incarnations([*warm])
            for (session, incarnation), (current, _) in zip(warm.items(), states, strict=True):
                if incarnation != current:
                    await self._warm.discard(session)

    async def _evict(self, sessions: list[_IdleSession], excess: int) -> int:
        """Delete sessions in order while the cache is over its limit or the disk is full. Returns the excess left."""
        for found in sessions:
            if excess <= 0 and not await self._disk_is_full():
                break
            if await self._try_delete(found.session, only_if_gone=False) and found.unsaved:
                log.warning("deleted session %s for lack of room, with work that was not saved", found.session)
            excess -= found.size
        return excess

    async def _idle_sessions(self) -> list[_IdleSession]:
        """The sessions with no live turn or a parked one, least recently used first. Any that are gone are deleted."""
        entries = await in_thread(self._by_last_use)
        self._measured = {entry.session: found for entry in entries if (found := self._measured.get(entry.session))}
        idle = []
        for at in range(0, len(entries), 1000):
            some = entries[at : at + 1000]
            states = await self._store.sessions.incarnations([entry.session for entry in some])
            for entry, (incarnation, live) in zip(some, states, strict=True):
                if not (self._serves(entry.session) or (await self._measure(entry)).size):
                    continue  # Nothing is left of the session that this handler could delete.
                if entry.is_stale(incarnation):
                    await self._try_delete(entry.session, only_if_gone=True)
                elif not live:
                    idle.append(await self._measure(entry))
        return idle

    def _by_last_use(self) -> list[CacheEntry]:
        entries = []
        for path in self._folder.glob("*"):
            with boundary(f"reading the cache entry {str(path)!r}"):
                if not self._is_ours(path.name):  # The entry may belong to a newer release.
                    raise TurnpikeError("it is not a session of an agent that this handler knows, so it is left alone")
                if (entry := CacheEntry.read(path)).used:
                    entries.append(entry)
        return sorted(entries, key=lambda entry: entry.used)

    def _is_ours(self, name: str) -> bool:
        return bool(SESSION_KEY.fullmatch(name)) and agent_of(SessionKey(name)) in self._drivers

    def _serves(self, session: SessionKey) -> bool:
        return agent_of(session) in self._agents

    async def _disk_is_full(self) -> bool:
        with boundary("measuring the free disk"):
            return await in_thread(lambda: any(is_full(folder, self._min_free) for folder in self._disks))
        return False

    async def _trim_clones(self, max_bytes: int) -> int:
        with boundary("trimming the clone cache"):
            return await self._workspaces.trim_clones(max_bytes)
        return 0

    async def _measure(self, entry: CacheEntry) -> _IdleSession:
        """Measure a session's files. The result is reused until the session is used again."""
        session = entry.session
        if session not in self._measured or self._measured[session].used != entry.used:
            size, unsaved, served = 0, False, self._serves(session)
            with boundary(f"measuring the cached session {session}"):
                unsaved = await self._workspaces.holds_unsaved(session)
                size += await self._workspaces.size(session, with_aside=True)
                size += await in_thread(disk_usage, self._homes / session)
                size += await in_thread(self._transcript_size, entry) if served else 0
            size = max(size, _LEAST_BYTES) if served else size
            self._measured[session] = _IdleSession(session, entry.used, size, unsaved)
        return self._measured[session]

    async def _try_delete(self, session: SessionKey, *, only_if_gone: bool) -> bool:
        """Delete a session's files unless they are in use, and return whether they were deleted."""
        if (lock := self._lock(session)).locked():
            return False
        async with lock, locked(self._folder / session, 0) as entry:
            if not (entry and entry.used):
                return False
            # Ask the store again, since a turn may have begun here or on a handler that shares this disk. Even stale
            # files wait for it to end: that handler may have entries of its own, and use the same paths after a rewind.
            ((incarnation, live),) = await self._store.sessions.incarnations([session])
            if not live and (entry.is_stale(incarnation) or not only_if_gone):
                with boundary(f"deleting the cached session {session}"):
                    await self._delete(session, entry)
                    return True
        return False

    async def _delete(self, session: SessionKey, entry: CacheEntry) -> None:
        """Delete a session's files. Its entry goes last, so that a failed deletion is tried again."""
        await self._warm.discard(session)
        await in_thread(homes.delete, self._homes / session)
        if not self._serves(session):
            self._measured.pop(session, None)
            await self._workspaces.delete(session)
            return
        await together(in_thread(self._forget_transcripts, entry), self._workspaces.delete(session))
        await in_thread(remove, entry.path)

    def _lock(self, session: SessionKey) -> asyncio.Lock:
        return self._locks.setdefault(session, asyncio.Lock())

    def _transcript_size(self, entry: CacheEntry) -> int:
        driver = self._drivers[agent_of(entry.session)]
        names = [name for native_id in entry.native_ids for name in driver.transcript_files(native_id)]
        return sum((driver.home / name).stat().st_size for name in names)

    def _forget_transcripts(self, entry: CacheEntry) -> None:
        driver = self._drivers[agent_of(entry.session)]
        remove_abandoned(driver.home, entry.incarnation)
        for native_id in entry.native_ids:
            driver.forget(native_id)
