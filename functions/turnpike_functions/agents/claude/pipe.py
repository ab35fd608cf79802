"""The CLI's process, as a transport for the SDK. All that leans on the SDK's internals or its wire format is here.

The SDK sees only control frames. The agent's own lines go round it, because its message classes drop fields.
"""

import asyncio
import signal
import uuid
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import cast

import claude_agent_sdk
from claude_agent_sdk import Transport

from turnpike_core.errors import AgentCrashed, AgentStartFailed, LineTooLong, TurnFailed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, parse_object
from turnpike_core.values.units import MiB

BUNDLED_CLI = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
_STDERR_BYTES = 4000
_UNREAD_BYTES = 1 * MiB  # beyond this the CLI is made to wait
_UNSENT_BYTES = 4 * MiB  # of answers, besides one that repeats the longest line
_OPEN_REQUESTS = 10_000
_SETTINGS_SECONDS = 60
_LAST_WORDS_SECONDS = 0.5  # how long to read on after the exit, if a child of the CLI holds its output open


class Pipe(Transport, asyncio.SubprocessProtocol):
    _process: asyncio.SubprocessTransport

    def __init__(self, initialization: JsonObject, max_line_bytes: int) -> None:
        self.ended = asyncio.Event()
        self._lines: deque[tuple[JsonObject, int]] = deque()  # the agent's, each with its size
        self._unread_bytes = 0
        self._has_reader = False
        self._changed = asyncio.Event()
        self._control: asyncio.Queue[JsonObject] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[JsonObject]] = {}
        self._open_requests = 0
        self._exited = asyncio.Event()
        self._initialization: JsonObject | None = initialization
        self._stderr = b""
        self._max_line_bytes = max_line_bytes
        self._unfinished = bytearray()
        self._fault: TurnFailed | None = None

    async def spawn(self, argv: list[str], cwd: Path, environment: dict[str, str]) -> None:
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *argv, cwd=cwd, env=environment, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise AgentStartFailed(f'Claude Code at "{argv[0]}" could not be started: {error}') from None

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    @property
    def last_words(self) -> str:
        """The end of its standard error."""
        return self._stderr.decode(errors="replace").strip()

    async def next_line(self) -> JsonObject | None:
        """The agent's next line, or None once it has `ended` and there are no more."""
        self._has_reader = True
        while not self._lines:
            if self.ended.is_set():
                return None
            self._changed.clear()
            await self._changed.wait()
        line, size = self._lines.popleft()
        self._unread_bytes -= size
        self._pace()
        return line

    @property
    def pid(self) -> int:
        return self._process.get_pid()

    def send(self, frame: JsonObject) -> None:
        self._write(jsonio.dumps(frame) + b"\n")

    def interrupt(self) -> None:
        """Stop the main conversation, its subagents and a prompt that has not begun. The effect shows in `lines`."""
        self._request(uuid.uuid4().hex, {"subtype": "interrupt", "cancel_queued": True})

    async def running_cost(self) -> object:
        """The CLI's running total in US dollars, or None if it does not say."""
        answer = await self._ask({"subtype": "get_usage"}, seconds=1)
        return as_object(as_object(answer.get("response")).get("session")).get("total_cost_usd")

    async def servers(self) -> list[JsonObject]:
        """The MCP servers with their present status, or nothing if it does not say."""
        answer = await self._ask({"subtype": "mcp_status"}, seconds=1)
        return as_objects(as_object(answer.get("response")).get("mcpServers"))

    async def apply_settings(self, settings: JsonObject) -> None:
        answer = await self._ask({"subtype": "apply_flag_settings", "settings": settings}, seconds=_SETTINGS_SECONDS)
        if answer.get("subtype") != "success":
            reason = str(answer.get("error", "it gave no answer"))[:_STDERR_BYTES]
            raise AgentStartFailed(f"Claude Code did not take allowed_tools and disallowed_tools: {reason}")

    def failure(self, kind: type[TurnFailed] = AgentCrashed) -> TurnFailed:
        """Why it has `ended`."""
        if self._fault:
            return self._fault
        status = self._process.get_returncode() or 0
        how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
        return kind(f"Claude Code {how}" + (f": {said}" if (said := self.last_words) else ""))

    async def release(self) -> None:
        if self._process.get_returncode() is None:
            with suppress(TimeoutError):  # closing sooner would race asyncio to reap it
                await asyncio.wait_for(self._exited.wait(), 1)
        stdin = self._process.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.abort()
        self._process.close()
        self._end()

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
            return
        for index, piece in enumerate(data.split(b"\n")):
            if self.ended.is_set():
                return
            if index:
                self._route(bytes(self._unfinished))
                self._unfinished.clear()
            self._unfinished += piece
            if len(self._unfinished) > self._max_line_bytes:
                limit = self._max_line_bytes
                self._end(LineTooLong(f"Claude Code printed a line of more than {limit} bytes; raise max_line_bytes"))
        self._pace()

    def process_exited(self) -> None:
        self._exited.set()
        self._pace()
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._end)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    # What the SDK calls

    async def connect(self) -> None:
        """`spawn` has done it."""

    async def write(self, data: str) -> None:
        if self._initialization is None:
            self._open_requests -= 1  # after `initialize`, the SDK only answers
            self._write(data.encode())
            return
        # The SDK's first frame is `initialize`. The CLI takes more in it than the Python SDK knows to send.
        frame = jsonio.loads(data)
        frame["request"] |= self._initialization
        self._initialization = None
        self.send(frame)

    async def read_messages(self) -> AsyncIterator[JsonObject]:
        while True:
            yield await self._control.get()

    def is_ready(self) -> bool:
        return not self.ended.is_set()

    async def end_input(self) -> None:
        """Input stays open for hooks and further turns."""

    async def close(self) -> None:
        """The guard's `ProcessTree` ends the process, and `release` follows."""

    async def _ask(self, request: JsonObject, seconds: float) -> JsonObject:
        """The response, or an empty object if there is none in time."""
        request_id = uuid.uuid4().hex
        answer = self._answers[request_id] = asyncio.get_running_loop().create_future()
        self._request(request_id, request)
        await asyncio.wait([answer], timeout=0 if self.ended.is_set() else seconds)
        self._answers.pop(request_id, None)
        return answer.result() if answer.done() else {}

    def _request(self, request_id: str, request: JsonObject) -> None:
        self.send({"type": "control_request", "request_id": request_id, "request": request})

    def _write(self, data: bytes) -> None:
        stdin = self._process.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.write(data)

    def _route(self, data: bytes) -> None:
        if (line := parse_object(data)) is None:  # a wrapper's banner, or a runtime's warning
            return
        # The SDK stops reading at the first control frame of a wrong shape, so it gets none.
        match line:
            case {"response": {"request_id": str(request_id)} as response} if request_id in self._answers:
                self._answers.pop(request_id).set_result(dict(response))
            case {"type": "control_request", "request_id": str(), "request": {"subtype": str()}}:
                self._take_request(line)
            case {"type": "control_cancel_request", "request_id": str()}:
                self._open_requests = max(0, self._open_requests - 1)
                self._control.put_nowait(line)
            case {"type": "control_response", "response": {"request_id": str()}}:
                self._control.put_nowait(line)
            case {"type": "control_request" | "control_cancel_request" | "control_response"}:
                pass
            case _:
                self._lines.append((line, len(data)))
                self._unread_bytes += len(data)
                self._changed.set()

    def _take_request(self, request: JsonObject) -> None:
        stdin = self._process.get_pipe_transport(0)
        unsent = stdin.get_write_buffer_size() if isinstance(stdin, asyncio.WriteTransport) else 0
        if self._open_requests >= _OPEN_REQUESTS or unsent > self._max_line_bytes + _UNSENT_BYTES:
            self._end(AgentCrashed("Claude Code kept making requests of Turnpike without waiting for the answers"))
        else:
            self._open_requests += 1
            self._control.put_nowait(request)

    def _pace(self) -> None:
        """Stop reading while lines are piling up.

        There is more room for what start-up hooks print, since the answer to `initialize` comes after that, and for
        what a CLI left in its pipe as it exited.
        """
        if isinstance(stdout := self._process.get_pipe_transport(1), asyncio.ReadTransport):
            can_wait = self._has_reader and not self._exited.is_set()
            room = _UNREAD_BYTES + (0 if can_wait else self._max_line_bytes + MiB)
            (stdout.pause_reading if self._unread_bytes > room else stdout.resume_reading)()

    def _end(self, fault: TurnFailed | None = None) -> None:
        if not self.ended.is_set():
            self.ended.set()
            self._fault = fault
            if not fault:
                self._route(bytes(self._unfinished))
            self._unfinished.clear()
            while self._answers:
                self._answers.popitem()[1].set_result({})
            self._changed.set()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
