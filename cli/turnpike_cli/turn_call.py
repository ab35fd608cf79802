"""Running one turn over the bus, and following it until it has settled."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from turnpike_cli.caller import CALL_SECONDS, NOT_FOUND, OUTAGES, CallFailed, ask, not_served
from turnpike_core.contract.events import feed_function, trigger_type
from turnpike_core.contract.replies import ListedInput
from turnpike_core.engine import Call, Disconnected, EngineError, Function, Link
from turnpike_core.errors import InvalidRequest, Overloaded, SessionBusy, UnknownTurn
from turnpike_core.queries.diagnosis import HELD_BY_ACCOUNT, why_queued
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import race, within
from turnpike_core.store.fleet import Overview
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 60  # A standby relay takes over, or Redis fails over, within this time.
_REPLY_SECONDS = 5  # The relay holds a reply for a moment, while it delivers the turn's last events.
_EXPLAIN_SECONDS = 2


class Withdrawn(CallFailed):
    """The turn was stopped before any relay had admitted it."""


class Invalid(CallFailed):
    """The relay refused the request as it stands. Another may be sent under the same turn id."""


InputWatcher = Callable[[ListedInput | None], None]
"""Is told, again and again, of the input that holds the turn up, or that none does."""


class Watcher(Protocol):
    def frame(self, frame: JsonObject) -> None:
        """Receives the turn's AgentEvent frames, in order and each once."""

    def raw(self, seq: int, line: JsonObject) -> None:
        """Receives the agent's own lines, which may come late, out of order or not at all."""

    def running(self, handler: str) -> None:
        """The turn is on this handler."""

    def waiting(self, reason: str) -> None:
        """The turn is held up. The same reason may be given again and again."""


