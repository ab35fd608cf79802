"""Claude Code's driver: where its CLI and its login are, and how a process is started for a turn."""

import os
import shutil
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.agents.claude import command, omissions
from turnpike_functions.agents.claude.home import Home
from turnpike_functions.agents.claude.protocol import ClaudeProtocol
from turnpike_functions.agents.claude.sdk import BUNDLED_CLI, SdkAdapter
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.driver import Driver, ProcessFiles, Program
from turnpike_functions.agents.protocol import input_withdrawn
from turnpike_functions.hosts.base import Command, Job
from turnpike_functions.turn.resolve import ResolvedTurn

_LOGIN_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
)
_LOGIN_CHECK_SECONDS = 20


class ClaudeDriver(Driver):
    @cached_property
    def _home(self) -> Home:
        return Home(self.home, self.settings.workspaces_dir)

    def locate(self, named: str) -> Path:
        named = os.path.expanduser(named or BUNDLED_CLI)  # noqa: PTH111 (a `Path` raises for a user that does not exist)
        if found := shutil.which(named, path=self.environment.get("PATH")):
            return Path(found).absolute()
        raise AgentStartFailed(f'there is no Claude Code CLI at "{named}"; set claude_executable to the path of one')

    async def login_problem(self, executable: Path, job: Job) -> str | None:
        """Only the CLI knows all the places where a login can be, a keychain among them."""
        if any(map(self.environment.get, _LOGIN_VARIABLES)):
            return None
        try:
            status, _ = await job.run(Command((str(executable), "auth", "status"), Path()), _LOGIN_CHECK_SECONDS)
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

    def transcript_files(self, native_id: str) -> list[str]:
        return self._home.transcript_files(native_id)

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        return await in_thread(self._prepare, turn, await job.make_scratch())

    def _prepare(self, turn: ResolvedTurn, scratch: Path) -> Program:
        setup = Setup.of(turn)
        options = setup.options
        native_id = turn.native_id if turn.native_id and not options.fork_session else str(uuid.uuid4())
        executable = options.path_to_claude_code_executable or self.executable(setup.configured_executable)
        argv = [str(turn.cwd / executable), *command.arguments(setup, turn.native_id, native_id, scratch)]
        if options.debug and not options.debug_file:  # The CLI would name the file by an id that `forget` never learns.
            argv.append(f"--debug-file={self.home / 'debug' / native_id}.txt")
        variables = command.variables(setup, scratch, self.environment)
        if "CLAUDE_CONFIG_DIR" in self.environment:  # A relative path would follow the turn's cwd.
            variables["CLAUDE_CONFIG_DIR"] = str(self.home)

        missing = (name for name in options.additional_directories if not _is_directory(name, turn.cwd))
        warnings = [omissions.directory_missing(name) for name in missing]
        if turn.native_id and self._home.mend(turn.native_id):
            warnings.append(input_withdrawn("an earlier turn's input"))
        self._home.expect(native_id, turn.cwd)
        protocol = ClaudeProtocol(setup, native_id, turn.cwd.resolve(), command.late_settings(setup), warnings)
        adapter = SdkAdapter(command.initialization(options), gate=setup.gate)
        return Program(Command(argv, turn.cwd, variables), protocol, _Files(self._home, scratch, protocol), adapter)


@dataclass(frozen=True)
class _Files(ProcessFiles):
    home: Home
    scratch: Path
    protocol: ClaudeProtocol

    def clean_up(self, pid: int | None) -> None:
        # The next start would mend the transcript too. Done now, it is stored for handlers of any release.
        if self.protocol.input_refused:
            self.home.mend(self.protocol.native_id)
        if pid:
            self.home.tidy(pid, self.scratch, self.protocol.native_ids)


def _is_directory(name: str, cwd: Path) -> bool:
    return os.path.isdir(cwd / os.path.expanduser(name))  # noqa: PTH111, PTH112 (a `Path` raises for odd names)


DRIVER = ClaudeDriver
