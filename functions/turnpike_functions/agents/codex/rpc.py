"""The JSON-RPC that Codex's app-server speaks, one message to a line. Nothing here does I/O."""

from collections.abc import Callable

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.protocol import Actions, Send

# `exec --json` has no line for these, and some are as large as all that a turn has changed.
_UNWANTED = (
    *("item/agentMessage/delta", "item/plan/delta", "item/reasoning/summaryTextDelta", "item/reasoning/textDelta"),
    *("item/commandExecution/outputDelta", "item/fileChange/outputDelta", "item/fileChange/patchUpdated"),
    *("turn/diff/updated", "thread/started"),
    # These may come after a turn's end, and a server that has said more is not kept.
    *("skills/changed", "thread/status/changed", "thread/readState/changed", "account/rateLimits/updated"),
)
INITIALIZE: JsonObject = {
    "clientInfo": {"name": "turnpike", "version": "1"},
    "capabilities": {"experimentalApi": True, "optOutNotificationMethods": list(_UNWANTED)},
}

OnResult = Callable[[JsonObject], Actions]
OnError = Callable[[str], Actions]


def ignore(_: object) -> Actions:
    return ()


class Rpc:
    """The requests that await a response, each with what is to follow it."""

    def __init__(self) -> None:
        self._last_id = 0
        self._awaited: dict[int, tuple[str, OnResult, OnError]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._awaited

    def request(self, method: str, params: JsonObject, then: OnResult = ignore, otherwise: OnError = ignore) -> Send:
        self._last_id += 1
        self._awaited[self._last_id] = method, then, otherwise
        return Send({"id": self._last_id, "method": method, "params": params})

    def receive(self, response: JsonObject) -> Actions:
        if not isinstance(number := response.get("id"), int) or number not in self._awaited:
            return ()
        method, then, otherwise = self._awaited.pop(number)
        if "error" in response:
            return otherwise(f"{method} failed: {as_text(as_object(response['error']).get('message'))}")
        return then(as_object(response.get("result")))


def reply(request_id: object, result: JsonObject) -> Send:
    return Send({"id": request_id, "result": result})


def refuse(request_id: object, why: str) -> Send:
    return Send({"id": request_id, "error": {"code": -32000, "message": why}})
