"""What a handler needs of an agent. A driver describes programs and reads files; it starts and awaits no agent."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self, cast

from turnpike_core.agents.entry import AgentEntry
from turnpike_core.config.settings import Settings
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Record, TurnSpec
from turnpike_core.errors import AgentStartFailed, InvalidRequest
from turnpike_core.runtime import trees
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.protocol import AgentProtocol, Ending
from turnpike_functions.hosts.base import Command, Job, how_it_ended
from turnpike_functions.hosts.grant import Grant, passed_on
from turnpike_functions.turn.resolve import ResolvedTurn

_VERSION_SECONDS = 20


class ProcessFiles:
    """The disk work that goes with one of the agent's processes. These methods block, and are called in a thread."""

    def load_state(self) -> None:
        """Put the transcript where the CLI keeps it, once the CLI is ready and has made that place."""

    def save_state(self) -> None:
        """Bring the transcript's files up to date with what the CLI keeps elsewhere. This is called every second."""

    def is_between_calls(self) -> bool:
        """Whether a kill at this moment would lose nothing. This is polled after `KillBetweenCalls`."""
        return False

    def review(self, ending: Ending) -> Ending:
        """Add to a turn's ending what only the files can tell."""
        return ending

    def clean_up(self, pid: int | None) -> None:
        """Remove what the killed process left outside its scratch directory. `pid` is None if it never started."""


class Adapter(Protocol):
    """A vendor's library that speaks part of the CLI's protocol. It stands between the CLI and the `AgentProtocol`."""

    async def run(self, to_cli: Callable[[JsonObject], None], to_protocol: Callable[[JsonObject], None]) -> NoReturn:
        """This runs from the start of the process, and is cancelled at its end."""

    def intercept_from_cli(self, line: JsonObject) -> bool:
        """Pass a line of the CLI's to the library if it wants it. Returns True if the protocol is not to see it."""

    def intercept_from_protocol(self, line: JsonObject) -> bool:
        """Pass a line of the protocol's to the library if it wants it. Returns True if the CLI is not to get it."""


@dataclass(frozen=True)
class Program:
    """A process of the agent that is yet to be started."""

    command: Command
    protocol: AgentProtocol
    files: ProcessFiles | None = None
    adapter: Adapter | None = None


