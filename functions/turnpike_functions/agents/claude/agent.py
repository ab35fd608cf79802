"""Claude Code, as a handler sees it."""

import asyncio
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.agents.claude.contract import ClaudeContract
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.children import Child, run_child
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.base import Launch, input_withdrawn
from turnpike_functions.agents.claude import command, omissions
from turnpike_functions.agents.claude.home import Home
from turnpike_functions.agents.claude.pipe import BUNDLED_CLI, Pipe
from turnpike_functions.agents.claude.plan import Plan, plan_for
from turnpike_functions.agents.claude.process import ClaudeProcess
from turnpike_functions.guard import ProcessTree

_LOGIN_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
)
_LOGIN_CHECK_SECONDS = 20


@dataclass(frozen=True)
class _Prepared:
    plan: Plan
    native_id: str
    argv: list[str]
    environment: dict[str, str]
    initialization: JsonObject
    late_settings: JsonObject | None
    warnings: list[TurnWarning]


class ClaudeAgent:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()
        self._home = Home(home, settings.workspaces_dir)

    @property
    def contract(self) -> ClaudeContract:
        return CLAUDE

    @property
    def home(self) -> Path:
        return self._home.path

    async def problem(self, configured_executable: str) -> str | None:
        executable = await in_thread(self._executable, configured_executable)
        if not await in_thread(shutil.which, executable):
            return f'there is no Claude Code CLI at "{executable}"; set claude_executable to the path of one'
        if not self._settings.require_login or any(map(os.environ.get, _LOGIN_VARIABLES)):
            return None
        return await _login_problem(executable)

    def transcript_files(self, native_id: str) -> list[str]:
        return self._home.transcript_files(native_id)

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    async def start(self, launch: Launch, tree: ProcessTree, scratch: Path) -> ClaudeProcess:
        ready = await in_thread(self._prepare, launch, scratch)
        pipe = Pipe(ready.initialization, self._settings.max_line_bytes)
        await pipe.spawn(ready.argv, launch.cwd, ready.environment | tree.environment())
        tree.adopt(pipe.pid)
        process = ClaudeProcess(ready.plan, pipe, ready.native_id, self._home, scratch, ready.warnings)
        try:
            await process.connect()
            if ready.late_settings:
                await pipe.apply_settings(ready.late_settings)
        except BaseException:  # the caller never gets this process, so it cannot close it
            await tree.end()
            await process.close()
            raise
        return process

    def _prepare(self, launch: Launch, scratch: Path) -> _Prepared:
        """All of a start that uses the disk."""
        plan = plan_for(launch)
        options = plan.options
        native_id = launch.native_id if launch.native_id and not options.fork_session else str(uuid.uuid4())
        executable = options.path_to_claude_code_executable or self._executable(plan.configured_executable)
        try:
            argv = [str(launch.cwd / executable), *command.arguments(plan, launch.native_id, native_id, scratch)]
            environment = command.environment(plan, scratch)
            withdrew = launch.native_id is not None and self._home.mend(launch.native_id)
        except OSError as error:
            raise AgentStartFailed(f"Claude Code's files could not be written: {error}") from None
        if options.debug and not options.debug_file:  # the CLI would name it by an id that `forget` never learns
            argv.append(f"--debug-file={self.home / 'debug' / native_id}.txt")
        if "CLAUDE_CONFIG_DIR" in environment:  # a relative one would follow the turn's cwd
            environment["CLAUDE_CONFIG_DIR"] = str(self.home)
        self._home.expect(native_id, launch.cwd)
        missing = (name for name in options.additional_directories if not _is_directory(name, launch.cwd))
        warnings = [omissions.directory_missing(name) for name in missing]
        warnings += [input_withdrawn("an earlier turn's input")] if withdrew else []
        initialization, late_settings = command.initialization(options), command.late_settings(plan)
        return _Prepared(plan, native_id, argv, environment, initialization, late_settings, warnings)

    def _executable(self, configured: str) -> Path:
        named = self._settings.executable("claude") or configured or str(BUNDLED_CLI)
        named = os.path.expanduser(named)  # noqa: PTH111 (a `Path` raises for a user that does not exist)
        return Path(shutil.which(named) or named).absolute()


def _is_directory(name: str, cwd: Path) -> bool:
    return os.path.isdir(cwd / os.path.expanduser(name))  # noqa: PTH111, PTH112 (a `Path` raises for odd names)


async def _login_problem(executable: Path) -> str | None:
    """Only the CLI knows all the places where a login can be, a keychain among them."""
    check, quiet = [str(executable), "auth", "status"], subprocess.DEVNULL
    try:
        async with asyncio.timeout(_LOGIN_CHECK_SECONDS):
            status, _ = await run_child(check, Child.wait, cwd=Path(), env=os.environ, stdout=quiet, stderr=quiet)
    except TimeoutError:
        return f"`{executable} auth status` gave no answer in {_LOGIN_CHECK_SECONDS} s"
    except OSError as error:
        return f'the Claude Code CLI at "{executable}" cannot be run: {error}'
    if status == 0:
        return None
    return (
        f"Claude Code is not logged in; set ANTHROPIC_API_KEY or run `{executable} auth login` "
        "(or switch require_login off, if requests bring their own keys)"
    )
