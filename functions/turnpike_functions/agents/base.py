"""What a handler needs of an agent. A folder beside this file implements it for each CLI."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Outcome, TurnSpec, TurnWarning
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.guard import ProcessTree

# What an agent is told when it takes up a turn that another handler began.
CARRY_ON = (
    "Your work was paused to move it to another machine; nobody asked you to stop. Carry on with the request above "
    "from where you were. Do not repeat finished steps, and if one was cut short, check its effect first."
)


def input_withdrawn(what: str) -> TurnWarning:
    message = f"the model's API refused {what}, which was taken out of the conversation; send it in another form"
    return TurnWarning(code="input_withdrawn", message=message)


@dataclass(frozen=True)
class Launch:
    """One turn, as an agent needs to know it."""

    spec: TurnSpec
    cwd: Path
    """An existing directory."""
    model: str = ""
    """Empty for the agent's default."""
    native_id: str | None = None
    """The conversation to resume. Its transcript is in place under the agent's home."""
    continuing: bool = False
    """The prompt is in the transcript already: carry the turn on, and never send it again."""
    turns_used: int = 0
    """What earlier handlers of this turn have used of its `max_turns`."""
    budget_usd: float | None = None
    """What the turn may still spend, if the session's cost is capped."""
    usage: dict[str, int] | None = None
    """The record's usage before this turn."""


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    unfinished: bool = False
    """The agent left off because of `hand_over`, and has more to do."""
    last_mark: bytes | None = None
    """Bytes that the transcript gains with the turn's last message. A success stands only once they are stored."""


class Listener(Protocol):
    """The turn that a process reports to."""

    def emit(self, line: JsonObject, frames: list[Frame]) -> None:
        """Take one of the agent's lines, with the AgentEvent frames that it translates to. Never blocks."""

    async def denial(self, function_id: str, args: JsonObject) -> str | None:
        """Ask the approval gate about a tool call: None if it is allowed, else the reason. Never raises."""


class Process(Protocol):
    """A started agent that has not been prompted, or that has finished a turn and may take another."""

    @property
    def native_id(self) -> str | None:
        """The conversation that it is writing, once known. A fork or `/clear` changes it."""

    @property
    def prompt_mark(self) -> bytes | None:
        """Bytes that the transcript gains with this turn's prompt. Once they are stored, the turn can be continued."""

    def suits(self, launch: Launch) -> bool:
        """Whether this used process would run `launch` just as a new one would."""

    @property
    def reusable(self) -> bool:
        """Whether it is worth keeping after `run`, for its session's next turn."""

    @property
    def acts_unseen(self) -> bool:
        """Whether it may run commands or change files with no tool call among its frames."""

    async def run(self, launch: Launch, listener: Listener) -> Ending:
        """Give it the prompt and report its lines until it is idle. Raises `TurnFailed` if it ends without a result."""

    async def interrupt(self) -> None:
        """Make `run` return soon, with an aborted outcome, wherever the agent is. Never raises."""

    def hand_over(self) -> None:
        """Make `run` return between two tool calls, unless the agent finishes first."""

    async def close(self) -> None:
        """Release its pipes and files, after its `ProcessTree` has ended it. Never raises, and may be repeated."""


class Agent(Protocol):
    @property
    def contract(self) -> AnyContract: ...

    @property
    def home(self) -> Path:
        """The directory that its transcripts lie under."""

    async def problem(self, configured_executable: str) -> str | None:
        """Why this machine cannot run its turns and how to mend that (no CLI, no login), or None."""

    def transcript_files(self, native_id: str) -> list[str]:
        """The files that exist here of all that a resume needs, relative to `home`. Empty without the main one.

        The main one comes first. A file that is no longer there is dropped from the stored transcript.
        """

    def forget(self, native_id: str) -> None:
        """Delete all that `home` holds of this conversation, and nothing else."""

    async def start(self, launch: Launch, tree: ProcessTree, scratch: Path) -> Process:
        """Start the CLI in a session of its own, without prompting it. Raises `AgentStartFailed` with its reason.

        `scratch` is an empty private directory with a short path, which is removed after the process.
        If this is cancelled, the caller ends the `ProcessTree`.
        """
