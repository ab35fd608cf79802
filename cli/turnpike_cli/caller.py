"""Calling Turnpike over the bus, with nothing that another caller could not use."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Protocol

from turnpike_core.errors import RelayDraining, SessionBusy, StoreUnavailable, TurnpikeError
from turnpike_core.jsonio import JsonObject
from turnpike_core.settings import Settings
from turnpike_core.tasks import race, within
from turnpike_core.text import quoted
from turnpike_core.urls import without_credentials
from turnpike_relay.engine import Call, Disconnected, EngineError, Function, Link

NOT_FOUND = "function_not_found"

_CALL_SECONDS = 30
_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 60  # for a standby relay to take over, or Redis to fail over
_OUTAGES = (NOT_FOUND, "invocation_stopped", RelayDraining.code, StoreUnavailable.code)


class CallFailed(TurnpikeError):
    code = "call_failed"


@asynccontextmanager
async def open_bus(settings: Settings, advice: str = "check III_URL") -> AsyncIterator[Link]:
    async with AsyncExitStack() as stack:
        try:
            link = await stack.enter_async_context(Link.open(settings, f"turnpike-cli-{uuid.uuid4().hex[:8]}"))
        except Disconnected as error:
            address = without_credentials(settings.engine_url)
            raise Disconnected(f"cannot join the engine at {address} ({error}); {advice}") from None
        yield link


async def ask(link: Link, function_id: str, payload: JsonObject, seconds: float | None = _CALL_SECONDS) -> Any:
    try:
        return await link.call(function_id, payload, seconds=seconds, namespace=link.namespace)
    except TimeoutError:
        raise CallFailed(f"{function_id} gave no answer in {seconds} s; `turnpike doctor` may say why") from None


class Watcher(Protocol):
    def frame(self, frame: JsonObject) -> None:
        """The turn's AgentEvent frames: in order, and each once."""

    def raw(self, seq: int, line: JsonObject) -> None:
        """The agent's own lines as they arrive: perhaps late, out of order or not at all."""

    def progress(self, turn: JsonObject) -> None:
        """What `result` says of the turn, now and then."""


class Turn:
    """One call of `<agent>::run`. Its `turn_id` makes it safe to call again when a relay is lost."""

    def __init__(self, link: Link, agent: str, session_id: str) -> None:
        self.session_id, self.turn_id = session_id, str(uuid.uuid4())
        self.record: JsonObject | None = None
        """The session before this turn, if there was one."""
        self._link, self._agent = link, agent
        self._next_seq = 0
        self._ended = False
        self._news = asyncio.Event()

    async def prepare(self) -> None:
        """Find where the session stands. Nothing has been asked of the agent if this fails."""
        try:
            status = await self._ask("status")
            if status["live"]:
                raise self._busy()
            if record := status["record"]:
                self.record = record
                self._next_seq = (await self._ask("events::list", limit=1))["length"]
        except EngineError as error:
            if error.code != NOT_FOUND:
                raise CallFailed(error.message) from None
            raise CallFailed(
                f"the engine has no {self._agent}::run of Turnpike's; start `turnpike relay`, or see `turnpike doctor`"
            ) from None

    async def run(self, request: JsonObject, watcher: Watcher) -> JsonObject:
        """The reply, after the watcher has seen all of the turn's frames."""
        try:
            await self._listen(watcher)
            reply: JsonObject = await race(self._call(request), self._follow(watcher))
        except Disconnected as error:
            raise Disconnected(f"lost the engine: {error}. {self._may_go_on()}") from None
        if reply.get("busy"):
            raise self._busy()
        with suppress(EngineError, Disconnected, CallFailed):  # the reply matters more than the last frames
            await self._catch_up(watcher)
        return reply

    async def stop(self) -> None:
        """Returns once the stop is stored. The call may not have been admitted yet, so it is asked until then."""
        while True:
            with suppress(EngineError):
                await self._ask("stop", turn_id=self.turn_id)
                return
            await asyncio.sleep(0.05)

    async def _call(self, request: JsonObject) -> Any:
        payload = request | {"session_id": self.session_id, "turn_id": self.turn_id}
        give_up = 0.0
        while True:
            called_at = time.monotonic()
            try:
                return await ask(self._link, f"{self._agent}::run", payload, seconds=None)
            except EngineError as error:
                if error.code not in _OUTAGES:
                    raise CallFailed(error.message) from None
                now = time.monotonic()
                if not give_up or (error.code != StoreUnavailable.code and now - called_at > _POLL_SECONDS):
                    give_up = now + _OUTAGE_SECONDS  # a relay was holding the call, so this outage is a new one
                if now > give_up:
                    raise CallFailed(f"{error.message.rstrip('.')}. {self._may_go_on()}") from None
            await asyncio.sleep(_POLL_SECONDS)

    async def _listen(self, watcher: Watcher) -> None:
        async def frame_stored(call: Call) -> None:
            self._news.set()

        async def line_printed(call: Call) -> None:
            watcher.raw(call.data["seq"], call.data["event"])

        for feed, serve in (("agent", frame_stored), ("raw", line_printed)):
            function_id = f"turnpike-cli::{feed}-{self.turn_id}"
            await self._link.register([Function(function_id, "One turn's events.", serve, metadata={"internal": True})])
            await self._link.bind(f"{self._agent}::{feed}-event", function_id, {"session_id": self.session_id})

    async def _follow(self, watcher: Watcher) -> Any:
        """Events can overtake each other, repeat or go astray, so a binding only says when to read the stored feed."""
        while True:
            await within(_POLL_SECONDS, self._news)
            self._news.clear()
            with suppress(EngineError, CallFailed):  # not admitted yet, or an outage that `_call` deals with
                watcher.progress(await self._ask("result", turn_id=self.turn_id))
                await self._catch_up(watcher)

    async def _catch_up(self, watcher: Watcher) -> None:
        more = True
        while more and not self._ended:
            page = await self._ask("events::list", from_seq=self._next_seq)
            self._next_seq, more = page["next_seq"], page["has_more"]
            for item in page["events"]:
                if not self._ended:  # what follows is the next turn's
                    watcher.frame(item["event"])
                    self._ended = item["event"].get("type") == "agent_end"

    async def _ask(self, verb: str, **fields: object) -> Any:
        return await ask(self._link, f"{self._agent}::{verb}", {"session_id": self.session_id, **fields})

    def _busy(self) -> SessionBusy:
        return SessionBusy(f"session {quoted(self.session_id)} has a live turn; wait for it, or `turnpike stop` it")

    def _may_go_on(self) -> str:
        return f"The turn may go on; `turnpike tail` and `turnpike stop` reach its session, {quoted(self.session_id)}"
