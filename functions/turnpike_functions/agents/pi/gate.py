"""The handler's side of gate.js, whose dialogs hold each tool call until it has a verdict."""

from collections.abc import Iterator

from turnpike_core.contract.inputs import NOT_RUN_YET
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_text, parse_object
from turnpike_functions.agents.pi import translate
from turnpike_functions.agents.protocol import Action, Allow, AskGate, Deny, Later, Send, Verdict, WithdrawAsk

KEY = "turnpike-gate"
"""The title of its dialogs, and the key of the status by which it says that it is loaded."""


class Gate:
    """One turn's calls. pi asks about a response's calls one by one, and then runs the allowed ones together."""

    def __init__(self) -> None:
        self.has_put_off = False
        """Whether a call waits for a person, so that the turn is to leave off."""
        self._open: dict[str, str] = {}
        """The function of each call that pi has announced, until it is asked about."""
        self._asked: dict[str, AskGate] = {}
        self._allowed: set[str] = set()

    def note(self, line: JsonObject) -> Iterator[Action]:
        match line:
            case {"type": "tool_execution_start", "toolCallId": str(call_id)}:
                self._open[call_id] = translate.function_id(line)
            case {"type": "tool_execution_end", "toolCallId": str(call_id)}:
                self._open.pop(call_id, None)
                # A tool may end without waiting for the calls that it has made, whose ids are `<its id>/<n>`.
                for asked in [one for one in self._asked.values() if f"{one.call_id}/".startswith(f"{call_id}/")]:
                    yield WithdrawAsk(asked.request_id)
                    yield from self.answer(asked, Deny("denied: the call was given up"))

    def was_bypassed(self, line: JsonObject) -> bool:
        """Whether the line is the result of a call that ran and was not allowed. A blocked call is always an error."""
        has_run = line.get("type") == "tool_execution_end" and line.get("isError") is False
        return has_run and as_text(line.get("toolCallId")) not in self._allowed

    def ask(self, dialog: JsonObject) -> AskGate | None:
        """What the dialog asks, or None unless it is the gate's: the first one about a call that pi has announced."""
        match dialog.get("title"), parse_object(as_text(dialog.get("placeholder")).encode(errors="replace")):
            case title, {"id": str(call_id), "args": dict(args)} if title == KEY and call_id in self._open:
                asked = AskGate(as_text(dialog.get("id")), self._open.pop(call_id), args, call_id)
                self._asked[asked.request_id] = asked
                return asked
        return None

    def answer(self, asked: AskGate, verdict: Verdict) -> Iterator[Send]:
        if self._asked.pop(asked.request_id, None) is None:
            return
        match verdict:
            case Allow():
                self._allowed.add(asked.call_id)
                value = "allow"
            case Deny(reason):
                value = f"deny:{reason}"
            case Later():
                self.has_put_off = True
                value = f"deny:{NOT_RUN_YET}"
        yield Send({"type": "extension_ui_response", "id": asked.request_id, "value": value})
