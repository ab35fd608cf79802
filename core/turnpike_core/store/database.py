"""Running scripts and commands, and turning Redis's failures into our own."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.errors import StoredDataDamaged, StoreFull, StoreUnavailable
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.store.connection import connect
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import DAY

log = logging.getLogger(__name__)
T = TypeVar("T")

SHARED_KEY_SECONDS = int(365 * DAY)
_PATIENCE = 10.0  # long enough for a restart or a failover, and well inside a caller's 30 s
_CONNECTIONS = 32
_PASSING = ("BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED", "MISCONF")


@dataclass(frozen=True)
class Script:
    source: str
    sha: str
    needs_room: bool


@cache
def script(name: str) -> Script:
    """A script with the shared parts that its `--use` line names, between its first line and its body."""
    folder = resources.files("turnpike_core.store") / "lua"
    shebang, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    uses = re.search(r"^--use (.+)$", body, re.MULTILINE)
    parts = [(folder / f"_{part}.lua").read_text() for part in ("keys", *(uses[1].split() if uses else ()))]
    source = "\n".join([shebang, *parts, body])
    return Script(source, hashlib.sha1(source.encode()).hexdigest(), needs_room=shebang == "#!lua")


class Database:
    def __init__(self, settings: Settings) -> None:
        self.address = without_credentials(settings.redis_url.get_secret_value())
        self.patience = _PATIENCE
        self._prefix = settings.prefix
        self._replicas = settings.redis_replicas
        self._redis = connect(settings)
        self._lane = asyncio.Semaphore(_CONNECTIONS)
        self._urgent_lane = asyncio.Semaphore(2)

    def key(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    async def run(
        self,
        name: str,
        args: JsonObject,
        *blobs: bytes,
        patience: float | None = None,
        replicated: bool = False,
        urgent: bool = False,
    ) -> tuple[JsonObject, Any]:
        """Run a script, and return its JSON and its one further value.

        Every script is idempotent, so it is repeated for `patience` seconds while Redis is unavailable. A `replicated`
        one also waits for the replicas. An `urgent` one does not queue behind others for a connection.
        """
        chosen = script(name)
        argv = (self._prefix, jsonio.dumps({key: value for key, value in args.items() if value is not None}), *blobs)

        async def attempt(redis: Redis) -> Any:
            try:
                reply = await redis.execute_command("EVALSHA", chosen.sha, 0, *argv)  # type: ignore[no-untyped-call]
            except exceptions.NoScriptError:
                reply = await redis.execute_command("EVAL", chosen.source, 0, *argv)  # type: ignore[no-untyped-call]
            if replicated and self._replicas:
                await self._wait_for_replicas(redis)
            return reply

        reply = await self.command(attempt, patience=patience, urgent=urgent, needs_room=chosen.needs_room)
        answer = jsonio.loads(reply[0].decode(errors="replace"))  # a damaged field may hold any bytes
        for work, cause in answer.get("faults", ()):
            report(work[:200], StoredDataDamaged(cause))
        return answer, reply[1] if len(reply) > 1 else None

    async def command(
        self,
        send: Callable[[Redis], Awaitable[T]],
        *,
        patience: float | None = None,
        urgent: bool = False,
        needs_room: bool = False,
    ) -> T:
        """Send a command, and repeat it for `patience` seconds while Redis is unavailable."""
        backoff = Backoff(0.05, 0.25, self.patience if patience is None else patience)
        lane = self._urgent_lane if urgent else self._lane
        try:
            return await self._attempt(send, lane, needs_room)
        except StoreUnavailable:  # The connection may date from before a restart, so one repeat is made at once.
            return await backoff.retry(lambda: self._attempt(send, lane, needs_room), StoreUnavailable)

    async def _attempt(self, send: Callable[[Redis], Awaitable[T]], lane: asyncio.Semaphore, needs_room: bool) -> T:
        try:
            async with lane:
                return await send(self._redis)
        except (exceptions.ConnectionError, exceptions.TimeoutError, OSError) as error:
            cause: Exception = error
        except exceptions.ResponseError as error:
            if isinstance(error, exceptions.OutOfMemoryError) or (needs_room and "MISCONF" in str(error)):
                raise StoreFull(
                    f"Redis at {self.address} is full ({error}); give it more memory or disk, or delete sessions"
                ) from error
            if "WRONGTYPE" in str(error):
                raise StoredDataDamaged(
                    f"a key in Redis at {self.address} is of the wrong type; only Turnpike may write under "
                    f"{self._prefix}:*. If one session is affected, delete it"
                ) from error
            if not _will_pass(error):
                raise
            cause = error
        await self._redis.connection_pool.disconnect(inuse_connections=False)
        raise StoreUnavailable(f"Redis at {self.address} is unavailable: {cause}") from cause

    async def _wait_for_replicas(self, redis: Redis) -> None:
        # WAIT covers the writes of its own connection and all before them, so a write goes in front of it.
        pipeline = redis.pipeline(transaction=False)
        pipeline.expire(self.key("agents"), SHARED_KEY_SECONDS)
        pipeline.wait(self._replicas, 2000)
        _, copies = await pipeline.execute()
        if copies < self._replicas:
            raise exceptions.TimeoutError(f"{copies} of {self._replicas} replicas answered")

    async def reached(self) -> None:
        """Wait for Redis, saying why it cannot be used yet."""
        said = ""

        def say(error: StoreUnavailable) -> None:
            nonlocal said
            if (problem := self.problem(error)) != said:
                log.warning(said := problem)

        look = partial(self.command, lambda redis: redis.exists(self.key("agents")), patience=0)
        await Backoff(0.05, 0.25).retry(look, StoreUnavailable, say)

    def problem(self, error: StoreUnavailable) -> str:
        return f"waiting for Redis at {self.address}: {error.__cause__}"

    async def server_settings(self) -> JsonObject:
        """What INFO says: the version, memory, eviction, persistence and replication."""
        info: JsonObject = await self.command(lambda redis: redis.info())
        return info

    async def close(self) -> None:
        await self._redis.aclose()
        await self._redis.connection_pool.disconnect()


def _will_pass(error: exceptions.ResponseError) -> bool:
    demoted = isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
    return demoted or any(word in str(error) for word in _PASSING)
