"""One pi process in RPC mode: its start, its turns, and the ways to stop it."""

import re
import signal
from collections.abc import Callable, Iterator, Sequence

from turnpike_core.agents.pi.contract import NAME, PiConfig
from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.turns import TurnWarning, Usage, input_not_delivered
from turnpike_core.errors import (
    AgentCrashed,
    AgentStartFailed,
    AuthFailed,
    CostExceeded,
    ModelNotFound,
    ModelNotPriced,
    TurnFailed,
)
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_object, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.pi import gate, omissions, steering, translate
from turnpike_functions.agents.pi.gate import Gate
from turnpike_functions.agents.pi.progress import Progress
from turnpike_functions.agents.pi.setup import Setup
from turnpike_functions.agents.pi.steering import Steering
from turnpike_functions.agents.pi.translate import Translator
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    AskGate,
    Emit,
    Ending,
    Exit,
    Finished,
    Ready,
    Send,
    SetTimer,
    Signal,
    Verdict,
)
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

_DIALOGS = ("select", "confirm", "input", "editor")
UNKNOWN_MODEL = re.compile(r'^Error: (Model ".*" (?:not found|is ambiguous).*)', re.MULTILINE)
_NO_LOGIN = re.compile(r"No API key found|No model selected|Authentication failed")
_BYPASSED = "pi was ended for running a call that the approval gate had not allowed; check the extensions in its home"
_POLL_SECONDS = 0.1
_INPUT_POLLS = 100  # A hook may swallow an extension's message, and pi does not say so.

_Then = Callable[[JsonObject], Actions]


