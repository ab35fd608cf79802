"""A turn's events, on their way from its agent to Redis and NATS."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from turnpike_core.contract.frames import Frame
from turnpike_core.errors import OutputTooLarge
from turnpike_core.telemetry.tracing import Span
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB
from turnpike_functions.turn.attempt import Attempt

_BATCH_LINES = 256
_BATCH_BYTES = 4 * MiB


class EventWriter:
    def __init__(self, attempt: Attempt) -> None:
        self.heard_at = time.monotonic()
        self.any_call = False
        """Whether the agent has begun a tool call."""
        self.on_first_call: Callable[[], None] = lambda: None
        self._store, self._broker, self._lease = attempt.store, attempt.broker, attempt.lease
        self._trace = attempt.span.trace
        self._bytes, self._max_bytes = attempt.claim.feed_bytes, attempt.settings.max_feed_bytes
        self._lines: deque[tuple[list[bytes], list[bytes]]] = deque()
        self._woken = asyncio.Event()
        self._closed = False
        self._caught_up = asyncio.Event()
        self._open_calls: dict[str, Span] = {}

    @property
    def in_call(self) -> bool:
        return bool(self._open_calls)

    def in_call_besides(self, call_id: str) -> bool:
        return bool(self._open_calls.keys() - {call_id})

    async def stored(self) -> None:
        """Wait until no event is left to store."""
        while not self._caught_up.is_set():
            await self._caught_up.wait()

    def emit(self, line: JsonObject | None, frames: list[Frame]) -> None:
        """Take one of the agent's lines, with the frames that it translates to. This never blocks."""
        self.heard_at = time.monotonic()
        for frame in frames:
            self._follow_calls(frame)
        if self._bytes <= self._max_bytes and (line is not None or frames):
            raw, translated = [] if line is None else [jsonio.dumps(line)], [jsonio.dumps(frame) for frame in frames]
            self._bytes += sum(map(len, raw + translated))
            if self._bytes <= self._max_bytes:
                self._lines.append((raw, translated))
                self._caught_up.clear()
        self._woken.set()

    async def write(self) -> None:
        """Store and announce events until `close`, in batches of whatever has queued up meanwhile.

        Raises `OutputTooLarge` once it has stored all the events that fit within the turn's limit.
        """
        while self._lines or not (self._closed or self._bytes > self._max_bytes):
            if not self._lines:
                self._caught_up.set()
                self._woken.clear()
                await self._woken.wait()
                continue
            raw, frames = self._batch()
            effects = await self._store.leases.append(self._lease, raw, frames)
            await self._broker.announce(effects, {"raw": raw, "agent": frames})
        if self._bytes > self._max_bytes:
            raise OutputTooLarge(
                f"the turn's events have passed max_feed_bytes ({self._max_bytes}), so it was ended; the session can "
                "go on. Have the agent send large output to files, or raise the limit"
            )

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        while self._open_calls:
            self._open_calls.popitem()[1].end("unfinished")

    def _batch(self) -> tuple[list[bytes], list[bytes]]:
        raw: list[bytes] = []
        frames: list[bytes] = []
        count = size = 0
        while self._lines and count < _BATCH_LINES and size < _BATCH_BYTES:
            line, translated = self._lines.popleft()
            raw += line
            frames += translated
            count, size = count + 1, size + sum(map(len, line or translated))
        return raw, frames

    def _follow_calls(self, frame: Frame) -> None:
        if frame["type"] == "function_execution_start":
            if not self.any_call:
                self.any_call = True
                self.on_first_call()
            span = Span(f"tool {frame['function_id']}", self._trace, function_id=frame["function_id"])
            self._open_calls[frame["function_call_id"]] = span
        elif frame["type"] == "function_execution_end" and frame["function_call_id"] in self._open_calls:
            self._open_calls.pop(frame["function_call_id"]).end("failed" if frame["is_error"] else None)
