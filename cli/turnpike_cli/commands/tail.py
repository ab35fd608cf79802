"""`turnpike tail`. It reads Redis, so events come whole whatever the bus can carry."""

import asyncio
from collections.abc import AsyncIterator

import click

from turnpike_cli import completing, frames
from turnpike_cli.options import SERVERS, agent_option, json_option, with_settings
from turnpike_cli.servers import agent_of_session, open_store, outlast_failover
from turnpike_cli.story import Story
from turnpike_cli.terminal import err, note, print_json
from turnpike_core.config.config_file import Configuration
from turnpike_core.errors import UnknownCursor, UnknownSession
from turnpike_core.store import Store
from turnpike_core.store.effects import FeedName
from turnpike_core.store.feeds import Page
from turnpike_core.store.keys import session_key
from turnpike_core.store.missing import expired
from turnpike_core.values.text import quoted

_POLL_SECONDS = 0.1


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing events as they come, until Ctrl-C.")
@click.option("-n", "--last", type=click.IntRange(0, 2**40), metavar="N", help="Begin with the last N events.")
@click.option("--from-seq", type=click.IntRange(0, 2**40), metavar="SEQ", help="Begin with this event.")
@click.option("--raw", is_flag=True, help="The agent's own lines, in place of AgentEvent frames.")
@agent_option
@json_option
def tail(
    configuration: Configuration,
    session: str,
    follow: bool,
    last: int | None,
    from_seq: int | None,
    raw: bool,
    agent: str | None,
    as_json: bool,
) -> None:
    """Print a session's prompts and events with their times: all that are stored, unless told where to begin.

    With --json each line is one whole event, in the envelope that a bound function receives.
    """
    if last is not None and from_seq is not None:
        raise click.UsageError("give --last or --from-seq, not both")
    feed: FeedName = "raw" if raw else "agent"

    async def read() -> None:
        async with open_store(configuration.settings) as store:
            owner = await agent_of_session(store, session, agent)
            length = (await _read(store, owner, session, feed, 2**40)).length
            start = from_seq or 0 if last is None else max(0, length - last)
            if start > length:
                raise UnknownCursor(f"--from-seq {start} is past the end of the {feed} feed, which is {length}")
            story = None if as_json or raw else Story(store, owner, session)
            pages = _pages(store, owner, session, feed, start, follow=follow, with_live=story is not None)
            async for page, live_turn_id in pages:
                if story:
                    await story.show(page, live_turn_id)
                else:
                    _print_whole(page, owner, session, in_envelopes=as_json)

    asyncio.run(read())


async def _pages(
    store: Store, agent: str, session_id: str, feed: FeedName, start: int, *, follow: bool, with_live: bool
) -> AsyncIterator[tuple[Page, str | None]]:
    """With `with_live`, each page comes with the turn that was live just before it was read."""
    epoch = ""
    while True:
        live = (await store.sessions.read(session_key(agent, session_id))).live if with_live else None
        page = await _read(store, agent, session_id, feed, start)
        if (epoch and page.epoch != epoch) or page.length < start:
            note("The feed has expired or was rolled back; reading it again from its start.")
            epoch, start = "", 0
            continue
        yield page, live.turn_id if live else None
        epoch, start = page.epoch, page.next
        if start >= page.length:
            if not follow:
                return
            outlast_failover(store)
            await asyncio.sleep(_POLL_SECONDS)


async def _read(store: Store, agent: str, session_id: str, feed: FeedName, start: int) -> Page:
    reading = await store.feeds.read(session_key(agent, session_id), {feed: start})
    if reading.expired_at_ms and reading.source is None:
        raise expired(session_id, reading.expired_at_ms)
    if reading.source is None:
        raise UnknownSession(f"session {quoted(session_id)} has been deleted")
    return reading.pages[0]


def _print_whole(page: Page, agent: str, session_id: str, *, in_envelopes: bool) -> None:
    for seq, event in enumerate(page.events, page.first):
        print_json(page.envelope(agent, session_id, seq) if in_envelopes else event)
        if seq in page.closings:  # The closing frames do not carry the turn's warnings.
            frames.show_warnings(page.closings[seq].outcome.model_dump(), to=err)
