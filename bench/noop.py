"""A handler whose agent has no process and does next to nothing, so that what is left is Turnpike's own work.

Its prompt is JSON: `sleep` is for how many seconds, and `events` how many messages it prints (by default one).
With `ask`, the agent is the one in `bench.asking`, and these are the arguments of its call. With `process` too,
it has a real process, which idles.
"""

import asyncio
import gc
import json
import signal
import uuid
from functools import partial
from pathlib import Path
from typing import cast

from bench import asking
from turnpike_cli.commands.services import run_service
from turnpike_core.agents import AGENTS
from turnpike_core.config import config_file
from turnpike_core.config.settings import Settings
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Outcome
from turnpike_core.runtime.cancellation import keep_cancellations
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.driver import Driver, Program
from turnpike_functions.agents.protocol import Actions, AgentProtocol, Emit, Ending, Exit, Finished, Send, SetTimer
from turnpike_functions.hosts.base import Child, Command, Job, OnStderr
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.service import serve
from turnpike_functions.turn.resolve import ResolvedTurn

MESSAGE = {"role": "assistant", "content": [{"type": "text", "text": "x" * 200}], "stop_reason": "end"}
FRAME = cast(Frame, {"type": "message_complete", "message": MESSAGE})
_EVENTS_AT_ONCE = 100


class NoopProtocol(AgentProtocol):
    native_id = prompt_mark = None
    reusable = True

    def suits(self, turn: ResolvedTurn) -> bool:
        return True

    def prompt(self, turn: ResolvedTurn) -> Actions:
        asked = json.loads(turn.prompt)
        self._left = asked.get("events", 1)
        return [Send(asked)] if "sleep" in asked else self.timer_expired()

    def timer_expired(self) -> Actions:
        count = min(self._left, _EVENTS_AT_ONCE)
        self._left -= count
        yield from [Emit({"type": "assistant", "message": MESSAGE}, [FRAME])] * count
        yield SetTimer(0) if self._left else Finished(Ending(Outcome(result="done", num_turns=1)))

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        return self.timer_expired()

    def interrupt(self) -> Actions:
        return ()

    def hand_over(self) -> Actions:
        return ()

    def exited(self, exit: Exit) -> Actions:
        return ()


class NoopDriver(Driver):
    def locate(self, named: str) -> Path:
        return Path()

    async def login_problem(self, turn: ResolvedTurn, job: Job) -> None:
        """It needs no login."""

    def transcript_files(self, native_id: str) -> list[str]:
        return [name for name in [f"{native_id}.jsonl"] if (self.home / name).exists()]

    def forget(self, native_id: str) -> None:
        (self.home / f"{native_id}.jsonl").unlink(missing_ok=True)

    def renaming(self, borrowed: Borrowed) -> Renaming:
        raise borrowed.unusable("it cannot fork")

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        await job.make_scratch()
        if "ask" not in (asked := json.loads(turn.spec.prompt)):
            return Program(Command((), turn.cwd), NoopProtocol())
        native_id = turn.native_id or str(uuid.uuid4())
        (self.home / f"{native_id}.jsonl").write_bytes(asking.MARK + b"\n")  # Only then can the turn be continued.
        command = Command(("cat",) if asked.get("process") else (), turn.cwd)
        return Program(command, asking.AskingProtocol(native_id, asked["ask"]))


class SleepingChild:
    """It prints each line back after the line's `sleep`."""

    pid = unread_bytes = unsent_bytes = 0
    status, stderr, is_alive = None, b"", True

    def __init__(self) -> None:
        self._output = asyncio.Queue[bytes]()

    async def read(self) -> bytes:
        return await self._output.get()

    def write(self, data: bytes) -> None:
        asyncio.get_running_loop().call_later(json.loads(data)["sleep"], self._output.put_nowait, data)

    def close_input(self) -> None:
        """It has no input."""

    def send_signal(self, number: signal.Signals, *, to_group: bool = False) -> None:
        """It has no process."""

    async def close(self) -> None:
        """It holds nothing."""


class NoopHost(LocalHost):
    async def spawn(self, command: Command, job: Job, on_stderr: OnStderr) -> Child:
        """Only the agent is made up: a workspace's `setup` really runs."""
        return await super().spawn(command, job, on_stderr) if command.argv else SleepingChild()


def _drivers(settings: Settings) -> dict[str, Driver]:
    (home := settings.data_dir / "agent").mkdir(parents=True, exist_ok=True)
    return {"claude": NoopDriver(AGENTS["claude"], settings, {AGENTS["claude"].home_variable: str(home)})}


if __name__ == "__main__":
    keep_cancellations()
    gc.set_threshold(20_000, 10, 10)  # The collector is set as in `turnpike handler`.
    gc.freeze()
    run_service(partial(serve, drivers_for=_drivers, open_host=lambda _: NoopHost.open()), config_file.load())
