"""What only the CLI can tell of itself. It is asked in an empty home, and calls no model."""

import asyncio
import re
import shutil
import signal
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Generic, TypeVar

from turnpike_core.runtime.threads import in_thread
from turnpike_core.values import jsonio
from turnpike_core.values.shapes import as_object, as_objects, as_text, parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.agents.codex import state
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.agents.codex.rpc import INITIALIZE
from turnpike_functions.hosts.base import Command, Job

T = TypeVar("T")

_ANSWER_SECONDS = 10
_ASK_AGAIN_SECONDS = 300
_SERVER_VERSION = re.compile(rb'"userAgent": ?"[^"/]*/(\d{1,9})\.(\d{1,9})\.')

OWN_SKILLS = "skills/.system"
OLDEST_SERVER = (0, 167)
"""The app-server's protocol is experimental, and it ignores a field that it does not know."""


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
                    async with job.apart() as apart:
                        await self._ask(cli, apart)
        return self.known(cli)

    def known(self, cli: Installation) -> T | None:
        return self._answers.get(cli)

    async def _ask(self, cli: Installation, job: Job) -> None:
        scratch = await job.make_scratch()
        home = await in_thread(lambda: tempfile.mkdtemp(dir=scratch))
        variables = {"HOME": home, "CODEX_HOME": home, "PATH": cli.search_path}
        command = Command((str(cli.executable), *self._words), Path(home), variables, inherit=False)
        status, output = await job.run(command, _ANSWER_SECONDS, kept_bytes=16 * MiB)
        if status == 0:
            self._answers[cli] = await in_thread(self._read_answer, Path(home), output)


class ServerProbe:
    """Whether a CLI has an app-server that Turnpike can drive. A wrapper may refuse it, or hold back its input."""

    def __init__(self) -> None:
        self._able: set[Installation] = set()
        self._failed_at: dict[Installation, float] = {}
        self._asking = asyncio.Lock()

    async def answer(self, cli: Installation, job: Job, *, insist: bool) -> bool:
        """A no may have had a passing cause, so it stands only for a while, and not for a turn that must `insist`."""
        if cli.is_pinned or cli in self._able:
            return True
        asked_at = time.monotonic()
        async with self._asking:
            is_stale = self._failed_at.get(cli, -inf) < asked_at - (0 if insist else _ASK_AGAIN_SECONDS)
            if is_stale and cli not in self._able:
                async with job.apart() as apart:
                    version = await _server_version(cli, apart)
                if version >= OLDEST_SERVER:
                    self._able.add(cli)
                else:
                    self._failed_at[cli] = time.monotonic()
        return cli in self._able


async def _server_version(cli: Installation, job: Job) -> tuple[int, int]:
    scratch = await job.make_scratch()
    home = await in_thread(lambda: tempfile.mkdtemp(dir=scratch))
    argv = (str(cli.executable), "app-server", "--config=features.plugins=false")  # Plugins would be downloaded.
    child, output = await job.spawn(Command(argv, Path(home), {"CODEX_HOME": home, "PATH": cli.search_path})), b""
    child.write(jsonio.dumps({"id": 0, "method": "initialize", "params": INITIALIZE}) + b"\n")
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                while len(output) < MiB and (piece := await child.read()):
                    if found := _SERVER_VERSION.search(output := output + piece):
                        return int(found[1]), int(found[2])
        return 0, 0
    finally:
        child.send_signal(signal.SIGKILL, to_group=True)


class Probes:
    """A handler's questions. All of its sessions share the answers."""

    def __init__(self) -> None:
        self.blank_state, self.default_model, self.has_server = blank_state(), default_model(), ServerProbe()
        self._skills: Probe[Path] | None = None

    async def own_skills(self, cli: Installation, job: Job) -> Path | None:
        """A copy of the skills that the CLI would unpack in each new home, which lasts as long as the host."""

        def keep(home: Path, _: bytes) -> Path:
            return Path(shutil.copytree(home / OWN_SKILLS, Path(tempfile.mkdtemp(dir=job.host.scratch), "skills")))

        self._skills = self._skills or Probe(("debug", "prompt-input", "--config=features.plugins=false"), keep)
        return await self._skills.answer(cli, job)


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
