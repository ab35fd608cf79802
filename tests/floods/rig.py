"""A relay with no handler, a caller that does not wait for answers, and sessions put straight into Redis."""

import asyncio
import time
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import orjson
from websockets.asyncio.client import connect

from tests.harness import scaled
from tests.harness.store import claim, new_turn
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Outcome, Record
from turnpike_core.engine.frames import head
from turnpike_core.runtime.tasks import race
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.transcripts import TranscriptChange

MAX_RSS_MB = 512


@dataclass
class Cost:
    answers: Counter = field(default_factory=Counter)
    """`ok`, or the error's code."""
    peak_mb: int = 0
    slowest_urgent_seconds: float = 0
    """Of the `status` and `stop` calls that another caller made meanwhile."""


class Rig:
    def __init__(self, fleet, socket, store, broker):
        self.fleet, self.store, self.broker, self.cost = fleet, store, broker, Cost()
        self.relay, self.bystander = fleet.relays[-1], fleet.caller()
        self._socket = socket

    async def send(self, **frame):
        await self._socket.send(orjson.dumps(frame), text=True)

    async def call(self, function_id, requests):
        """Send each request, a value or JSON as bytes, and wait for no answer."""
        for request in requests:
            data = orjson.Fragment(request) if isinstance(request, bytes) else request
            await self.send(type="invokefunction", invocation_id=str(uuid.uuid4()), function_id=function_id, data=data)

    async def answers(self, count):
        while self.cost.answers.total() < count:
            data = await self._socket.recv(decode=False)
            if head(data).get("type") in ("invocationresult", "triggerregistrationresult"):
                error = len(data) < 10_000 and orjson.loads(data).get("error")
                self.cost.answers[error["code"] if error else "ok"] += 1

    async def flood(self, function_id, requests):
        requests = list(requests)
        await asyncio.gather(self.answers(len(requests)), self.call(function_id, requests))

    async def store_sessions(self, count, **fields):
        async def some(first):
            for number in range(first, count, 16):
                record = Record(session_id=f"stored-{number}", status="done", usage={"input_tokens": 100}, **fields)
                await self.store.sessions.bring_in("claude", record, TranscriptChange(), None)

        await asyncio.gather(*map(some, range(16)))

    async def claim(self, name):
        """Play the handler of a new turn. Its session has the same name."""
        await self.store.turns.admit(new_turn(name))
        await claim(self.store, lease := Lease(turn_key("claude", name)))
        return lease

    async def store_turn(self, name, *, raw=(), result=""):
        lease = await self.claim(name)
        await self.broker.announce(await self.store.leases.append(lease, raw, []))
        await self.broker.announce(await self.store.leases.settle(lease, Outcome(result=result)))

    async def delivered(self):
        async with asyncio.timeout(scaled(120)):
            while await self.store.feeds.undelivered(1):
                await asyncio.sleep(0.05)

    async def keep_asking(self):
        while True:
            for verb in ("status", "stop"):
                began = time.monotonic()
                try:
                    await asyncio.to_thread(self.bystander.call, f"claude::{verb}", {"session_id": "bystander"})
                finally:  # a call that outlasts the flood counts too
                    self.cost.slowest_urgent_seconds = max(self.cost.slowest_urgent_seconds, time.monotonic() - began)
            await asyncio.sleep(0.1)


@asynccontextmanager
async def rig_for(fleet):
    settings = Settings(**fleet.settings | {"lease_seconds": 3600})
    async with (
        connect(fleet.engine.url, max_size=None, compression=None, proxy=None, ping_interval=None) as socket,
        Store.open(settings) as store,
        Broker.open(settings) as broker,
    ):
        await broker.reached()
        rig = Rig(fleet, socket, store, broker)
        await rig.send(type="invokefunction", function_id="engine::workers::register", data={"name": uuid.uuid4().hex})
        yield rig


async def measure(fleet, flood):
    async with rig_for(fleet) as rig:
        await race(flood(rig), rig.keep_asking())
        status = Path(f"/proc/{rig.relay.pid}/status").read_text()
        rig.cost.peak_mb = int(status.partition("VmHWM:")[2].split()[0]) * 1024 // 10**6
        return rig.cost
