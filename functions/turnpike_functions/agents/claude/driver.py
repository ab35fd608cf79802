"""Claude Code's driver: where its CLI and its login are, and how a process is started for a turn."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import unread_images
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.claude import command, forks, history, moves, omissions, sandbox, spare
from turnpike_functions.agents.claude.deferral import Deferral
from turnpike_functions.agents.claude.home import Home
from turnpike_functions.agents.claude.login import Login
from turnpike_functions.agents.claude.protocol import ClaudeProtocol
from turnpike_functions.agents.claude.sdk import BUNDLED_CLI, SdkAdapter
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.claude.start import Start
from turnpike_functions.agents.driver import Driver, ProcessFiles, Program, not_to_be_shared
from turnpike_functions.agents.needs import CliNeeds, delete_names
from turnpike_functions.agents.protocol import Ending, input_withdrawn
from turnpike_functions.hosts.base import Command, Job
from turnpike_functions.turn.resolve import ResolvedTurn

_PROMPT_SECONDS = 1  # After a very short turn, the CLI may not have written its prompt down yet.


class ClaudeDriver(Driver):
    @cached_property
    def _home(self) -> Home:
        max_bytes = self.settings.max_transcript_bytes if self.is_sandboxed else None
        return Home(self.home, self.settings.workspaces_dir, max_bytes)

    def locate(self, named: str) -> Path:
        named = os.path.expanduser(named or BUNDLED_CLI)  # noqa: PTH111 (a `Path` raises for a user that does not exist)
        if found := shutil.which(named, path=self.environment.get("PATH")):
            return Path(found).absolute()
        raise AgentStartFailed(f'there is no Claude Code CLI at "{named}"; set claude_executable to the path of one')

    def needs(self, config: AgentConfig, live: LiveSettings) -> CliNeeds:
        return sandbox.needs(self, self.executable(config.executable), live)

    async def login_problem(self, turn: ResolvedTurn, job: Job) -> str | None:
        if self.is_sandboxed:  # `needs` has found the key.
            await in_thread(self._as_shown, _before_any_session(turn), turn, job)
            return None
        login = await in_thread(self._login, turn, await job.make_scratch())
        return await login.problem(job)

    async def login_caveat(self, turn: ResolvedTurn, job: Job) -> str | None:
        login = await in_thread(self._login, turn, await job.make_scratch())
        if await login.is_subscription(job):
            return not_to_be_shared("Claude Code's claude.ai login", "ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN")
        return None

    def transcript_files(self, native_id: str) -> list[str]:
        return self._home.transcript_files(native_id)

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    def renaming(self, borrowed: Borrowed) -> Renaming:
        return forks.renaming(borrowed, self.home)

    def is_same_message(self, one: bytes, other: bytes) -> bool:
        return one == other or moves.is_rewritten(one, other)

    def deliver(self, native_id: str, cwd: str) -> None:
        self._rewrite_paths(native_id)

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        return await in_thread(self._prepare, turn, job, await job.make_scratch())

    def spare_kind(self, turn: ResolvedTurn) -> spare.Kind | None:
        if not spare.is_possible(setup := Setup.of(turn), turn):
            return None
        return spare.Kind.of(setup, self.executable(setup.configured_executable), self.home, self.environment)

    async def prepare_spare(self, kind: spare.Kind, job: Job) -> Program:
        return await in_thread(self._prepare_spare, kind.setup, await job.make_scratch())

    def _prepare_spare(self, setup: Setup, scratch: Path) -> Program:
        setup, native_id = replace(setup, cwd=scratch / "tmp"), str(uuid.uuid4())
        cli = self._cli(setup, scratch)
        argv = [*cli.argv, spare.FLAG, *command.arguments(setup, None, native_id, scratch)]
        protocol = ClaudeProtocol(setup, native_id, setup.cwd, Start())
        adapter = SdkAdapter(command.initialization(setup.options), asks=setup.asks)
        files = _Files(self._home, scratch, protocol, None, is_shared=True)
        return Program(Command(argv, cli.cwd, {**cli.variables, "PWD": None}), protocol, files, adapter)

    def _prepare(self, turn: ResolvedTurn, job: Job, scratch: Path) -> Program:
        withdrew_input = bool(turn.native_id and self._home.mend(turn.native_id))
        if turn.native_id:
            self._rewrite_paths(turn.native_id)
        setup = self._setup(turn)
        if self.is_sandboxed and setup.gate:
            delete_names(Path(self.environment["HOME"]), sandbox.SHELL_PROFILES)
        options, shown = setup.options, self._as_shown(setup, turn, job)
        native_id = turn.native_id if turn.native_id and not options.fork_session else str(uuid.uuid4())
        cli = self._cli(shown, scratch)
        argv = [*cli.argv, *command.arguments(shown, turn.native_id, native_id, scratch)]
        if options.debug and not options.debug_file:  # The CLI would name the file by an id that `forget` never learns.
            argv.append(f"--debug-file={self.home / 'debug' / native_id}.txt")

        missing = (name for name in options.additional_directories if not self._is_directory(name, turn.cwd, job))
        warnings = [omissions.directory_missing(name) for name in missing]
        if withdrew_input:
            warnings.append(input_withdrawn("an earlier turn's input"))
        self._home.expect(native_id, turn.cwd)
        late_settings = command.late_settings(shown)
        deferral = self._defer_allowed_call(turn, options.permission_mode)
        start = Start(options.agent, late_settings, deferral)
        protocol = ClaudeProtocol(setup, native_id, Path(os.path.realpath(turn.cwd)), start, warnings)
        adapter = SdkAdapter(command.initialization(options), asks=setup.asks)
        files = _Files(self._home, scratch, protocol, deferral, is_shared=not self.is_sandboxed)
        return Program(replace(cli, argv=argv), protocol, files, adapter)

    def _rewrite_paths(self, native_id: str) -> None:
        moves.rewrite_paths(self.home, native_id, self.transcript_files(native_id), is_sandboxed=self.is_sandboxed)

    def _as_shown(self, setup: Setup, turn: ResolvedTurn, job: Job) -> Setup:
        return sandbox.confined(setup, turn.spec.request, self.granted, job) if self.is_sandboxed else setup

    def _is_directory(self, name: str, cwd: Path, job: Job) -> bool:
        if self.is_sandboxed and name.partition("/")[0] == "~":
            name = self.environment["HOME"] + name[1:]
        with suppress(OSError):
            return job.shown(cwd / os.path.expanduser(name)).is_dir()  # noqa: PTH111 (a `Path` raises for odd users)
        return False

    def _setup(self, turn: ResolvedTurn) -> Setup:
        setup = Setup.of(turn)
        transcript = self._home.main_file(turn.native_id) if turn.continuing and setup.waits else None
        planning = history.is_planning(transcript) if transcript else None
        return setup if planning is None else setup.continued(planning=planning)

    def _defer_allowed_call(self, turn: ResolvedTurn, permission_mode: str) -> Deferral | None:
        if not turn.approval:
            return None
        call_id, transcript = turn.approval.input.function_call_id, self._home.main_file(turn.native_id)
        return Deferral.arm(transcript, call_id, permission_mode) if transcript else None

    def _cli(self, setup: Setup, scratch: Path) -> Command:
        """The CLI with its directory and its variables, but no arguments yet."""
        executable = setup.options.path_to_claude_code_executable or self.executable(setup.configured_executable)
        variables = command.variables(setup, scratch, self.environment)
        if "CLAUDE_CONFIG_DIR" in self.environment:  # A relative path would follow the turn's cwd.
            variables["CLAUDE_CONFIG_DIR"] = str(self.home)
        return Command([str(setup.cwd / executable)], setup.cwd, variables)

    def _login(self, turn: ResolvedTurn, scratch: Path) -> Login:
        setup = _before_any_session(turn)
        return Login.of(setup, self._cli(setup, scratch), self.environment, self.home, scratch)


@dataclass(frozen=True)
class _Files(ProcessFiles):
    home: Home
    scratch: Path
    protocol: ClaudeProtocol
    deferral: Deferral | None
    is_shared: bool
    """Whether other sessions have this home too. A sandbox's is cleared before its next process, and deleted whole."""

    def load_state(self) -> None:
        """The CLI has read the transcript by now, and no checkpoint has."""
        if self.deferral:
            self.deferral.disarm()

    def review(self, ending: Ending) -> Ending:
        """Only the transcript shows that the CLI has put a note in place of an image."""
        sent, outcome = self.protocol.images_sent, ending.outcome
        if not sent or outcome.is_error or outcome.stop_reason == "aborted":
            return ending
        give_up = time.monotonic() + _PROMPT_SECONDS
        while (stored := self._images_stored()) is None and time.monotonic() < give_up:
            time.sleep(0.02)
        unread = unread_images("Claude Code", sent, sent if stored is None else stored)
        return replace(ending, outcome=outcome.warned(unread))

    def _images_stored(self) -> int | None:
        with suppress(OSError):
            if (transcript := self.home.main_file(self.protocol.native_id)) and (mark := self.protocol.prompt_mark):
                return history.images_in(transcript, mark)
        return None

    def clean_up(self, pid: int | None) -> None:
        if self.deferral:  # The start may have failed.
            with suppress(OSError):
                self.deferral.disarm()
        # The next start would mend the transcript too. Done now, it is stored for handlers of any release.
        if self.protocol.input_refused:
            self.home.mend(self.protocol.native_id)
        if pid and self.is_shared:
            self.home.tidy(pid, self.scratch, self.protocol.native_ids)


def _before_any_session(turn: ResolvedTurn) -> Setup:
    """The setup for a check. Files that are named relative to a session's directory come with that session."""
    setup = Setup.of(turn)
    if turn.named_cwd:
        return setup
    paths = {name: getattr(setup.options, name) for name in ("settings", "path_to_claude_code_executable")}
    relative = [name for name, path in paths.items() if isinstance(path, str) and not path.startswith("/")]
    return replace(setup, options=setup.options.model_copy(update=dict.fromkeys(relative)))


DRIVER = ClaudeDriver