class TurnCall:
    """One call of `<agent>::run`. Its `turn_id` makes it safe to call again when a relay is lost or overloaded."""

    def __init__(self, link: Link, agent: str, session_id: str) -> None:
        self.agent, self.session_id, self.turn_id = agent, session_id, str(uuid.uuid4())
        self.record: JsonObject | None = None
        """The session before this turn, if there was one."""
        self.cost_before: float | None = 0
        """The session's cost when this turn began. None if other turns came between `prepare` and this one."""
        self._link = link
        self._has_its_place, self._was_stopped = asyncio.Event(), False
        self._next_seq = 0
        self._behind = self._start_found = self._ended = False
        self._admitted = self._stopping = self._listening = self._steers = False
        self._input: ListedInput | None = None
        self._last_resolved: str | None = None
        self._refused = False
        """Every try so far was refused, so nothing can have run."""
        self._last_error = "the relay does not answer"
        self._explain_at = time.monotonic() + _EXPLAIN_SECONDS
        self._frame_stored = asyncio.Event()

    async def prepare(self, *, may_wait: bool = False) -> None:
        """Read the session's record and the length of its feed. If this fails, no turn has been sent."""
        try:
            status = await self._ask("status")
            self._behind = status["live"]
            if self._behind and not may_wait:
                raise self._busy()
            if record := status["record"]:
                self.record = record
                self.cost_before = None if self._behind else record.get("total_cost_usd", 0)
                self._next_seq = (await self._ask("events::list", limit=1))["length"]
        except EngineError as error:
            if error.code != NOT_FOUND:
                raise CallFailed(error.message) from None
            raise not_served(self.agent) from None

    def successor(self, turn_id: str, reply: JsonObject) -> "TurnCall":
        """The call for a turn that was admitted behind this one, which has given this reply."""
        following = TurnCall(self._link, self.agent, self.session_id)
        following.turn_id, following.cost_before = turn_id, reply.get("total_cost_usd", 0)
        following._next_seq, following._behind, following._admitted = self._next_seq, True, True
        return following

    async def run(self, request: JsonObject, watcher: Watcher, on_input: InputWatcher = lambda _: None) -> JsonObject:
        """The reply, after the watcher has seen all of the turn's frames."""
        self._steers = request.get("on_busy") == "steer"
        try:
            if not self._listening:
                await self._listen(watcher)
                self._listening = True
            reply: JsonObject = await race(self._call(request, watcher), self._follow(watcher, on_input))
        except Disconnected as error:
            raise Disconnected(f"lost the engine: {error}. {self._may_go_on()}") from None
        if reply.get("busy"):
            raise self._busy()
        self._take_place(reply)
        with suppress(EngineError, Disconnected, CallFailed):  # The reply matters more than the last frames.
            await self._show_frames(await self._result(), watcher)
        return reply

    async def start(self, request: JsonObject) -> JsonObject:
        """Have the turn admitted, and leave it to run. Returns the reply of `<agent>::start`."""
        payload = request | {"session_id": self.session_id, "turn_id": self.turn_id}
        try:
            reply: JsonObject = await ask(self._link, f"{self.agent}::start", payload, repeat_on=OUTAGES)
        except EngineError as error:
            raise CallFailed(self._unsure(error.message) if error.code in OUTAGES else error.message) from None
        except (CallFailed, Disconnected) as error:
            raise CallFailed(self._unsure(str(error))) from None
        if reply.get("busy"):
            raise self._busy()
        return reply

    async def takes_messages(self) -> bool:
        """Waits while a steering message could reach an earlier turn, or begin one ahead of this.

        A stopped turn takes none: it may have been behind another, and messages are to end with it.
        """
        await self._has_its_place.wait()
        return not self._was_stopped

    async def stop(self) -> None:
        """Returns once the stop is stored. The turn may not have been admitted yet, so the stop is repeated."""
        self._stopping = True
        while True:
            with suppress(EngineError, CallFailed):
                await self._ask("stop", turn_id=self.turn_id)
                return
            await asyncio.sleep(0.05)

    async def _call(self, request: JsonObject, watcher: Watcher) -> Any:
        """A turn may take any time, so this has no time limit of its own: `_follow` decides when to give up."""
        payload = request | {"session_id": self.session_id, "turn_id": self.turn_id}
        only_refusals, backoff = True, Backoff(0.1, 2)
        while True:
            try:
                return await self._link.call(
                    f"{self.agent}::run", payload, seconds=None, namespace=self._link.namespace
                )
            except EngineError as error:
                if error.code not in (*OUTAGES, Overloaded.code):
                    raise (Invalid if error.code == InvalidRequest.code else CallFailed)(error.message) from None
                self._last_error = error.message.rstrip(".")
                only_refusals &= error.code in (Overloaded.code, NOT_FOUND)
                if error.code == Overloaded.code and not self._admitted:
                    watcher.waiting("Waiting for room on the relay, which is overloaded")
            self._refused = only_refusals
            await backoff.pause()
            if self._refused and self._stopping:
                raise Withdrawn("stopped before the turn was admitted; nothing ran")
            self._refused = False

    async def _listen(self, watcher: Watcher) -> None:
        async def frame_stored(call: Call) -> None:
            self._frame_stored.set()

        async def line_printed(call: Call) -> None:
            if self._start_found or not self._behind:
                payload = call.data["output"] if self._link.observes else call.data
                watcher.raw(payload["seq"], payload["event"])

        try:
            async with asyncio.timeout(CALL_SECONDS):
                for feed, serve in (("agent", frame_stored), ("raw", line_printed)):
                    name = f"turnpike-cli::{feed}-{self.turn_id}"
                    await self._link.register(
                        [Function(name, "One turn's events.", serve, metadata={"internal": True})]
                    )
                    await self._subscribe(feed, name)
        except TimeoutError:
            raise CallFailed(f"the engine gave no answer in {CALL_SECONDS} s; nothing ran") from None

    async def _subscribe(self, feed: str, function_id: str) -> None:
        link, session = self._link, {"session_id": self.session_id}
        if link.observes:
            source = feed_function(self.agent, feed)
            await link.observe(source, link.namespace, function_id, args=session, capture=["output"])
        else:
            await link.bind(trigger_type(self.agent, feed), function_id, session)

    async def _follow(self, watcher: Watcher, on_input: InputWatcher) -> Any:
        """Show the turn for as long as a relay answers about it. Returns its stored outcome if the reply is lost."""
        loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_OUTAGE_SECONDS) as silence:
                while True:
                    # Events can overtake each other, repeat or be lost, so they only say when to read the stored feed.
                    await within(_POLL_SECONDS, self._frame_stored)
                    self._frame_stored.clear()
                    try:
                        turn = await self._result()
                    except (EngineError, CallFailed) as error:
                        if self._is_sign_of_life(error):
                            silence.reschedule(loop.time() + _OUTAGE_SECONDS)
                        continue
                    silence.reschedule(None)
                    with suppress(EngineError, CallFailed):
                        await self._show_state(turn, watcher)
                        found = await self._open_input(turn)
                        await self._show_frames(turn, watcher)  # The frames that led to an input are shown before it.
                        on_input(None if found and found["input_id"] == self._last_resolved else found)
                    if turn["outcome"]:
                        await asyncio.sleep(_REPLY_SECONDS)
                        return turn["outcome"]
                    silence.reschedule(loop.time() + _OUTAGE_SECONDS)
        advice = "Nothing ran" if self._refused else self._may_go_on()
        raise CallFailed(f"gave up after {_OUTAGE_SECONDS:g} s: {self._last_error}. {advice}")

    def _is_sign_of_life(self, error: EngineError | CallFailed) -> bool:
        """Whether this failure to ask about the turn leaves reason to think that a relay holds its call."""
        if error.code == Overloaded.code:
            return self._admitted
        return isinstance(error, EngineError) and error.code not in (*OUTAGES, UnknownTurn.code)

    def _take_place(self, outcome: JsonObject | None) -> None:
        self._was_stopped = outcome is not None and outcome["stop_reason"] == "aborted"
        self._has_its_place.set()

    async def _show_state(self, turn: JsonObject, watcher: Watcher) -> None:
        if self._steers or turn["state"] != "waiting":
            self._take_place(turn["outcome"])
        if turn["state"] == "running":
            watcher.running(turn["handler"])
        elif turn["state"] == "needs_input":
            watcher.waiting("Waiting for an answer")
        elif turn["state"] == "waiting" and self._steers:
            watcher.waiting("Waiting for the session's live turn to take the message")
        elif turn["state"] == "waiting":
            watcher.waiting("Waiting behind the session's live turn")
        elif turn.get("held_by") == "account":
            watcher.waiting(f"Waiting: {HELD_BY_ACCOUNT}")
        elif turn["state"] == "queued" and time.monotonic() >= self._explain_at:
            self._explain_at = time.monotonic() + _EXPLAIN_SECONDS
            reason = f"Waiting for a handler in pool {turn['pool']}"
            with suppress(EngineError, CallFailed):  # This caller's token may not be allowed to see the fleet.
                overview = Overview.model_validate(await ask(self._link, "turnpike::fleet", {}))
                reason += f": {why}" if (why := why_queued(overview, turn["pool"], self.agent)) else ""
            watcher.waiting(reason)

    async def _open_input(self, turn: JsonObject) -> ListedInput | None:
        """The turn's own input, or that of the live turn which it waits behind."""
        if turn["state"] in ("needs_input", "waiting"):
            with suppress(EngineError, CallFailed):  # An older relay has no such function.
                self._input = next(iter((await self._ask("inputs::list"))["inputs"]), None)
        else:
            self._input = None
        return self._input

    async def _show_frames(self, turn: JsonObject, watcher: Watcher) -> None:
        more = self._start_found or await self._find_start(turn)
        while more and not self._ended:
            page = await self._ask("events::list", from_seq=self._next_seq)
            self._next_seq, more = page["next_seq"], page["has_more"]
            for item in page["events"]:
                watcher.frame(frame := item["event"])
                if frame.get("type") == "input_resolved":
                    self._last_resolved = frame["input_id"]
                elif frame.get("type") == "agent_end":  # The frames after it belong to the next turn.
                    self._next_seq, self._ended = item["seq"] + 1, True
                    break

    async def _find_start(self, turn: JsonObject) -> bool:
        """Skip the frames of earlier turns. Returns False while this turn has no place in the feed."""
        start = None
        if turn["state"] in ("queued", "running", "needs_input"):
            start = await self._after_the_last_turn()
            # If this turn has settled meanwhile, the last `agent_end` in the feed may have been its own.
            turn = await self._result()
        if turn["state"] == "settled":
            start = turn["frames"]["from_seq"] if turn["frames"] else None
        if start is not None:
            start = max(start, self._next_seq) if self._steers else start  # A turn is shown from its message on.
            self.cost_before = self.cost_before if start == self._next_seq else None
            self._next_seq, self._start_found = start, True
        return self._start_found

    async def _after_the_last_turn(self) -> int:
        after, seq, more = self._next_seq, self._next_seq, True
        while more:
            page = await self._ask("events::list", from_seq=seq)
            seq, more = page["next_seq"], page["has_more"]
            ends = [item["seq"] for item in page["events"] if item["event"].get("type") == "agent_end"]
            after = ends[-1] + 1 if ends else after
        return after

    async def _result(self) -> JsonObject:
        turn: JsonObject = await self._ask("result", turn_id=self.turn_id)
        self._admitted = True
        return turn

    async def _ask(self, verb: str, **fields: object) -> Any:
        return await ask(self._link, f"{self.agent}::{verb}", {"session_id": self.session_id, **fields})

    def _busy(self) -> SessionBusy:
        return SessionBusy(
            f"session {quoted(self.session_id)} has a live turn; "
            "give --on-busy steer, enqueue or interrupt, or `turnpike stop` it"
        )

    def _unsure(self, why: str) -> str:
        return f"{why.rstrip('.')}. `turnpike result {self.turn_id}` says if the turn was admitted all the same"

    def _may_go_on(self) -> str:
        return f"The turn may go on; `turnpike tail` and `turnpike stop` reach its session, {quoted(self.session_id)}"
