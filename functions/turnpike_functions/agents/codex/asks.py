"""What the server and the gate's hook ask about a turn's tool calls, and the answers. Nothing here does I/O.

The hook asks about every call of a gated turn. After that, the server asks about those that `approval_policy` puts to
a person. A call that is put off gets no answer at all, and is still waiting when its turn is interrupted.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

from turnpike_core.contract.frames import Frame, execution_end, execution_start
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_functions.agents.codex import calls, gate
from turnpike_functions.agents.codex.calls import Call
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.agents.codex.rpc import Rpc, refuse, reply
from turnpike_functions.agents.codex.warnings import Notices
from turnpike_functions.agents.protocol import Actions, Allow, AskGate, Deny, Emit, Send, WithdrawAsk
from turnpike_functions.turn.resolve import ResolvedTurn

_COMMAND, _PATCH = "item/commandExecution/requestApproval", "item/fileChange/requestApproval"
_ELICITATION = "mcpServer/elicitation/request"
_WORKING_ITEMS = ("commandExecution", "fileChange", "mcpToolCall", "imageGeneration")
_SCRIPTS_CALL = "exec-"
_REMEMBERED_CALLS = 1024
_UNKNOWN_TOOL = "the approval gate cannot tell which MCP tool this is; give the server or the tool a shorter name"


@dataclass
class _Progress:
    """What is known of one call, from its hook to the end of its item."""

    thread: str
    call: Call | None = None
    """As its hook described it, or else its item."""
    is_hooked: bool = False
    is_allowed: bool = False
    """Whether its hook was told to let it run."""
    is_declined: bool = False
    is_working: bool = False
    has_item: bool = False
    approved: Call | None = None
    """What a person allowed at its hook, so that the server's request for the same is not put to them again."""


@dataclass(frozen=True)
class _Ask:
    rpc_id: object
    asker: Literal["hook", "server", "mcp"]
    thread: str
    call_id: str
    call: Call

    def answer(self, denial: str | None) -> Send:
        if self.asker == "hook":
            return reply(self.rpc_id, {"denial": denial})
        decision = "accept" if denial is None else "decline"
        return reply(
            self.rpc_id, {"action": decision, "content": {}} if self.asker == "mcp" else {"decision": decision}
        )


