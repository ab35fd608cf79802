"""What only the CLI can tell of itself. It is asked in an empty home, with no login, and calls no model."""

import asyncio
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.shapes import as_object, as_objects, as_text, parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.agents.codex import state
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.hosts.base import Command, Job

T = TypeVar("T")

_ANSWER_SECONDS = 10


class Probe(Generic[T]):
    """One question, whose answer is kept for as long as the executable stays the same."""

    def __init__(self, words: tuple[str, ...], read_answer: Callable[[Path, bytes], T]) -> None:
        """`read_answer` is given the CLI's home and its output, in a thread."""
        self._words, self._read_answer = words, read_answer
        self._answers: dict[Installation, T] = {}
        self._asking = asyncio.Lock()

    async def answer(self, cli: Installation, job: Job) -> T | None:
        """None if the CLI gives none. The next turn then asks again, since the cause may pass, as a full disk does."""
        with suppress(TimeoutError, sqlite3.Error):
            async with asyncio.timeout(_ANSWER_SECONDS), self._asking:
                if cli not in self._answers:
                    await self._ask(cli, job)
        return self._answers.get(cli)

    async def _ask(self, cli: Installation, job: Job) -> None:
        scratch = await job.make_scratch()
        home = await in_thread(lambda: tempfile.mkdtemp(dir=scratch))
        variables = {"HOME": home, "CODEX_HOME": home, "PATH": cli.search_path}
        command = Command((str(cli.executable), *self._words), Path(home), variables, inherit=False)
        status, output = await job.run(command, _ANSWER_SECONDS, kept_bytes=16 * MiB)
        if status == 0:
            self._answers[cli] = await in_thread(self._read_answer, Path(home), output)


def blank_state() -> Probe[dict[str, bytes]]:
    """The CLI's SQLite files for an empty home, by name."""
    return Probe(("migrate-rollouts", "--apply"), lambda home, _: state.read_databases(home))


def default_model() -> Probe[str]:
    """The model that the CLI takes when nothing names one."""
    return Probe(("debug", "models", "--bundled"), lambda _, output: _first_listed_model(output))


def _first_listed_model(output: bytes) -> str:
    models = as_objects(as_object(parse_object(output)).get("models"))
    listed = [model for model in models if model.get("visibility") == "list" and isinstance(model.get("priority"), int)]
    return as_text(min(listed, key=lambda model: model["priority"], default={}).get("slug"))
