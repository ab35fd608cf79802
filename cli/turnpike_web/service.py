"""The page's process: it listens, keeps its connections, and leaves at the first signal."""

import asyncio
import logging
import secrets
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

import uvicorn

from turnpike_core.archive import Waker
from turnpike_core.blobs import open_blobs
from turnpike_core.broker import Broker
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError, StoreFull, StoreUnavailable
from turnpike_core.net import web
from turnpike_core.runtime.tasks import Shutdown, forever, restarting, supervise
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.store import Store
from turnpike_core.telemetry import logs
from turnpike_relay.pack_sweeper import sweep_packs
from turnpike_relay.terms import ask_for_context
from turnpike_web.app import application
from turnpike_web.link import link
from turnpike_web.site import Site

log = logging.getLogger(__name__)

_REDIS_SECONDS = 2  # A person is waiting, and the page asks again by itself.
_WAKING_SECONDS = 20
_UPKEEP_SECONDS = 10
_LEAVING_SECONDS = 5


async def serve(configuration: Configuration, shutdown: Shutdown) -> None:
    settings = configuration.settings
    logs.name_process("web", settings.process_name)
    token = settings.web_token.get_secret_value() if settings.web_token else secrets.token_urlsafe(24)
    with _listener(settings) as listener:
        async with Store.open(settings) as store, Broker.open(settings) as broker:
            blobs = open_blobs(settings, broker.client)
            packs = PackCache(blobs, settings.max_relay_cache_bytes)
            async with (
                Waker.open(store.archives, blobs, patience=_WAKING_SECONDS) as waker,
                packs,
                web.serving(settings, {"/readyz": lambda _: _readiness(store, broker), "/metrics": _metrics}),
            ):
                store.database.wake, store.database.patience = waker.wake, _REDIS_SECONDS
                server = _Server(Site(settings, store, broker, blobs, packs), token)
                _welcome(settings, token)
                await supervise(
                    page=server.serve([listener]),
                    leaving=_leave(server, shutdown),
                    nats=_stay_connected(broker),
                    upkeep=restarting(lambda: _keep_store(store)),
                    packs=restarting(lambda: sweep_packs(packs.layers, store)),
                )


class _Server(uvicorn.Server):
    def __init__(self, site: Site, token: str) -> None:
        config = uvicorn.Config(
            application(site, token),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # An address may hold the token, or a search for a prompt.
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LEAVING_SECONDS,
        )
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # `Shutdown` has the signals.


def _listener(settings: Settings) -> socket.socket:
    host, port = settings.web_host, settings.web_port
    try:
        if host == "*" and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(("" if host == "*" else host, port), family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None


def _welcome(settings: Settings, token: str) -> None:
    """A token that the operator chose stays out of the logs."""
    log.info("serving the page on %s:%d", settings.web_host, settings.web_port)
    if not settings.web_token:
        print(f"Open {link(settings.web_host, settings.web_port, token)}", flush=True)


async def _leave(server: _Server, shutdown: Shutdown) -> NoReturn:
    await shutdown.asked.wait()
    server.should_exit = True
    await forever()


async def _stay_connected(broker: Broker) -> NoReturn:
    """The page does not wait for NATS, without which only files are missing and news is late."""
    await broker.reached()
    await broker.failure()


async def _keep_store(store: Store) -> NoReturn:
    """Keep in Redis what only the page needs."""
    is_checked = False
    while True:
        with suppress(StoreUnavailable, StoreFull):
            if not (is_checked and await store.catalog.is_complete()):
                await store.catalog.complete()
                is_checked = True
            await ask_for_context(store)
        await asyncio.sleep(_UPKEEP_SECONDS)


async def _readiness(store: Store, broker: Broker) -> web.Response:
    """A page that says what is down is of more use than none, so nothing makes this process unready."""
    try:
        redis = await store.condition.look()
    except StoreUnavailable as error:
        redis = str(error)
    return web.readiness_response([], filter(None, [redis, broker.problem]))


async def _metrics(query: dict[str, str]) -> web.Response:
    return web.metrics_response([])
