"""The services' HTTP port: probes, metrics and load."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from turnpike_core import jsonio
from turnpike_core.errors import ConfigError, StoreUnavailable
from turnpike_core.settings import Settings
from turnpike_core.tasks import forever


@dataclass(frozen=True)
class Page:
    text: str
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Route = Callable[[dict[str, str]], Awaitable[Page]]


def json_page(value: object, status: HTTPStatus = HTTPStatus.OK) -> Page:
    return Page(jsonio.dumps(value).decode() + "\n", status, "application/json")


def readiness_page(problems: Iterable[str]) -> Page:
    text = "".join(f"{problem}\n" for problem in problems)
    return Page(text, HTTPStatus.SERVICE_UNAVAILABLE) if text else Page("ready\n")


def metrics_page(metrics: list[Metric]) -> Page:
    tasks = GaugeMetricFamily("turnpike_asyncio_tasks", "The tasks in this process", len(asyncio.all_tasks()))

    class Gathered(Collector):
        def collect(self) -> list[Metric]:
            return [*metrics, tasks]

    registry = CollectorRegistry()
    registry.register(Gathered())
    ProcessCollector(registry=registry)
    return Page(generate_latest(registry).decode(), content_type="text/plain; version=0.0.4; charset=utf-8")


@asynccontextmanager
async def serving(settings: Settings, routes: Mapping[str, Route]) -> AsyncIterator[None]:
    """Serve the routes and `/healthz`, if a port is set. The websockets server answers plain GETs well enough."""
    if settings.http_port is None:
        yield
        return

    async def answer(connection: ServerConnection, request: Request) -> Response:
        url = urlsplit(request.path)
        if url.path == "/healthz":
            page = Page("alive\n")
        elif url.path not in routes:
            page = Page(f"not found; try /healthz, {', '.join(routes)}\n", HTTPStatus.NOT_FOUND)
        else:
            try:
                page = await routes[url.path](dict(parse_qsl(url.query)))
            except StoreUnavailable as error:
                page = Page(f"{error}\n", HTTPStatus.SERVICE_UNAVAILABLE)
        response = connection.respond(page.status, page.text)
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = page.content_type
        return response

    try:
        server = await serve(lambda _: forever(), settings.http_host, settings.http_port, process_request=answer)
    except OSError as error:
        raise ConfigError(f"cannot listen on {settings.http_host}:{settings.http_port}: {error.strerror}") from None
    async with server:
        yield
