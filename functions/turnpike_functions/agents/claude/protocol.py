"""One Claude Code process: its start, its turns, and the ways to stop it."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import AgentCrashed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_functions.agents.claude import omissions, spare, steering
from turnpike_functions.agents.claude.asking import Asking
from turnpike_functions.agents.claude.messages import TITLE, control_request, mark, to_sdk, user_message
from turnpike_functions.agents.claude.omissions import Omissions
from turnpike_functions.agents.claude.progress import Progress, is_for_callers
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.claude.spending import ASK_SECONDS, Spending
from turnpike_functions.agents.claude.start import Start
from turnpike_functions.agents.claude.steering import Steering
from turnpike_functions.agents.claude.translate import Translator
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    AskGate,
    Emit,
    Ending,
    Exit,
    Finished,
    SetTimer,
    Verdict,
    input_withdrawn,
)
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

_IDLE_GRACE_SECONDS = 3.0  # A CLI that has given its result may be silent for this long without saying that it is idle.
_REPORT_GRACE_SECONDS = 30.0  # It gets longer where a subagent's report may be about to start another round.
_STATUS_SECONDS = 1
# The model reads why a round was stopped.
_FOR_A_MOVE = "Paused to move to another machine."
_FOR_A_PERSON = "Paused to wait for a person."
_FOR_A_MESSAGE = "Paused for a further message from the user. Carry on with both."


class _Question(NamedTuple):
    """A control request of ours that the CLI has yet to answer."""

    request_id: str
    then: Callable[[JsonObject], Actions]
    """Takes the response, which is empty if none came in time."""


class ClaudeProtocol(AgentProtocol):
    """The process is `starting` until its first prompt.

    Each turn is `running`, and then `closing` while the CLI is asked what its lines left out. Between turns the process
    is `idle`.
    """

    def __init__(
        self, setup: Setup, native_id: str, real_cwd: Path, start: Start, warnings: Sequence[TurnWarning] = ()
    ) -> None:
        """`warnings` are those that were known before the process started."""
        self.acts_unseen = setup.loads_extensions
        self.native_ids = [native_id]
        """All the conversations that the process has written, the current one last."""
        self.images_sent = 0
        """With the latest prompt."""
        self._setup, self._start = setup, start
        self._cwds: tuple[str, ...] = (str(setup.cwd), str(real_cwd))
        self._state: Literal["starting", "idle", "running", "closing"] = "starting"
        self._question: _Question | None = None
        self._exit: Exit | None = None
        self._progress, self._translator = Progress(prompt_id=""), Translator("")
        self._omissions = Omissions(setup.options, warnings, waits=setup.waits)
        self._asking, self._steering = Asking(setup, self._omissions), Steering(setup, self._progress)
        self._spending = Spending()
        self._as_new = setup.outlives_a_turn
        self._interrupted = self._handing_over = self._left_off = False

    @property
    def native_id(self) -> str:
        return self.native_ids[-1]

    @property
    def prompt_mark(self) -> bytes | None:
        return mark(self._progress.prompt_id) if self._progress.prompt_id else None

    @property
    def input_refused(self) -> bool:
        return bool((error := self._progress.api_error) and error.blames_input)

    @property
    def reusable(self) -> bool:
        return self._as_new and self._progress.over and not self._progress.commands

    def suits(self, turn: ResolvedTurn) -> bool:
        return turn.native_id == self.native_id and not turn.continuing and Setup.of(turn) == self._setup

    def start(self) -> Actions:
        return ()  # The SDK begins the handshake.

    def assign(self, turn: ResolvedTurn) -> Actions:
        self._setup, self._cwds = Setup.of(turn), (str(turn.cwd),)
        return self._start.claim(spare.claim(self._setup))

    def prompt(self, turn: ResolvedTurn) -> Actions:
        start, self._start = self._start, Start()
        self._state, self._translator = "running", Translator(turn.model)
        prompt_id = start.taken_up.entry_id if start.taken_up else str(uuid.uuid4())
        self._progress = Progress(prompt_id, self._progress.process_cost_usd)
        self._asking = Asking(self._setup, self._omissions, turn.approval)
        self._steering = Steering(self._setup, self._progress)
        # A slash command may change the model, the mode or the conversation.
        self._as_new &= not turn.prompt.lstrip().startswith("/")
        self.images_sent = sum(attached.is_image for attached in turn.attachments)
        self._spending = Spending(self._spending)
        yield from self._spending.begin(resumed=bool(turn.native_id))
        if start.taken_up:
            yield Emit(None, [self._translator.resumed(start.taken_up.tool_use, start.lines[-1][1])])
        else:
            verbatim = self._setup.options.verbatim_prompts
            yield user_message(prompt_id, turn.prompt, turn.attachments, verbatim=verbatim, notice=turn.notice)
        for line, at_ms in start.lines:
            yield from self.receive(line, at_ms)

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case _ if self._state == "starting":
                yield from self._start.receive(line, at_ms)
            case {"type": "sdk", "event": "after_tools"}:
                yield from self._after_tools(line["id"], as_object(line["batch"]))
            case {"type": "sdk"}:
                yield from self._asking.receive(line)
            case {"type": "control_response"}:
                response = as_object(line.get("response"))
                yield from self._spending.receive(response)
                if self._question and response.get("request_id") == self._question.request_id:
                    yield from self._answered(response)
            case _ if self._state == "running":
                yield from self._follow(line, at_ms)
            case _:
                self._as_new = False

    def receive_stderr(self, lines: bytes) -> Actions:
        self._omissions.note_stderr(lines.decode(errors="replace"))
        return ()

    def interrupt(self) -> Actions:
        """This stops the main conversation, its subagents, and a prompt that has not begun."""
        self._interrupted = True
        if self._state == "running":
            yield control_request(uuid.uuid4().hex, {"subtype": "interrupt", "cancel_queued": True})

    def hand_over(self) -> Actions:
        self._handing_over = True
        return ()

    def steer(self, message: Steer) -> Actions:
        self._steering.add(message)
        return self._start_round()

    def steer_marks(self, message: Steer) -> tuple[bytes, ...]:
        return steering.marks(message)

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        return self._asking.answered(asked, verdict)

    def timer_expired(self) -> Actions:
        if self._state == "starting":
            return self._start.timer_expired()
        is_at_work = self._state == "running" and not self._progress.resting
        return self._spending.ask() if is_at_work else self._stop_waiting()

    def exited(self, exit: Exit) -> Actions:
        self._exit = exit
        if self._state == "starting":
            raise self._start.failure(exit)
        return self._stop_waiting()

    def _stop_waiting(self) -> Actions:
        """Go on without the answer to an open question, or without the line that would say that the CLI is idle."""
        return self._answered({}) if self._question else self._close_turn()

    # A turn

    def _follow(self, line: JsonObject, at_ms: int) -> Actions:
        progress = self._progress
        progress.note(line)
        self._omissions.note(line)
        if progress.native_id not in (None, self.native_id):
            self.native_ids = [*self.native_ids[-100:], str(progress.native_id)]
        if is_for_callers(line):
            yield Emit(line, self._translator.frames(line, at_ms))
        yield from self._spending.follow(line, at_ms)
        if self._interrupted and line.get("subtype") in ("init", "task_started"):
            yield from self.interrupt()  # This round or task began too late for the first interrupt.
        yield from self._start_round()
        if progress.over:
            yield from self._close_turn()
        elif progress.resting:
            yield SetTimer(_REPORT_GRACE_SECONDS if progress.had_subagents else _IDLE_GRACE_SECONDS)
        else:
            yield SetTimer(ASK_SECONDS if self._spending.has_question else None)

    @property
    def _is_ending(self) -> bool:
        return self._interrupted or self._handing_over or bool(self._asking.put_off)

    def _start_round(self) -> Actions:
        """Start a round for a steering message that the last one did not take, unless the turn is to end with that."""
        progress = self._progress
        if self._state == "running" and progress.between_rounds and progress.succeeded and not self._is_ending:
            for message in self._steering.start_round():
                self._left_off = False
                yield from (message, SetTimer(None))

    def _after_tools(self, request_id: str, batch: JsonObject) -> Actions:
        """All the calls of one model response have their results, and the CLI asks whether to go on."""
        calls = as_objects(batch.get("tool_calls"))
        if subagent := as_text(batch.get("agent_id")):  # To a hand-over, all of a subagent's work is one step.
            yield to_sdk(request_id, leave_off=_FOR_A_PERSON if self._asking.stops_subagent(subagent, calls) else None)
            return
        options = self._setup.options
        self._as_new &= batch.get("permission_mode") == options.permission_mode and batch.get("cwd") in self._cwds
        self._progress.steps += 1
        has_output = any(call.get("tool_name") == "StructuredOutput" for call in calls)
        is_last = has_output or self._progress.steps == options.max_turns
        reason = self._reason_to_leave_off(has_output=has_output, is_last=is_last)
        self._left_off |= reason is not None
        yield from self._steering.withdraw() if reason or is_last or self._is_ending else self._steering.fold_in()
        yield to_sdk(request_id, leave_off=reason)

    def _reason_to_leave_off(self, *, has_output: bool, is_last: bool) -> str | None:
        if self._asking.put_off:
            return _FOR_A_PERSON
        if self._handing_over:
            return None if self._progress.subagents or has_output else _FOR_A_MOVE
        return _FOR_A_MESSAGE if self._steering.needs_a_round and not is_last else None

    # A turn's end

    def _close_turn(self) -> Actions:
        self._state = "closing"
        if self._interrupted and self._progress.had_subagents:
            return self._ask({"subtype": "get_usage"}, _STATUS_SECONDS, self._count_subagents)
        return self._check_servers()

    def _count_subagents(self, response: JsonObject) -> Actions:
        session = as_object(as_object(response.get("response")).get("session"))
        self._progress.add_unreported_cost(session.get("total_cost_usd"))
        return self._check_servers()

    def _check_servers(self) -> Actions:
        """An MCP server may have been slow to start, or may have died since."""

        def note(response: JsonObject) -> Actions:
            now = as_objects(as_object(response.get("response")).get("mcpServers"))
            self._omissions.note_servers(now or self._omissions.servers)
            return self._finish()

        return (
            self._ask({"subtype": "mcp_status"}, _STATUS_SECONDS, note) if self._omissions.servers else self._finish()
        )

    def _finish(self) -> Actions:
        progress = self._progress
        outcome = self._warned(progress.outcome(capped_by_session=self._setup.capped_by_session))
        failure = self._exit.failure(TITLE) if self._exit and not progress.resting else None
        self._state = "idle"
        self._as_new &= not (outcome.is_error or self._asking.put_off)
        if self._interrupted:
            yield Finished(Ending(outcome.aborted()))
        elif progress.result is None:
            raise failure or AgentCrashed(f"{TITLE} dropped the prompt without a result")
        elif failure:
            yield Finished(Ending(outcome.failed(failure)))
        else:
            unfinished = self._left_off and progress.result.get("terminal_reason") == "hook_stopped"
            unfinished |= bool(self._asking.put_off) and not outcome.is_error
            last_mark = mark(progress.last_message_id) if progress.last_message_id else None
            yield Finished(Ending(outcome, unfinished, last_mark))

    def _warned(self, outcome: Outcome) -> Outcome:
        found, self._omissions = self._omissions, Omissions(self._setup.options, waits=self._setup.waits)
        self._as_new &= not found.lasting
        more = [input_withdrawn("some input")] if self.input_refused else []
        finished = not (outcome.is_error or self._interrupted or self._left_off or self._asking.put_off)
        if finished and self._setup.options.output_format and "structured_output" not in outcome.extra:
            more.append(omissions.no_structured_output())
        return found.applied_to(outcome).warned(more)

    # Control requests

    def _ask(self, request: JsonObject, seconds: float, then: Callable[[JsonObject], Actions]) -> Actions:
        if self._exit:
            return then({})
        self._question = _Question(uuid.uuid4().hex, then)
        return control_request(self._question.request_id, request), SetTimer(seconds)

    def _answered(self, response: JsonObject) -> Actions:
        question, self._question = self._question, None
        assert question
        return question.then(response)
