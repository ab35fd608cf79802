"""One agent on one connection to the engine: its functions, its trigger types and the delivery of its feeds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from pydantic import create_model

from turnpike_core.contract.agent import AgentConfig, AnyContract
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.queries import (
    EventsQuery,
    ResultQuery,
    SessionQuery,
    SessionsQuery,
    StopRequest,
    TaskFields,
)
from turnpike_core.engine import Call, Function, Link
from turnpike_core.engine.budget import (
    DELETIONS,
    DIFFS,
    EVENTS,
    LIST_BYTES,
    LISTS,
    OTHER,
    RESULTS,
    TURNS,
    URGENT,
    Lane,
    reading_bytes,
)
from turnpike_core.errors import BlobsUnavailable
from turnpike_core.runtime.tasks import forever, supervise
from turnpike_core.store.effects import FeedName
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay import admission
from turnpike_relay.admission import Terms
from turnpike_relay.api import replies, sessions
from turnpike_relay.api.turns import TurnFunctions
from turnpike_relay.delivery import Delivery
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.live_config import LiveConfig
from turnpike_relay.ownership import Ownership
from turnpike_relay.parts import Parts
from turnpike_relay.schemas import schema
from turnpike_relay.sinks.bindings import BindingSink, FeedTrigger
from turnpike_relay.sinks.console import ConsoleSink
from turnpike_relay.sinks.streams import StreamSink

log = logging.getLogger(__name__)


class AgentService:
    def __init__(
        self,
        parts: Parts,
        link: Link,
        contract: AnyContract,
        config: LiveConfig[AgentConfig],
        live: LiveConfig[LiveSettings],
        triggers: dict[FeedName, FeedTrigger],
        context: IiiContext,
    ) -> None:
        self.serving = asyncio.Event()
        self._parts, self._link, self._contract, self._config, self._triggers = parts, link, contract, config, triggers
        self._agent, self._live, self._context = contract.name, live, context
        self._console = ConsoleSink(link, parts.store, contract, mirror=parts.settings.state_mirror)
        sinks = BindingSink(link, self._agent, triggers), StreamSink(link, lambda: config.value), self._console
        self.delivery = Delivery(parts.store, link, self._agent, sinks, parts.budget)
        self._turns = TurnFunctions(
            parts,
            lambda: Terms(parts.settings, contract, config.value, live.value),
            context,
            self.delivery,
            self._console.admitted,
        )

    async def run(self, ownership: Ownership) -> None:
        functions = self._functions()
        # The configuration comes first, since it may switch the gate on. The trigger types come last, since the
        # engine gives them to whoever asks, even while another worker owns the functions.
        await ownership.take(self._agent, functions, prepare=lambda: self._config.load(self._link))
        for trigger in self._triggers.values():
            trigger.reconnected()
        await self._link.provide(list(self._triggers.values()))
        log.info("serving %s::*", self._agent)
        try:
            await supervise(
                delivery=self.delivery.run(),
                configuration=self._config.follow(self._link, f"{self._agent}::on-config-change"),
                alias=self._take_alias(ownership, functions[0]),
            )
        finally:
            await self._console.close()

    async def _take_alias(self, ownership: Ownership, run: Function) -> NoReturn:
        """Other agent workers register the alias too, so we serve without it for as long as one of them has it."""
        alias = self._contract.run_alias
        if alias and self._parts.settings.start_and_wait:
            await ownership.take(alias, [replace(run, id=alias)], blocked=self.serving.set)
        self.serving.set()
        await forever()

    async def remove(self, session: SessionKey, *, expire: bool = False) -> bool:
        """Remove a session from Redis, the handlers' disks, the console and the blobs."""
        store = self._parts.store
        if (removed := await store.sessions.remove(session, expire=expire)) is None:
            return False
        await self._parts.broker.announce_removal(session)
        if removed.session_id is not None and self.serving.is_set():
            await self._console.removed(session, removed.session_id, was_child=removed.was_child and not expire)
        if removed.blob_prefix and not expire:
            with suppress(BlobsUnavailable):  # they stay in the trash, which the sweeper empties
                await self._parts.blobs.delete_prefix(removed.blob_prefix)
                await store.sessions.trash_emptied(removed.blob_prefix)
        return True

    def _functions(self) -> list[Function]:
        contract, turns, title = self._contract, self._turns, self._contract.title
        request, session = schema(contract.request_model), schema(SessionQuery)

        def function(
            verb: str, lane: Lane, serve: Callable[[Call], Awaitable[Any]], text: str, *formats: JsonObject
        ) -> Function:
            added_bytes = self._added_to_a_turn if lane is TURNS else int
            return Function(f"{self._agent}::{verb}", text, serve, *formats, lane=lane, added_bytes=added_bytes)

        functions = [
            function(
                "run",
                TURNS,
                turns.run,
                f"Run one {title} turn and wait for its result. Turns take minutes: raise the call's timeout.",
                request,
                replies.run(contract),
            ),
            function(
                "start", TURNS, turns.start, f"Start one {title} turn and return at once.", request, replies.START
            ),
            function(
                "result", RESULTS, turns.result, "A turn's state or outcome.", schema(ResultQuery), replies.RESULT
            ),
            function(
                "stop", URGENT, turns.stop, "Stop a session's turns, or one of them.", schema(StopRequest), replies.STOP
            ),
            function("status", URGENT, self._status, "A session's record and live turn.", session, replies.STATUS),
            function("sessions::list", LISTS, self._list, "List sessions.", schema(SessionsQuery), replies.SESSIONS),
            function(
                "sessions::delete",
                DELETIONS,
                self._delete,
                "Delete a session with its transcript, workspace, events and turns.",
                session,
                replies.DELETE,
            ),
            function(
                "events::list", EVENTS, self._events, "Replay a session's events.", schema(EventsQuery), replies.EVENTS
            ),
            function(
                "workspace::diff",
                DIFFS,
                self._diff,
                "What has changed in a session's workspace since it began.",
                session,
                replies.DIFF,
            ),
            replace(
                function("on-config-change", OTHER, self._reload, "Read the configuration again."),
                metadata={"internal": True},
            ),
        ]
        if contract.has_tasks:
            text = f"Give {title} a task and return at once. Its outcome is written to the state scope agent_tasks."
            task = _task_schema(contract.request_model)
            functions.append(function("task", TURNS, turns.task, text, task, replies.START))
        return functions

    def _added_to_a_turn(self) -> int:
        return self._config.size + self._live.size + self._context.size

    async def _status(self, call: Call) -> JsonObject:
        parts = self._parts
        session_id = admission.parse(SessionQuery, call, parts.settings).session_id
        await call.ticket.need(reading_bytes(await parts.store.sizes.session(session_key(self._agent, session_id))))
        return await sessions.status(parts.store, self._contract, session_id)

    async def _list(self, call: Call) -> JsonObject:
        parts = self._parts
        query = admission.parse(SessionsQuery, call, parts.settings)
        await call.ticket.need(LIST_BYTES)
        return await sessions.list_sessions(parts.store, self._contract, query, parts.settings.max_bus_bytes)

    async def _delete(self, call: Call) -> JsonObject:
        session_id = admission.parse(SessionQuery, call, self._parts.settings).session_id
        return {"session_id": session_id, "deleted": await self.remove(session_key(self._agent, session_id))}

    async def _events(self, call: Call) -> JsonObject:
        parts = self._parts
        query = admission.parse(EventsQuery, call, parts.settings)
        stored = await parts.store.sizes.session(session_key(self._agent, query.session_id), feeds=True)
        await call.ticket.need(reading_bytes(stored))
        return await sessions.list_events(parts.store, self._agent, query, parts.settings.max_bus_bytes)

    async def _diff(self, call: Call) -> JsonObject:
        parts = self._parts
        session_id = admission.parse(SessionQuery, call, parts.settings).session_id
        return await sessions.workspace_diff(
            parts.store, parts.blobs, self._agent, session_id, parts.settings.max_bus_bytes
        )

    async def _reload(self, call: Call) -> JsonObject | None:
        call.hold()
        await self._config.refresh(self._link)
        return self._contract.config_change_reply


def _task_schema(request_model: type[Any]) -> JsonObject:
    flat = schema(create_model("Task", __base__=(request_model, TaskFields)))
    flat["properties"] = {
        name: field for name, field in flat["properties"].items() if name not in ("prompt", "messages")
    }
    return flat
