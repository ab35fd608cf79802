"""A session's agent feed as people read it: each turn's prompt, and each event with its time."""

from datetime import date, datetime

from turnpike_cli import frames
from turnpike_cli.terminal import line, out
from turnpike_core.store import Store
from turnpike_core.store.feeds import Page
from turnpike_core.store.history import PastTurn
from turnpike_core.values.amounts import dollars
from turnpike_core.values.units import MiB

_TURNS_AT_ONCE, _BYTES_AT_ONCE = 100, 4 * MiB
_NO_TIME = " " * len("00:00:00 ")


class Story:
    """Prompts are not in the feed, so each is read from the session's history when its turn comes up."""

    def __init__(self, store: Store, agent: str, session_id: str) -> None:
        self._history, self._agent, self._session_id = store.history, agent, session_id
        self._turns: dict[str, PastTurn] = {}
        self._position = 0
        """The place in the history after which `_turns` were read."""
        self._turn_id: str | None = None
        self._day: date | None = None
        self._messages = frames.SeenMessages()

    async def show(self, page: Page, live_turn_id: str | None) -> None:
        """`live_turn_id` was read before the page. Its prompt is shown without waiting for its first event."""
        has_come_up = live_turn_id == self._turn_id
        for seq, event in enumerate(page.events, page.first):
            if stamp := page.stamps.get(seq):
                await self._begin(stamp.turn_id)
                has_come_up |= stamp.turn_id == live_turn_id
            if closing := page.closings.get(seq):
                outcome, margin = closing.outcome, self._margin(closing.at_ms)
                facts = [dollars(outcome.cost_usd)] if outcome.cost_usd else []
                frames.show_end(outcome.extra | outcome.model_dump(), facts, to=out, margin=margin)
                out.print()
            elif self._messages.is_news(event):
                frames.show(event, words=out, work=out, margin=self._margin(stamp.at_ms) if stamp else _NO_TIME)
        if live_turn_id and not has_come_up and page.next >= page.length:
            await self._begin(live_turn_id)

    async def _begin(self, turn_id: str) -> None:
        if turn_id == self._turn_id:
            return
        self._turn_id = turn_id
        if (turn := await self._find(turn_id)) is None:
            return
        self._day = _local(turn.admitted_at_ms).date()
        heading = f"{self._day} · turn {turn_id}{' · undone by a rewind' if turn.rewound else ''}"
        out.print(line(heading, "dim"), soft_wrap=True)
        frames.show_prompt(turn.prompt or "", to=out, margin=self._margin(turn.admitted_at_ms))

    async def _find(self, turn_id: str) -> PastTurn | None:
        """Turns come up in the history's order, so the search goes on from the last find, and then from the start."""
        for after in dict.fromkeys((self._position, 0)):
            more = True
            while more and turn_id not in self._turns:
                page = await self._history.turns(
                    self._agent, self._session_id, after=after, count=_TURNS_AT_ONCE, max_bytes=_BYTES_AT_ONCE
                )
                self._turns, self._position = {turn.turn_id: turn for turn in page.turns}, after
                after, more = page.last, page.last < page.total
        return self._turns.get(turn_id)

    def _margin(self, at_ms: int) -> str:
        """The time of day, after a line with the date if that has changed."""
        moment = _local(at_ms)
        if moment.date() != self._day:
            self._day = moment.date()
            out.print(line(self._day, "dim"))
        return f"{moment:%H:%M:%S} "


def _local(at_ms: int) -> datetime:
    return datetime.fromtimestamp(at_ms // 1000)
