"""Putting one turn's tool calls to the policy and to people. No I/O.

The CLI asks about a call in up to two places. Its hook sees every call, with the arguments that the model gave. Its
permission prompt sees those that the permission mode, or the hook, leaves to a person, with the arguments that will
run. The policy is asked at the hook, and a person's word counts only for what the permission prompt shows.
"""

from dataclasses import dataclass
from typing import assert_never

from turnpike_core.agents.claude.frames import PROVIDER
from turnpike_core.contract.inputs import NOT_RUN_YET, Answered, InputKind
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_functions.agents.claude.messages import to_sdk
from turnpike_functions.agents.claude.omissions import Omissions
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.protocol import Actions, Allow, AskGate, Deny, Later, Send, Verdict, WithdrawAsk

_KINDS: dict[str, InputKind] = {"AskUserQuestion": "question", "ExitPlanMode": "plan"}


@dataclass(frozen=True)
class _Call:
    request_id: str
    call_id: str
    tool: str
    args: JsonObject
    at_hook: bool

    @property
    def kind(self) -> InputKind:
        return _KINDS.get(self.tool, "approval")

    @property
    def function_id(self) -> str:
        return f"{PROVIDER}::{self.tool}"


class Asking:
    def __init__(self, setup: Setup, omissions: Omissions, approval: Answered | None = None) -> None:
        self.put_off: set[str] = set()
        """The ids of the calls that must wait for the turn to be continued. After the first, that is every call."""
        self._setup, self._omissions = setup, omissions
        self._open: dict[str, _Call] = {}
        self._approved: dict[str, JsonObject] = {}
        """The arguments that a person allowed at the hook, by call id."""
        self._awaited = approval.input if approval else None
        self._told: set[str] = set()

    def receive(self, event: JsonObject) -> Actions:
        if event["event"] == "cancelled":
            return self._withdraw(event["id"])
        at_hook = event["event"] == "before_tool"
        call = _Call(event["id"], event["call_id"], event["tool"], as_object(event["args"]), at_hook)
        if not at_hook and self._approved.pop(call.call_id, None) == call.args:
            return [to_sdk(call.request_id, decision="allow")]
        if self.put_off:
            return [self._put_off(call)]
        return [self._at_hook(call) if at_hook else self._ask(call, call.kind if self._setup.waits else None)]

    def answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        if not (call := self._open.pop(asked.request_id, None)):
            return
        match verdict:
            case Allow():
                yield self._allow(call, verdict)
            case Deny(reason, by_person):
                if not by_person:
                    self._omissions.note_denial(call.tool, reason, by_gate=asked.for_policy)
                yield self._deny(call, reason)
            case Later():
                yield self._put_off(call)
            case _:
                assert_never(verdict)

    def stops_subagent(self, agent_id: str, calls: list[JsonObject]) -> bool:
        """A subagent whose calls are put off gets one more request, to report that. A stopped one reports nothing."""
        if not any(as_text(call.get("tool_use_id")) in self.put_off for call in calls):
            return False
        was_told = agent_id in self._told
        self._told.add(agent_id)
        return was_told

    def _withdraw(self, request_id: str) -> Actions:
        if call := self._open.pop(request_id, None):
            self._omissions.note_refused(call.call_id)
            return [WithdrawAsk(request_id)]
        return []

    def _at_hook(self, call: _Call) -> AskGate | Send:
        if not self._setup.gate:
            return to_sdk(call.request_id, decision=None)
        if self._setup.waits and (call.kind != "approval" or self._may_become_awaited(call)):
            return to_sdk(call.request_id, decision="ask")
        return self._ask(call, for_person=None)

    def _may_become_awaited(self, call: _Call) -> bool:
        """Whether another hook may be about to rewrite this call into the one that was allowed. This holds once."""
        if not (self._awaited and self._awaited.function_id == call.function_id):
            return False
        awaited, self._awaited = self._awaited, None
        return self._setup.loads_extensions and awaited.args != call.args

    def _ask(self, call: _Call, for_person: InputKind | None) -> AskGate:
        self._open[call.request_id] = call
        args, questions = call.args, as_objects(call.args.get("questions")) if for_person == "question" else []
        if for_person == "plan":  # The plan's path differs between machines, and its text is in the arguments too.
            args = {key: value for key, value in args.items() if key != "planFilePath"}
        texts = tuple(as_text(question.get("question")) for question in questions)
        return AskGate(call.request_id, call.function_id, args, call.call_id, self._setup.gate, for_person, texts)

    def _allow(self, call: _Call, verdict: Allow) -> Send:
        if verdict.by_person and call.at_hook:
            self._approved[call.call_id] = call.args
            return to_sdk(call.request_id, decision="ask")
        if verdict.by_person and call.kind == "question":
            return to_sdk(call.request_id, decision="allow", args=call.args | {"answers": verdict.answers or {}})
        if verdict.by_person and call.kind == "plan":  # A resumed CLI does not know the mode from before the plan.
            return to_sdk(call.request_id, decision="allow", mode=self._setup.mode_after_plan)
        return to_sdk(call.request_id, decision="allow")

    def _put_off(self, call: _Call) -> Send:
        self.put_off.add(call.call_id)
        return self._deny(call, NOT_RUN_YET)

    def _deny(self, call: _Call, reason: str) -> Send:
        self._omissions.note_refused(call.call_id)
        return to_sdk(call.request_id, decision="deny", reason=reason)
