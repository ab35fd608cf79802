"""Codex's driver: where its CLI and its login are, and how a process is started for a turn."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from turnpike_core.agents.codex.contract import CodexConfig, decode_image, needs_named_price, prices, unpriced
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed, ModelNotPriced
from turnpike_core.runtime import trees
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.codex import forks, gate, install, login, probes, state, warmth, warnings, wrappers
from turnpike_functions.agents.codex.command import CodexOptions, Inputs
from turnpike_functions.agents.codex.configured import Configured, read_strictly
from turnpike_functions.agents.codex.files import CodexFiles
from turnpike_functions.agents.codex.home import Baseline, Home
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.agents.codex.launch import Launch
from turnpike_functions.agents.codex.litter import Litter
from turnpike_functions.agents.codex.protocol import CodexProtocol, ExecProtocol
from turnpike_functions.agents.codex.sandbox import CodexNeeds
from turnpike_functions.agents.codex.server import ServerProtocol, WarmProtocol
from turnpike_functions.agents.databases import Copies
from turnpike_functions.agents.driver import Driver, Program, not_to_be_shared, shown_or_refused
from turnpike_functions.hosts.base import Command, Job
from turnpike_functions.turn.resolve import ResolvedTurn

_SOCKET = "gate"
_MAX_DATABASE_BYTES = 64 * MiB
_NO_GATE = "codex may not run a gated turn: {executable} {why}, or take codex out of the live setting `gate`"
_NO_SERVER = "has no app-server of version {}.{} or later; correct codex_executable".format(*probes.OLDEST_SERVER)
_FOR_EXEC = "is a script that seems to add to `codex exec` alone; have it provide for `app-server` by name"


class Basis(NamedTuple):
    """What a process and its thread were started from. Turns with equal ones can share them."""

    cli: Installation
    configured: Configured
    launch: Launch
    bus: dict[str, str]
    is_gated: bool
    files: object


@dataclass(frozen=True)
class CodexProgram(Program):
    basis: Basis | None = None


class CodexDriver(Driver):
    @cached_property
    def _home(self) -> Home:
        return Home(self.home, "/{}/{}/".format(*self.settings.homes_dir.parts[-2:]), is_sandboxed=self.is_sandboxed)

    @cached_property
    def _probes(self) -> probes.Probes:
        return self.outside._probes if self.is_sandboxed else probes.Probes()

    @property
    def _user_home(self) -> Path:
        return Path(self.environment.get("HOME", self.home.parent))

    def needs(self, config: AgentConfig, live: LiveSettings) -> CodexNeeds:
        assert isinstance(config, CodexConfig)
        return CodexNeeds.of(self, config, live)

    def locate(self, named: str) -> Path:
        return install.locate(named, self.environment)

    async def login_problem(self, turn: ResolvedTurn, job: Job) -> str | None:
        await in_thread(read_strictly, self.home / "config.toml")
        return (await self._login(turn, job)).problem

    async def login_caveat(self, turn: ResolvedTurn, job: Job) -> str | None:
        is_chatgpt = (await self._login(turn, job)).is_chatgpt
        return not_to_be_shared("Codex's ChatGPT login", "CODEX_API_KEY") if is_chatgpt else None

    def transcript_files(self, native_id: str) -> list[str]:
        return self._home.transcript_files(native_id)

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    def renaming(self, borrowed: Borrowed) -> Renaming:
        return forks.renaming(borrowed)

    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        options, cli, configured = await in_thread(self._resolve, turn, job)
        if needs_named_price(options.request, turn.spec.live):
            options = _priced(options, configured.model or await self._probes.default_model.answer(cli, job) or "")
        found = await login.find(cli, configured, self.home, self.environment, job)
        uses_server = await self._uses_server(options, cli, found, job)
        blank_state = await self._probes.blank_state.answer(cli, job) or {}
        if skills := await self._share_skills(cli, job):
            job.grant.needs = replace(job.grant.needs, programs=[*job.grant.needs.programs, skills])
        scratch, tag = await job.make_scratch(), job.tree.environment()
        baseline, inputs, litter = await in_thread(self._lay_out, options, job, scratch)
        has_rows = await in_thread(self._write_state, turn, inputs.state, blank_state)
        sealed = await job.make_sealed() if turn.is_gated else None
        protocol: CodexProtocol
        basis = None
        if uses_server:
            hook = gate.hook_command(sealed.inside / _SOCKET) if sealed else ""
            launch = await in_thread(Launch.of, options, configured, inputs, tag, found.api_key, hook)
            basis = await in_thread(self._basis, options, cli, configured, launch, job) if has_rows else None
            protocol, arguments = ServerProtocol(options.turn, launch, may_stay=bool(basis)), launch.arguments
        else:
            protocol = ExecProtocol(options.turn)
            arguments = await in_thread(_lay_out_exec, options, inputs, tag, scratch, litter)
        _note_losses(protocol, options, configured, has_rows=has_rows)
        variables = {"CODEX_HOME": str(self.home), "TMPDIR": str(scratch / "tmp"), "PATH": cli.search_path}
        if configured.has_mcp_servers:  # Commands inherit this variable, so it is set only where it is needed.
            variables["RUST_LOG"] = f"{self.environment.get('RUST_LOG') or 'error'},{warnings.MCP_LOG_FILTER}"
        return CodexProgram(
            Command([str(cli.executable), *arguments], turn.cwd, variables | found.variables | turn.bus_variables),
            protocol,
            CodexFiles(
                options, protocol, self._home, baseline, inputs.state, litter, Copies.for_job(job, _MAX_DATABASE_BYTES)
            ),
            gate.HookSocket(sealed.outside / _SOCKET, self.settings.max_line_bytes) if sealed else None,
            basis,
        )

    async def prepare_again(self, turn: ResolvedTurn, job: Job, used: Program) -> Program | None:
        assert isinstance(used, CodexProgram)
        assert used.basis
        if isinstance(self.granted, CodexNeeds):
            if not await in_thread(self.granted.rewrite_home, self._user_home, self.home, used.basis.cli):
                return None
            await self._share_skills(used.basis.cli, job)
        return await in_thread(self._prepare_again, turn, job, used, used.basis, await job.make_scratch())

    def _prepare_again(
        self, turn: ResolvedTurn, job: Job, used: CodexProgram, basis: Basis, scratch: Path
    ) -> Program | None:
        assert isinstance(used.protocol, ServerProtocol)
        assert isinstance(used.files, CodexFiles)
        options, cli, configured = self._resolve(turn, job)
        if needs_named_price(options.request, turn.spec.live):
            options = _priced(options, configured.model or self._probes.default_model.known(cli) or "")
        if not ((path := self._home.rollout(turn.native_id)) and used.files.has_open(path)):
            return None
        size, (baseline, inputs, litter) = path.stat().st_size, self._lay_out(options, job, scratch)
        launch = Launch.of(options, configured, inputs, job.tree.environment(), basis.launch.api_key, basis.launch.hook)
        has_news = baseline.sizes.get(path) != size  # An open thread does not read what is added to its rollout.
        if has_news or self._basis(options, cli, configured, launch, job) != basis:
            return None
        protocol = WarmProtocol(options.turn, launch, used.protocol)
        _note_losses(protocol, options, configured, has_rows=True)
        files = CodexFiles(options, protocol, self._home, baseline, inputs.state, litter, used.files.copies)
        return replace(used, protocol=protocol, files=files)

    def _basis(
        self, options: CodexOptions, cli: Installation, configured: Configured, launch: Launch, job: Job
    ) -> Basis | None:
        """None if the process is not to be kept. Only of the pinned CLI is it known what it reads, and when."""
        turn = options.turn
        files = cli.is_pinned and warmth.fingerprint(configured, turn.cwd, self.outside.home, self._user_home, job)
        for_any_turn = replace(launch, images=[], output_schema=None, refusal="")
        return Basis(cli, configured, for_any_turn, turn.bus_variables, turn.is_gated, files) if files else None

    async def _share_skills(self, cli: Installation, job: Job) -> Path | None:
        """Link a sandbox's home to the handler's copy of Codex's own skills, which is returned."""
        skills = await self._probes.own_skills(cli, job) if self.is_sandboxed and cli.is_pinned else None
        return skills and await in_thread(_link_skills, skills, self.home)

    async def _uses_server(self, options: CodexOptions, cli: Installation, found: login.Login, job: Job) -> bool:
        """Raises `AgentStartFailed` if the turn is gated and the CLI offers only `exec`."""
        turn = options.turn
        is_needed = turn.is_gated or options.asks_people
        # The server reads `otel` only from files and arguments, and ignores a key that a wrapper sets for it.
        if not is_needed and ("otel" in options.settings or (found.problem and not cli.is_pinned)):
            return False
        needs_exec = not cli.is_pinned and await in_thread(wrappers.needs_exec, cli.executable)
        has_server = not needs_exec and await self._probes.has_server.answer(cli, job, insist=is_needed)
        if turn.is_gated and not has_server:
            why = _FOR_EXEC if needs_exec else _NO_SERVER
            raise AgentStartFailed(_NO_GATE.format(executable=cli.executable, why=why))
        return has_server

    async def _login(self, turn: ResolvedTurn, job: Job) -> login.Login:
        _, cli, configured = await in_thread(self._resolve, turn, job)
        return await login.find(cli, configured, self.home, self.environment, job)

    def _resolve(self, turn: ResolvedTurn, job: Job) -> tuple[CodexOptions, Installation, Configured]:
        options = CodexOptions.of(turn, in_workspace=turn.cwd.is_relative_to(self.settings.workspaces_dir))
        if isinstance(self.granted, CodexNeeds):
            options = self.granted.applied_to(options)
        cli = Installation.at(self.executable(options.config.executable), self.environment)
        return options, cli, Configured.read(options, self.home, job)

    def _lay_out(self, options: CodexOptions, job: Job, scratch: Path) -> tuple[Baseline, Inputs, Litter]:
        """Write what the process will read for this turn."""
        cwd, baseline, litter = options.turn.cwd, self._home.prepare(options), Litter(self.home)
        images = [_image_file(image, index, cwd, scratch, job) for index, image in enumerate(options.images.values())]
        named = (
            shown_or_refused(f"additional_directories.{n}", path, job) for n, path in enumerate(options.directories)
        )
        litter.begin([job.shown(cwd), *named])
        return baseline, Inputs(scratch / "state", images), litter

    def _write_state(self, turn: ResolvedTurn, folder: Path, blank_state: dict[str, bytes]) -> bool:
        """Write a new process's databases. Returns False if the thread's rows could not be restored."""
        folder.mkdir()
        for name, data in blank_state.items():
            (folder / name).write_bytes(data)
        return not turn.native_id or state.load_rows(self._home.rows_file(turn.native_id), folder)


