"""A bare JetStream work queue: a caller publishes, and a worker in another process pulls, replies and acks."""

import asyncio
import itertools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import nats
from nats.aio.msg import Msg
from nats.js.api import RetentionPolicy

from bench.rig import Rig


@asynccontextmanager
async def bare_queue(rig: Rig) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    url, numbers = rig.settings.nats_url.get_secret_value(), itertools.count()
    waiting: dict[bytes, asyncio.Future[None]] = {}

    async def answered(message: Msg) -> None:
        waiting.pop(message.data).set_result(None)

    async def task() -> None:
        done = waiting[number := str(next(numbers)).encode()] = asyncio.get_running_loop().create_future()
        await js.publish("bare.tasks", number)
        await done

    async with await nats.connect(url) as client:
        js = client.jetstream()
        await js.add_stream(name="bare", subjects=["bare.tasks"], retention=RetentionPolicy.WORK_QUEUE)
        await client.subscribe("bare.results", cb=answered)
        rig.add_program("bare_queue", url)
        yield task


async def work(url: str) -> None:
    client = await nats.connect(url)
    pull = await client.jetstream().pull_subscribe("bare.tasks", "worker")
    while True:
        with suppress(TimeoutError):
            for message in await pull.fetch(64, timeout=60):
                await client.publish("bare.results", message.data)
                await message.ack()


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