class Asks:
    def __init__(self, turn: ResolvedTurn, rpc: Rpc, notices: Notices) -> None:
        self.main_thread = ""
        self._turn, self._rpc, self._notices = turn, rpc, notices
        self._calls: dict[str, _Progress] = {}
        self._open: dict[str, _Ask] = {}
        self._mcp_servers: list[JsonObject] = []
        approval = turn.approval
        self._allowed_earlier = Call(approval.input.function_id, approval.input.args) if approval else None

    @property
    def is_working(self) -> bool:
        """Whether any thread has a call under way that does not wait for a verdict."""
        waiting = {ask.call_id for ask in self._open.values()}
        return any(progress.is_working for call_id, progress in self._calls.items() if call_id not in waiting)

    def receive(self, rpc_id: object, method: str, params: JsonObject) -> Actions:
        """Any request of the server's. Those that nobody can answer are turned down as `exec` does."""
        waits, thread = self._turn.waits_for_input, as_text(params.get("threadId"))
        if method == gate.ASKS:
            return self._hook(rpc_id, params)
        if method in (_COMMAND, _PATCH) and waits:
            return self._approval(rpc_id, thread, params, is_command=method == _COMMAND)
        if method != _ELICITATION:
            return [refuse(rpc_id, f"{method} is not supported by Turnpike")]
        if waits and as_object(params.get("_meta")).get("codex_approval_kind") == "mcp_tool_call":
            return self._mcp_approval(rpc_id, thread, params)
        return [reply(rpc_id, {"action": "cancel"})]

    def follow(self, method: str, params: JsonObject) -> Actions:
        """A notification of any thread's."""
        item = as_object(params.get("item"))
        if method == "item/started" and item.get("type") in _WORKING_ITEMS:
            progress = self._progress(as_text(item.get("id")), as_text(params.get("threadId")))
            progress.is_working = progress.has_item = True
            if self._turn.waits_for_input and not progress.is_hooked:
                progress.call = calls.of_item(item, self._turn.cwd)
        elif method == "item/completed":
            self._calls.pop(as_text(item.get("id")), None)
        elif method == "thread/tokenUsage/updated":  # A step is over, so a call with no item failed before it began.
            for progress in self._calls.values():
                if progress.thread == params.get("threadId") and not progress.has_item:
                    progress.is_working = False
        elif method == "serverRequest/resolved" and (ask := self._open.pop(str(params.get("requestId")), None)):
            yield from self._withdraw(ask)
            yield from self._hold_clock(ask, "decrement")

    def let_through(self, run: JsonObject) -> bool:
        """Whether the gate's hook has ended in a way that lets a call run which was not allowed."""
        is_ours = self._turn.is_gated and (run.get("source"), run.get("eventName")) == ("sessionFlags", "preToolUse")
        if not is_ours or run.get("status") == "blocked":
            return False
        progress = self._calls.get(as_text(run.get("id")).partition(f"{run.get('sourcePath')}:")[2])
        return not (progress and progress.is_allowed)

    def answer(self, request_id: str, verdict: Allow | Deny) -> Actions:
        if (ask := self._open.pop(request_id, None)) is None:
            return
        yield from self._hold_clock(ask, "decrement")
        if isinstance(verdict, Deny):
            yield from self._deny(ask, verdict)
            return
        if ask.asker == "hook":
            progress = self._progress(ask.call_id, ask.thread)
            progress.is_allowed, progress.approved = True, ask.call if verdict.by_person else None
            # Of Codex's other tools, few have an item that would tell of their end.
            name = ask.call.function_id
            progress.is_working = name in (calls.SHELL, calls.PATCH) or not name.startswith("codex::")
        yield ask.answer(None)

    def withdraw_all(self) -> Actions:
        """The main thread has finished, and its subagents and scripts end with it."""
        while self._open:
            yield from self._withdraw(self._open.popitem()[1])

    def labelled(self, frames: list[Frame], call_id: str) -> list[Frame]:
        """Where calls can be asked about, their frames have the ids and the arguments that the questions have."""
        if not (call_id and (self._turn.is_gated or self._turn.waits_for_input)):
            return frames
        labels: JsonObject = {"function_call_id": call_id}
        progress = self._calls.get(call_id, _Progress(""))
        if progress.is_hooked and progress.call:
            labels |= progress.call._asdict()
        if progress.is_declined:
            labels["is_error"] = True
        return [cast(Frame, {key: labels.get(key, value) for key, value in frame.items()}) for frame in frames]

    def _hook(self, rpc_id: object, question: JsonObject) -> Actions:
        thread = as_text(question.get("agent_id")) or self.main_thread
        call_id, name = as_text(question.get("tool_use_id")), as_text(question.get("tool_name"))
        unnamed = _Ask(rpc_id, "hook", thread, call_id, Call(f"codex::{name}", as_object(question.get("tool_input"))))

        def ask(call: Call | None) -> Actions:
            if call is None:
                return self._deny(unnamed, Deny(_UNKNOWN_TOOL))
            progress = self._progress(call_id, thread)
            progress.call, progress.is_hooked, progress.is_allowed = call, True, False
            return self._ask(_Ask(rpc_id, "hook", thread, call_id, self._as_allowed_earlier(call)))

        def listed(result: JsonObject) -> Actions:
            self._mcp_servers = as_objects(result.get("data"))
            if self._open.pop(str(rpc_id), None):
                yield from ask(calls.of_mcp_hook(question, self._mcp_servers))
                yield from self._hold_clock(unnamed, "decrement")

        if not name.startswith(calls.MCP_PREFIX):
            return ask(calls.of_hook(question, self._turn.cwd))
        if known := calls.of_mcp_hook(question, self._mcp_servers):
            return ask(known)
        params = {"threadId": thread, "detail": "toolsAndAuthOnly"}
        listing = self._rpc.request("mcpServerStatus/list", params, listed, lambda _: listed({}))
        self._open[str(rpc_id)] = unnamed  # The list can take seconds, and the call may be dropped meanwhile.
        return [*self._hold_clock(unnamed, "increment"), listing]

    def _approval(self, rpc_id: object, thread: str, request: JsonObject, *, is_command: bool) -> Actions:
        call_id = as_text(request.get("itemId"))
        call = self._progress(call_id, thread).call
        if is_command:
            call = (call or calls.of_command(request, self._turn.cwd)).escalated(request)
        if call is None:
            return [reply(rpc_id, {"decision": "decline"})]
        return self._ask_person(_Ask(rpc_id, "server", thread, call_id, call))

    def _mcp_approval(self, rpc_id: object, thread: str, request: JsonObject) -> Actions:
        """The request names no call, so it is for one of the thread's that is the same and is not yet asked about."""
        meta, waiting = as_object(request.get("_meta")), {ask.call_id for ask in self._open.values()}
        name = f"{as_text(request.get('serverName'))}::{as_text(meta.get('tool_name'))}"
        call = Call(name, as_object(meta.get("tool_params")))
        for call_id, progress in self._calls.items():
            if progress.thread == thread and progress.call and progress.call.is_same(call) and call_id not in waiting:
                return self._ask_person(_Ask(rpc_id, "mcp", thread, call_id, call))
        return [reply(rpc_id, {"action": "decline"})]

    def _ask_person(self, ask: _Ask) -> Actions:
        progress = self._progress(ask.call_id, ask.thread)
        approved, progress.approved = progress.approved, None
        if approved and approved.is_same(ask.call):
            return [ask.answer(None)]
        return self._ask(_Ask(ask.rpc_id, ask.asker, ask.thread, ask.call_id, self._as_allowed_earlier(ask.call)))

    def _as_allowed_earlier(self, call: Call) -> Call:
        """The call in the very words of the approval that the turn was continued with, if that covers it.

        An approval of a command's escalation covers its hook too. Otherwise a turn that is put off at each of the two
        questions would never have both answers at once.
        """
        earlier = self._allowed_earlier
        if earlier and (earlier.is_same(call) or earlier.unescalated().is_same(call)):
            self._allowed_earlier = None
            return earlier
        return call

    def _ask(self, ask: _Ask) -> Actions:
        self._open[str(ask.rpc_id)] = ask
        yield from self._hold_clock(ask, "increment")
        yield AskGate(
            str(ask.rpc_id),
            *ask.call,
            call_id="" if ask.call_id.startswith(_SCRIPTS_CALL) else ask.call_id,  # No rollout has such an id.
            for_policy=self._turn.is_gated
            and (ask.asker == "hook" or not self._progress(ask.call_id, ask.thread).is_hooked),
            for_person=None if ask.asker == "hook" else "approval",
        )

    def _hold_clock(self, ask: _Ask, change: str) -> Actions:
        """A script that is slow goes back to the model unfinished, unless Codex knows that it waits for an answer."""
        if ask.asker == "hook" and ask.call_id.startswith(_SCRIPTS_CALL):
            yield self._rpc.request(f"thread/{change}_elicitation", {"threadId": ask.thread})

    def _deny(self, ask: _Ask, verdict: Deny) -> Actions:
        reason = clean(verdict.reason.strip()) or "denied"
        if not verdict.by_person:
            self._notices.note_denial(ask.call.function_id, reason)
        if ask.asker != "hook":
            self._progress(ask.call_id, ask.thread).is_declined = True
            yield self._explain(ask, reason, ask.thread)
            return
        self._calls.pop(ask.call_id, None)
        yield ask.answer(reason)
        if ask.thread == self.main_thread:  # Codex makes no item of a call that its hook blocks.
            end = execution_end(ask.call_id, ask.call.function_id, [reason], is_error=True, duration_ms=0)
            yield Emit(None, [execution_start(ask.call_id, *ask.call), end])

    def _explain(self, ask: _Ask, reason: str, thread: str) -> Send:
        """The answer to the server has no room for a reason, so that goes into the history first."""

        def decline(_: object) -> Actions:
            yield ask.answer(reason)

        def tell_main_thread(_: str) -> Actions:
            yield self._explain(ask, reason, self.main_thread)

        text = f"The rejected call to {ask.call.function_id} was {reason}"
        message = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]}
        request = partial(self._rpc.request, "thread/inject_items", {"threadId": thread, "items": [message]}, decline)
        return request(decline if thread == self.main_thread else tell_main_thread)

    def _withdraw(self, ask: _Ask) -> Actions:
        self._notices.note_dropped_call(ask.call.function_id)
        yield WithdrawAsk(str(ask.rpc_id))

    def _progress(self, call_id: str, thread: str) -> _Progress:
        if call_id not in self._calls and len(self._calls) >= _REMEMBERED_CALLS:
            del self._calls[next(iter(self._calls))]
        return self._calls.setdefault(call_id, _Progress(thread))
