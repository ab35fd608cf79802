"""One agent process's side of a turn, without I/O: events go in, and actions come out."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from turnpike_core.contract.frames import Frame
from turnpike_core.contract.inputs import InputKind
from turnpike_core.contract.turns import Outcome, TurnWarning, Usage
from turnpike_core.errors import AgentCrashed, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.hosts.base import how_it_ended
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

_STDERR_BYTES = 4000

VERDICT_SECONDS = 3600
"""How long a CLI must be willing to wait for a verdict. Its clock runs on while it is paused, or a person is asked."""


@dataclass(frozen=True)
class Ending:
    """How the agent ended its part of a turn."""

    outcome: Outcome
    unfinished: bool = False
    """The agent left off because of a hand-over or a `Later`, and has more to do."""
    last_mark: bytes | None = None
    """Bytes that the transcript gains with the turn's last message. A success stands only once they are stored."""
    model: str = ""
    """The turn's model, if the outcome has tokens that no `Spent` has reported."""


@dataclass(frozen=True)
class Exit:
    """The end of the CLI's process."""

    status: int
    stderr: bytes = b""
    """The end of it."""
    fault: TurnFailed | None = None
    """Why the handler killed the CLI, if its output broke a limit."""
    between_calls: bool = False
    """Whether `KillBetweenCalls` ended it."""

    def failure(self, title: str, kind: type[TurnFailed] = AgentCrashed) -> TurnFailed:
        said = self.stderr[-_STDERR_BYTES:].decode(errors="replace").strip()
        return self.fault or kind(f"{title} {how_it_ended(self.status)}" + (f": {said}" if said else ""))


@dataclass(frozen=True)
class Send:
    """Write a line of JSON to the CLI."""

    line: JsonObject


@dataclass(frozen=True)
class SendAndClose:
    """Write all of the CLI's input."""

    data: bytes


@dataclass(frozen=True)
class Signal:
    number: signal.Signals


@dataclass(frozen=True)
class KillBetweenCalls:
    """Kill the CLI as soon as `ProcessFiles.is_between_calls`. This is for a CLI that cannot be asked to leave off."""


@dataclass(frozen=True)
class SaveState:
    """Have `ProcessFiles.save_state` called now, since the next checkpoint should not miss what has just happened."""


@dataclass(frozen=True, slots=True)
class Emit:
    """Publish one of the CLI's lines, with the AgentEvent frames that it translates to."""

    line: JsonObject | None
    """None for a line that is not for the raw feed. Even with no frames, that shows that the agent is not idle."""
    frames: list[Frame]


@dataclass(frozen=True)
class Spent:
    """Count one call to a model, be it the agent's own, a subagent's or a compaction's."""

    model: str
    """The name that the model's API knows it by."""
    tokens: Usage
    """Counted as in the agent's `usage`."""
    cost_usd: float | None = None
    """None if the CLI gives no cost, which is then estimated."""


@dataclass(frozen=True)
class Recount:
    """Count the CLI's own totals for this turn, in place of all that has been reported in it so far."""

    totals: tuple[Spent, ...]


@dataclass(frozen=True)
class AskGate:
    """Ask whether a tool call may run. The verdict comes to `gate_answered`.

    An answer is for one call with this `function_id` and these `args`, so they must say all that the call will do.
    """

    request_id: str
    function_id: str
    args: JsonObject
    call_id: str = ""
    """The call's `function_call_id` in the frames, which the transcript also gains with the call."""
    for_policy: bool = True
    """Whether the policy is asked, which may in turn refer the call to a person."""
    for_person: InputKind | None = None
    """Has a person asked, even if the policy allows the call."""
    questions: tuple[str, ...] = ()
    """For a question, the texts that its answer must cover."""


@dataclass(frozen=True)
class WithdrawAsk:
    """The CLI no longer waits for this verdict, so nobody is to be kept busy with it."""

    request_id: str


@dataclass(frozen=True)
class Allow:
    by_person: bool = False
    answers: dict[str, str] | None = None
    """For a question: each question's text, and its answer."""


@dataclass(frozen=True)
class Deny:
    reason: str
    """The model is to read it."""
    by_person: bool = False


