"""Events as void calls to the functions that are bound to an agent's two trigger types."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from turnpike_core.contract.events import BindingConfig, Envelope, feed_function, trigger_type
from turnpike_core.engine import Binding, Call, FrameTooLarge, Function, Link, TooManyBindings
from turnpike_core.engine.budget import parsed_bytes
from turnpike_core.errors import InvalidRequest
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.tasks import within
from turnpike_core.store.effects import FeedName
from turnpike_core.store.feeds import Page, Source
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_core.values.units import KiB, MiB
from turnpike_relay.follower import Pause
from turnpike_relay.schemas import outline

_MAX_SESSION_ID = 512
# Each binding may take _OWN_BYTES of memory. What larger bindings take beyond that must fit in _SHARED_BYTES.
_OWN_BYTES, _SHARED_BYTES = 8 * KiB, 16 * MiB
# After the engine restarts, consumers reconnect in their own time. Their events are kept back for this long.
_RETURN_SECONDS = 30


class FeedTrigger:
    """One feed's consumers: the bindings of its trigger type, or else the observers of its function.

    It outlasts a connection, so that it knows which consumers to expect back, whichever engine they come back on.
    """

    payload_format = outline(Envelope)
    config_format: JsonObject = outline(BindingConfig) | {
        "required": sorted(BindingConfig.__required_keys__),
        "additionalProperties": False,
    }
    args_format = config_format | {
        "properties": {
            "session_id": config_format["properties"]["session_id"] | {"minLength": 1, "maxLength": _MAX_SESSION_ID}
        }
    }

    def __init__(self, agent: str, feed: FeedName, limit: int) -> None:
        self.id, self.function_id = trigger_type(agent, feed), feed_function(agent, feed)
        what = "the lines that the CLI prints" if feed == "raw" else "AgentEvent frames"
        self.description = f"One session's events: {what}."
        self._agent, self._limit = agent, limit
        self._sessions: dict[str, SessionKey] = {}
        self._bindings: dict[SessionKey, dict[str, Binding]] = {}
        self._awaited: dict[SessionKey, tuple[int, asyncio.Event]] = {}
        self._await_until = 0.0
        self._excess: dict[str, int] = {}

    def as_function(self) -> Function:
        text = f"{self.description} Observe it with args {{session_id}}."
        return Function(self.function_id, text, self._refuse, self.payload_format, self.payload_format, source=self)

    async def _refuse(self, call: Call) -> None:
        raise InvalidRequest(f"{self.function_id} is not for calling; observe it")

    def reconnected(self) -> None:
        """Forget the bindings, which the engine sends again as their owners return."""
        still_awaited = self._awaited if time.monotonic() < self._await_until else {}
        self._awaited = {session: (len(bound), asyncio.Event()) for session, bound in self._bindings.items()}
        self._awaited |= still_awaited
        self._await_until = time.monotonic() + _RETURN_SECONDS
        self._sessions, self._bindings = {}, {}
        self._excess = {}

    def bind(self, binding: Binding) -> None:
        session_id, metadata = self._checked(binding.config)
        if binding.id not in self._sessions and len(self._sessions) >= self._limit:
            raise TooManyBindings(f"binding limit ({self._limit}) reached")
        binding = replace(binding, config=None, metadata=binding.metadata if metadata is None else metadata)
        excess = parsed_bytes(jsonio.dumps([binding.metadata, binding.namespace])) - _OWN_BYTES
        if excess > 0 and excess + sum(self._excess.values()) - self._excess.get(binding.id, 0) > _SHARED_BYTES:
            raise InvalidRequest(f"with this one, its bindings' metadata would be over {_SHARED_BYTES} bytes")
        self.unbind(binding.id)
        if excess > 0:
            self._excess[binding.id] = excess
        session = self._sessions[binding.id] = session_key(self._agent, session_id)
        bound = self._bindings.setdefault(session, {})
        bound[binding.id] = binding
        if session in self._awaited and len(bound) >= self._awaited[session][0]:
            self._awaited.pop(session)[1].set()

    def unbind(self, binding_id: str) -> None:
        self._excess.pop(binding_id, None)
        if session := self._sessions.pop(binding_id, None):
            del self._bindings[session][binding_id]
            if not self._bindings[session]:
                del self._bindings[session]

    def has_consumers(self, session: SessionKey) -> bool:
        return session in self._bindings or self.awaits_consumers(session)

    def awaits_consumers(self, session: SessionKey) -> bool:
        return session in self._awaited and time.monotonic() < self._await_until

    async def consumers_returned(self, session: SessionKey) -> None:
        if session in self._awaited:
            await within(self._await_until - time.monotonic(), self._awaited[session][1])
            self._awaited.pop(session, None)

    def bindings(self, session: SessionKey) -> list[Binding]:
        return list(self._bindings.get(session, {}).values())

    def _checked(self, config: object) -> tuple[str, object]:
        if not isinstance(config, dict):
            raise InvalidRequest("config must be an object with a session_id")
        if unknown := config.keys() - BindingConfig.__annotations__.keys():
            raise InvalidRequest(f"unknown config key {quoted(min(unknown))}")
        session_id = config.get("session_id")
        if not isinstance(session_id, str) or not 0 < len(session_id) <= _MAX_SESSION_ID:
            raise InvalidRequest(f"session_id must be a string of 1 to {_MAX_SESSION_ID} characters")
        if not isinstance(config.get("metadata", {}), dict):
            raise InvalidRequest("metadata must be an object")
        return session_id, config.get("metadata")


class BindingSink:
    name = "bindings"

    def __init__(self, link: Link, agent: str, triggers: dict[FeedName, FeedTrigger]) -> None:
        self._link, self._agent, self._triggers = link, agent, triggers

    def wants(self, session: SessionKey, feed: FeedName, may_be_child: bool = True) -> bool:
        return self._triggers[feed].has_consumers(session)

    async def deliver(self, source: Source, page: Page) -> Pause | None:
        trigger = self._triggers[page.feed]
        if trigger.awaits_consumers(source.key):
            return Pause(page.first, partial(trigger.consumers_returned, source.key))
        return await self._send(trigger, source, page)

    async def _send(self, trigger: FeedTrigger, source: Source, page: Page) -> Pause | None:
        for seq in range(page.first, page.next):
            payload = page.envelope(self._agent, source.session_id, seq)
            for binding in trigger.bindings(source.key):
                try:
                    await self._link.fire(binding, payload, trace=source.trace, cut="event")
                except FrameTooLarge as error:
                    report(f"sending an event beside the metadata of a binding of {trigger.id}", error)
        return None
