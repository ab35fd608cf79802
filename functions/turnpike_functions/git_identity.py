"""A fallback author for the commits of agents and set-up commands.

The fallback must rank below every other identity that git knows. For the address, the variable `EMAIL` ranks that low.
The name has no such variable, so git gets a system configuration that sets the name and then includes the real system
configuration.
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
        """Put the fallback in this process's environment, which every child inherits."""
        if not os.environ.get("EMAIL") and not await _ask_git("config", "user.email"):
            os.environ["EMAIL"] = settings.git_email
        if await _ask_git("config", "user.name"):
            return cls()
        text = f"[user]\nname = {quoted(settings.git_name)}\n"
        if os.environ.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("", "0", "false", "no", "off"):
            if not (system := await _ask_git("config", "--system", "--edit")):  # The "editor" prints the file's path.
                return cls()
            text += f"[include]\npath = {quoted(system)}\n"
        # The file is not in a temporary directory, where a sandboxed agent could edit it to make git run commands
        # outside the sandbox.
        name = hashlib.sha256(data := os.fsencode(text)).hexdigest()[:16]
        identity = cls(settings.data_dir.expanduser().absolute() / f"gitconfig-{name}", data)
        await identity._write()
        os.environ.pop("GIT_CONFIG_NOSYSTEM", None)
        os.environ["GIT_CONFIG_SYSTEM"] = str(identity.file)
        return identity

    async def run(self) -> NoReturn:
        """Write the file whenever it is missing: the data directory may be full at first, or emptied later."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._write()

    async def _write(self) -> None:
        if self.file:
            with boundary(f"writing {self.file}"):
                await in_thread(_write_if_missing, self.file, self.text)


async def as_configuration(settings: Settings) -> bytes:
    """The identity that the handler's git has, for a sandbox, which sees none of that git's files."""
    name = await _ask_git("config", "user.name") or settings.git_name
    email = await _ask_git("config", "user.email") or os.environ.get("EMAIL") or settings.git_email
    return os.fsencode(f"[user]\nname = {quoted(name)}\nemail = {quoted(email)}\n")


async def _ask_git(*arguments: str) -> str:
    """Git's output, or an empty string if git fails or is not installed."""
    with suppress(WorkspaceFailed, TimeoutError):
        async with asyncio.timeout(_GIT_SECONDS):
            output = await run_git(*arguments, cwd=Path("/"), env=os.environ | {"GIT_EDITOR": "printf %s"})
            return os.fsdecode(output).strip()
    return ""


def quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _write_if_missing(file: Path, data: bytes) -> None:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{secrets.token_hex(4)}")  # Other handlers may be reading or writing the file.
        try:
            draft.write_bytes(data)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
