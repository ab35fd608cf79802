"""An author for the commits of agents and set-up commands, where git knows of no other.

It must rank below every other source. For the address, `EMAIL` does. For the name no variable does, so git is given a
system configuration that sets the name and then includes the real one.
"""

import asyncio
import hashlib
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from turnpike_core.config.settings import Settings
from turnpike_core.errors import WorkspaceFailed
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots.git import run_git

_GIT_SECONDS = 10
_CHECK_SECONDS = 2


@dataclass(frozen=True)
class GitIdentity:
    file: Path | None = None
    """The configuration that stands in for the system's, if one is needed."""
    text: bytes = b""

    @classmethod
    async def offer(cls, settings: Settings) -> Self:
        """Put it in the environment that every child inherits."""
        if not os.environ.get("EMAIL") and not await _ask_git("config", "user.email"):
            os.environ["EMAIL"] = settings.git_email
        if await _ask_git("config", "user.name"):
            return cls()
        text = f"[user]\nname = {_quoted(settings.git_name)}\n"
        if os.environ.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("", "0", "false", "no", "off"):
            if not (system := await _ask_git("config", "--system", "--edit")):  # the "editor" prints the file's path
                return cls()
            text += f"[include]\npath = {_quoted(system)}\n"
        # Not among the temporary files, where a sandboxed agent could change what git runs outside its sandbox.
        name = hashlib.sha256(data := os.fsencode(text)).hexdigest()[:16]
        identity = cls(settings.data_dir.expanduser().absolute() / f"gitconfig-{name}", data)
        await identity._write()
        os.environ.pop("GIT_CONFIG_NOSYSTEM", None)
        os.environ["GIT_CONFIG_SYSTEM"] = str(identity.file)
        return identity

    async def run(self) -> NoReturn:
        """The data directory is a cache, which may be full at first and may be emptied later."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._write()

    async def _write(self) -> None:
        if self.file:
            with boundary(f"writing {self.file}"):
                await in_thread(_write_if_missing, self.file, self.text)


async def _ask_git(*arguments: str) -> str:
    """Empty if git has no answer, or is not installed."""
    with suppress(WorkspaceFailed, TimeoutError):
        async with asyncio.timeout(_GIT_SECONDS):
            output = await run_git(*arguments, cwd=Path("/"), env=os.environ | {"GIT_EDITOR": "printf %s"})
            return os.fsdecode(output).strip()
    return ""


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _write_if_missing(file: Path, data: bytes) -> None:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{secrets.token_hex(4)}")  # other handlers may be reading or writing it
        try:
            draft.write_bytes(data)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
