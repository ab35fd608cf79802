"""What the plugin's lines say of one turn so far: its frames, its result, its spending and its marks in the log."""

from collections.abc import Iterable, Iterator

from turnpike_core.agents.opencode.contract import assistant_message
from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.frames import Frame, Text, message_complete
from turnpike_core.contract.spending import summed
from turnpike_core.contract.turns import AgentStopReason, Outcome, TurnWarning, input_not_delivered
from turnpike_core.errors import AgentCrashed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_object, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.api_errors import ApiError
from turnpike_functions.agents.opencode import translate
from turnpike_functions.agents.protocol import Spent
from turnpike_functions.turn.resolve import ResolvedTurn

_MAX_SESSIONS = 1000
_NAME_CHARACTERS = 200
_DENIALS = {
    "The user rejected permission": "it has to be asked for, which ends a turn",
    "The user has specified a rule": "a rule forbids it",
}


class Progress:
    def __init__(self, native_id: str, turn: ResolvedTurn) -> None:
        self.prompt_mark: bytes | None = None
        self.open_calls: dict[str, int] = {}
        """When each running tool call of the main session began, by the id of its part."""
        self.logged = ""
        """The last error in OpenCode's log."""
        self._native_id = native_id
        self._answer: JsonObject = {}
        """The main session's latest assistant message."""
        self._reported: JsonObject = {}
        """The first error that `run` printed. It counts only if no message tells how the turn went."""
        self._models: dict[int, str] = {}
        """The model of each session's latest message, by the hash of the session's id."""
        self._tokens = translate.usage(None)
        self._on_earlier_handlers = (turn.usage or {}) if turn.turns_used else {}
        self._so_far = Outcome(num_turns=0 if turn.turns_used else 1)

    @property
    def cost_usd(self) -> float:
        return self._so_far.cost_usd

    @property
    def last_mark(self) -> bytes | None:
        completed = as_object(self._answer.get("time")).get("completed")
        return b'"completed":%d' % completed if type(completed) is int else None

    @property
    def api_error(self) -> ApiError | None:
        return translate.api_error(as_object(self._answer.get("error")))

    @property
    def is_answered(self) -> bool:
        return self._answer.get("finish") in ("stop", "length") and not self._is_summary

    def note_message(self, info: JsonObject) -> None:
        session = hash(as_text(info.get("sessionID")))
        if info.get("role") == "assistant" and (session in self._models or len(self._models) < _MAX_SESSIONS):
            self._models[session] = as_text(info.get("modelID"))[:_NAME_CHARACTERS]
        if info.get("sessionID") != self._native_id:
            return
        message_id = as_text(info.get("id"))
        if info.get("role") == "assistant":
            self._answer = info
        elif not self.prompt_mark:
            self.prompt_mark = b'"message_id":' + jsonio.dumps(message_id)  # Only its parts' rows have this.

    def note_error(self, error: JsonObject) -> None:
        self._reported = self._reported or error

    def note_unseen(self, media: Iterable[Attachment], request: JsonObject) -> None:
        """OpenCode sends a note in place of what the request's model cannot take."""
        takes, model = as_object(request.get("takes")), quoted(as_text(request.get("model")))
        unseen = (one for one in media if takes.get("image" if one.is_image else "pdf") is False)
        self._so_far = self._so_far.warned(
            input_not_delivered(one.origin, f"the model {model} takes no {one.media_type}") for one in unseen
        )

    def calls(self, part: JsonObject) -> Iterator[Spent]:
        """The call to a model that this part ends, in the main session or in a subagent's."""
        if part.get("type") == "step-finish":
            cost, tokens = as_amount(part.get("cost")), translate.usage(part.get("tokens"))
            self._so_far = self._so_far.replace(cost_usd=self.cost_usd + cost)
            self._tokens = summed((self._tokens, tokens))
            # OpenCode gives a cost of zero for a model whose price it lacks.
            yield Spent(self._models.get(hash(as_text(part.get("sessionID"))), ""), tokens, cost or None)

    def frames(self, part: JsonObject, at_ms: int) -> Iterator[Frame]:
        """Only the main session has frames."""
        # OpenCode also rewrites earlier messages' parts, as it prunes their output.
        if part.get("sessionID") != self._native_id or part.get("messageID") != self._answer.get("id"):
            return
        match part:
            case {"type": "text", "text": str(text)} if text and not self._is_summary:
                self._so_far = self._so_far.replace(result=text)
                model = f"{as_text(self._answer.get('providerID'))}/{as_text(self._answer.get('modelID'))}"
                usage = self.spent().usage
                yield message_complete(assistant_message([Text(type="text", text=text)], usage, model, at_ms))
            case {"type": "tool", "id": str(part_id), "state": dict(state)}:
                if part_id not in self.open_calls:
                    self.open_calls[part_id] = at_ms
                    yield translate.call_start(part)
                if state.get("status") != "running":
                    self._note_denial(as_text(part.get("tool")), as_text(state.get("error")))
                    yield translate.call_end(part, max(0, at_ms - self.open_calls.pop(part_id)))

    def spent(self) -> Outcome:
        """The turn so far, as a success."""
        return self._so_far.replace(usage=summed((self._on_earlier_handlers, self._tokens)), tokens=self._tokens)

    def outcome(self) -> Outcome:
        """How OpenCode ended the turn. It also prints errors that it recovers from, such as a context that is full."""
        if error := as_object(self._answer.get("error")) or ({} if self.is_answered else self._reported):
            return self.spent().failed(translate.failure(error, self.logged))
        if not self._answer.get("finish"):
            return self.spent().failed(AgentCrashed("OpenCode ended the turn without an answer, and gave no reason"))
        if self._answer["finish"] == "length":
            return self.spent().replace(stop_reason=AgentStopReason("length"))
        return self.spent()

    @property
    def _is_summary(self) -> bool:
        """Whether the latest message is the summary of a compaction, which is not meant for the caller."""
        return self._answer.get("summary") is True

    def _note_denial(self, tool: str, error: str) -> None:
        for words, why in _DENIALS.items():
            if error.startswith(words):
                said = f"OpenCode denied a call of {tool}: {why}; see `permission` in OpenCode's configuration"
                self._so_far = self._so_far.warned([TurnWarning(code="tool_denied", message=said)])
