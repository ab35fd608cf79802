"""OpenCode's driver: where its CLI and its login are, and how a process is started for a turn."""

from dataclasses import replace
from pathlib import Path

from turnpike_core.agents.opencode.contract import OpenCodeConfig, OpenCodeRequest
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.values.shapes import parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.databases import Copies
from turnpike_functions.agents.driver import Driver, Program
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.opencode import forks, install, log, sandbox
from turnpike_functions.agents.opencode.bare import BareOpenCode
from turnpike_functions.agents.opencode.files import OpenCodeFiles, SandboxedDatabase
from turnpike_functions.agents.opencode.home import Folder, new_id
from turnpike_functions.agents.opencode.launch import Launch
from turnpike_functions.agents.opencode.protocol import OpenCodeProtocol
from turnpike_functions.agents.opencode.survey import Survey
from turnpike_functions.agents.opencode.translate import exit_failure
from turnpike_functions.agents.protocol import Exit
from turnpike_functions.hosts.base import Job, Sealed
from turnpike_functions.turn.resolve import ResolvedTurn

_LOGIN_CHECK_SECONDS = 120  # The first start in a home installs a package.
_STATEMENTS = "statements.json"


class OpenCodeDriver(Driver):
    def locate(self, named: str) -> Path:
        return install.locate(named, self.environment)

    def needs(self, config: AgentConfig, live: LiveSettings) -> CliNeeds:
        assert isinstance(config, OpenCodeConfig)
        return sandbox.needs(self, config)

    async def version(self, configured: str, job: Job) -> str:
        return await install.supported_version(await in_thread(self.executable, configured), job)

    async def problem(self, config: AgentConfig, live: LiveSettings, job: Job) -> str | None:
        try:
            await self.version(config.executable, job)
        except (AgentStartFailed, OSError) as error:
            return str(error)
        return await super().problem(config, live, job)

    async def login_problem(self, turn: ResolvedTurn, job: Job) -> str | None:
        """OpenCode is started just as for a turn, and exits for want of a prompt once it has said what it has."""
        config, scratch = OpenCodeConfig.parse(turn.spec.config), await job.make_scratch()
        executable, cwd = await in_thread(self.executable, config.executable), await in_thread(turn.cwd.resolve)
        await in_thread((folder := Folder(self.home, scratch / "data")).open)
        command = Launch(executable, self.environment, scratch, folder.path).command(cwd, {})
        status, output = await job.run(replace(command, merge_stderr=True), _LOGIN_CHECK_SECONDS, kept_bytes=4 * MiB)
        for line in filter(None, map(parse_object, output.splitlines())):
            if line.get("type") == "turnpike.ready":
                return Survey(line).login_problem(config.defaults.agent, turn.model)
        return str(exit_failure(Exit(status, output)))

    def transcript_files(self, native_id: str) -> list[str]:
        folder = Folder.of(self.home, native_id)
        return folder.transcript_files() if folder else []

    def forget(self, native_id: str) -> None:
        if folder := Folder.of(self.home, native_id):
            remove(folder.path)

    def renaming(self, borrowed: Borrowed) -> Renaming:
        return forks.renaming(borrowed)

    def collect(self, native_id: str) -> None:
        if folder := Folder.of(self.home, native_id):
            BareOpenCode(self.home, self.environment).collect(folder, native_id)

    def deliver(self, native_id: str, cwd: str) -> None:
        if folder := Folder.of(self.home, native_id):
            BareOpenCode(self.home, self.environment).deliver(folder, native_id, cwd)

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        config = OpenCodeConfig.parse(turn.spec.config)
        executable = await in_thread(self.executable, config.executable)
        await install.supported_version(executable, job)
        requested = OpenCodeRequest.parse(turn.spec.request).agent
        agent = config.defaults.agent if requested is None else requested
        scratch, sealed = await job.make_scratch(), await job.make_sealed()
        # The database also has each change as an event.
        copies = Copies.for_job(job, 4 * self.settings.max_transcript_bytes)
        return await in_thread(self._prepare, turn, executable, agent, scratch, sealed, copies)

    def _prepare(
        self, turn: ResolvedTurn, executable: Path, agent: str, scratch: Path, sealed: Sealed, copies: Copies | None
    ) -> Program:
        """The handler names a new session itself, so that its folder can be made before OpenCode starts."""
        native_id, cwd = turn.native_id or new_id(), turn.cwd.resolve()
        if not (folder := Folder.of(self.home, native_id)):
            raise log.lost(native_id, "that is no id of OpenCode's")
        rows = log.read(folder.log, native_id) if turn.native_id else {}
        statements = sealed.inside / _STATEMENTS if copies else None
        launch = Launch(executable, self.environment, scratch, folder.path, statements)
        command = launch.command(cwd, turn.bus_variables, session=native_id, model=turn.model, agent=agent)
        protocol = OpenCodeProtocol(native_id, turn, agent, launch.undo)
        folder.open()
        sandboxed = SandboxedDatabase(copies, sealed.outside / _STATEMENTS) if copies else None
        return Program(command, protocol, OpenCodeFiles(protocol, folder, launch.database, cwd, rows, sandboxed))


DRIVER = OpenCodeDriver
