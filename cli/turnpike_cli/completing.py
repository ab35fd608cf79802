"""What the shell offers for an argument, from Redis. Completion is never slow and never complains: it offers less."""

import asyncio
import logging
import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import click

from turnpike_cli.options import SERVERS, load_configuration
from turnpike_cli.servers import agent_of_session, open_inputs, open_store
from turnpike_core.agents import AGENTS
from turnpike_core.errors import TurnpikeError
from turnpike_core.store import Store
from turnpike_core.store.catalog import Filter

_SECONDS = 1
_MOST = 200
# Click's scripts expand what they are given, and bash inserts it unquoted. So only plain words are offered.
_PLAIN = re.compile(r"\w[\w.:/@+-]{0,199}")

Given = dict[str, Any]
"""The command's parameters so far."""
Source = Callable[[Store, Given, str], AsyncIterator[str]]
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _completer(source: Source) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
        given, offered = dict(context.params), dict[str, None]()
        if context.args:  # Click assigns no argument while the last flag lacks its value.
            given["session"] = context.args[0]

        async def gather() -> None:
            flags = {name: given[name] for name in (*SERVERS, "data_dir") if given.get(name)}
            settings = load_configuration(given.get("config"), flags, client=True).settings
            async with open_store(settings) as store, asyncio.timeout(_SECONDS):
                store.database.patience = 0
                async for word in source(store, given, begun):
                    if word.startswith(begun) and _PLAIN.fullmatch(word):
                        offered[word] = None
                    if len(offered) == _MOST:
                        return

        logging.disable()
        with suppress(TurnpikeError, TimeoutError):
            asyncio.run(gather())
        logging.disable(logging.NOTSET)
        return list(offered)

    return complete


@_completer
async def sessions(store: Store, given: Given, begun: str) -> AsyncIterator[str]:
    """The most recently used first."""
    wanted, after = Filter(text=begun, agent=given.get("agent")), None
    while True:
        found = await store.catalog.find(wanted, after, _MOST, seconds=0)
        for row in found.rows:
            yield row.record.session_id
        if (after := found.next) is None:
            return


@_completer
async def turns(store: Store, given: Given, begun: str) -> AsyncIterator[str]:
    """The last turns of the session that is named already."""
    if (session_id := given.get("session")) is not None:
        agent = await agent_of_session(store, session_id, given.get("agent"))
        total = (await store.history.turns(agent, session_id, after=0, count=1, max_bytes=0)).total
        last = await store.history.turns(
            agent, session_id, after=max(0, total - _MOST), count=_MOST, max_bytes=sys.maxsize
        )
        for turn in reversed(last.turns):
            yield turn.turn_id


@_completer
async def pools(store: Store, given: Given, begun: str) -> AsyncIterator[str]:
    for name in ("default", *(pool.name for pool in (await store.fleet.overview()).pools)):
        yield name


@_completer
async def handlers(store: Store, given: Given, begun: str) -> AsyncIterator[str]:
    """Each by its name, or by its id if the name would not do."""
    present = (await store.fleet.overview()).handlers
    names = [handler.name for handler in present]
    for handler in present:
        yield handler.name if names.count(handler.name) == 1 and _PLAIN.fullmatch(handler.name) else handler.id


@_completer
async def inputs(store: Store, given: Given, begun: str) -> AsyncIterator[str]:
    for agent in AGENTS:
        async for found in open_inputs(store, agent):
            yield found["input_id"]


session_argument = click.argument("session", shell_complete=sessions)