@dataclass(frozen=True)
class Later:
    """Nobody has answered yet. The call must not run, and the turn is to finish soon, as `unfinished`.

    From then on this is the verdict on every call. The turn is continued once it has `ResolvedTurn.answered`, and
    an approval is the verdict when the same call is asked about again. A denial comes in the prompt alone.
    """


Verdict = Allow | Deny | Later


@dataclass(frozen=True)
class SetTimer:
    """Have `timer_expired` called. There is one timer, so this replaces any earlier one, and None cancels it."""

    seconds: float | None


@dataclass(frozen=True)
class Ready:
    """The CLI may now be prompted."""


@dataclass(frozen=True)
class Finished:
    """The turn is over, and the CLI is idle or gone."""

    ending: Ending


Action = (
    Send
    | SendAndClose
    | Signal
    | KillBetweenCalls
    | SaveState
    | Emit
    | Spent
    | Recount
    | AskGate
    | WithdrawAsk
    | SetTimer
    | Ready
    | Finished
)
Actions = Iterable[Action]


class AgentProtocol(ABC):
    """`start` leads to `Ready`, and each `prompt` to `Finished`. Between turns, the CLI's lines are left unread.

    Any method may raise `TurnFailed` to fail the start or the turn. No shape of line may raise anything else.
    """

    acts_unseen = False
    """Whether the CLI may run commands or change files with no tool call among its frames."""
    detaches_helpers = False
    """Whether the CLI starts its MCP servers in Unix sessions of their own, as it does its commands."""
    may_bring_login = False
    """Whether the CLI, once ready, has found that its project could put another login in place of the handler's."""

    @property
    @abstractmethod
    def native_id(self) -> str | None:
        """The conversation that the CLI is writing, once known. A fork or `/clear` changes it."""

    @property
    @abstractmethod
    def prompt_mark(self) -> bytes | None:
        """Bytes that the transcript gains with this turn's prompt. Once they are stored, the turn can be continued."""

    @property
    def grace_seconds(self) -> float:
        """How long the CLI's own programs may take to end, before they are taken for commands that it has left."""
        return 0

    @property
    def reusable(self) -> bool:
        """Whether the process is worth keeping, after a turn that it finished undisturbed."""
        return False

    def suits(self, turn: ResolvedTurn) -> bool:
        """Whether this used process would run the turn just as a new one would."""
        return False

    def start(self) -> Actions:
        yield Ready()

    def assign(self, turn: ResolvedTurn) -> Actions:
        """Give a spare, which is `Ready` once already, its session. This leads to `Ready` again, or raises."""
        yield Ready()

    @abstractmethod
    def prompt(self, turn: ResolvedTurn) -> Actions: ...

    @abstractmethod
    def receive(self, line: JsonObject, at_ms: int) -> Actions: ...

    def receive_stderr(self, lines: bytes) -> Actions:
        return ()

    @abstractmethod
    def interrupt(self) -> Actions:
        """Have the turn finish soon, with an aborted outcome, wherever the agent is."""

    @abstractmethod
    def hand_over(self) -> Actions:
        """Have the turn finish between two tool calls, as `unfinished`, unless the agent finishes first."""

    def steer(self, message: Steer) -> Actions:
        """Give the model a further message in this turn, and end no command for it. This may come right after `prompt`.

        It may be passed over, as when the turn is ending: what the transcript lacks is sent again by the turn's next
        handler, or becomes the next turn. So after `Finished`, the CLI must not act on a message that it still holds.
        """
        return ()

    def steer_marks(self, message: Steer) -> tuple[bytes, ...]:
        """The transcript gains one of these in the very line that has the message, and none of them otherwise."""
        return ()

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        return ()

    def timer_expired(self) -> Actions:
        return ()

    @abstractmethod
    def exited(self, exit: Exit) -> Actions:
        """The CLI is gone, during its start or a turn. This must finish the turn or raise."""


def input_withdrawn(what: str) -> TurnWarning:
    message = f"the model's API refused {what}, which was taken out of the conversation; send it in another form"
    return TurnWarning(code="input_withdrawn", message=message)
