"""The scripted model's HTTP server, and the holds and failures that a test steers it with."""

import contextlib
import socket
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Self

from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.model import anthropic, openai
from turnpike_dev.model.scripts import HistoryItem, Position, locate, unanswered_calls

_POLL_SECONDS = 0.05
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class ModelRequest(JsonObject):
    """A request's parsed body, which also knows when (`time.time()`), where and how it arrived."""

    def __init__(self, body: JsonObject, path: str, headers: dict[str, str]) -> None:
        super().__init__(body)
        self.time = time.time()
        self.path = path
        self.headers = headers

    @property
    def text(self) -> str:
        """The whole body as JSON, to look for words in."""
        return jsonio.dumps(dict(self)).decode()


class ScriptedModel:
    def __init__(self, port: int = 0, *, record: bool = True) -> None:
        self.requests: list[ModelRequest] = []
        self._record = record
        self._changed = threading.Condition()
        self._holds: dict[str, _Hold] = {}
        self._failures: Counter[tuple[str, int]] = Counter()
        self._error_rules: list[_ErrorRule] = []
        self._server = _ModelServer(port, self)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.reset()
        self._server.shutdown()
        self._server.server_close()

    def held(self, name: str) -> int:
        """How many requests wait at this hold. A request whose agent has disconnected no longer counts."""
        with self._changed:
            return self._hold(name).waiting

    def release(self, name: str) -> None:
        """Open a hold, for the requests that wait there and for all that come later."""
        with self._changed:
            self._hold(name).released = True
            self._changed.notify_all()

    def refuse(self, when: Callable[[ModelRequest], bool], status: int, **error: object) -> None:
        """Answer each such request with an error, whatever its script. `error` replaces fields such as `message`."""
        self._error_rules.append(_ErrorRule(when, status, error))

    def reset(self) -> None:
        """Answer whatever is held, then forget all requests, releases, refusals and served errors."""
        with self._changed:
            for name in self._holds:
                self.release(name)
            self._holds.clear()
            self._failures.clear()
            self._error_rules.clear()
            self.requests.clear()

    def _hold(self, name: str) -> "_Hold":
        return self._holds.setdefault(name, _Hold())

    def _wait(self, name: str, hung_up: Callable[[], bool]) -> None:
        with self._changed:
            hold = self._hold(name)
            hold.waiting += 1
            try:
                while not self._changed.wait_for(lambda: hold.released, _POLL_SECONDS):
                    if hung_up():
                        raise ConnectionResetError
            finally:
                hold.waiting -= 1

    def _fails(self, position: Position) -> bool:
        if position.step.times is None:
            return True
        with self._changed:
            self._failures[position.prompt, position.index] += 1
            return self._failures[position.prompt, position.index] <= position.step.times


@dataclass(frozen=True)
class _ErrorRule:
    when: Callable[[ModelRequest], bool]
    status: int
    error: JsonObject


@dataclass
class _Hold:
    waiting: int = 0
    released: bool = False


class _ModelServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int, model: ScriptedModel) -> None:
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self.model = model


class _RequestHandler(BaseHTTPRequestHandler):
    server: _ModelServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The agent was interrupted or killed.
            super().handle()

    def do_GET(self) -> None:
        self._refuse(404, f"the scripted model does not serve {self.path}")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionResetError
        body, path = jsonio.loads(data or b"{}"), self.path.partition("?")[0]
        if path == "/v1/messages/count_tokens":
            self._reply(200, {"input_tokens": 100})
        elif path == "/v1/messages":
            if position := self._admit(path, body, list(anthropic.history(body))):
                if body.get("stream"):
                    self._stream(anthropic.events(body, position))
                else:
                    self._reply(200, anthropic.answer(body, position))
        elif path == "/v1/responses":
            if position := self._admit(path, body, list(openai.history(body))):
                self._stream(openai.events(position))
        else:
            self.do_GET()

    def _admit(self, path: str, body: JsonObject, history: list[HistoryItem]) -> Position | None:
        """The step to serve, once any hold is open; or nothing, if the request was answered with an error."""
        model = self.server.model
        request = ModelRequest(body, path, {k.lower(): v for k, v in self.headers.items()})
        if model._record:
            model.requests.append(request)
        if rule := next((rule for rule in model._error_rules if rule.when(request)), None):
            self._refuse(rule.status, f"scripted error {rule.status}", fields=rule.error)
            return None
        if calls := unanswered_calls(history):
            self._refuse(400, f"tool calls were found without their results: {', '.join(calls)}")
            return None
        try:
            position = locate(history)
        except ValueError as error:
            self._refuse(400, f"the prompt's script cannot be read: {error}")
            return None
        step = position.step
        if step.hold is not None:
            model._wait(step.hold, self._hung_up)
        if step.error is not None and model._fails(position):
            self._refuse(step.error, f"scripted error {step.error}", step.retry_after)
            return None
        return position

    def _hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def _refuse(
        self, status: int, message: str, retry_after: float | None = None, fields: JsonObject | None = None
    ) -> None:
        error = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message, **(fields or {})}
        self._reply(status, {"type": "error", "error": error}, retry_after)

    def _reply(self, status: int, value: JsonObject, retry_after: float | None = None) -> None:
        data = jsonio.dumps(value)
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if retry_after is not None:
            self.send_header("retry-after", f"{retry_after:g}")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _stream(self, events: Iterable[JsonObject]) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            data = b"event: %s\ndata: %s\n\n" % (event["type"].encode(), jsonio.dumps(event))
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
