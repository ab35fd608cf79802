"""The CLI's process, as a transport for the SDK. All that leans on the SDK's internals or its wire format is here.

The SDK sees only control frames. The agent's own lines go round it, because its message classes drop fields.
"""

import asyncio
import signal
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import claude_agent_sdk
from claude_agent_sdk import Transport

from turnpike_core import jsonio
from turnpike_core.contract.claude.frames import as_object
from turnpike_core.errors import AgentCrashed, AgentStartFailed, LineTooLong, TurnFailed
from turnpike_core.jsonio import JsonObject

BUNDLED_CLI = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
_CONTROL_FRAMES = ("control_request", "control_response", "control_cancel_request")
_STDERR_BYTES = 4000
_LAST_WORDS_SECONDS = 0.5  # how long to read on after the exit, if a child of the CLI holds its output open


class Pipe(Transport, asyncio.SubprocessProtocol):
    _process: asyncio.SubprocessTransport

    def __init__(self, initialization: JsonObject, stderr: Path, max_line_bytes: int) -> None:
        self.lines: asyncio.Queue[JsonObject | None] = asyncio.Queue()
        """The agent's lines, then None once `ended` is set."""
        self.ended = asyncio.Event()
        self._control: asyncio.Queue[JsonObject] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[JsonObject]] = {}
        self._exited = asyncio.Event()
        self._initialization: JsonObject | None = initialization
        self._stderr = stderr
        self._max_line_bytes = max_line_bytes
        self._unfinished = bytearray()
        self._overflowed = False

    async def spawn(self, argv: list[str], cwd: Path, environment: dict[str, str]) -> None:
        try:
            with self._stderr.open("wb") as stderr:
                self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                    lambda: self, *argv, cwd=cwd, env=environment, stderr=stderr, start_new_session=True
                )
        except (OSError, ValueError) as error:
            raise AgentStartFailed(f'Claude Code at "{argv[0]}" could not be started: {error}') from None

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

    async def apply_settings(self, settings: JsonObject) -> None:
        answer = await self._ask({"subtype": "apply_flag_settings", "settings": settings}, seconds=60)
        if answer.get("subtype") != "success":
            reason = str(answer.get("error", "it gave no answer"))[:_STDERR_BYTES]
            raise AgentStartFailed(f"Claude Code did not take allowed_tools and disallowed_tools: {reason}")

    def failure(self, kind: type[TurnFailed] = AgentCrashed) -> TurnFailed:
        """Why it has `ended`."""
        if self._overflowed:
            return LineTooLong(
                f"Claude Code printed a line of more than {self._max_line_bytes} bytes; raise max_line_bytes"
            )
        status = self._process.get_returncode() or 0
        how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
        return kind(f"Claude Code {how}" + (f": {said}" if (said := self._last_words()) else ""))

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

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        for index, piece in enumerate(data.split(b"\n")):
            if self.ended.is_set():
                return
            if index:
                self._route(bytes(self._unfinished))
                self._unfinished.clear()
            self._unfinished += piece
            if len(self._unfinished) > self._max_line_bytes:
                self._overflowed = True
                self._end()

    def process_exited(self) -> None:
        self._exited.set()
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._end)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    # What the SDK calls

    async def connect(self) -> None:
        """`spawn` has done it."""

    async def write(self, data: str) -> None:
        if self._initialization is None:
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
        """The guard's `Watch` ends the process, and `release` follows."""

    async def _ask(self, request: JsonObject, seconds: float) -> JsonObject:
        """The response, or an empty object if there is none in time."""
        request_id = uuid.uuid4().hex
        answer = self._answers[request_id] = asyncio.get_running_loop().create_future()
        self._request(request_id, request)
        await asyncio.wait([answer], timeout=0 if self.ended.is_set() else seconds)
        return answer.result() if answer.done() else {}

    def _request(self, request_id: str, request: JsonObject) -> None:
        self.send({"type": "control_request", "request_id": request_id, "request": request})

    def _write(self, data: bytes) -> None:
        stdin = self._process.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.write(data)

    def _route(self, data: bytes) -> None:
        try:
            line = jsonio.loads(data)
        except (ValueError, RecursionError):  # a wrapper's banner, or a runtime's warning
            return
        match line:
            case {"response": {"request_id": str(request_id)} as response} if request_id in self._answers:
                self._answers.pop(request_id).set_result(dict(response))
            case dict():
                (self._control if line.get("type") in _CONTROL_FRAMES else self.lines).put_nowait(line)

    def _end(self) -> None:
        if not self.ended.is_set():
            if not self._overflowed:
                self._route(bytes(self._unfinished))
            self._unfinished.clear()
            while self._answers:
                self._answers.popitem()[1].set_result({})
            self.ended.set()
            self.lines.put_nowait(None)

    def _last_words(self) -> str:
        try:
            with self._stderr.open("rb") as file:
                file.seek(max(0, self._stderr.stat().st_size - _STDERR_BYTES))
                return file.read().decode(errors="replace").strip()
        except OSError:
            return ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
