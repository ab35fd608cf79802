"""A bounded part of a session's turns and their steps: its end, what lies before a place, or what is new.

A live page sends back the `Mark` of its last answer, and takes a new one only with the steps that led to it. So a lost
answer is asked for again, and nothing is missed or shown twice.
"""

from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field
from typing import Self

from turnpike_core.store import Store
from turnpike_core.store.feeds import PAGE_EVENTS, Page
from turnpike_core.store.history import PastTurn, TurnsPage
from turnpike_core.store.keys import SessionKey, agent_of, digest
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import KiB, MiB
from turnpike_web.steps import Step, steps_of

TURNS = 10
_EVENTS_OF_THE_LAST, _EVENTS_OF_ANOTHER = 200, 60
_NEW_EVENTS = 1000
_BEHIND, _BEHIND_BYTES = 200, 256 * KiB
_PAGE_BYTES = 4 * MiB
_END = 2**40


@dataclass(frozen=True)
class Mark:
    """The last turn that a page has, and the first of that turn's events which it lacks."""

    version: str
    """Changes with a rewind, and when the feed begins anew. The page is then drawn again."""
    position: int
    turn: str
    seq: int

    def __str__(self) -> str:
        return ".".join(map(str, astuple(self)))

    @classmethod
    def parse(cls, text: str) -> Self:
        version, position, turn, seq = text.split(".")
        return cls(version, int(position), turn, int(seq))


@dataclass(frozen=True)
class Entry:
    """A step, and its place in the feed."""

    id: str
    seq: int
    at_ms: int | None
    step: Step


@dataclass
class Shown:
    turn: PastTurn
    entries: dict[str, Entry] = field(default_factory=dict)
    from_seq: int = 0
    next_seq: int = 0
    has_earlier: bool = False
    has_later: bool = False
    has_feed: bool = True
    """False for a turn that was inherited, or whose events have expired."""

    @property
    def id(self) -> str:
        return digest(self.turn.turn_id)[:12]


@dataclass(frozen=True)
class Waiting:
    """The first of the turns behind the live one."""

    turns: list[PastTurn] = field(default_factory=list)
    more: int = 0


@dataclass(frozen=True)
class Part:
    turns: list[Shown]
    waiting: Waiting
    mark: Mark | None
    adds: bool = False
    """Whether this continues a page, rather than replace it."""
    has_more: bool = False


class Timeline:
    def __init__(self, store: Store, session: SessionKey, session_id: str) -> None:
        self._store, self._session, self._session_id = store, session, session_id

    async def latest(self, since: Mark | None = None) -> Part:
        # The feed is measured first, so that its end cannot lie beyond the end of a turn that is then listed as live.
        end = await self._read(_END, 1)
        view = await self._store.sessions.read(self._session)
        version = digest(view.incarnation + end.epoch)[:12]
        if since and since.version == version and (part := await self._since(since)):
            return part
        shown = await self._begun(max(0, (await self._page(0, 0)).begun - TURNS), TURNS)
        await self._fill_back(shown, end.length)
        return Part(shown, await self._waiting(shown), _mark(version, shown))

    async def up_to(self, position: int, before: int | None) -> Part:
        """The turns that end with this one, or with `before` only that turn, up to that event."""
        after = max(0, position - (TURNS if before is None else 1))
        length = (await self._read(_END, 1)).length
        shown = await self._begun(after, position - after)
        await self._fill_back(shown, length if before is None else min(before, length))
        return Part(shown, Waiting(), None)

    async def turns(self, after: int, count: int) -> list[PastTurn]:
        turns, last = list[PastTurn](), after + count
        while after < last:
            page = await self._page(after, last - after)
            turns, after, last = turns + page.turns, page.last, min(last, page.total)
        return turns

    async def _since(self, mark: Mark) -> Part | None:
        """None if the turns have moved, as those of a session in format 1 do when one expires."""
        shown = await self._begun(mark.position - 1, TURNS)
        if not shown or shown[0].id != mark.turn:
            return None
        room, has_more = _NEW_EVENTS, len(shown) == TURNS
        for count, each in enumerate(shown, 1):
            start = max(each.turn.first_seq or 0, mark.seq if count == 1 else 0)
            await self._fill(each, start, start + room)
            if (room := room - (each.next_seq - start)) <= 0:
                shown, each.has_later, has_more = shown[:count], True, True
                break
        return Part(shown, await self._waiting(shown), _mark(mark.version, shown), adds=True, has_more=has_more)

    async def _begun(self, after: int, count: int) -> list[Shown]:
        """These turns as far as the live one."""
        shown = []
        for turn in await self.turns(after, count):
            shown.append(Shown(turn))
            if turn.state != "settled":
                break
        return shown

    async def _waiting(self, shown: list[Shown]) -> Waiting:
        if not shown or (last := shown[-1].turn).state == "settled":
            return Waiting()
        page = await self._page(last.position, _BEHIND, _BEHIND_BYTES)
        return Waiting([turn for turn in page.turns if turn.state == "waiting"], max(0, page.total - page.last))

    async def _fill_back(self, shown: list[Shown], before: int) -> None:
        """Give each turn the last of its steps that lie before this event."""
        for each in shown:
            first, count = each.turn.first_seq or 0, _EVENTS_OF_THE_LAST if each is shown[-1] else _EVENTS_OF_ANOTHER
            end = max(first, min(before, each.turn.next_seq or before))
            await self._fill(each, max(first, end - count), end)
            each.has_earlier = each.has_feed and each.from_seq > first

    async def _fill(self, shown: Shown, start: int, end: int) -> None:
        turn, shown.from_seq, shown.next_seq = shown.turn, start, start
        if turn.first_seq is not None and (not turn.closing or turn.closing.record.session_id == self._session_id):
            async for seq, at_ms, frame in self._frames(turn, start, end):
                for index, step in enumerate(steps_of(frame)):
                    entry = Entry(step.id or f"{seq}-{index}", seq, at_ms, step)
                    shown.entries.setdefault(entry.id, entry)
                shown.next_seq = seq + 1
        shown.has_feed = not turn.closing or shown.next_seq > start or start == turn.next_seq

    async def _frames(self, turn: PastTurn, start: int, end: int) -> AsyncIterator[tuple[int, int | None, JsonObject]]:
        """The turn's frames, each after its `seq` and its time, as far as `end` or the turn's last."""
        end = min(end, turn.next_seq or end)
        while start < end:
            page = await self._read(start, min(end - start, PAGE_EVENTS))
            for seq, frame in enumerate(page.events, page.first):
                stamp = page.stamps.get(seq)
                if stamp and stamp.turn_id != turn.turn_id:  # The feed has begun anew, and used these numbers again.
                    return
                yield seq, stamp.at_ms if stamp else None, frame
                if frame.get("type") == "agent_end":
                    return
            start, end = page.next, min(end, page.length)

    async def _page(self, after: int, count: int, max_bytes: int = _PAGE_BYTES) -> TurnsPage:
        agent = agent_of(self._session)
        return await self._store.history.turns(agent, self._session_id, after=after, count=count, max_bytes=max_bytes)

    async def _read(self, start: int, count: int) -> Page:
        return (await self._store.feeds.read(self._session, {"agent": start}, count=count, bare_closings=True)).pages[0]


def _mark(version: str, shown: list[Shown]) -> Mark | None:
    return Mark(version, shown[-1].turn.position, shown[-1].id, shown[-1].next_seq) if shown else None
