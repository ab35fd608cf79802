"""One Claude Code process: its start, its turns, and the ways to stop it."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from turnpike_core.agents.claude.frames import PROVIDER
from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import AgentCrashed, AgentStartFailed, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.claude import omissions
from turnpike_functions.agents.claude.omissions import Omissions
from turnpike_functions.agents.claude.progress import Progress, cause, is_for_callers, lost_transcript
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.claude.translate import Translator
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    AskGate,
    Deny,
    Emit,
    Ending,
    Exit,
    Finished,
    Ready,
    Send,
    SetTimer,
    Verdict,
    input_withdrawn,
)
from turnpike_functions.turn.resolve import ResolvedTurn

_TITLE = "Claude Code"
_IDLE_GRACE_SECONDS = 3.0  # A CLI that has given its result may be silent for this long without saying that it is idle.
_REPORT_GRACE_SECONDS = 30.0  # It gets longer where a subagent's report may be about to start another round.
_SETTINGS_SECONDS = 60
_STATUS_SECONDS = 1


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
        self,
        setup: Setup,
        native_id: str,
        real_cwd: Path,
        late_settings: JsonObject | None = None,
        warnings: Sequence[TurnWarning] = (),
    ) -> None:
        """`warnings` are those that were known before the process started."""
        self.acts_unseen = setup.loads_extensions
        self.native_ids = [native_id]
        """All the conversations that the process has written, the current one last."""
        self.images_sent = 0
        """With the latest prompt."""
        self._setup, self._late_settings = setup, late_settings
        self._cwds = (str(setup.cwd), str(real_cwd))
        self._state: Literal["starting", "idle", "running", "closing"] = "starting"
        self._early_lines: list[tuple[JsonObject, int]] = []
        self._question: _Question | None = None
        self._exit: Exit | None = None
        self._progress, self._translator = Progress(prompt_id=""), Translator("")
        self._omissions = Omissions(setup.options, warnings)
        self._as_new = setup.outlives_a_turn
        self._interrupted = self._handing_over = self._left_off = False

    @property
    def native_id(self) -> str:
        return self.native_ids[-1]

    @property
    def prompt_mark(self) -> bytes | None:
        return _mark(self._progress.prompt_id)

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

    def prompt(self, turn: ResolvedTurn) -> Actions:
        self._state, self._translator = "running", Translator(turn.model)
        self._progress = Progress(str(uuid.uuid4()), self._progress.process_cost_usd)
        # A slash command may change the model, the mode or the conversation.
        self._as_new &= not turn.prompt.lstrip().startswith("/")
        self.images_sent = sum(attached.is_image for attached in turn.attachments)
        # The text comes last, since the CLI looks only there for commands and mentions.
        notice = [{"type": "text", "text": turn.notice}] if turn.notice else []
        content = [*notice, *map(_block, turn.attachments), {"type": "text", "text": turn.prompt}]
        yield Send(
            {
                "type": "user",
                "uuid": self._progress.prompt_id,
                "session_id": "",
                "parent_tool_use_id": None,
                "message": {"role": "user", "content": content},
                **({"client_composed": True} if self._setup.options.verbatim_prompts else {}),
            }
        )
        early, self._early_lines = self._early_lines, []
        for line, at_ms in early:
            yield from self.receive(line, at_ms)

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case {"type": "sdk"}:
                yield from self._hear_sdk(line)
            case {"type": "control_response"}:
                response = as_object(line.get("response"))
                if self._question and response.get("request_id") == self._question.request_id:
                    yield from self._answered(response)
            case _ if self._state == "starting":
                self._early_lines.append((line, at_ms))  # Start-up hooks print these, and they belong to the turn.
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
            yield _control_request(uuid.uuid4().hex, {"subtype": "interrupt", "cancel_queued": True})

    def hand_over(self) -> Actions:
        self._handing_over = True
        return ()

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        denial = verdict.reason if isinstance(verdict, Deny) else None
        if denial is not None:
            self._omissions.note_gate_denial(asked.function_id.partition("::")[2], denial)
        yield Send({"type": "sdk", "id": asked.request_id, "denial": denial})

    def timer_expired(self) -> Actions:
        return self._stop_waiting()

    def exited(self, exit: Exit) -> Actions:
        self._exit = exit
        if self._state == "starting":
            raise self._start_failure(exit)
        return self._stop_waiting()

    def _stop_waiting(self) -> Actions:
        """Go on without the answer to an open question, or without the line that would say that the CLI is idle."""
        return self._answered({}) if self._question else self._close_turn()

    # The start

    def _hear_sdk(self, line: JsonObject) -> Actions:
        match line["event"]:
            case "failed":
                raise AgentStartFailed(f"{_TITLE} did not start: {line['error']}")
            case "connected":
                self._check_agent(as_object(line["info"]))
                request = {"subtype": "apply_flag_settings", "settings": self._late_settings}
                yield from (self._ask(request, _SETTINGS_SECONDS, self._applied) if self._late_settings else [Ready()])
            case "before_tool":
                yield AskGate(line["id"], f"{PROVIDER}::{line['tool']}", line["args"])
            case "after_tools":
                yield Send({"type": "sdk", "id": line["id"], "leave_off": self._after_tools(as_object(line["batch"]))})

    def _check_agent(self, info: JsonObject) -> None:
        """The CLI would run the turn without an agent that it does not know, and say nothing."""
        wanted, known = self._setup.options.agent, [as_text(a.get("name")) for a in as_objects(info.get("agents"))]
        # A plugin's agent may be named without its plugin.
        if wanted is not None and known and not any(name == wanted or name.endswith(f":{wanted}") for name in known):
            raise AgentStartFailed(f"options.agent is {quoted(wanted)}, and {_TITLE} has only {', '.join(known)}")

    def _applied(self, response: JsonObject) -> Actions:
        if response.get("subtype") != "success":
            reason = str(response.get("error", "it gave no answer"))[:4000]
            raise AgentStartFailed(f"{_TITLE} did not take allowed_tools and disallowed_tools: {reason}")
        return [Ready()]

    def _start_failure(self, exit: Exit) -> TurnFailed:
        for line, _ in self._early_lines:
            if line.get("type") == "result":
                return lost_transcript(line) or AgentStartFailed(f"{_TITLE} did not start: {cause(line)}")
        said = {"result": exit.stderr.decode(errors="replace").strip()}
        return lost_transcript(said) or exit.failure(_TITLE, AgentStartFailed)

    # A turn

    def _follow(self, line: JsonObject, at_ms: int) -> Actions:
        progress = self._progress
        progress.note(line)
        self._omissions.note(line)
        if progress.native_id not in (None, self.native_id):
            self.native_ids = [*self.native_ids[-100:], str(progress.native_id)]
        if is_for_callers(line):
            yield Emit(line, self._translator.frames(line, at_ms))
        if self._interrupted and line.get("subtype") in ("init", "task_started"):
            yield from self.interrupt()  # This round or task began too late for the first interrupt.
        if progress.over:
            yield from self._close_turn()
        else:
            grace = _REPORT_GRACE_SECONDS if progress.had_subagents else _IDLE_GRACE_SECONDS
            yield SetTimer(grace if progress.resting else None)

    def _after_tools(self, batch: JsonObject) -> bool:
        """Whether to leave off, now that all the calls of one model response have their results."""
        if batch.get("agent_id"):
            return False  # A subagent cannot be resumed halfway, so all of its work is one step.
        same_mode = batch.get("permission_mode") == self._setup.options.permission_mode
        self._as_new &= same_mode and batch.get("cwd") in self._cwds
        is_last = any(call.get("tool_name") == "StructuredOutput" for call in as_objects(batch.get("tool_calls")))
        leave_off = self._handing_over and not (self._progress.subagents or is_last)
        self._left_off |= leave_off
        return leave_off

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
        failure = self._exit.failure(_TITLE) if self._exit and not progress.resting else None
        self._state = "idle"
        self._as_new &= not outcome.is_error
        if self._interrupted:
            yield Finished(Ending(outcome.aborted()))
        elif progress.result is None:
            raise failure or AgentCrashed(f"{_TITLE} dropped the prompt without a result")
        elif failure:
            yield Finished(Ending(outcome.failed(failure)))
        else:
            unfinished = self._left_off and progress.result.get("terminal_reason") == "hook_stopped"
            yield Finished(Ending(outcome, unfinished, _mark(progress.last_message_id)))

    def _warned(self, outcome: Outcome) -> Outcome:
        found, self._omissions = self._omissions, Omissions(self._setup.options)
        self._as_new &= not found.lasting
        more = [input_withdrawn("some input")] if self.input_refused else []
        finished = not (outcome.is_error or self._interrupted or self._left_off)
        if finished and self._setup.options.output_format and "structured_output" not in outcome.extra:
            more.append(omissions.no_structured_output())
        return found.applied_to(outcome).warned(more)

    # Control requests

    def _ask(self, request: JsonObject, seconds: float, then: Callable[[JsonObject], Actions]) -> Actions:
        if self._exit:
            return then({})
        self._question = _Question(uuid.uuid4().hex, then)
        return _control_request(self._question.request_id, request), SetTimer(seconds)

    def _answered(self, response: JsonObject) -> Actions:
        question, self._question = self._question, None
        assert question
        return question.then(response)


def _block(attached: Attachment) -> JsonObject:
    encoding = "text" if attached.media_type == TEXT else "base64"
    source = {"type": encoding, "media_type": attached.media_type, "data": attached.data}
    if attached.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": attached.title} if attached.title else {})


def _control_request(request_id: str, request: JsonObject) -> Send:
    return Send({"type": "control_request", "request_id": request_id, "request": request})


def _mark(message_id: str | None) -> bytes | None:
    # The key is included, since a queue entry or a later message names the id too.
    return f'"uuid":"{message_id}"'.encode() if message_id else None