def _priced(options: CodexOptions, model: str) -> CodexOptions:
    """The options with the model named outright, so that the one whose price was checked is the one that runs."""
    if model not in prices(options.turn.spec.live):
        raise ModelNotPriced(unpriced(model))
    return replace(options, turn=replace(options.turn, model=model))


def _link_skills(skills: Path, home: Path) -> Path | None:
    """Unpacking these and deleting them again would add a fiftieth to each turn's CPU time."""
    if not skills.is_dir():
        return None
    (link := home / probes.OWN_SKILLS).parent.mkdir(exist_ok=True)
    link.symlink_to(skills)
    return skills


def _note_losses(protocol: CodexProtocol, options: CodexOptions, configured: Configured, *, has_rows: bool) -> None:
    notices, is_exec = protocol.notices, isinstance(protocol, ExecProtocol)
    if not has_rows:
        notices.note_lost_rows()
    if is_exec and options.asks_people:
        notices.note_exec_only("nobody could be asked for approval")
    if not is_exec and "otel" in options.settings:
        notices.note_ignored("codex_config.otel is ignored in a turn that asks about its calls; set it in config.toml")
    if not is_exec and "bypass_hook_trust" in options.settings:
        notices.note_ignored("codex_config.bypass_hook_trust is ignored; trust each hook under hooks.state")
    if configured.untrusted:
        notices.note_ignored("under the approval gate, a project with a .codex folder is untrusted, AGENTS.md and all")


