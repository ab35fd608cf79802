"""What pi's events say of one turn so far: its result, its spending, and the marks that it leaves in the file."""

from collections.abc import Iterable

from turnpike_core.contract.spending import summed
from turnpike_core.contract.turns import AgentStopReason, Outcome, TurnWarning, Usage
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_object, as_text
from turnpike_functions.agents.pi import translate
from turnpike_functions.agents.pi.api_errors import ApiError
from turnpike_functions.agents.protocol import Spent, input_withdrawn

_SHOWN_CHARACTERS = 100_000


class Progress:
    def __init__(self, before: Usage, num_turns: int, model: str = "") -> None:
        """`before` is the conversation's usage as the turn begins."""
        self.prompt_mark: bytes | None = None
        self.last_mark: bytes | None = None
        self.shown = ""
        """What extensions have shown to the user. It is the result of a turn in which the model is not asked."""
        self._model, self._was_aborted = model, False
        self._last: JsonObject = {}
        self._before, self._tokens = before, translate.usage(None)
        self._so_far = Outcome(num_turns=num_turns)

    @property
    def cost_usd(self) -> float:
        return self._so_far.cost_usd

    @property
    def usage(self) -> Usage:
        """The whole conversation's."""
        return summed((self._before, self._tokens))

    def note(self, line: JsonObject) -> list[Spent]:
        """Returns the call to a model that the line tells of, if any."""
        match line:
            case {"type": "message_end", "message": dict(message)}:
                self._note_message(message)
                return self._spend(message.get("usage"))  # A tool that asks a model has a usage too.
            case {"type": "compaction_end", "result": {"usage": usage}} | {
                "type": "entry_appended",
                "entry": {"usage": usage},
            }:
                return self._spend(usage)
            case {"type": "compaction_end", "errorMessage": str(said)}:
                self.warn([TurnWarning(code="agent_warning", message=said)])
            case {"type": "agent_settled"}:
                self._was_aborted = line.get("aborted") is True
            case {"type": "extension_error"}:
                said = f"the extension {as_text(line.get('extensionPath'))} failed: {as_text(line.get('error'))}"
                self.warn([TurnWarning(code="hook_failed", message=said)])
        return []

    def show(self, text: str) -> None:
        self.shown = "\n".join(filter(None, (self.shown, text)))[:_SHOWN_CHARACTERS]

    def warn(self, warnings: Iterable[TurnWarning]) -> None:
        self._so_far = self._so_far.warned(warnings)

    def spent(self) -> Outcome:
        """The turn so far, as a success."""
        return self._so_far.replace(usage=self.usage, tokens=self._tokens)

    def outcome(self) -> Outcome:
        """How pi ended the turn. Only its last message says so: pi settles in the same way after an error."""
        outcome, reason = self.spent(), self._last.get("stopReason")
        # An abort may come while pi waits to retry a request, or while it compacts after its answer.
        if reason == "aborted" or (self._was_aborted and reason not in ("stop", "length")):
            return outcome.aborted()
        if not self._last:
            return outcome.replace(result=self.shown)
        if reason == "error":
            error = ApiError.of(self._last)
            return outcome.failed(error.failure).warned([input_withdrawn("some input")] if error.blames_input else [])
        return outcome.replace(stop_reason=AgentStopReason("length")) if reason == "length" else outcome

    def _note_message(self, message: JsonObject) -> None:
        match message:
            case {"role": "user", "timestamp": int(at_ms)} if not self.prompt_mark:
                self.prompt_mark = b'],"timestamp":%d}' % at_ms
            case {"role": "custom", "display": True, "content": content}:
                self.show(as_text(content) or _said(message))
            case {"role": "toolResult"}:
                self.last_mark = _mark(message)
            case {"role": "assistant"}:
                self._last = message
                if message.get("stopReason") not in ("error", "aborted"):
                    self._so_far = self._so_far.replace(result=_said(message) or self._so_far.result)
                    self.last_mark = _mark(message)

    def _spend(self, usage: object) -> list[Spent]:
        cost = as_amount(as_object(as_object(usage).get("cost")).get("total"))
        self._so_far = self._so_far.replace(cost_usd=self.cost_usd + cost)
        self._tokens = summed((self._tokens, tokens := translate.usage(usage)))
        # pi gives a cost of zero for a model whose price it lacks.
        return (
            [Spent(as_text(self._last.get("model")) or self._model, tokens, cost or None)]
            if any(tokens.values())
            else []
        )


def _said(message: JsonObject) -> str:
    return "".join(block["text"] for block in translate.blocks(message) if block["type"] == "text")


def _mark(message: JsonObject) -> bytes | None:
    """A field of the message as the file has it. pi's events do not have the ids of the file's entries."""
    key = next((key for key in ("toolCallId", "responseId", "timestamp") if message.get(key)), None)
    return jsonio.dumps({key: message[key]})[1:-1] if key else None
