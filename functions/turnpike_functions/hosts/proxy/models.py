"""The route to a model's API, which adds the handler's key and counts the tokens."""

import logging
import re
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote, urlsplit

import h11

from turnpike_core.agents import AGENTS
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.threads import detached
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB
from turnpike_functions.hosts.grant import Grant, ModelApi
from turnpike_functions.hosts.proxy.forwarding import Call, Unreachable, forward, is_encoded, pass_back
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import Origin, Outside, login_in
from turnpike_functions.hosts.proxy.peer import Peer, end_to_end, header
from turnpike_functions.hosts.proxy.usage import Tally
from turnpike_functions.hosts.proxy.visit import Refused, Visit, named

log = logging.getLogger(__name__)

PREFIX = b"/model/"
MAX_BODY_BYTES = 64 * MiB
"""For all of a sandbox's calls in flight."""

_MAX_VALUES = 500_000
_PARSED_ON_THE_LOOP = MiB
_REAL_KEY_LENGTH = 20  # A shorter key may be a word that the model has its own reasons to write.
_MODELS = rb"GET /models(/\w[\w.:@-]*)?"
_BILLED = {
    "anthropic": re.compile(rb"POST /messages"),
    "openai": re.compile(rb"POST /(responses|responses/compact|chat/completions)"),
}
_FREE = {
    "anthropic": re.compile(rb"POST /messages/count_tokens|" + _MODELS),
    "openai": re.compile(rb"POST /responses/input_tokens|" + _MODELS),
}
# Other headers stay behind. Some gateways have one that names the server to pass the key on to.
_PASSED = re.compile(
    rb"accept|content-type|user-agent|traceparent|tracestate|http-referer|originator|version|openai-beta"
    rb"|anthropic-(beta|version|dangerous-direct-browser-access)|(x-)?(session|conversation|thread)[-_](id|affinity)"
    rb"|x-(app|title|client-app|client-request-id|(stainless|openai|%s)-.*)" % "|".join(AGENTS).encode()
)


