"""A deployment to measure, and a caller that adds little to what is measured."""

import asyncio
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import nats
import psutil

from turnpike_core.config.settings import Settings
from turnpike_core.engine import Link
from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.bus import BusOptions
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.processes import Process
from turnpike_dev.services import Service

_CHECKOUT = Path(__file__).resolve().parent.parent


class Rig:
    def __init__(self, fleet: LocalFleet, link: Link, relay: Service) -> None:
        self.fleet, self.link, self.relay = fleet, link, relay
        self.settings = Settings.model_validate(fleet.settings)
        self.cwd = fleet.directory / "cwd"
        self.cwd.mkdir()

    async def ready(self) -> None:
        await asyncio.to_thread(self.fleet.wait_ready)

    def add_noop_handler(self, name: str, **settings: object) -> Service:
        values = {**self.fleet.settings, "agents": "claude", **settings}
        handler = Service("handler", self.fleet.directory / name, self.fleet.reserve_port(), {}, values)
        handler.command = [sys.executable, "-m", "bench.noop"]
        handler.environment["PYTHONPATH"] = str(_CHECKOUT)
        return self.fleet.add(handler)

    def add_program(self, module: str, *arguments: str, ready_text: str = "") -> Process:
        name = f"{module}-{uuid.uuid4().hex[:6]}"
        command = [sys.executable, "-m", f"bench.{module}", *arguments]
        directory, environment = self.fleet.directory / name, {"PYTHONPATH": str(_CHECKOUT)}
        return self.fleet.add(Process(name, command, directory, environment, ready_text=ready_text))

    def add_model(self) -> str:
        """The URL of a scripted model in a process of its own."""
        port = self.fleet.reserve_port()
        self.add_program("agent_turns", str(port), ready_text="listening")
        return f"http://127.0.0.1:{port}"

    async def call(self, function_id: str, **payload: Any) -> Any:
        return await self.link.call(function_id, payload, seconds=600)

    async def turn(self, session_id: str, prompt: str = "{}", agent: str = "claude", **fields: Any) -> JsonObject:
        reply: JsonObject = await self.call(f"{agent}::run", session_id=session_id, prompt=prompt, **fields)
        if reply.get("stop_reason") != "end" or reply["is_error"]:
            raise RuntimeError(f"a turn did not succeed: {reply}")
        return reply

    async def noop(self, session_id: str, prompt: str = "{}", **fields: Any) -> JsonObject:
        return await self.turn(session_id, prompt, cwd=str(self.cwd), **fields)

    async def blob_bytes(self) -> int:
        async with await nats.connect(self.settings.nats_url.get_secret_value()) as client:
            streams = await client.jetstream().streams_info()
        return sum(stream.state.bytes for stream in streams if str(stream.config.name).startswith("OBJ_"))


@asynccontextmanager
async def rig(*, neighbours: bool = False, **settings: object) -> AsyncIterator[Rig]:
    """Servers, the stand-in bus and a relay. With `neighbours`, the bus has streams and state too."""
    with tempfile.TemporaryDirectory(prefix="bench-") as directory, LocalFleet(Path(directory), timeout=120) as fleet:
        fleet.add_redis()
        fleet.add_nats()
        bus = fleet.add_bus(options=BusOptions(streams=neighbours, state=neighbours))
        await asyncio.to_thread(fleet.wait_ready)
        fleet.settings |= {"log_level": "warning", "drain_seconds": 2, "spare_processes": 0, **settings}
        relay = fleet.add_relay()
        await asyncio.to_thread(fleet.wait_ready)
        async with Link.open(Settings(engine_url=bus.url), "bench") as link:
            yield Rig(fleet, link, relay)


def rate(step: Callable[[int], Awaitable[object]], callers: int, seconds: float) -> Callable[[], Awaitable[float]]:
    """Steps a second, from callers that each start their next when their last has ended."""

    async def trial() -> float:
        started = time.perf_counter()

        async def caller(number: int) -> int:
            done = 0
            while time.perf_counter() - started < seconds:
                await step(number)
                done += 1
            return done

        return sum(await asyncio.gather(*map(caller, range(callers)))) / (time.perf_counter() - started)

    return trial


def family(process: Process) -> list[psutil.Process]:
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Their own, and that of the children that they have waited for."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
