"""The one place that uses claude-agent-sdk, which brings the CLI and speaks its handshake and its hooks.

The SDK sees only control frames. The agent's own lines go round it, because its message classes drop fields. The
SDK's callbacks reach the protocol as lines of the type "sdk", and the protocol answers them with such lines.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NoReturn, cast

from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import forever
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.claude.lean_import import without_mcp
from turnpike_functions.agents.protocol import VERDICT_SECONDS

with without_mcp():
    import claude_agent_sdk
    from claude_agent_sdk import (
        ClaudeAgentOptions,
        ClaudeSDKClient,
        HookCallback,
        HookMatcher,
        PermissionResult,
        PermissionResultAllow,
        PermissionResultDeny,
        PermissionUpdate,
        ToolPermissionContext,
        Transport,
        project_key_for_directory,
    )

__all__ = ["BUNDLED_CLI", "SDK_VERSION", "SdkAdapter", "project_key_for_directory"]

BUNDLED_CLI = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
SDK_VERSION = claude_agent_sdk.__version__

_SDK = "sdk"
_DISCONNECT_SECONDS = 5


class SdkAdapter(Transport):
    def __init__(self, initialization: JsonObject, *, asks: bool) -> None:
        self._initialization: JsonObject | None = initialization
        self._asks = asks
        self._control: asyncio.Queue[JsonObject] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[JsonObject]] = {}
        self._numbers = itertools.count()

    async def run(self, to_cli: Callable[[JsonObject], None], to_protocol: Callable[[JsonObject], None]) -> NoReturn:
        self._to_cli, self._to_protocol = to_cli, to_protocol
        client = ClaudeSDKClient(self._callbacks(), transport=self)
        try:
            try:
                await client.connect()
                to_protocol({"type": _SDK, "event": "connected", "info": await client.get_server_info()})
            except Exception as error:
                to_protocol({"type": _SDK, "event": "failed", "error": str(error)})
            await forever()
        finally:
            self._to_protocol = lambda line: None
            with boundary("disconnecting from Claude Code"):
                async with asyncio.timeout(_DISCONNECT_SECONDS):
                    await client.disconnect()

    def intercept_from_cli(self, line: JsonObject) -> bool:
        # The SDK stops reading at the first control frame of a wrong shape, so it is given none.
        match line:
            case (
                {"type": "control_request", "request_id": str(), "request": {"subtype": str()}}
                | {"type": "control_cancel_request", "request_id": str()}
                | {"type": "control_response", "response": {"request_id": str()}}
            ):
                self._control.put_nowait(line)
        # The protocol makes control requests of its own, so it is shown the responses too.
        return line.get("type") in ("control_request", "control_cancel_request", _SDK)

    def intercept_from_protocol(self, line: JsonObject) -> bool:
        if line["type"] == _SDK and (answer := self._answers.get(line["id"])) and not answer.done():
            answer.set_result(line)
        return bool(line["type"] == _SDK)

    # The SDK's hooks

    def _callbacks(self) -> ClaudeAgentOptions:
        def matchers(callback: Any, **more: Any) -> list[HookMatcher]:
            return [HookMatcher(hooks=[cast(HookCallback, callback)], timeout=VERDICT_SECONDS, **more)]

        hooks: dict[Any, list[HookMatcher]] = {"PostToolBatch": matchers(self._after_tools)}
        if not self._asks:
            return ClaudeAgentOptions(hooks=hooks)
        hooks["PreToolUse"] = matchers(self._before_tool, on_failure="block")
        return ClaudeAgentOptions(hooks=hooks, can_use_tool=self._permission_prompt)

    async def _before_tool(self, event: JsonObject, call_id: str | None, _: object) -> JsonObject:
        call = {"tool": event["tool_name"], "args": event["tool_input"], "call_id": call_id or ""}
        answer = await self._ask({"event": "before_tool", **call})
        if answer["decision"] is None:
            return {}
        reason = {"permissionDecisionReason": answer["reason"]} if "reason" in answer else {}
        decision = {"permissionDecision": answer["decision"], **reason}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

    async def _permission_prompt(self, tool: str, args: JsonObject, context: ToolPermissionContext) -> PermissionResult:
        call = {"tool": tool, "args": args, "call_id": context.tool_use_id or ""}
        answer = await self._ask({"event": "permission_prompt", **call})
        if answer["decision"] != "allow":
            return PermissionResultDeny(message=answer["reason"])
        allowed = PermissionResultAllow(updated_input=answer.get("args"))
        if mode := answer.get("mode"):
            allowed.updated_permissions = [PermissionUpdate(type="setMode", mode=mode, destination="session")]
        return allowed

    async def _after_tools(self, event: JsonObject, *_: object) -> JsonObject:
        answer = await self._ask({"event": "after_tools", "batch": event})
        return {"continue_": False, "stopReason": answer["leave_off"]} if answer["leave_off"] else {}

    async def _ask(self, question: JsonObject) -> JsonObject:
        number = str(next(self._numbers))
        answer = self._answers[number] = asyncio.Future()
        try:
            self._to_protocol({"type": _SDK, "id": number, **question})
            return await answer
        except asyncio.CancelledError:
            self._to_protocol({"type": _SDK, "id": number, "event": "cancelled"})
            raise
        finally:
            del self._answers[number]

    # The SDK's transport. The host starts and ends the process, and its input stays open for further turns.

    async def write(self, data: str) -> None:
        frame = jsonio.loads(data)
        if self._initialization is not None:  # The CLI takes more in `initialize` than the Python SDK knows to send.
            frame["request"] |= self._initialization
            self._initialization = None
        self._to_cli(frame)

    async def read_messages(self) -> AsyncIterator[JsonObject]:
        while True:
            yield await self._control.get()

    def is_ready(self) -> bool:
        return True

    async def connect(self) -> None:
        pass

    async def end_input(self) -> None:
        pass

    async def close(self) -> None:
        pass