def _lay_out_exec(
    options: CodexOptions, inputs: Inputs, tag: dict[str, str], scratch: Path, litter: Litter
) -> list[str]:
    """Write what only `exec` reads from files, and give its arguments."""
    (scratch / "profile.toml").write_bytes(options.profile().encode())
    schema = None
    if options.request.output_schema is not None:
        schema = scratch / "schema.json"
        schema.write_bytes(jsonio.dumps(options.request.output_schema))
    litter.link_profile(scratch / "profile.toml")  # If the start is cancelled now, the next one removes the link.
    return options.exec_arguments(inputs, tag, litter.profile, schema)


def _image_file(image: str, index: int, cwd: Path, scratch: Path, job: Job) -> Path:
    if decoded := decode_image(image):
        path = scratch / f"image-{index}.{decoded[0]}"
        trees.remove(path)  # An earlier turn of the process may have left anything by this name.
        path.write_bytes(decoded[1])
        return path
    path = shown_or_refused(f"images.{index}", cwd / image, job)
    if not path.is_file():  # Codex would run the turn without the image.
        raise AgentStartFailed(f'images.{index}: "{path}" is not a file on this handler; send the image as a data URL')
    if "," not in str(path):
        return path
    link = scratch / f"image-{index}{path.suffix.replace(',', '')}"  # `--image` splits its value at commas.
    trees.remove(link)
    link.symlink_to(path)
    return link


DRIVER = CodexDriver
