"""Announcements, offers, nudges and gate requests."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn, Self

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from turnpike_core.broker import connection, messages, news
from turnpike_core.broker.news import News
from turnpike_core.broker.permissions import Denials
from turnpike_core.broker.queue import WorkQueue
from turnpike_core.broker.refusals import NATS_FAILURES, explained
from turnpike_core.config.settings import Settings
from turnpike_core.errors import TurnpikeError
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import Background, within
from turnpike_core.store.effects import Effects, FeedName, Invocation
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.values import jsonio

# A message holds more than its events, and NATS closes the connection over one that exceeds `max_payload`.
_HEADROOM = 2048
_RESUBSCRIBE_SECONDS = 10


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._security = connection.security(settings)
        self.client = Client()
        self.queue = WorkQueue(self.client, settings)
        self.address = ",".join(connection.addresses(settings))
        self.on_reconnect: list[Callable[[], None]] = []
        self._settings = settings
        self.denials = Denials(settings)
        self._background = Background()
        self._closed = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        """A broker that is not connected until `reached` returns."""
        broker = cls(settings)
        try:
            yield broker
        finally:
            await broker._close()

    async def reached(self) -> None:
        async def reconnected() -> None:
            for listener in self.on_reconnect:
                listener()

        async def disconnected() -> None:
            self.denials.subscription = None

        async def closed() -> None:
            self._closed.set()

        await connection.connect(
            self.client,
            self._settings,
            self._security,
            troubled=self.denials.note,
            disconnected=disconnected,
            reconnected=reconnected,
            closed=closed,
        )

    async def failure(self) -> NoReturn:
        """Keep the connection in order, and raise if NATS closes it for good."""
        while not await within(_RESUBSCRIBE_SECONDS, self._closed):
            if self.denials.subscription:  # The client asks for its subscriptions again only on a new connection.
                await self.client.force_reconnect()
        raise TurnpikeError(f"NATS at {self.address} closed the connection: {self.client.last_error}")

    @property
    def problem(self) -> str | None:
        if self.client.is_connected:
            return self.denials.problem
        return f"waiting for NATS at {self.address}: {self.why_not_connected}"

    @property
    def why_not_connected(self) -> str:
        error = self.client.last_error
        return connection.cause_of(error, self._settings) if error else "no answer yet"

    @property
    def room(self) -> int:
        """The largest body that is safe to send."""
        return self.client.max_payload - _HEADROOM

    async def announce(self, effects: Effects, events: Mapping[FeedName, Sequence[bytes]] | None = None) -> None:
        """Publish what a script did. This waits for no listener, and never fails."""
        for invocation in effects.invocations:
            self._background.start("dispatching a turn", self._dispatch(invocation))
        for stop in effects.stops:
            with boundary(f"telling the handler of turn {stop.turn} to stop"):
                await self._tell(f"handlers.{messages.token(stop.handler)}.stop", stop.turn.encode())
        for handler in set(effects.nudges):
            with boundary("nudging a handler"):
                await self._tell(f"handlers.{messages.token(handler)}.nudge", b"")
        for message, headers in news.encode(effects, events or {}, min(news.INLINE_BYTES, self.room)):
            await self._tell("news", message, headers)

    async def _dispatch(self, invocation: Invocation) -> None:
        if not self.client.is_connected:
            return  # The sweeper publishes the turn when NATS is back.
        if invocation.handler and (seconds := self._settings.affinity_seconds):
            with boundary("offering a turn"), suppress(*NATS_FAILURES):
                subject = self._subject(f"handlers.{messages.token(invocation.handler)}.offer")
                if (await self.client.request(subject, invocation.turn.encode(), seconds)).data == b"taken":
                    return
        try:
            await self.queue.publish(invocation)
        except NATS_FAILURES as error:
            cause = explained(error, self.queue.stream)
            report("publishing a turn", TurnpikeError(f"{cause}. The turn stays queued for the sweeper"))

    async def hear_news(self, listener: Callable[[News], None]) -> None:
        await self._listen("news", lambda message: listener(News.decode(message.data, message.headers or {})))

    async def hear_stops(self, handler: str, listener: Callable[[TurnKey], None]) -> None:
        await self._listen(f"handlers.{handler}.stop", lambda message: listener(TurnKey(messages.key(message.data))))

    async def hear_nudges(self, handler: str, listener: Callable[[], None]) -> None:
        await self._listen(f"handlers.{handler}.nudge", lambda _: listener())

    async def answer_offers(self, handler: str, take: Callable[[TurnKey], Awaitable[bool]]) -> None:
        async def answer(data: bytes) -> bytes:
            return b"taken" if await take(TurnKey(messages.key(data))) else b"declined"

        await self._answer(f"handlers.{handler}.offer", answer)

    async def announce_removal(self, session: SessionKey) -> None:
        await self._tell("removed", session.encode())

    async def hear_removals(self, listener: Callable[[SessionKey], None]) -> None:
        await self._listen("removed", lambda message: listener(SessionKey(messages.key(message.data))))

    async def announce_leadership(self) -> None:
        await self._tell("leadership", b"")

    async def hear_leadership(self, listener: Callable[[], None]) -> None:
        await self._listen("leadership", lambda _: listener())

    async def request_verdict(self, question: bytes, seconds: float) -> bytes | None:
        """The active relay's answer, or None if there is none in time."""
        with suppress(*NATS_FAILURES):
            async with asyncio.timeout(seconds):
                request = partial(self.client.request, self._subject("gate"), question, seconds)
                # Nobody responds while one relay hands over to another.
                return (await Backoff(0.05, 0.2).retry(request, NoRespondersError)).data
        return None

    async def answer_gate(self, answer: Callable[[bytes], Awaitable[bytes]]) -> Callable[[], Awaitable[None]]:
        """Returns the function that stops answering. In a queue group, a frozen relay would still get questions."""
        return await self._answer("gate", answer)

    async def report_problems(self, name: str, problems: Callable[[], messages.Problems]) -> None:
        async def answer(_: bytes) -> bytes:
            return jsonio.dumps([name, problems()])

        await self._answer("problems", answer)

    async def ask_for_problems(self, seconds: float) -> list[tuple[str, messages.Problems]]:
        """The name and the problems of each service that answers in time."""
        answers = []

        async def heard(message: Msg) -> None:
            with suppress(messages.JunkMessage):
                answers.append(messages.problems(message.data))

        subscription = await self.client.subscribe(self.client.new_inbox(), cb=heard)
        await self.client.publish(self._subject("problems"), reply=subscription.subject)
        await asyncio.sleep(seconds)
        await subscription.unsubscribe()
        return answers

    async def _tell(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        if self.client.is_connected:
            with suppress(*NATS_FAILURES):
                await self.client.publish(self._subject(subject), data, headers=headers)

    async def _listen(self, subject: str, listener: Callable[[Msg], None]) -> None:
        async def heard(message: Msg) -> None:
            with boundary(f"reading a message on {message.subject}"):
                listener(message)

        await self.client.subscribe(self._subject(subject), cb=heard)

    async def _answer(self, subject: str, answer: Callable[[bytes], Awaitable[bytes]]) -> Callable[[], Awaitable[None]]:
        async def respond(message: Msg) -> None:
            data = await answer(message.data)
            with suppress(*NATS_FAILURES):
                await message.respond(data)

        async def asked(message: Msg) -> None:
            self._background.start(f"answering on {subject}", respond(message))

        async def stop() -> None:
            with suppress(*NATS_FAILURES):
                await subscription.unsubscribe()

        subscription = await self.client.subscribe(self._subject(subject), cb=asked)
        return stop

    def _subject(self, name: str) -> str:
        return f"{self._settings.prefix}.{name}"

    async def _close(self) -> None:
        if self.client.is_connected:
            with suppress(*NATS_FAILURES):
                async with asyncio.timeout(1):
                    await self._background.finished()
                    await self.client.flush()
        await self._background.cancel()
        if self.client.is_connected or self.client.is_reconnecting:
            with suppress(*NATS_FAILURES):
                await self.client.close()
