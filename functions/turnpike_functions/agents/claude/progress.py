"""Where a turn stands and what it has come to, read from the CLI's lines. No I/O."""

from turnpike_core.contract.turns import AgentStopReason, Outcome
from turnpike_core.errors import CostExceeded, RequestRefused, TranscriptLost
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_count, as_object, as_text
from turnpike_functions.agents.claude.api_errors import ApiError
from turnpike_functions.agents.claude.home import NATIVE_ID
from turnpike_functions.agents.claude.translate import usage

_SUBAGENT_TASKS = ("local_agent", "local_workflow")
_FINISHED = ("completed", "failed", "stopped", "killed")
_NO_CONVERSATION = "No conversation found"
_CAP_REACHED = (
    "the session has reached max_session_cost_usd; a request's cap holds for that request alone, so send a higher "
    "one, or none, to go on. No request can raise the operator's live setting of that name"
)


class Progress:
    def __init__(self, prompt_id: str, process_cost_usd: float = 0) -> None:
        self.prompt_id = prompt_id
        self.process_cost_usd = process_cost_usd
        """The CLI's own running total."""
        self.native_id: str | None = None
        self.result: JsonObject | None = None
        self.last_message_id: str | None = None
        self.subagents: set[str] = set()
        self.had_subagents = False
        self.commands: set[str] = set()
        self.working = False
        """Whether the main conversation is between an `init` and its result."""
        self.steps = 0
        """The responses with tool calls in this round, which the CLI holds to `max_turns`."""
        self.queued: set[str] = set()
        """The ids of the steering messages that the CLI has been sent, and has not begun on."""
        self._steers: set[str] = set()
        """The ids of those that it has not finished with."""
        self._answered = False
        self._idle = False
        self._cost_usd = 0.0
        self._num_turns = 0
        self._error_kind: object = None

    @property
    def between_rounds(self) -> bool:
        """Every message has its result, so the main conversation has nothing to do."""
        return self._answered and not self.working and not self._steers

    @property
    def resting(self) -> bool:
        """Nothing is seen to run, though the CLI may be about to go on."""
        return self.between_rounds and not self.subagents

    @property
    def succeeded(self) -> bool:
        return self.result is not None and not self.result.get("is_error")

    @property
    def over(self) -> bool:
        return self.resting and self._idle

    @property
    def api_error(self) -> ApiError | None:
        result = self.result or {}
        if not result.get("is_error") or result.get("subtype") in ("error_max_turns", "error_max_budget_usd"):
            return None
        return ApiError.of(result.get("api_error_status"), self._error_kind, cause(result))

    def note(self, line: JsonObject) -> None:
        match line:
            case {"type": "system", "subtype": "init"}:
                self.working, self._idle, self.steps = True, False, 0
                self._note_conversation(line)
            case {"type": "system", "subtype": "session_state_changed"}:
                self._idle = line.get("state") == "idle"
            case {"type": "system", "subtype": "task_started", "task_id": str(task)}:
                (self.subagents if line.get("task_type") in _SUBAGENT_TASKS else self.commands).add(task)
                self.had_subagents |= bool(self.subagents)
            case {"type": "system", "subtype": "task_notification", "task_id": str(task)}:
                self._finish(task)
            case {"type": "system", "subtype": "task_updated", "task_id": str(task), "patch": {"status": status}}:
                if status in _FINISHED:
                    self._finish(task)
            case {"type": "command_lifecycle", "state": "completed" | "cancelled" | "discarded"}:
                self._answered |= line.get("command_uuid") == self.prompt_id
                self.queued.discard(message_id := as_text(line.get("command_uuid")))
                self._steers.discard(message_id)
            case {"type": "command_lifecycle", "state": "started", "command_uuid": str(message_id)}:
                self.queued.discard(message_id)
            case {"type": "assistant" | "user", "uuid": str(message_id)} if not line.get("parent_tool_use_id"):
                self._error_kind = line.get("error")
                if _is_stored(line):
                    self.last_message_id = message_id
            case {"type": "result"}:
                self._add_result(line)

    def expect(self, steer_id: str) -> None:
        self.queued.add(steer_id)
        self._steers.add(steer_id)
        self._idle = False

    def add_unreported_cost(self, running_total: object) -> None:
        """Count what stopped subagents spent after the last result, which no line reports."""
        if self.result is not None:
            self._cost_usd += max(0, as_amount(running_total) - self.process_cost_usd)

    def outcome(self, *, capped_by_session: bool) -> Outcome:
        result = self.result or {}
        spent = Outcome(num_turns=self._num_turns, cost_usd=self._cost_usd, usage=usage(result.get("usage")))
        subtype = as_text(result.get("subtype")) or "success"
        if subtype == "success" and not result.get("is_error"):
            extra = {key: result[key] for key in ("structured_output",) if key in result}
            return spent.replace(result=as_text(result.get("result")), extra=extra)
        if lost := lost_transcript(result):
            return spent.failed(lost)
        if subtype == "error_max_budget_usd" and capped_by_session:
            return spent.failed(CostExceeded(_CAP_REACHED))
        failure = self.api_error and self.api_error.failure
        if result.get("stop_reason") == "refusal":
            failure = RequestRefused
        return spent.replace(
            result=cause(result),
            stop_reason="error" if subtype == "success" else AgentStopReason(subtype),
            is_error=True,
            error_code=failure.code if failure else None,
        )

    def _note_conversation(self, line: JsonObject) -> None:
        # The id becomes part of file names and of the next command line.
        if NATIVE_ID.fullmatch(native_id := as_text(line.get("session_id"))):
            self.native_id = native_id

    def _finish(self, task: str) -> None:
        if task in self.subagents:
            self._idle = False  # A subagent's report starts another round, so an earlier "idle" no longer holds.
        self.subagents.discard(task)
        self.commands.discard(task)

    def _add_result(self, result: JsonObject) -> None:
        self.result, self.working = result, False
        self._note_conversation(result)
        # A resumed CLI may first report on an earlier turn's tasks; that result does not answer the prompt.
        prompts = result.get("user_message_uuids")
        if isinstance(prompts, list) and self.prompt_id in prompts:
            self._answered = True
        else:
            self._answered |= as_object(result.get("origin")).get("kind") in (None, "human")
        turns = as_count(result.get("num_turns"), otherwise=1)
        # Stopped by a hook, the CLI counts the round trip that it was about to make.
        self._num_turns += max(0, turns - (result.get("terminal_reason") == "hook_stopped"))
        total = as_amount(result.get("total_cost_usd"))
        if isinstance(models := result.get("model_usage_since_last_result"), dict):
            self._cost_usd += sum(as_amount(as_object(used).get("costUSD")) for used in models.values())
        elif result.get("modelUsage") != {} and result.get("num_turns") != 0:
            self._cost_usd += total - self.process_cost_usd if total >= self.process_cost_usd else total
        self.process_cost_usd = total


def is_for_callers(line: JsonObject) -> bool:
    """False for what the CLI prints only because the driver asks for it."""
    if as_object(line.get("attachment")).get("hookName") == "PreToolUse:Callback":  # A deferred call prints this.
        return False
    if line.get("subtype") == "ui_invalidate":  # A spare prints this as it takes its session.
        return False
    return line.get("sdk_host_only") is not True and line.get("type") not in ("command_lifecycle", "keep_alive")


def cause(result: JsonObject) -> str:
    errors = result.get("errors")
    listed = "; ".join(filter(None, map(as_text, errors))) if isinstance(errors, list) else as_text(errors)
    return listed or as_text(result.get("result")) or f"Claude Code failed: {as_text(result.get('subtype'))}"


def lost_transcript(result: JsonObject) -> TranscriptLost | None:
    if not (said := cause(result)).startswith(_NO_CONVERSATION):
        return None
    return TranscriptLost(f"{said}; send new_conversation: true to start the session afresh")


def _is_stored(line: JsonObject) -> bool:
    """A slash command's output is printed as a message that the transcript may never hold."""
    message = as_object(line.get("message"))
    if line["type"] == "assistant":
        return message.get("model") != "<synthetic>"
    return "tool_use_result" in line
