"""Events as items of the engine's streams."""

from collections.abc import Callable

from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.events import event_id
from turnpike_core.engine import Link, Neighbour
from turnpike_core.store.effects import FeedName
from turnpike_core.store.feeds import Page, Source
from turnpike_core.store.keys import SessionKey


class StreamSink:
    name = "streams"

    def __init__(self, link: Link, config: Callable[[], AgentConfig], *, on: bool) -> None:
        self._streams = Neighbour(link, "stream")
        self._config, self._on = config, on

    def wants(self, session: SessionKey, feed: FeedName, may_be_child: bool = True) -> bool:
        """While streams are off the cursors still move, so that switching them on sends nothing from the past."""
        return self._on and self._streams.expected

    async def deliver(self, source: Source, page: Page) -> None:
        config = self._config()
        name = config.raw_events_stream if page.feed == "raw" else config.events_stream
        # Events go one at a time, since the engine runs each call as a task, and calls can overtake each other.
        for seq, event in enumerate(page.events, page.first):
            item_id = event_id(source.session_id, page.epoch, seq)
            item = {"stream_name": name, "group_id": source.session_id, "item_id": item_id, "data": event}
            await self._streams.tell("set", item, trace=source.trace, cut="data")
