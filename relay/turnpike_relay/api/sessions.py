"""`status`, `sessions::list`, `sessions::delete` and `events::list`."""

from collections.abc import Awaitable, Callable

from turnpike_core.config.settings import Settings
from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.queries import EventsQuery, SessionQuery, SessionsQuery
from turnpike_core.contract.replies import DeleteReply, EventsReply, SessionsReply, StatusReply
from turnpike_core.engine import Call
from turnpike_core.engine.budget import LIST_BYTES
from turnpike_core.queries import sessions
from turnpike_core.store import Store
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_relay.admission import parse


class SessionFunctions:
    """Each function takes its share of the relay's memory budget before it reads."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        contract: AnyContract,
        remove: Callable[[SessionKey], Awaitable[bool]],
    ) -> None:
        self._settings, self._store, self._remove = settings, store, remove
        self._contract, self._agent = contract, contract.name

    async def status(self, call: Call) -> StatusReply:
        session_id = parse(SessionQuery, call, self._settings).session_id
        await call.ticket.need_to_read(await self._store.sizes.session(session_key(self._agent, session_id)))
        return await sessions.status(self._store, self._contract, session_id)

    async def list(self, call: Call) -> SessionsReply:
        query = parse(SessionsQuery, call, self._settings)
        await call.ticket.need(LIST_BYTES)
        return await sessions.list_sessions(self._store, self._contract, query, self._settings.max_bus_bytes)

    async def delete(self, call: Call) -> DeleteReply:
        session_id = parse(SessionQuery, call, self._settings).session_id
        return {"session_id": session_id, "deleted": await self._remove(session_key(self._agent, session_id))}

    async def events(self, call: Call) -> EventsReply:
        query = parse(EventsQuery, call, self._settings)
        stored = await self._store.sizes.session(session_key(self._agent, query.session_id), feeds=True)
        await call.ticket.need_to_read(stored)
        return await sessions.list_events(self._store, self._agent, query, self._settings.max_bus_bytes)
