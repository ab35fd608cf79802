"""A handler whose agent does next to nothing, so that what is left is Turnpike's own work.

Its prompt is JSON: `sleep` is for how many seconds, and `events` how many messages it prints (by default one).
"""

import asyncio
import json
from functools import partial
from pathlib import Path
from typing import cast

from turnpike_cli.commands.services import run_service
from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.config import config_file
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Outcome
from turnpike_core.runtime.cancellation import keep_cancellations
from turnpike_functions.agents.base import Ending, Launch, Listener
from turnpike_functions.guard import ProcessTree
from turnpike_functions.service import serve

MESSAGE = {"role": "assistant", "content": [{"type": "text", "text": "x" * 200}], "stop_reason": "end"}
FRAME = cast(Frame, {"type": "message_complete", "message": MESSAGE})


class NoopProcess:
    native_id = prompt_mark = None
    reusable = True
    acts_unseen = False

    def suits(self, launch: Launch) -> bool:
        return True

    async def run(self, launch: Launch, listener: Listener) -> Ending:
        asked = json.loads(launch.spec.prompt)
        if "sleep" in asked:
            await asyncio.sleep(asked["sleep"])
        for number in range(asked.get("events", 1)):
            listener.emit({"type": "assistant", "message": MESSAGE}, [FRAME])
            if number % 100 == 99:
                await asyncio.sleep(0)
        return Ending(Outcome(result="done", num_turns=1))

    async def interrupt(self) -> None:
        """Its turns are never stopped."""

    def hand_over(self) -> None:
        """Its turns are too short to hand over."""

    async def close(self) -> None:
        """It holds nothing."""


class NoopAgent:
    contract = CLAUDE
    home = Path()

    async def problem(self, configured_executable: str) -> None:
        """It can always run."""

    def transcript_files(self, native_id: str) -> list[str]:
        return []

    def forget(self, native_id: str) -> None:
        """It writes no files."""

    async def start(self, launch: Launch, tree: ProcessTree, scratch: Path) -> NoopProcess:
        return NoopProcess()


if __name__ == "__main__":
    keep_cancellations()
    run_service(partial(serve, agents_for=lambda settings: {"claude": NoopAgent()}), config_file.load())
