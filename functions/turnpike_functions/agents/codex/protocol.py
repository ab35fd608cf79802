"""What Codex's two ways of running a turn share, and the simpler one: `codex exec`, from its prompt to its exit."""

import signal

from turnpike_core.contract.turns import Outcome
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.codex import failures, rollout
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.agents.codex.spending import Spending
from turnpike_functions.agents.codex.translate import Translator
from turnpike_functions.agents.codex.warnings import Notices
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    Emit,
    Ending,
    Exit,
    Finished,
    KillBetweenCalls,
    SendAndClose,
    SetTimer,
    Signal,
)
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

EXIT_SECONDS = 1.5  # A CLI that has finished or was interrupted has this long to exit.


class CodexProtocol(AgentProtocol):
    """It follows a turn by the lines of `exec --json`. Its endings lack what was spent, which the rollout tells."""

    acts_unseen = True  # Codex prints nothing of a subagent's commands, or of a command that its sandbox cut short.

    def __init__(self, turn: ResolvedTurn) -> None:
        self.seen, self.notices, self.spending = Translator(turn.model), Notices(), Spending()
        self.interrupted = self.was_steered = False
        self.may_stay = False
        """Whether the process could run another turn, for all that is known so far."""
        self.exit: Exit | None = None
        self._resumed, self._prompt = turn.native_id, clean(turn.prompt_with_texts)

    @property
    def native_id(self) -> str | None:
        return self._resumed or self.seen.thread_id

    @property
    def prompt_mark(self) -> bytes:
        return rollout.prompt_mark(self._prompt)

    def receive_stderr(self, lines: bytes) -> Actions:
        self.notices.read_log(lines)
        return ()

    def hand_over(self) -> Actions:
        yield KillBetweenCalls()  # An interrupt would tell the model that the user aborted the turn.

    def timer_expired(self) -> Actions:
        yield Signal(signal.SIGKILL)

    def exited(self, exit: Exit) -> Actions:
        self.exit = exit
        yield Finished(self._ending(exit))

    def _emit(self, line: JsonObject, at_ms: int) -> Emit:
        self.notices.read_line(line)
        return Emit(line, self.seen.frames(line, at_ms))

    @property
    def _strayed(self) -> bool:
        """Whether Codex began a new thread where it was to resume one."""
        return self.seen.thread_id not in (None, self.native_id)

    def _success(self) -> Ending:
        outcome = Outcome(result=self.seen.result, ended_commands=self.seen.running_commands)
        return Ending(outcome, last_mark=rollout.TURN_END_MARK)

    def _ending(self, exit: Exit) -> Ending:
        seen = self.seen
        if self._strayed:
            return Ending(Outcome().failed(failures.lost_thread(f"it began a new thread in place of {self._resumed}")))
        if seen.completed and seen.failure is None:
            return self._success()
        if self.interrupted:
            return Ending(Outcome().aborted())
        if seen.failure is not None:
            code = failures.api_error_code(seen.failure)
            return Ending(Outcome(result=seen.failure, stop_reason="error", is_error=True, error_code=code))
        if exit.between_calls:
            return Ending(Outcome(), unfinished=True)
        failure = exit.fault or failures.exit_error(exit.status, exit.stderr, seen.notice, began=seen.began)
        return Ending(Outcome().failed(failure))


class ExecProtocol(CodexProtocol):
    """For a CLI whose app-server cannot be used. It can be neither steered nor asked about a call."""

    def prompt(self, turn: ResolvedTurn) -> Actions:
        yield SendAndClose(self._prompt.encode())

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        was_ending = self.seen.finished or self.interrupted
        yield self._emit(line, at_ms)
        if self._strayed:
            yield Signal(signal.SIGKILL)
        elif self.seen.finished and not was_ending:
            yield SetTimer(EXIT_SECONDS)

    def steer(self, message: Steer) -> Actions:
        self.notices.note_exec_only("a steering message had to wait for the next turn")
        return ()

    def interrupt(self) -> Actions:
        if not (self.interrupted or self.seen.finished):
            self.interrupted = True
            yield Signal(signal.SIGINT)  # Codex then ends its commands, and records that the turn was aborted.
            yield SetTimer(EXIT_SECONDS)
