"""One connection to the engine: functions and trigger types that we serve, and calls that we make."""

import asyncio
import logging
import os
import platform
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from turnpike_core import jsonio
from turnpike_core.errors import InvalidRequest, TurnpikeError
from turnpike_core.jsonio import JsonObject
from turnpike_core.settings import MiB, Settings
from turnpike_core.tasks import Background
from turnpike_core.tracing import NO_TRACE, Trace
from turnpike_core.urls import without_credentials
from turnpike_core.version import VERSION
from turnpike_relay.engine.frames import FrameTooLarge, encode

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10


class Disconnected(TurnpikeError):
    code = "engine_unreachable"


class NameTaken(Disconnected):
    """Another worker is connected under the name that we announced."""


class EngineError(Exception):
    """A call's error, from the engine or from the worker that serves it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


@dataclass(frozen=True, slots=True)
class Call:
    data: Any
    size: int
    trace: Trace


@dataclass(frozen=True)
class Function:
    id: str
    description: str
    serve: Callable[[Call], Awaitable[Any]]
    request_format: JsonObject | None = None
    response_format: JsonObject | None = None
    metadata: JsonObject = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Binding:
    id: str
    function_id: str
    config: Any
    metadata: Any
    namespace: str | None


class TriggerType(Protocol):
    id: str
    description: str
    config_format: JsonObject
    payload_format: JsonObject

    def bind(self, binding: Binding) -> None:
        """Raises `InvalidRequest` to refuse it."""

    def unbind(self, binding_id: str) -> None: ...


class Link:
    def __init__(self, socket: ClientConnection, settings: Settings) -> None:
        self.namespace = settings.namespace
        self.identity = ""
        """What a successor needs to evict this connection. A secret."""
        self.features: list[str] = []
        self._socket = socket
        self._limit = settings.max_bus_bytes
        self._functions: dict[str, Function] = {}
        self._trigger_types: dict[str, TriggerType] = {}
        self._results: dict[str, asyncio.Future[Any]] = {}
        self._pongs: deque[asyncio.Future[None]] = deque()
        self._rejected: dict[str, str] = {}
        self._reader = Background()
        self._calls = Background()
        self._gone: Disconnected | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, name: str, evict: str | None = None) -> AsyncIterator[Self]:
        """Connect and announce. `evict` is the `identity` of a connection that may still hold our ids."""
        headers = {"Authorization": f"Bearer {settings.token.get_secret_value()}"} if settings.token else {}
        try:
            socket = await connect(
                settings.engine_url,
                additional_headers=headers,
                max_size=80 * MiB,
                compression=None,
                proxy=None,
                close_timeout=1,
            )
        except (OSError, WebSocketException) as error:
            raise Disconnected(str(error).replace(settings.engine_url, "it") or type(error).__name__) from None
        link = cls(socket, settings)
        try:
            link._reader.start("reading from the engine", link._read())
            await link._announce(name, evict)
            log.debug("joined the engine at %s as %s", without_credentials(settings.engine_url), name)
            yield link
        finally:
            await link._calls.cancel()
            await link._reader.cancel()
            await socket.close()

    async def _announce(self, name: str, evict: str | None) -> None:
        if evict:
            await self._send({"type": "reattach", **jsonio.loads(evict)})
        about = {"runtime": "python", "version": VERSION, "name": name, "os": platform.platform(), "pid": os.getpid()}
        about |= {"description": "Claude Code and Codex turns on a fleet of handlers", "namespace": self.namespace}
        try:
            await self.call("engine::workers::register", about, seconds=_HANDSHAKE_SECONDS)
        except (EngineError, TimeoutError) as error:
            raise Disconnected(f"it did not accept the relay: {error or 'no answer'}") from None
        if self._gone:
            raise self._gone

    async def failure(self) -> Any:
        """Raise `Disconnected` when the connection ends."""
        await self._reader.finished()
        raise self._gone or Disconnected("it sent a frame that could not be read")

    async def answered(self) -> None:
        """Wait until every call that we hold has its answer."""
        await self._calls.finished()

    async def register(self, functions: Sequence[Function]) -> dict[str, str]:
        """Returns the ids that the engine refused, each with the worker that owns it."""
        for function in functions:
            self._functions[function.id] = function
            await self._send(
                {
                    "type": "registerfunction",
                    "id": function.id,
                    "description": function.description,
                    "request_format": function.request_format,
                    "response_format": function.response_format,
                    "metadata": function.metadata,
                }
            )
        await self.barrier()
        return {f.id: self._rejected.pop(f.id) for f in functions if f.id in self._rejected}

    async def unregister(self, function_ids: Iterable[str]) -> None:
        """Calls that were already on their way are still served."""
        for function_id in function_ids:
            await self._send({"type": "unregisterfunction", "id": function_id})
        await self.barrier()

    async def provide(self, trigger_types: Sequence[TriggerType]) -> None:
        """On return, the bindings that the engine already had are bound."""
        for kind in trigger_types:
            self._trigger_types[kind.id] = kind
            await self._send(
                {
                    "type": "registertriggertype",
                    "id": kind.id,
                    "description": kind.description,
                    "trigger_request_format": kind.config_format,
                    "call_request_format": kind.payload_format,
                }
            )
        await self.barrier()

    async def bind(self, trigger_type: str, function_id: str, config: JsonObject) -> None:
        frame = {"type": "registertrigger", "id": str(uuid.uuid4()), "trigger_type": trigger_type}
        await self._send(frame | {"function_id": function_id, "config": config} | _present(namespace=self.namespace))

    async def call(
        self,
        function_id: str,
        data: JsonObject,
        *,
        seconds: float | None,
        namespace: str | None = None,
        trace: Trace = NO_TRACE,
        cut: str | None = None,
    ) -> Any:
        """Raises `EngineError` or `TimeoutError`. `cut` names the field of `data` that may be cut down to size."""
        invocation_id = str(uuid.uuid4())
        frame = {"type": "invokefunction", "invocation_id": invocation_id, "function_id": function_id, "data": data}
        result = self._results[invocation_id] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(seconds):
                await self._send(frame | _present(namespace=namespace) | trace.fields(), ("data", cut) if cut else ())
                return await result
        finally:
            del self._results[invocation_id]

    async def fire(self, binding: Binding, data: JsonObject, *, trace: Trace, cut: str) -> None:
        """A void call to a binding's function."""
        frame = {"type": "invokefunction", "function_id": binding.function_id, "data": data, "action": {"type": "void"}}
        frame |= _present(namespace=binding.namespace, metadata=binding.metadata) | trace.fields()
        await self._send(frame, ("data", cut))

    async def barrier(self) -> None:
        """Wait until the engine has read all that was sent, and we have read what it said to that."""
        pong = asyncio.get_running_loop().create_future()
        self._pongs.append(pong)
        await self._send({"type": "ping"})
        await pong

    async def _send(self, frame: JsonObject, cut: Sequence[str] = ()) -> None:
        if self._gone:
            raise self._gone
        try:
            await self._socket.send(encode(frame, self._limit, cut), text=True)
        except ConnectionClosed as error:
            raise self._gone or Disconnected(f"the connection was closed: {error}") from None

    async def _read(self) -> None:
        """Never waits for anything but the next frame: the engine stalls once 64 of them are unread."""
        try:
            while True:
                data = await self._socket.recv(decode=False)
                self._receive(jsonio.loads(data), len(data))
        except ConnectionClosed as error:
            self._gone = self._gone or Disconnected(f"the connection was closed: {error}")
        for future in (*self._results.values(), *self._pongs):
            if not future.done():
                future.set_exception(self._gone)
                future.exception()  # its waiter may be cancelled before it looks

    def _receive(self, frame: JsonObject, size: int) -> None:
        match frame.get("type"):
            case "invokefunction":
                call = Call(frame.get("data"), size, Trace.within(frame))
                self._calls.start("serving a call", self._serve(frame["function_id"], frame.get("invocation_id"), call))
            case "invocationresult":
                if (result := self._results.get(frame["invocation_id"])) and not result.done():
                    if error := frame.get("error"):
                        result.set_exception(EngineError(error.get("code", ""), error.get("message", "")))
                    else:
                        result.set_result(frame.get("result"))
            case "pong" if self._pongs:
                if not (pong := self._pongs.popleft()).done():
                    pong.set_result(None)
            case "registertrigger":
                self._bind(frame)
            case "unregistertrigger":
                for kind in self._trigger_types.values():
                    kind.unbind(frame["id"])
            case "workerregistered":
                self.features = frame.get("features") or []
                if token := frame.get("reattach_token"):
                    self.identity = jsonio.dumps(
                        {"previous_worker_id": frame["worker_id"], "reattach_token": token}
                    ).decode()
            case "registrationrejected" if frame.get("function_id"):
                self._rejected[frame["function_id"]] = frame.get("owner_worker_id", "another worker")
            case "registrationrejected":
                self._gone = NameTaken(f"the name {frame.get('worker_name')} is taken")
            case "error":
                self._gone = Disconnected(f"it refused the relay: {frame['error'].get('message')}; check III_TOKEN")

    def _bind(self, frame: JsonObject) -> None:
        """Applied before the next frame is read, since that may be the call whose events the binder wants."""
        if not (kind := self._trigger_types.get(frame["trigger_type"])):
            return
        answer = {key: frame[key] for key in ("id", "trigger_type", "function_id")}
        try:
            kind.bind(Binding(frame["id"], frame["function_id"], *map(frame.get, ("config", "metadata", "namespace"))))
        except InvalidRequest as error:
            answer["error"] = {"code": "trigger_registration_failed", "message": str(error)}
        self._calls.start("answering a binding", self._reply({"type": "triggerregistrationresult", **answer}))

    async def _serve(self, function_id: str, invocation_id: str | None, call: Call) -> None:
        answer: JsonObject = {"type": "invocationresult", "invocation_id": invocation_id, "function_id": function_id}
        try:
            answer["result"] = await self._functions[function_id].serve(call)
        except TurnpikeError as error:
            answer["error"] = {"code": error.code, "message": str(error)[:4000]}
        except Exception as error:
            log.exception("%s failed", function_id)
            answer["error"] = {"code": TurnpikeError.code, "message": f"{type(error).__name__}; see the relay's log"}
        if invocation_id:  # void calls have one too, and the engine keeps them until they are answered
            await self._reply(answer)

    async def _reply(self, frame: JsonObject) -> None:
        with suppress(Disconnected):
            try:
                await self._send(frame, ("result",) if "result" in frame else ())
            except FrameTooLarge as error:
                await self._send(frame | {"result": None, "error": {"code": error.code, "message": str(error)}})


def _present(**fields: Any) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
