"""The calls of a Codex turn and of its subagents, from the app-server's notifications. Nothing here does I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnpike_core.contract.spending import Usage, beyond, summed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text
from turnpike_functions.agents.codex.exec_lines import exec_usage
from turnpike_functions.agents.codex.translate import usage_of
from turnpike_functions.agents.protocol import Spent

_MAX_THREADS = 1000
_NAME_CHARACTERS = 200


@dataclass
class _Thread:
    model: str = ""
    began: bool = False
    total: Usage | None = None


class Spending:
    def __init__(self) -> None:
        self.model = ""
        """The main thread's, once the server has opened that."""
        self.of_subagents: Usage = {}
        self._threads: dict[int, _Thread] = {}

    @property
    def models(self) -> set[str]:
        return {thread.model or self.model for thread in self._threads.values()}

    def follow(self, method: str, params: JsonObject, main_thread: str | None) -> Iterator[Spent]:
        match method, params:
            case "turn/started", {"threadId": str(thread_id)}:
                self._thread(thread_id).began = True
            case "item/completed", {"item": {"tool": "spawnAgent", "model": str(model)} as item}:
                for spawned in as_list(item.get("receiverThreadIds")):
                    self._thread(as_text(spawned)).model = model[:_NAME_CHARACTERS]
            case "thread/tokenUsage/updated", {"threadId": str(thread_id), "tokenUsage": dict(counts)}:
                thread = self._thread(thread_id)
                if any((tokens := _last_call(thread, counts)).values()):
                    if thread_id != main_thread:
                        self.of_subagents = summed((self.of_subagents, tokens))
                    yield Spent(thread.model or self.model, tokens)

    def _thread(self, thread_id: str) -> _Thread:
        if len(self._threads) >= _MAX_THREADS and hash(thread_id) not in self._threads:
            return _Thread()
        return self._threads.setdefault(hash(thread_id), _Thread())


def _last_call(thread: _Thread, counts: JsonObject) -> Usage:
    """Codex repeats a thread's counts as it resumes it and after some errors, and a fork's total has its parent's."""
    total, last = (usage_of(exec_usage(as_object(counts.get(key)))) or {} for key in ("total", "last"))
    gained, thread.total = beyond(total, thread.total or {}), total
    return {kind: min(count, gained[kind]) for kind, count in last.items()} if thread.began else {}
