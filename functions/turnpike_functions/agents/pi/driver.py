"""pi's driver: where its CLI and its login are, and how a process is started for a turn."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from turnpike_core.agents.pi.contract import PiConfig
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.files import read_regular
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_core.values.units import MiB
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.driver import Driver, Program, not_to_be_shared, version_of
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.pi import history, install, login, sandbox
from turnpike_functions.agents.pi.home import Home
from turnpike_functions.agents.pi.protocol import PiProtocol
from turnpike_functions.agents.pi.setup import Setup
from turnpike_functions.agents.protocol import input_withdrawn
from turnpike_functions.hosts.base import Command, Job
from turnpike_functions.turn.resolve import ResolvedTurn

_EXTENSION = Path(__file__).with_name("extension.js")
_GATE = Path(__file__).with_name("gate.js")
_MAX_MODELS_BYTES = 64 * MiB


@dataclass(frozen=True)
class PiProgram(Program):
    models: bytes = field(default=b"", repr=False)
    """The `models.json` that it starts with. After a reload, pi would use the old one for one more turn."""


class PiDriver(Driver):
    @cached_property
    def _home(self) -> Home:
        return Home(self.home)

    def locate(self, named: str) -> Path:
        return install.locate(named, self.environment)

    def needs(self, config: AgentConfig, live: LiveSettings) -> CliNeeds:
        assert isinstance(config, PiConfig)
        programs, defaults = install.files_of(self._launcher()), config.defaults
        return sandbox.needs(self, programs, self._agent_dir(defaults.agent_dir), defaults.model)

    async def problem(self, config: AgentConfig, live: LiveSettings, job: Job) -> str | None:
        """Under an old Node.js, npm installs an old pi without a word, and that one never says that a turn is over."""
        assert isinstance(config, PiConfig)
        try:
            if install.is_older(version := await self.version("", job), install.PI_VERSION):
                return f"pi {version} is older than {install.PI_VERSION}; {install.HOW_TO_INSTALL}"
            await in_thread(self._agent_dir, config.defaults.agent_dir)
        except (AgentStartFailed, OSError) as error:
            return str(error)
        return await super().problem(config, live, job)

    async def version(self, configured: str, job: Job) -> str:
        *node, executable = await in_thread(self._launcher)
        if node and install.is_older(found := await version_of(node, job), install.NODE_VERSION):
            raise AgentStartFailed(
                f'pi needs Node.js {install.NODE_VERSION} or later, and "{node[0]}" is {found}; '
                f'put a newer `node` beside "{executable}", or else first on PATH'
            )
        # pi reads its settings even for this, so it is given an empty home.
        return await version_of([*node, executable], job, {self.entry.home_variable: str(await job.make_scratch())})

    async def login_problem(self, turn: ResolvedTurn, job: Job) -> str | None:
        setup = Setup.of(turn)
        has_key = self.granted.apis or any(map(self.environment.get, login.KEYS))
        if has_key and not setup.model:  # The usual case needs no process.
            return None
        agent_dir = await in_thread(self._agent_dir, setup.agent_dir)
        argv = [*await in_thread(self._launcher), "--mode", "rpc", "--offline", "--no-session", *setup.arguments]
        pi = Command(argv, turn.cwd, self._variables(agent_dir, await job.make_scratch()))
        return await login.problem(pi, setup.model, await in_thread(self.outside._agent_dir, setup.agent_dir), job)

    async def login_caveat(self, turn: ResolvedTurn, job: Job) -> str | None:
        has_account = await in_thread(lambda: login.has_account(self._agent_dir(Setup.of(turn).agent_dir)))
        return not_to_be_shared("pi's login to an account", "a provider's key") if has_account else None

    def transcript_files(self, native_id: str) -> list[str]:
        file = self._home.session_file(native_id)
        return [file.relative_to(self.home).as_posix()] if file else []

    def local_record_fields(self, native_id: str) -> JsonObject:
        file = self._home.session_file(native_id)
        return {"session_file": str(file)} if file else {}

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    def renaming(self, borrowed: Borrowed) -> Renaming:
        return history.renaming(borrowed)

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        return await in_thread(self._prepare, turn, await job.make_scratch())

    async def prepare_again(self, turn: ResolvedTurn, job: Job, used: Program) -> Program | None:
        assert isinstance(used, PiProgram)
        if self.is_sandboxed:  # pi is about to load its extensions again.
            await in_thread(self.reset_home)
        return used if await in_thread(self._models, Setup.of(turn)) == used.models else None

    def _prepare(self, turn: ResolvedTurn, scratch: Path) -> Program:
        setup, warnings = Setup.of(turn), []
        gate = ["--extension", str(_GATE)] if setup.is_gated else []
        argv = [*self._launcher(), "--mode", "rpc", *gate, "--extension", str(_EXTENSION), *setup.arguments]
        argv += ["--session-dir", str(self._home.new_sessions)]
        if turn.native_id:
            file = history.resumable(
                self._home.session_file(turn.native_id), turn.native_id, Path(os.path.realpath(turn.cwd))
            )
            warnings += [input_withdrawn("an earlier turn's input")] if history.withdraw_refused_input(file) else []
            if turn.notice:
                history.add_notice(file, turn.notice)
            argv += ["--session", str(file)]
        if setup.iii_context:
            (context := scratch / "iii-context.md").write_text(setup.iii_context, "utf-8", "replace")
            argv += ["--turnpike-iii-context", str(context)]
        variables = self._variables(self._agent_dir(setup.agent_dir), scratch)
        command = Command(argv, turn.cwd, variables | setup.bus)
        return PiProgram(command, PiProtocol(setup, turn, warnings), models=self._models(setup))

    def _models(self, setup: Setup) -> bytes:
        with suppress(OSError):  # A file that cannot be read is left for pi to complain of.
            return read_regular(self._agent_dir(setup.agent_dir) / "models.json", _MAX_MODELS_BYTES)
        return b""

    def _variables(self, agent_dir: Path, scratch: Path) -> dict[str, str]:
        return {self.entry.home_variable: str(agent_dir), "TMPDIR": str(scratch / "tmp")}

    def _launcher(self) -> list[str]:
        executable = self.executable("")  # The stock configuration has no key for the CLI.
        return [*install.node_for(executable, self.environment), str(executable)]

    def _agent_dir(self, configured: str) -> Path:
        """Where pi reads its login and its settings. Sessions stay under the home, as with the stock worker."""
        if not configured or self.is_sandboxed:  # A sandbox's home is made from that directory.
            return self.home
        if not os.path.isdir(path := os.path.expanduser(configured)):  # noqa: PTH111, PTH112 (`Path` raises for odd names)
            raise AgentStartFailed(f"pi's defaults.agent_dir, {quoted(configured)}, is not a directory on this handler")
        return Path(path).absolute()


DRIVER = PiDriver
