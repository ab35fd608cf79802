"""Sending scripts with few system calls: those that become due in one round of the event loop share a write."""

import asyncio
from typing import Any

import hiredis
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from turnpike_core.runtime.tasks import Background
from turnpike_core.values.units import KiB

_SHARED_BYTES = 64 * KiB  # A larger command would hold up the others on a slow link.

_Batch = dict[asyncio.Future[Any], bytes]


class Pipelining:
    """This takes the client's connections, and leaves out its retries, metrics and conversions, which cost more."""

    def __init__(self) -> None:
        self._due: dict[Redis, _Batch] = {}
        self._awaited: set[asyncio.Future[Any]] = set()
        self._sending = Background()

    async def execute(self, redis: Redis, *command: Any, alone: bool) -> Any:
        """A command that is sent `alone` waits behind no other's reply."""
        packed, reply = hiredis.pack_command(command), asyncio.get_running_loop().create_future()
        self._awaited.add(reply)
        try:
            if alone or len(self._awaited) == 1 or len(packed) > _SHARED_BYTES:
                await _exchange(redis, {reply: packed})
            elif redis in self._due:
                self._due[redis][reply] = packed
            else:
                self._due[redis] = {reply: packed}
                self._sending.start("sending scripts", self._send_due(redis))
            return (await reply).pop()  # The loop holds the future until the caller next waits, so it is emptied.
        finally:
            self._awaited.remove(reply)
            reply.cancel()  # Otherwise an error that came with a cancellation would be logged as unseen.

    async def close(self) -> None:
        self._due.clear()
        await self._sending.cancel()
        for reply in self._awaited:
            _settle(reply, ConnectionError("the client was closed"))

    async def _send_due(self, redis: Redis) -> None:
        """This ends with its last caller, since only callers are counted against the connections and the memory."""
        batch, task = self._due.pop(redis), asyncio.current_task()
        assert task
        asyncio.gather(*batch, return_exceptions=True).add_done_callback(lambda _: task.cancel())
        await _exchange(redis, batch)


async def _exchange(redis: Redis, batch: _Batch) -> None:
    """Give each command its reply or its own error. A connection's failure goes to all that have no reply yet."""
    try:
        connection = await redis.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        try:
            awaited = [reply for reply in batch if not reply.cancelled()]
            await connection.send_packed_command([batch[reply] for reply in awaited])
            for reply in awaited:
                try:
                    _settle(reply, await connection.read_response())
                except ResponseError as error:
                    _settle(reply, error)
        except BaseException:
            await connection.disconnect(nowait=True)  # Its next user must not get the replies that are left.
            raise
        finally:
            await redis.connection_pool.release(connection)
    except Exception as error:
        for reply in batch:
            _settle(reply, error)


def _settle(reply: asyncio.Future[Any], result: object) -> None:
    if reply.done():
        return
    if isinstance(result, Exception):
        reply.set_exception(result)
    else:
        reply.set_result([result])
