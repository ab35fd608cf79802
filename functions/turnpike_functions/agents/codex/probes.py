"""What only the CLI can tell of itself. It is asked in an empty home, with no login, and calls no model."""

import asyncio
import os
import signal
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.shapes import as_list, as_object, as_text, parse_object
from turnpike_functions.agents.codex import state
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.guard import ProcessTree

T = TypeVar("T")

_ANSWER_SECONDS = 10
_EXIT_SECONDS = 2
_ANSWER_BYTES = 16 << 20


class Probe(Generic[T]):
    """One question, whose answer is kept for as long as the executable stays the same."""

    def __init__(self, words: tuple[str, ...], read_answer: Callable[[Path], T]) -> None:
        self._words, self._read_answer = words, read_answer
        self._answers: dict[Installation, T] = {}
        self._asking = asyncio.Lock()

    async def answer(self, cli: Installation, tree: ProcessTree, scratch: Path) -> T | None:
        """None if the CLI gives none. The next turn then asks again, since the cause may pass, as a full disk does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS), self._asking:
                if cli not in self._answers and (answer := await self._ask(cli, tree, scratch)) is not None:
                    self._answers[cli] = answer
        return self._answers.get(cli)

    async def _ask(self, cli: Installation, tree: ProcessTree, scratch: Path) -> T | None:
        home, stdout = await in_thread(_make_home, scratch)
        with stdout:
            process = await asyncio.create_subprocess_exec(
                cli.executable,
                *self._words,
                env={"HOME": str(home), "CODEX_HOME": str(home), "PATH": cli.search_path} | tree.environment(),
                cwd=home,
                start_new_session=True,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=stdout,
                stderr=asyncio.subprocess.DEVNULL,
            )
        try:
            return await in_thread(self._read_answer, home) if await process.wait() == 0 else None
        except sqlite3.Error:
            return None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)


def blank_state() -> Probe[dict[str, bytes]]:
    """Its SQLite files for an empty home, by name."""
    return Probe(("migrate-rollouts", "--apply"), state.read_databases)


def default_model() -> Probe[str]:
    """The model that it takes when nothing names one."""
    return Probe(("debug", "models", "--bundled"), _first_listed_model)


def _make_home(scratch: Path) -> tuple[Path, BinaryIO]:
    home = Path(tempfile.mkdtemp(dir=scratch))
    return home, (home / "stdout").open("wb")


def _first_listed_model(home: Path) -> str:
    with (home / "stdout").open("rb") as file:
        models = map(as_object, as_list(as_object(parse_object(file.read(_ANSWER_BYTES))).get("models")))
    listed = [model for model in models if model.get("visibility") == "list" and isinstance(model.get("priority"), int)]
    return as_text(min(listed, key=lambda model: model["priority"], default={}).get("slug"))
