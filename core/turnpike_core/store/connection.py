"""From a URL to a Redis client."""

from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError
from turnpike_core.net.tls import tls_context
from turnpike_core.net.urls import split_strictly

SENTINEL_PORT = 26379


def connect(settings: Settings) -> Redis:
    url = settings.redis_url.get_secret_value()
    # The client does not retry, since only a command's sender knows for how long it may be repeated.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 10, "socket_connect_timeout": 2}
    if url.startswith("rediss"):
        # The files are checked now, since the client would take a bad one for an outage when it connects.
        tls_context(settings)
        files = {"ssl_ca_certs": settings.tls_ca, "ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        options |= {name: str(path) for name, path in files.items() if path}
    try:
        if (parts := split_strictly(url)).scheme in ("redis+sentinel", "rediss+sentinel"):
            return _through_sentinels(parts, options)
        client: Redis = Redis.from_url(url, **options)
    except ValueError:  # The error's message may quote the password.
        raise ConfigError(
            "redis_url must look like redis://[user:password@]host:port[/db], rediss://..., or "
            "redis+sentinel://[user:password@]host:port,host:port/service[/db], with the password percent-encoded"
        ) from None
    return client


def _through_sentinels(parts: SplitResult, options: dict[str, Any]) -> Redis:
    service, _, db = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service name")
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    options |= {
        "ssl": parts.scheme.startswith("rediss"),
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    sentinel = Sentinel(
        [(host.hostname or "", host.port or SENTINEL_PORT) for host in hosts],
        sentinel_kwargs=options | {"socket_timeout": 1},
    )
    client: Redis = sentinel.master_for(service, db=int(db or 0), **options)
    return client
