"""Trigger types and their bindings. A binding outlives its provider, and waits until another one registers."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.bus.frames import DEFAULT_NAMESPACE, present
from turnpike_dev.bus.workers import Key, Registration, Worker


@dataclass
class TriggerBinding:
    binder: Worker
    frame: JsonObject
    provider: Key | None = None
    """The trigger type that serves the binding, or None while the binding waits for one."""


class Triggers:
    def __init__(self) -> None:
        self.types: dict[Key, Registration] = {}
        self.bindings: dict[str, TriggerBinding] = {}

    def bound_to(self, key: Key) -> Iterator[TriggerBinding]:
        return (binding for binding in self.bindings.values() if binding.provider == key)

    def provide(self, worker: Worker | None, frame: JsonObject) -> None:
        """On every version of the engine the last provider wins, and the previous provider is not told."""
        key = (frame.get("namespace") or (worker and worker.namespace) or DEFAULT_NAMESPACE, frame["id"])
        self.types[key] = Registration(worker, frame)
        for binding in self.bindings.values():
            if self._resolve(binding) == key:
                if binding.provider != key:
                    self._withdraw(binding)
                self._offer(binding)

    def bind(self, worker: Worker, frame: JsonObject) -> None:
        binding = self.bindings[frame["id"]] = TriggerBinding(worker, frame)
        self._offer(binding)

    def unbind(self, worker: Worker, frame: JsonObject) -> None:
        if binding := self.bindings.pop(frame["id"], None):
            self._withdraw(binding)

    def acknowledge(self, worker: Worker, frame: JsonObject) -> None:
        """Handle a provider's answer to a binding. Only a refusal is passed on to the worker that asked to bind."""
        binding = self.bindings.get(frame["id"])
        if binding and frame.get("error") and self._provider(binding) is worker:
            binding.provider = None
            binding.binder.send(present(frame, "type", "id", "trigger_type", "function_id", "error"))

    def forget(self, worker: Worker) -> None:
        for binding in [binding for binding in self.bindings.values() if binding.binder is worker]:
            self.unbind(worker, binding.frame)
        for key in [key for key, registration in self.types.items() if registration.owner is worker]:
            del self.types[key]
            for binding in self.bound_to(key):
                self._offer(binding)

    def _resolve(self, binding: TriggerBinding) -> Key | None:
        pinned = binding.frame.get("trigger_namespace")
        namespaces = [pinned] if pinned else [binding.binder.namespace, DEFAULT_NAMESPACE]
        keys = ((namespace, binding.frame["trigger_type"]) for namespace in namespaces if namespace)
        return next((key for key in keys if key in self.types), None)

    def _provider(self, binding: TriggerBinding) -> Worker | None:
        return self.types[binding.provider].owner if binding.provider else None

    def _offer(self, binding: TriggerBinding) -> None:
        binding.provider = self._resolve(binding)
        if provider := self._provider(binding):
            frame = present(binding.frame, "type", "id", "trigger_type", "function_id", "metadata", "namespace")
            if frame.get("namespace") == DEFAULT_NAMESPACE:
                del frame["namespace"]
            provider.send(frame | {"config": binding.frame["config"]})

    def _withdraw(self, binding: TriggerBinding) -> None:
        if provider := self._provider(binding):
            provider.send({"type": "unregistertrigger", **present(binding.frame, "id", "trigger_type")})
