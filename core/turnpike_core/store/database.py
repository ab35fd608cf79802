"""Running scripts and commands, and turning Redis's failures into our own."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.errors import (
    ArchiveUnavailable,
    RelayDraining,
    StoredDataDamaged,
    StoreFull,
    StoreUnavailable,
)
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.store.encoding import PARSE_ERRORS, damaged
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.layout import Layout, find_layout
from turnpike_core.store.nodes import Nodes
from turnpike_core.store.pipelining import Pipelining
from turnpike_core.store.scripts import ScriptCall
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject

T = TypeVar("T")

_PATIENCE = 10.0  # This outlasts a restart or a failover, and is well inside a caller's 30 s.
_CONNECTIONS = 32
_REDIRECTIONS = 4
_REPLICATION_MS = 2000
_TRANSIENT = ("BUSY", "NOREPLICAS", "UNBLOCKED", "MISCONF")
# WAIT covers only what precedes its connection's last write, and a repeated script writes nothing. So this one does.
_WRITE = "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1], 1)"


class TooFewReplicas(StoreUnavailable):
    pass


async def _cannot_wake(session: SessionKey) -> None:
    raise ArchiveUnavailable(f"session {session} is archived, and only a relay or a command can wake it")


class Database:
    def __init__(self, settings: Settings) -> None:
        self.address = without_credentials(settings.redis_url.get_secret_value())
        self.patience = _PATIENCE
        self.wake: Callable[[SessionKey], Awaitable[None]] = _cannot_wake
        """Brings a session back from the archive. A process that has the blob store sets it."""
        self.relay: str | None = None
        """The id under which this process asks for the leadership, by which scripts know that it was deposed."""
        self._prefix = settings.prefix
        self._replicas = settings.redis_replicas
        self._nodes = Nodes(settings)
        self._pipelining = Pipelining()
        self._layout: Layout | None = None
        self._lane = asyncio.Semaphore(_CONNECTIONS)
        self._urgent_lane = asyncio.Semaphore(2)

    def key(self, *parts: str) -> str:
        """Call this only while a command is being sent, since the server decides how keys begin."""
        assert self._layout, "Redis has not been reached"
        return ":".join((self._layout.root, *parts))

    async def run(
        self, call: ScriptCall[T], *, patience: float | None = None, replicated: bool = False, urgent: bool = False
    ) -> T:
        """Run a script. Every script is idempotent, so it is repeated while Redis is unavailable, as any command is.

        A `replicated` script also waits for the replicas. An `urgent` one does not queue for a connection.
        A script that needs an archived session changes nothing, and is run again once that has been woken.
        """
        script, is_replicated = call.script, replicated and self._replicas
        execute = self._replicate if is_replicated else partial(self._pipelining.execute, alone=urgent)

        async def send(redis: Redis) -> Any:
            # A script declares two keys of its slot that never exist. While the slot's keys are moving, both nodes
            # then refuse the script, which could otherwise take a key on the other node for a missing one.
            arguments = (2, self.key("absent"), self.key("absent too"), self.key(), *call.argv)
            try:
                return await _failing_lightly(execute(redis, "EVALSHA", script.sha, *arguments))
            except exceptions.NoScriptError:
                return await _failing_lightly(execute(redis, "EVAL", script.source, *arguments))

        while True:
            text, *attached = await self.command(send, patience=patience, urgent=urgent, needs_room=script.needs_room)
            reply = jsonio.loads(text.decode(errors="replace"))  # A damaged field may hold any bytes.
            if "must_wake" not in reply:
                break
            await self.wake(reply["must_wake"])
        if "deposed" in reply:
            raise RelayDraining("another relay has taken over from the one that had this call; repeat it")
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
        async with lane:
            for _ in range(_REDIRECTIONS):
                client = self._nodes.client
                try:
                    if not self._layout:
                        self._layout = await find_layout(client, self._prefix, must_be_cluster=self._nodes.are_several)
                    if self._layout.is_cluster:
                        await self._nodes.learn(client)
                    return await send(client)
                except exceptions.MovedError as redirection:
                    await self._nodes.follow(redirection)
                except exceptions.AskError as error:
                    raise self._unavailable("its slot is moving to another node") from error
                except (exceptions.RedisError, OSError) as error:
                    if _is_outage(error, needs_room):
                        await self._nodes.failed(client)
                        raise self._unavailable(error) from error
                    self._raise_if_refusal(error)
                    raise
        raise self._unavailable("the cluster's nodes do not agree which of them has its slot")

    def _unavailable(self, cause: object) -> StoreUnavailable:
        return StoreUnavailable(f"Redis at {self.address} is unavailable: {cause}")

    def _raise_if_refusal(self, error: Exception) -> None:
        if isinstance(error, exceptions.OutOfMemoryError) or "MISCONF" in str(error):
            raise StoreFull(
                f"Redis at {self.address} is full ({error}); give it more memory or disk, or delete sessions"
            ) from error
        if "WRONGTYPE" in str(error):
            raise StoredDataDamaged(
                f"a key in Redis at {self.address} is of the wrong type; only Turnpike may write under "
                f"{self._prefix}:*. If one session is affected, delete it"
            ) from error

    async def _replicate(self, redis: Redis, *command: Any) -> Any:
        """One connection carries the command and the wait, so that a failover cannot come between them."""
        pipeline = redis.pipeline(transaction=False)
        pipeline.execute_command(*command)
        pipeline.eval(_WRITE, 1, self.key("writes"))
        pipeline.wait(self._replicas, _REPLICATION_MS)
        replies = await pipeline.execute(raise_on_error=False)  # The library's error would quote the command.
        if errors := [_cut_loose(reply) for reply in replies if isinstance(reply, Exception)]:
            raise errors[0]
        if (copies := replies[-1]) < self._replicas:
            raise TooFewReplicas(
                f"Redis at {self.address} is unavailable: {copies} of {self._replicas} replicas answered; "
                "bring them back, or lower redis_replicas"
            )
        return replies[0]

    def problem(self, error: StoreUnavailable) -> str:
        return f"waiting for Redis at {self.address}: {str(error).removeprefix(str(self._unavailable('')))}"

    async def server_settings(self) -> JsonObject:
        """What INFO says on the server that has the keys: its version, memory, eviction, persistence and replicas."""

        async def ask(redis: Redis) -> JsonObject:
            await redis.exists(self.key("absent"))  # Any other node of a cluster redirects this.
            info: JsonObject = await redis.info()
            return info

        return await self.command(ask)

    async def close(self) -> None:
        await self._pipelining.close()
        await self._nodes.close()


async def _failing_lightly(script: Awaitable[T]) -> T:
    try:
        return await script
    except (exceptions.RedisError, OSError) as error:
        raise _cut_loose(error) from None


def _cut_loose(error: Exception) -> Exception:
    """Drop the frames that an error has come through, which hold both it and a script's arguments.

    Only the collector frees such a cycle, and a few failures of large scripts can keep hundreds of MB until it runs.
    """
    error.__context__ = None
    return error.with_traceback(None)


def _is_outage(error: Exception, needs_room: bool) -> bool:
    match error:
        case exceptions.ConnectionError() | exceptions.TimeoutError() | OSError():
            return True
        case exceptions.ReadOnlyError() | exceptions.ClusterDownError() | exceptions.TryAgainError():
            return True
    return any(word in str(error) for word in _TRANSIENT) and not (needs_room and "MISCONF" in str(error))
