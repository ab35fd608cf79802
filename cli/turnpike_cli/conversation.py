"""One `turnpike run`: its turn, the person's answers and messages, and the turns that those messages become."""

import asyncio
import uuid
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

from turnpike_cli import frames
from turnpike_cli.asking import answer_to
from turnpike_cli.caller import OUTAGES, CallFailed, ask
from turnpike_cli.display import Display
from turnpike_cli.keyboard import Keyboard
from turnpike_cli.terminal import say
from turnpike_cli.turn_call import Invalid, TurnCall
from turnpike_core.agents import AGENTS
from turnpike_core.contract.replies import ListedInput
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.errors import InputExpired
from turnpike_core.runtime.tasks import Shutdown, forever, race
from turnpike_core.values.jsonio import JsonObject

_LAST_STOP_SECONDS = 2
# A message that becomes a turn runs as the first turn did, but brings none of these again.
_FIRST_TURN_ONLY = ("files", "images", "messages", "new_conversation", "check")


class Conversation:
    """Without a keyboard it is one turn, whose inputs are left to others."""

    def __init__(
        self, link: Link, turn: TurnCall, display: Display, keyboard: Keyboard | None, shutdown: Shutdown
    ) -> None:
        self.turn = turn
        """The turn that is being followed, or was last."""
        self._link, self._display, self._keyboard, self._shutdown = link, display, keyboard, shutdown
        self._contract = AGENTS[turn.agent].contract
        self._request: JsonObject = {}
        self._sent = deque[tuple[str, JsonObject]]()
        """The turn id and the request of each message that may yet become a turn."""
        self._input: ListedInput | None = None
        self._input_changed = asyncio.Event()

    async def run(self, request: JsonObject, *, offers_to_wait: bool) -> JsonObject | None:
        """The last turn's reply, or None if a second signal came first.

        With `offers_to_wait`, turns wait for a person if the relay lets them.
        """
        self._request = request
        self._display.messages.add(self.turn.turn_id)  # With `on_busy: "steer"`, the prompt is a message too.
        sending = self._send_messages(self._keyboard) if self._keyboard else forever()
        try:
            return await race(self._follow_turns(offers_to_wait), self._attend_to_inputs(), sending, self._hurried())
        except BrokenPipeError:  # Nobody reads the output any more, so the turn should stop spending.
            with suppress(TimeoutError, Disconnected):
                await asyncio.wait_for(self.turn.stop(), _LAST_STOP_SECONDS)
            raise

    async def _hurried(self) -> None:
        await self._shutdown.hurried.wait()

    async def _follow_turns(self, offers_to_wait: bool) -> JsonObject | None:
        reply = await self._follow_first(offers_to_wait)
        followed = {reply.get("turn_id")}
        while message := await self._next_message():
            turn_id, request = message
            if await self._has_joined(turn_id, followed):
                continue
            self._display.end(reply, self.turn.cost_before)
            self._display.note("The turn ended before it took your message, which is now the next turn.")
            self.turn = self.turn.successor(turn_id, reply)
            reply = await self._follow(request)
            followed.add(reply["turn_id"])
        return reply

    async def _follow_first(self, offers_to_wait: bool) -> JsonObject:
        as_given = self._request
        if offers_to_wait:
            self._request = as_given | {"on_input": "wait"}
            try:
                return await self._follow(self._request)
            except Invalid as error:
                if "on_input" not in str(error):  # The relay names the fields that it refuses, as under max_format 1.
                    raise
            self._request = as_given
        return await self._follow(as_given)

    async def _follow(self, request: JsonObject) -> JsonObject:
        async def stop_when_asked() -> NoReturn:
            await self._shutdown.asked.wait()
            self._display.stopping = True
            await self.turn.stop()
            await forever()

        reply: JsonObject = await race(self.turn.run(request, self._display, self._set_input), stop_when_asked())
        self._set_input(None)
        return reply

    async def _next_message(self) -> tuple[str, JsonObject] | None:
        if self._keyboard:
            await self._keyboard.messages.join()
            if not self._sent:
                self._keyboard.end()
        return self._sent.popleft() if self._sent else None

    async def _has_joined(self, turn_id: str, turns: set[Any]) -> bool:
        try:
            return (await self._call("result", {"turn_id": turn_id}))["turn_id"] in turns
        except EngineError as error:
            raise CallFailed(f"cannot find out what became of your message: {error.message}") from None

    async def _send_messages(self, keyboard: Keyboard) -> NoReturn:
        while True:
            text = await keyboard.messages.get()
            if obstacle := await self._send(text):
                self._display.not_sent(text, obstacle)
            keyboard.messages.task_done()

    async def _send(self, text: str) -> str | None:
        """Returns why the message was not sent, if it was not."""
        if not self._contract.can_steer:
            return f"{self._contract.title} cannot be steered"
        if not await self.turn.takes_messages():
            return "the turn was stopped"
        if self._shutdown.asked.is_set():
            return "the turn is being stopped"
        request = {name: value for name, value in self._request.items() if name not in _FIRST_TURN_ONLY}
        request |= {"prompt": text, "on_busy": "steer"}
        self._display.messages.add(turn_id := str(uuid.uuid4()))
        try:
            await self._call("start", request | {"session_id": self.turn.session_id, "turn_id": turn_id})
        except (EngineError, CallFailed, Disconnected) as error:
            return _words(error)
        self._sent.append((turn_id, request))
        return None

    def _set_input(self, found: ListedInput | None) -> None:
        if found != self._input:
            self._input = found
            self._input_changed.set()

    async def _attend_to_inputs(self) -> NoReturn:
        """A question ends with its input, which somebody else may answer, or which may expire."""
        while True:
            await self._input_changed.wait()
            self._input_changed.clear()
            if self._input:
                await race(self._attend_to(self._input), self._input_changed.wait())

    async def _attend_to(self, asked: ListedInput) -> Any:
        with self._display.holding_back():
            frames.show_input(asked, to=self._display.aside)
            with suppress(EOFError):
                while self._keyboard:
                    if await self._respond(asked, await answer_to(asked, self._keyboard.ask)):
                        return
            self._display.note(f"The turn waits. Call {self._contract.name}::respond, or run:")
            frames.show_how_to_answer(asked, to=self._display.aside)

    async def _respond(self, asked: ListedInput, answer: JsonObject) -> bool:
        """Returns whether the input is over."""
        try:
            reply = await self._call("respond", {"input_id": asked["input_id"], **answer})
        except (EngineError, CallFailed, Disconnected) as error:
            say(f"The answer was not taken: {_words(error)}.", "yellow", to=self._display.aside)
            return error.code == InputExpired.code
        if not reply["accepted"]:
            say(f"An earlier answer stands: {reply['decision']}.", "yellow", to=self._display.aside)
        return True

    async def _call(self, verb: str, payload: JsonObject) -> Any:
        """Each of these calls is safe to repeat."""
        return await ask(self._link, f"{self._contract.name}::{verb}", payload, repeat_on=OUTAGES)


def _words(error: Exception) -> str:
    return (error.message if isinstance(error, EngineError) else str(error)).rstrip(".")