class PiProtocol(AgentProtocol):
    """pi answers each command with a response, and prints a turn's events between those until `agent_settled`."""

    acts_unseen = True  # pi runs whichever extensions its home and a trusted project hold.
    detaches_helpers = True

    def __init__(self, setup: Setup, turn: ResolvedTurn, warnings: Sequence[TurnWarning] = ()) -> None:
        """`turn` is the one that the process is started for, and `warnings` were known before it started."""
        self._setup, self._turn, self._native_id = setup, turn, turn.native_id
        self._start_warnings = list(warnings)
        self._model: JsonObject = {}
        self._usage: Usage = {}
        self._asked = 0
        self._images: list[Attachment] = []
        """Those of the prompt, until pi has stored it."""
        self._awaited: tuple[str, _Then] | None = None
        self._progress: Progress | None = None
        self._translator, self._steering, self._gate = Translator(), Steering(), Gate()
        self._accepted = self._as_new = self._running = self._has_gate = False
        self._input_polls: int | None = None
        """How often pi has been found idle since an extension sent a message, until that begins a run."""
        self._interrupted = self._handing_over = self._left_off = False

    @property
    def native_id(self) -> str | None:
        return self._native_id

    @property
    def prompt_mark(self) -> bytes | None:
        return self._progress.prompt_mark if self._progress else None

    @property
    def reusable(self) -> bool:
        return self._as_new and not self._steering.may_be_queued

    def suits(self, turn: ResolvedTurn) -> bool:
        is_next = turn.native_id == self._native_id and not turn.continuing
        return is_next and Setup.of(turn) == self._setup and self._can_keep_cap(turn)

    def start(self) -> Actions:
        return self._ask({"type": "get_state"}, self._check_model)

    def prompt(self, turn: ResolvedTurn) -> Actions:
        is_first = self._progress is None
        self._turn, self._accepted, self._as_new = turn, False, False
        self._translator, self._steering, self._gate = Translator(), Steering(), Gate()
        self._progress = Progress(
            self._usage, num_turns=0 if turn.turns_used else 1, model=as_text(self._model.get("id"))
        )
        self._progress.warn(self._start_warnings)
        if is_first:
            return self._send_prompt({})
        self._has_gate = False
        # The last turn, or someone else, may have changed AGENTS.md or a skill, which pi reads only as it starts.
        return self._ask({"type": "prompt", "message": "/turnpike-reload"}, self._send_prompt)

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case {"type": "response"}:
                if self._awaited and line.get("id") == self._awaited[0]:
                    (_, then), self._awaited = self._awaited, None
                    yield from then(line)
            case {"type": "extension_ui_request"}:
                yield from self._hear_extension(line)
            case {"type": str()} if self._progress:
                yield from self._follow(self._progress, line, at_ms)

    def receive_stderr(self, lines: bytes) -> Actions:
        self._warn(list(omissions.in_stderr(lines.decode(errors="replace"))))
        return ()

    def interrupt(self) -> Actions:
        """pi would go on with the messages that an extension has queued, so those go first."""
        self._interrupted = True
        self._steering.close()
        return Send({"type": "clear_queue"}), Send({"type": "abort"})

    def hand_over(self) -> Actions:
        self._handing_over = True
        return self._steering.withdraw()

    def steer(self, message: Steer) -> Actions:
        return self._send_steers(self._steering.add(message))

    def steer_marks(self, message: Steer) -> tuple[bytes, ...]:
        return (steering.mark(message),)

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        return self._gate.answer(asked, verdict)

    def timer_expired(self) -> Actions:
        if self._running or not self._progress:
            return ()
        if self._interrupted:
            return [Finished(Ending(self._progress.spent().aborted()))]
        return self._ask({"type": "get_state"}, self._after_command)

    def exited(self, exit: Exit) -> Actions:
        if self._progress:
            spent = self._progress.spent()
            return [Finished(Ending(spent.aborted() if self._interrupted else spent.failed(exit.failure(NAME))))]
        if unknown := UNKNOWN_MODEL.search(exit.stderr.decode(errors="replace")):
            raise ModelNotFound(f"{unknown[1][:1000]} Send `model` as provider/model.")
        raise exit.failure(NAME, AgentStartFailed)

    def _ask(self, command: JsonObject, then: _Then) -> Actions:
        self._asked += 1
        self._awaited = (str(self._asked), then)
        return [Send({"id": self._awaited[0], **command})]

    def _warn(self, warnings: list[TurnWarning]) -> None:
        if self._progress:
            self._progress.warn(warnings)
        else:
            self._start_warnings = [*self._start_warnings, *warnings][:100]

    # The start

    def _check_model(self, response: JsonObject) -> Actions:
        state = as_object(response.get("data"))
        self._native_id, self._model = as_text(state.get("sessionId")) or self._native_id, as_object(state.get("model"))
        if not as_text(state.get("sessionId")):
            raise AgentStartFailed(f"pi did not name its session: {quoted(as_text(response.get('error')))}")
        if not self._can_keep_cap(self._turn):
            name = quoted(f"{as_text(self._model.get('provider'))}/{as_text(self._model.get('id'))}")
            raise ModelNotPriced(
                f"max_session_cost_usd cannot be kept: pi has no price for the model {name}; "
                "send a model that has one, or give it a `cost` in pi's models.json"
            )
        return self._ask({"type": "get_session_stats"}, self._ready)

    def _can_keep_cap(self, turn: ResolvedTurn) -> bool:
        """A pi with no login at all has a placeholder for a model, and fails for the login at its prompt."""
        is_priced = any(map(as_amount, as_object(self._model.get("cost")).values()))
        return turn.budget_usd is None or is_priced or self._model.get("provider") == "unknown"

    def _ready(self, response: JsonObject) -> Actions:
        self._usage = translate.usage(as_object(response.get("data")).get("tokens"))
        yield Ready()

    # A turn

    def _send_prompt(self, _: JsonObject) -> Actions:
        """Even an interrupted turn sends its prompt, since only then can another handler continue it."""
        assert self._progress
        self._progress.shown = ""  # Extensions may greet as they are loaded again.
        if self._setup.is_gated and not self._has_gate:
            return self._finish(AgentStartFailed("pi did not load the approval gate; install Turnpike again"))
        command: JsonObject = {"type": "prompt", "message": self._text(self._turn.prompt_with_texts)}
        self._images = [attached for attached in self._turn.attachments if attached.is_image]
        if self._images:
            command["images"] = self._image_blocks(self._images)
        return [*self._ask(command, self._prompted), *self._send_steers(self._steering.prompted())]

    def _send_steers(self, messages: list[Steer]) -> Iterator[Send]:
        for message in messages:
            images = self._image_blocks([attached for attached in message.spec.attachments if attached.is_image])
            yield Send(steering.command(message, self._text(message.prompt_with_texts), images))

    def _text(self, text: str) -> str:
        """A command acts with no tool call, so under the gate a space keeps pi from taking any text for one."""
        return f" {text}" if self._setup.is_gated and text.startswith("/") else text

    def _image_blocks(self, images: list[Attachment]) -> list[JsonObject]:
        self._warn(list(omissions.unseen_images(images, self._model)))
        return [{"type": "image", "mimeType": one.media_type, "data": one.data} for one in images]

    def _prompted(self, response: JsonObject) -> Actions:
        if response.get("success") is not True:
            return self._finish(self._refusal(as_text(response.get("error"))))
        if as_object(response.get("data")).get("disposition") == "handled":
            return self._ask({"type": "get_state"}, self._after_command)
        self._accepted = True
        return ()

    def _refusal(self, error: str) -> TurnFailed:
        reason = error.partition("\n")[0][:1000]
        if not _NO_LOGIN.match(reason):
            return AgentStartFailed(f"pi refused the prompt: {reason}")
        # A provider that the caller chose casts no doubt on the handler's own login.
        if self._turn.model not in ("", PiConfig.parse(self._turn.spec.config).defaults.model):
            return ModelNotFound(f"this handler has no login for the model {quoted(self._turn.model)}: {reason}")
        return AuthFailed(f"pi has no login on this handler: {reason}")

    def _after_command(self, response: JsonObject) -> Actions:
        """An extension took the prompt. It may have begun a run, a compaction or another conversation."""
        state = as_object(response.get("data"))
        self._native_id, self._accepted = as_text(state.get("sessionId")) or self._native_id, True
        if self._running:
            return ()
        if state.get("isStreaming") is True or state.get("isCompacting") is True:
            return [SetTimer(_POLL_SECONDS)]
        if self._input_polls is not None:
            self._input_polls += 1
            if self._input_polls <= _INPUT_POLLS:
                return [SetTimer(_POLL_SECONDS)]
            self._warn([omissions.no_run(_INPUT_POLLS * _POLL_SECONDS)])
        if self._images:
            self._warn([input_not_delivered("the images", "an extension of pi took the prompt")])
        return self._finish()

    def _follow(self, progress: Progress, line: JsonObject, at_ms: int) -> Actions:
        yield from progress.note(line)
        if not self._translator.is_surplus(line, at_ms):
            yield Emit(line, self._translator.frames(line, at_ms))
        yield from self._gate.note(line)
        match line:
            case _ if self._setup.is_gated and self._gate.was_bypassed(line):
                yield Signal(signal.SIGKILL)
                yield from self._finish(AgentCrashed(_BYPASSED))
            case {"type": "agent_start"}:
                self._running = True
                if self._interrupted:
                    yield from self.interrupt()  # pi ignores an abort that comes before the run.
            case {"type": "message_end", "message": {"role": "user"} as stored}:
                if message := self._steering.taken(stored):
                    self._warn(omissions.dropped_images(message.spec.attachments, stored))
                else:
                    self._warn(omissions.dropped_images(self._images, stored))
                    self._images = []
            case {"type": "extension_error", "event": "send_user_message"}:
                self._input_polls = None
            case {"type": "agent_settled"}:
                self._running, self._input_polls = False, None
                if self._accepted:
                    yield from self._finish()

    def _hear_extension(self, request: JsonObject) -> Actions:
        answer = {"type": "extension_ui_response", "id": request.get("id")}
        if self._setup.is_gated and (asked := self._gate.ask(request)):
            yield asked
        elif request.get("title") in ("turnpike-leave-off", "turnpike-queued"):
            if must_stop := self._handing_over or self._gate.has_put_off or self._is_over_budget():
                yield from self._steering.withdraw()
            self._left_off |= must_stop and request["title"] == "turnpike-leave-off"
            yield Send(answer | {"confirmed": must_stop})
        elif request.get("statusKey") == gate.KEY:
            self._has_gate = True
        elif request.get("statusKey") == "turnpike-tools":
            self._warn(list(omissions.missing_tools(self._setup.tools, as_text(request.get("statusText")).split(","))))
        elif request.get("statusKey") == "turnpike-input":
            self._input_polls = 0
        elif request.get("method") == "notify":
            said = as_text(request.get("message"))
            if request.get("notifyType") in ("warning", "error"):
                self._warn([omissions.complaint(said)])
            if self._progress:
                self._progress.show(said)
        elif request.get("method") in _DIALOGS:
            self._warn([omissions.unanswered(as_text(request.get("title")))])
            yield Send(answer | {"cancelled": True})

    def _is_over_budget(self) -> bool:
        budget = self._turn.budget_usd
        return budget is not None and self._progress is not None and self._progress.cost_usd >= budget

    def _finish(self, failure: TurnFailed | None = None) -> Iterator[Finished]:
        progress = self._progress
        assert progress
        self._usage, self._accepted, self._start_warnings = progress.usage, False, []
        self._awaited = self._input_polls = None
        self._steering.close()
        if failure:
            yield Finished(Ending(progress.spent().failed(failure)))
        elif self._left_off and self._is_over_budget():
            said = "the session has reached max_session_cost_usd, so the turn was ended between two tool calls"
            yield Finished(Ending(progress.spent().failed(CostExceeded(said))))
        elif self._left_off:
            yield Finished(Ending(progress.spent(), unfinished=True, last_mark=progress.last_mark))
        else:
            outcome = progress.outcome()
            # A slash command may have changed the model or the tools.
            self._as_new = outcome.stop_reason == "end" and not (self._turn.prompt.startswith("/") or outcome.warnings)
            yield Finished(Ending(outcome, last_mark=progress.last_mark))
