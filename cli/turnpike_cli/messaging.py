"""Reaching NATS and the blobs from a command. Unlike a service, a command soon gives up on a server that is down."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nats.aio.client import Client

from turnpike_cli.running_dev import with_dev_servers
from turnpike_cli.terminal import note
from turnpike_core.archive import Waker
from turnpike_core.blobs import Blobs, open_blobs
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ArchiveUnavailable, TurnpikeError
from turnpike_core.store import Store
from turnpike_core.store.effects import Effects
from turnpike_core.store.keys import SessionKey


class BrokerUnavailable(TurnpikeError):
    code = "broker_unavailable"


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


async def wake(settings: Settings, store: Store, session: SessionKey) -> None:
    try:
        async with open_blob_store(settings) as blobs, Waker.open(store.archives, blobs) as waker:
            await waker.wake(session)
    except BrokerUnavailable as error:
        raise ArchiveUnavailable(f"the session is archived, and cannot be woken while {error}") from None
