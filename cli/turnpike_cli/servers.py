"""Reaching Redis from a command. Unlike a service, a command soon gives up on a server that is down."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from turnpike_cli.running_dev import with_dev_servers
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import InputsQuery
from turnpike_core.contract.replies import ListedInput
from turnpike_core.errors import InvalidRequest, StoreUnavailable, UnknownSession
from turnpike_core.queries.inputs import list_inputs
from turnpike_core.store import Store
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.values.text import joined, quoted

_REDIS_SECONDS = 0.5
_FAILOVER_SECONDS = 10


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """The Redis of the settings, or else of a running `turnpike dev`."""
    async with Store.open(with_dev_servers(settings)[0]) as store:
        store.database.patience = _REDIS_SECONDS
        store.database.wake = partial(_wake, settings, store)
        try:
            yield store
        except StoreUnavailable as error:
            advice = "check TURNPIKE_REDIS_URL, or start `turnpike dev`"
            raise StoreUnavailable(f"{str(error).rstrip('.')}; {advice}") from None


def outlast_failover(store: Store) -> None:
    """From now on wait longer for Redis, as a command should that has reached it and goes on watching."""
    store.database.patience = _FAILOVER_SECONDS


async def _wake(settings: Settings, store: Store, session: SessionKey) -> None:
    from turnpike_cli.messaging import wake  # Only an archived session makes a command that reads need NATS's client.

    await wake(settings, store, session)


async def agent_of_session(store: Store, session_id: str, agent: str | None) -> str:
    """The agent that has this session, or had it until it expired."""
    found = []
    for name in [agent] if agent else AGENTS:
        session = await store.sessions.read(session_key(name, session_id))
        if session.record or session.expired_at_ms:
            found.append(name)
    if not found:
        raise unknown_session(session_id, agent)
    return only_agent(found, f"a session {quoted(session_id)}")


def unknown_session(session_id: str, agent: str | None) -> UnknownSession:
    kind = f"{agent} session" if agent else "session"
    return UnknownSession(f"there is no {kind} {quoted(session_id)}; `turnpike sessions` lists them")


def only_agent(found: list[str], thing: str) -> str:
    if len(found) > 1:
        raise InvalidRequest(f"{joined(found)} each have {thing}; choose with --agent")
    return found[0]


async def open_inputs(store: Store, agent: str, session_id: str | None = None) -> AsyncIterator[ListedInput]:
    cursor: str | None = "0"
    while cursor:
        query = InputsQuery.parse({"session_id": session_id, "cursor": cursor})
        page = await list_inputs(store, agent, query, sys.maxsize)
        for found in page["inputs"]:
            yield found
        cursor = page["next_cursor"]