class ModelRoute:
    """One sandbox's."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._held_bytes = 0
        self._logged: tuple[Grant, str] | None = None

    async def serve(self, visit: Visit, request: h11.Request, target: bytes) -> None:
        if header(request, b"upgrade").lower() == b"websocket":  # Codex takes this status alone as a cue to use HTTP.
            return await answer_error(visit, HTTPStatus.UPGRADE_REQUIRED, "the proxy carries no WebSocket; use HTTP")
        path, _, query = target.partition(b"?")
        name, _, rest = path.removeprefix(PREFIX).partition(b"/")
        api = next((api for api in visit.grant.needs.apis if api.name.encode() == name), None)
        route = request.method + b" /" + rest.removeprefix(b"v1/")
        if not api or not ((is_billed := _BILLED[api.dialect].fullmatch(route)) or _FREE[api.dialect].fullmatch(route)):
            raise Refused(f"{named(request.method)} {named(path)} is not a model call, and no setting allows it")
        if is_encoded(request):
            raise Refused("a compressed model call cannot be metered; have the client send it uncompressed")
        received, size = bytearray(), 0  # A list of tiny chunks would take many times their size.
        try:
            async for piece in visit.body():
                received += piece
                size += len(piece)
                self._held_bytes += len(piece)
                if self._held_bytes > MAX_BODY_BYTES:
                    raise Refused(f"a sandbox's model calls may hold {MAX_BODY_BYTES // MiB} MiB at once; send less")
            body = bytes(received)
            received.clear()
            if is_billed and api.dialect == "openai":
                small = size < _PARSED_ON_THE_LOOP
                body = _meterable(body, route) if small else await detached(lambda: _meterable(body, route))
            try:
                key = await detached(api.key.read) if api.key.file else api.key.read()
            except AgentStartFailed as error:
                return await answer_error(visit, HTTPStatus.UNAUTHORIZED, str(error))
            await self._call(visit, api, key, self._outward(api, key, request, rest, query, body), bool(is_billed))
        finally:
            self._held_bytes -= size

    def _outward(self, api: ModelApi, key: str, request: h11.Request, path: bytes, query: bytes, body: bytes) -> Call:
        try:
            origin = self._outside.routed(Origin.of(base := urlsplit(api.base_url)))
        except ValueError:
            raise Refused(f"the handler's base URL for {api.name} must look like https://host/path") from None
        own = {b"authorization": login} if (login := login_in(base)) else {}
        own |= {name.lower().encode(): value.strip().encode() for name, value in api.headers.items()}
        own[api.header.encode()] = (f"Bearer {key}" if api.header == "authorization" else key).encode()
        own[b"accept-encoding"] = b"identity"
        passed = [(name, value) for name, value in request.headers if name not in own and _PASSED.fullmatch(name)]
        query = b"&".join(filter(None, (base.query.encode(), query)))
        target = base.path.rstrip("/").encode() + b"/" + path + (b"?" + query if query else b"")
        return Call(origin, request.method, target, passed + end_to_end(own.items()), body)

    async def _call(self, visit: Visit, api: ModelApi, key: str, call: Call, is_billed: bool) -> None:
        tally, may_cost = Tally(call.body or b""), False

        def on_sent(sent: bool) -> None:
            nonlocal may_cost
            may_cost = sent

        async def take(response: h11.Response, server: Peer) -> None:
            on_sent(succeeded := response.status_code < 300)
            if 300 <= response.status_code < 400:
                raise Refused(f"the API of {api.name} redirects, and no key follows; correct the handler's base URL")
            if is_encoded(response):
                raise Refused(f"the API of {api.name} compresses its answers unasked, so they cannot be metered")
            mask = Mask([key] if len(key) >= _REAL_KEY_LENGTH else []) if succeeded else _mask_for_errors(api, key)
            headers = [pair for pair in end_to_end(response.headers) if pair[0] not in (b"set-cookie", b"alt-svc")]
            await pass_back(visit, response, server, headers, mask, tally.feed)

        try:
            await forward(visit, self._outside, call, take, on_sent)
        except Unreachable as error:
            if self._logged != (failure := (visit.grant, str(error))):  # A sandbox can repeat a call without pause.
                self._logged = failure
                log.warning("a sandbox's call to the API of %s failed: %s", api.name, error)
            raise ConnectionResetError from None  # The CLI then retries and reports as it would without a proxy.
        finally:
            if is_billed and may_cost:
                visit.grant.on_model_call(*tally.total())


async def answer_error(visit: Visit, status: int, message: str) -> None:
    """An error that the clients of both dialects can read."""
    kind = "authentication_error" if status == HTTPStatus.UNAUTHORIZED else "invalid_request_error"
    body = jsonio.dumps({"type": "error", "error": {"type": kind, "message": message}})
    await visit.answer(status, body, "application/json")


def _mask_for_errors(api: ModelApi, key: str) -> Mask:
    base = urlsplit(api.base_url)
    in_url = [unquote(base.password or base.username or ""), *(value for _, value in parse_qsl(base.query))]
    return Mask([key, *in_url], [*api.headers.values(), (login_in(base) or b"").decode()])


def _meterable(body: bytes, route: bytes) -> bytes:
    """A request of OpenAI's dialect, whose answer will give its tokens."""
    try:
        request = jsonio.loads(body) if jsonio.count_values(body) <= _MAX_VALUES else None
    except ValueError:
        request = None
    if not isinstance(request, dict):
        raise Refused(f"a model call must be a JSON object of at most {_MAX_VALUES} values")
    if request.get("background"):
        raise Refused("a model call with `background` would outlast its turn and its meter; leave that out")
    if route.endswith(b"/completions") and request.get("stream"):
        options = request.get("stream_options")
        request["stream_options"] = (options if isinstance(options, dict) else {}) | {"include_usage": True}
    return jsonio.dumps(request)  # The API could read a repeated field otherwise than it was read here.
