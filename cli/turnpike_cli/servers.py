"""Reaching Redis and NATS from a command. Unlike a service, a command soon gives up on a server that is down."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from nats.aio.client import Client

from turnpike_cli.running_dev import with_dev_servers
from turnpike_cli.terminal import note
from turnpike_core.agents import AGENTS
from turnpike_core.archive import Waker
from turnpike_core.blobs import Blobs, open_blobs
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ArchiveUnavailable, InvalidRequest, StoreUnavailable, TurnpikeError, UnknownSession
from turnpike_core.store import Store
from turnpike_core.store.effects import Effects
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.values.text import quoted

_REDIS_SECONDS = 0.5


class BrokerUnavailable(TurnpikeError):
    code = "broker_unavailable"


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


@asynccontextmanager
async def open_broker(settings: Settings, seconds: float = 3) -> AsyncIterator[Broker]:
    logging.getLogger("turnpike_core.broker").setLevel(logging.ERROR)  # The broker would log that it is waiting.
    async with Broker.open(with_dev_servers(settings)[0]) as broker:
        try:
            await asyncio.wait_for(broker.reached(), seconds)
        except TimeoutError:
            raise BrokerUnavailable(f"NATS at {broker.address} is unavailable: {broker.why_not_connected}") from None
        yield broker


@asynccontextmanager
async def open_blob_store(settings: Settings) -> AsyncIterator[Blobs]:
    """S3 needs no connection to NATS."""
    settings = with_dev_servers(settings)[0]
    if settings.blob_url:
        yield open_blobs(settings, Client())
    else:
        async with open_broker(settings) as broker:
            yield open_blobs(settings, broker.client)


async def announce(settings: Settings, effects: Effects, otherwise: str) -> None:
    """Tell the services of a stored change. If NATS is down, say so, and what happens `otherwise`."""
    try:
        async with open_broker(settings, seconds=1) as broker:
            await broker.announce(effects)
    except BrokerUnavailable as error:
        note(f"{error}. {otherwise}")


async def _wake(settings: Settings, store: Store, session: SessionKey) -> None:
    try:
        async with open_blob_store(settings) as blobs, Waker.open(store.archives, blobs) as waker:
            await waker.wake(session)
    except BrokerUnavailable as error:
        raise ArchiveUnavailable(f"the session is archived, and cannot be woken while {error}") from None


async def agent_of_session(store: Store, session_id: str, agent: str | None) -> str:
    """The agent that has this session, or had it until it expired."""
    found = []
    for name in [agent] if agent else AGENTS:
        session = await store.sessions.read(session_key(name, session_id))
        if session.record or session.expired_at_ms:
            found.append(name)
    if not found:
        kind = f"{agent} session" if agent else "session"
        raise UnknownSession(f"there is no {kind} {quoted(session_id)}; `turnpike sessions` lists them")
    if len(found) > 1:
        raise InvalidRequest(f"{' and '.join(found)} each have a session {quoted(session_id)}; choose with --agent")
    return found[0]
