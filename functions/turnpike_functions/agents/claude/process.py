"""One running CLI: its turns, its hooks, and the ways to stop it."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    HookCallback,
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
)

from turnpike_core.agents.claude.frames import PROVIDER
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import AgentCrashed, AgentStartFailed, TurnFailed
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.base import CARRY_ON, Ending, Launch, Listener, input_withdrawn
from turnpike_functions.agents.claude import omissions
from turnpike_functions.agents.claude.home import Home
from turnpike_functions.agents.claude.omissions import Omissions
from turnpike_functions.agents.claude.pipe import Pipe
from turnpike_functions.agents.claude.plan import Plan, plan_for
from turnpike_functions.agents.claude.progress import Progress, cause, is_for_callers, lost_transcript
from turnpike_functions.agents.claude.translate import Translator

# How long a CLI that has given its result may stay silent without saying that it is idle.
IDLE_GRACE_SECONDS = 3.0
# The same, where a subagent's report may be about to start another round.
_REPORT_GRACE_SECONDS = 30.0
# A hook must outlast any pause of the agent: the clock runs on while it is stopped.
_HOOK_TIMEOUT_SECONDS = 3600
_DISCONNECT_SECONDS = 5


class ClaudeProcess:
    def __init__(
        self, plan: Plan, pipe: Pipe, native_id: str, home: Home, scratch: Path, warnings: Sequence[TurnWarning]
    ) -> None:
        """`warnings` are those that were known before it started."""
        self._plan = plan
        self._pipe = pipe
        self._home, self._scratch = home, scratch
        self._omissions = Omissions(plan.options, warnings)
        self._native_id = native_id
        self._native_ids = {native_id}
        self._client = ClaudeSDKClient(self._callbacks(), transport=pipe)
        self._progress = Progress(prompt_id="")
        self._listener: Listener | None = None
        self._interrupted = False
        self._handing_over = False
        self._left_off = False
        self._as_new = plan.outlives_a_turn
        self._has_run = False
        self._closed = False

    @property
    def native_id(self) -> str | None:
        return self._native_id

    @property
    def prompt_mark(self) -> bytes | None:
        return _mark(self._progress.prompt_id)

    @property
    def reusable(self) -> bool:
        told_to_stop = self._interrupted or self._handing_over
        undisturbed = self._pipe.is_ready() and not self._pipe.has_lines and not self._progress.commands
        return self._as_new and self._progress.over and undisturbed and not told_to_stop

    @property
    def acts_unseen(self) -> bool:
        return self._plan.loads_extensions

    def suits(self, launch: Launch) -> bool:
        same_conversation = launch.native_id == self._native_id and not launch.continuing
        return self.reusable and same_conversation and plan_for(launch) == self._plan

    async def connect(self) -> None:
        """Register the hooks, and wait until the CLI is ready for a prompt."""
        connecting = asyncio.create_task(self._client.connect())
        ending = asyncio.create_task(self._pipe.ended.wait())
        try:
            await asyncio.wait((connecting, ending), return_when=asyncio.FIRST_COMPLETED)
        finally:
            connecting.cancel()
            ending.cancel()
            await asyncio.gather(connecting, ending, return_exceptions=True)
        if connecting.cancelled():
            raise await self._start_failure()
        if error := connecting.exception():
            raise AgentStartFailed(f"Claude Code did not start: {error}")
        await self._check_agent()

    async def run(self, launch: Launch, listener: Listener) -> Ending:
        prompt = CARRY_ON if launch.continuing else launch.spec.prompt
        progress = self._progress = Progress(str(uuid.uuid4()), self._progress.process_cost_usd)
        failure = None
        if not self._interrupted:
            self._listener = listener
            try:
                self._send_prompt(prompt)
                failure = await self._follow(listener, Translator(launch.model))
            finally:
                self._listener = None
            if self._interrupted and progress.had_subagents and not failure:
                progress.add_unreported_cost(await self._pipe.running_cost())
        outcome = await self._warned(progress.outcome(capped_by_session=self._plan.capped_by_session))
        # A slash command may have changed the model, the mode or the conversation.
        self._as_new &= not outcome.is_error and not prompt.lstrip().startswith("/")
        if self._interrupted:
            return Ending(outcome.aborted())
        if progress.result is None:
            raise failure or AgentCrashed("Claude Code dropped the prompt without a result")
        if failure:
            return Ending(outcome.failed(failure))
        unfinished = self._left_off and progress.result.get("terminal_reason") == "hook_stopped"
        return Ending(outcome, unfinished, _mark(progress.last_message_id))

    async def interrupt(self) -> None:
        self._interrupted = True
        if self._listener:
            self._pipe.interrupt()

    def hand_over(self) -> None:
        self._handing_over = True

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with boundary("disconnecting from Claude Code"):
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                await self._client.disconnect()
        await self._pipe.release()
        with boundary("tidying after Claude Code"):
            await in_thread(self._tidy)

    def _tidy(self) -> None:
        # The next start would mend it too. Done now, it is stored with this turn, for handlers of any release.
        if self._input_refused:
            self._home.mend(self._native_id)
        self._home.tidy(self._pipe.pid, self._scratch, self._native_ids)

    @property
    def _input_refused(self) -> bool:
        return bool((error := self._progress.api_error) and error.blames_input)

    async def _warned(self, outcome: Outcome) -> Outcome:
        found, self._omissions = self._omissions, Omissions(self._plan.options)
        if found.servers:  # one may have been slow to start, or have died since
            found.note_servers(await self._pipe.servers() or found.servers)
        self._as_new &= not found.lasting
        more = [] if self._has_run else list(omissions.in_stderr(self._pipe.last_words))
        self._has_run = True
        if self._input_refused:
            more.append(input_withdrawn("some input"))
        finished = not (outcome.is_error or self._interrupted or self._left_off)
        if finished and self._plan.options.output_format and "structured_output" not in outcome.extra:
            more.append(omissions.no_structured_output())
        return found.applied_to(outcome).warned(more)

    async def _check_agent(self) -> None:
        """The CLI would run the turn without an agent that it does not know, and say nothing."""
        if (wanted := self._plan.options.agent) is None:
            return
        agents = as_objects(as_object(await self._client.get_server_info()).get("agents"))
        known = [as_text(agent.get("name")) for agent in agents]
        # A plugin's agent may be named without its plugin.
        if known and not any(name == wanted or name.endswith(f":{wanted}") for name in known):
            raise AgentStartFailed(f"options.agent is {quoted(wanted)}, and Claude Code has only {', '.join(known)}")

    def _send_prompt(self, prompt: str) -> None:
        self._pipe.send(
            {
                "type": "user",
                "uuid": self._progress.prompt_id,
                "session_id": "",
                "parent_tool_use_id": None,
                "message": {"role": "user", "content": [{"type": "text", "text": prompt}]},
                **({"client_composed": True} if self._plan.options.verbatim_prompts else {}),
            }
        )

    async def _follow(self, listener: Listener, translator: Translator) -> TurnFailed | None:
        """Report lines until the turn is over. Returns the failure, if the CLI ended before that."""
        progress = self._progress
        while not progress.over:
            grace = _REPORT_GRACE_SECONDS if progress.had_subagents else IDLE_GRACE_SECONDS
            try:
                async with asyncio.timeout(grace if progress.resting else None):
                    line = await self._pipe.next_line()
            except TimeoutError:
                if not self._pipe.has_lines:
                    break
                continue
            if line is None:
                return None if progress.resting else self._pipe.failure()
            progress.note(line)
            self._omissions.note(line)
            if progress.native_id:
                self._native_id = progress.native_id
                self._native_ids.add(progress.native_id)
            if is_for_callers(line):
                listener.emit(line, translator.frames(line, time.time_ns() // 1_000_000))
            if self._interrupted and line.get("subtype") in ("init", "task_started"):
                self._pipe.interrupt()  # this began too late for the first one
        return None

    async def _start_failure(self) -> TurnFailed:
        while (line := await self._pipe.next_line()) is not None:
            if line.get("type") == "result":
                return lost_transcript(line) or AgentStartFailed(f"Claude Code did not start: {cause(line)}")
        failure = self._pipe.failure(AgentStartFailed)
        return lost_transcript({"result": str(failure).partition(": ")[2]}) or failure

    def _callbacks(self) -> ClaudeAgentOptions:
        def matchers(callback: Any, **more: Any) -> list[HookMatcher]:
            return [HookMatcher(hooks=[cast(HookCallback, callback)], timeout=_HOOK_TIMEOUT_SECONDS, **more)]

        hooks: dict[Any, list[HookMatcher]] = {"PostToolBatch": matchers(self._after_tools)}
        if not self._plan.gate:
            return ClaudeAgentOptions(hooks=hooks)
        hooks["PreToolUse"] = matchers(self._before_tool, on_failure="block")
        return ClaudeAgentOptions(hooks=hooks, can_use_tool=self._when_asked)

    async def _denial(self, tool: str, args: JsonObject) -> str | None:
        if self._listener is None:
            return "no turn is running"
        if (denial := await self._listener.denial(f"{PROVIDER}::{tool}", args)) is not None:
            self._omissions.note_gate_denial(tool, denial)
        return denial

    async def _before_tool(self, event: JsonObject, *_: object) -> JsonObject:
        denial = await self._denial(event["tool_name"], event["tool_input"])
        decision = {"permissionDecision": "allow"}
        if denial is not None:
            decision = {"permissionDecision": "deny", "permissionDecisionReason": denial}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

    async def _when_asked(self, tool: str, args: JsonObject, _: object) -> PermissionResultAllow | PermissionResultDeny:
        """For a few calls, such as writes under `.git`, the CLI wants an answer besides the hook's."""
        denial = await self._denial(tool, args)
        return PermissionResultAllow() if denial is None else PermissionResultDeny(message=denial)

    async def _after_tools(self, event: JsonObject, *_: object) -> JsonObject:
        """Runs once all calls of one model response have their results, failed ones too."""
        if event.get("agent_id"):
            return {}  # a subagent cannot be resumed halfway, so all of its work is one step
        cwd = self._plan.cwd
        same_place = event.get("cwd") == str(cwd) or event.get("cwd") == str(await in_thread(cwd.resolve))
        self._as_new &= same_place and event.get("permission_mode") == self._plan.options.permission_mode
        is_last = any(call.get("tool_name") == "StructuredOutput" for call in as_objects(event.get("tool_calls")))
        if not self._handing_over or self._progress.subagents or is_last:
            return {}
        self._left_off = True
        return {"continue_": False, "stopReason": "Paused to move to another machine."}


def _mark(message_id: str | None) -> bytes | None:
    # With its key, since a queue entry or a later message names the id too.
    return f'"uuid":"{message_id}"'.encode() if message_id else None