class Driver(ABC):
    def __init__(self, entry: AgentEntry, settings: Settings, environment: Mapping[str, str]) -> None:
        self.entry, self.settings = entry, settings
        self.environment = environment
        """The variables that the agent's programs inherit."""
        self.home = entry.home(environment)
        """The directory that its transcripts lie under."""
        self.outside: Self = cast(Self, self)
        """The driver that has the operator's environment and home. That is another one only in a sandbox."""
        self.granted = CliNeeds()
        """What `needs` asked for, in a sandbox."""

    @property
    def is_sandboxed(self) -> bool:
        return self.outside is not self

    def needs(self, config: AgentConfig, live: LiveSettings) -> CliNeeds:
        """What the CLI needs in a sandbox. This blocks, and raises `AgentStartFailed` if it could not work in one."""
        raise AgentStartFailed(f"{self.entry.contract.title} cannot run in a sandbox; leave it out of `agents`")

    async def granting(self, grant: Grant, home: Path, config: AgentConfig, live: LiveSettings) -> Self:
        """Grant a sandbox what the CLI needs, and give the driver for a CLI whose user has this home."""
        grant.needs = needs = await in_thread(self.needs, config, live)
        variables = {**passed_on(self.environment, self.settings), **needs.variables, "HOME": str(home)}
        grant.environment = variables | {self.entry.home_variable: str(home / self.entry.default_home)}
        inside = type(self)(self.entry, self.settings, grant.environment)
        inside.outside, inside.granted = self, needs
        return inside

    async def for_checks(self, config: AgentConfig, live: LiveSettings, job: Job) -> Self:
        """The driver to ask for its `problem` and its `version`. Raises `AgentStartFailed` or `OSError`."""
        if not job.host.isolates:
            return self
        inside = await self.granting(job.grant, await job.make_scratch() / "home", config, live)
        await in_thread(self._check_hidden, inside.granted, job)
        await in_thread(inside.reset_home)
        return inside

    def _check_hidden(self, needs: CliNeeds, job: Job) -> None:
        """A link among the operator's skills, or a variable that names a folder, can mount more than was meant."""
        logins = (self.home, *needs.login_files, *(api.key.file for api in needs.apis if api.key.file))
        sessions = (self.settings.homes_dir, self.settings.workspaces_dir, job.host.scratch)
        for what, paths in (("a login or its address", logins), ("other sessions' files", sessions)):
            for path in paths:
                with suppress(PermissionError):
                    raise AgentStartFailed(
                        f'every sandbox would see {what}, in "{job.shown(path)}"; move that, or narrow sandbox_mounts '
                        f"and what {self.entry.contract.title}'s configuration links to"
                    )

    def reset_home(self) -> None:
        """Make a sandbox's home ready for a new process. This blocks."""
        user_home = Path(self.environment["HOME"])
        user_home.mkdir(mode=0o700, parents=True, exist_ok=True)
        user_home.chmod(0o700)
        trees.make_directory(user_home, self.home.relative_to(user_home).as_posix())
        self.granted.write_home(user_home, self.home)

    @abstractmethod
    def locate(self, named: str) -> Path:
        """The named CLI, or the default one if the name is empty. This blocks, and raises `AgentStartFailed`."""

    @abstractmethod
    async def login_problem(self, turn: ResolvedTurn, job: Job) -> str | None:
        """Why this turn would have no login, and how to mend that. Whether a login is valid shows only in a turn.

        Raises as `prepare` does.
        """

    async def login_caveat(self, turn: ResolvedTurn, job: Job) -> str | None:
        """What may spoil this turn's login later on, and how to prevent that. Raises as `prepare` does."""
        return None

    @abstractmethod
    async def prepare(self, turn: ResolvedTurn, job: Job) -> Program:
        """Write what the CLI will read, and describe its process. Raises `AgentStartFailed` or `OSError`."""

    async def prepare_again(self, turn: ResolvedTurn, job: Job, used: Program) -> Program | None:
        """`prepare` for a paused process whose protocol `suits` the turn. None, or its errors, have a new one started.

        If the result is not `used` itself, its protocol and files take over, beginning with `AgentProtocol.start`.
        """
        return used

    def spare_kind(self, turn: ResolvedTurn) -> object | None:
        """What a process must have been started with to run this first turn just as a new one would.

        Kinds are compared, and outlive the turn, so they hold nothing of its session. None if no spare can serve.
        This blocks, and raises as `prepare` does.
        """
        return None

    async def prepare_spare(self, kind: Any, job: Job) -> Program:
        """`prepare` for a process that is to wait for `AgentProtocol.assign`. `kind` is from `spare_kind`."""
        raise AgentStartFailed(f"{self.entry.contract.title} cannot be started ahead")

    @abstractmethod
    def transcript_files(self, native_id: str) -> list[str]:
        """The files that exist here of all that a resume needs, relative to `home`. Empty without the main one.

        The main one comes first. A file that is no longer there is dropped from the stored transcript. This blocks.
        """

    @abstractmethod
    def forget(self, native_id: str) -> None:
        """Delete all that `home` holds of this conversation, and nothing else. This blocks."""

    @abstractmethod
    def renaming(self, borrowed: Borrowed) -> Renaming:
        """How a fork's conversation gets ids and files of its own. This blocks, and raises `TranscriptLost`."""

    def local_record_fields(self, native_id: str) -> JsonObject:
        """The fields by which a stock worker's record leads to the conversation's files here. This blocks."""
        return {}

    def is_same_message(self, one: bytes, other: bytes) -> bool:
        """Whether two lines, each from a copy of one conversation, stand for the same message."""
        return one == other

    def collect(self, native_id: str) -> None:  # noqa: B027 (most CLIs resume from the files themselves)
        """Update the transcript's files from where the bare CLI keeps conversations, if that differs. This blocks."""

    def deliver(self, native_id: str, cwd: str) -> None:  # noqa: B027
        """The reverse of `collect`, so that the bare CLI can resume the conversation in `cwd`. This blocks."""

    def executable(self, configured: str) -> Path:
        """The CLI to run. This handler's own setting outranks the fleet's configuration. This blocks."""
        return self.locate(self.settings.executable(self.entry.name) or configured)

    async def problem(self, config: AgentConfig, live: LiveSettings, job: Job) -> str | None:
        """Why this machine cannot run the agent's turns, and how to mend that."""
        try:
            await in_thread(self.executable, config.executable)
            if not self.settings.require_login:
                return None
            return await self.login_problem(await self._plain_turn(config, live, job), job)
        except (AgentStartFailed, InvalidRequest, OSError) as error:
            return str(error)

    async def caveat(self, config: AgentConfig, live: LiveSettings, job: Job) -> str | None:
        """A warning for the operator of a machine that has no `problem`."""
        if self.is_sandboxed:
            return self.granted.caveat(self.entry.contract.title)
        with suppress(AgentStartFailed, InvalidRequest, OSError):
            return await self.login_caveat(await self._plain_turn(config, live, job), job)
        return None

    async def version(self, configured: str, job: Job) -> str:
        """Raises `AgentStartFailed` or `OSError` if the CLI does not run."""
        return await version_of([str(await in_thread(self.executable, configured))], job)

    async def _plain_turn(self, config: AgentConfig, live: LiveSettings, job: Job) -> ResolvedTurn:
        """The first turn of a session whose request holds only a prompt. An empty directory is its workspace."""
        contract = self.entry.contract
        model, cwd = contract.sticky(contract.request_model.parse({}), Record(session_id=""), config)
        cwd = cwd if await in_thread(os.path.isdir, cwd) else ""
        spec = TurnSpec(prompt="", request={}, config=config.model_dump(mode="json"), live=live)
        directory = Path(cwd or await job.make_scratch() / "tmp").absolute()
        return ResolvedTurn(spec, directory, model=model, named_cwd=cwd, is_gated=contract.is_gated(config, live))


def shown_or_refused(field: str, path: Path, job: Job) -> Path:
    """`Job.shown` for the path in a request's field. This blocks, and raises `AgentStartFailed`."""
    try:
        return job.shown(path)
    except OSError as error:
        raise AgentStartFailed(f"{field} cannot be used: {error}") from None


def not_to_be_shared(login: str, key: str) -> str:
    """The caveat for a stored login whose token the CLI replaces from time to time."""
    return (
        f"{login} must not be copied to other handlers, since the first to renew its token may log the others out; "
        f"give a fleet {key}, or each handler a login of its own"
    )


async def version_of(program: Sequence[str], job: Job, variables: Mapping[str, str] | None = None) -> str:
    """Raises `AgentStartFailed` or `OSError` if the program does not run."""
    status, output = await job.run(Command((*program, "--version"), Path(), variables or {}), _VERSION_SECONDS)
    if status != 0:
        raise AgentStartFailed(f"`{program[-1]} --version` {how_it_ended(status)}")
    found = re.search(rb"[0-9]+(\.[0-9]+)+", output)
    return found[0].decode() if found else "unknown"
