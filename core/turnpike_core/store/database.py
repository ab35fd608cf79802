"""Running scripts and commands, and turning Redis's failures into our own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.errors import StoredDataDamaged, StoreFull, StoreUnavailable
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.store.connection import connect
from turnpike_core.store.encoding import PARSE_ERRORS, damaged
from turnpike_core.store.scripts import ScriptCall
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import DAY

log = logging.getLogger(__name__)
T = TypeVar("T")

SHARED_KEY_SECONDS = int(365 * DAY)
_PATIENCE = 10.0  # This outlasts a restart or a failover, and is well inside a caller's 30 s.
_CONNECTIONS = 32
_TRANSIENT = ("BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED", "MISCONF")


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
        self, call: ScriptCall[T], *, patience: float | None = None, replicated: bool = False, urgent: bool = False
    ) -> T:
        """Run a script. Every script is idempotent, so it is repeated while Redis is unavailable, as any command is.

        A `replicated` script also waits for the replicas. An `urgent` one does not queue for a connection.
        """
        script, argv = call.script, (self._prefix, *call.argv)

        async def send(redis: Redis) -> Any:
            try:
                values = await redis.execute_command("EVALSHA", script.sha, 0, *argv)  # type: ignore[no-untyped-call]
            except exceptions.NoScriptError:
                values = await redis.execute_command("EVAL", script.source, 0, *argv)  # type: ignore[no-untyped-call]
            if replicated and self._replicas:
                await self._wait_for_replicas(redis)
            return values

        text, *attached = await self.command(send, patience=patience, urgent=urgent, needs_room=script.needs_room)
        reply = jsonio.loads(text.decode(errors="replace"))  # A damaged field may hold any bytes.
        for work, cause in reply.get("faults", ()):
            report(work[:200], StoredDataDamaged(cause))
        if attached:
            reply["attached"] = attached[0]
        try:
            return script.parse_reply(reply)
        except PARSE_ERRORS:
            raise damaged(script.reads) from None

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
            if not _is_transient(error):
                raise
            cause = error
        await self._redis.connection_pool.disconnect(inuse_connections=False)
        raise StoreUnavailable(f"Redis at {self.address} is unavailable: {cause}") from cause

    async def _wait_for_replicas(self, redis: Redis) -> None:
        # WAIT covers only what precedes its own connection's last write, so the pipeline begins with a write.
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


def _is_transient(error: exceptions.ResponseError) -> bool:
    demoted = isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
    return demoted or any(word in str(error) for word in _TRANSIENT)
