"""Who may use the page. Whoever can is able to run commands on the handlers, so every request passes these checks."""

import hmac
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import unquote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnpike_core.errors import TurnpikeError
from turnpike_core.values.text import quoted
from turnpike_web.rendering import failure, render

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_READS = ("GET", "HEAD")
_SIGNED_IN_SECONDS = 30 * 86_400
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class WrongToken(TurnpikeError):
    code = "wrong_token"


class Guard:
    """Checks the host's name, the site that a request comes from, and the token, in that order."""

    def __init__(self, app: ASGIApp, token: str, names: Iterable[str]) -> None:
        self._app, self._token = app, token
        self._names = {*_LOOPBACK, *(_host_name(name) or name.lower() for name in names)}
        self._pass = hmac.new(token.encode(), b"signed in", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if _is_static(scope) else "no-store")
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        # A site that makes its own name resolve to this machine is of the same origin to the browser.
        if (name := _host_name(request.headers.get("host", ""))) not in self._names:
            text = f"This page is not served under the name {quoted(name or '')}. Add it to the setting web_names.\n"
            return PlainTextResponse(text, HTTPStatus.MISDIRECTED_REQUEST)
        if _is_foreign(request):
            return render(request, "foreign.html", HTTPStatus.FORBIDDEN, onward=_address(request))
        if _is_static(request.scope):
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if request.scope["path"] == "/sign-in" and _same(unquote(bearer), self._token):
            return self._sign_in(request, JSONResponse({}))  # The form escapes the token, as a header takes only ASCII.
        if scheme.lower() == "bearer" and _same(bearer, self._token):
            return None
        offered = request.query_params.get("token") if request.method in _READS else None
        if offered and _same(offered, self._token):
            return self._sign_in(request, RedirectResponse(_address(request, without="token"), HTTPStatus.SEE_OTHER))
        # A browser names the origin of whatever changes something, and a cookie alone proves nothing of that.
        is_own = request.method in _READS or "origin" in request.headers
        if (
            is_own
            and request.scope["path"] != "/sign-in"
            and _same(request.cookies.get(_cookie(request), ""), self._pass)
        ):
            return None
        return _unauthorized(request, was_tried=bool(offered or bearer))

    def _sign_in(self, request: Request, response: Response) -> Response:
        """The cookie is made from the token and does not reveal it. A new token signs everybody out."""
        is_tls = request.headers.get("x-forwarded-proto") == "https"
        response.set_cookie(
            _cookie(request), self._pass, _SIGNED_IN_SECONDS, httponly=True, samesite="strict", secure=is_tls
        )
        return response


def _unauthorized(request: Request, *, was_tried: bool) -> Response:
    if request.method in _READS:
        response = render(request, "sign_in.html", HTTPStatus.UNAUTHORIZED, was_tried=was_tried)
    else:
        why = "That is not this page's token." if was_tried else "You are not signed in. Reload the page."
        response = failure(request, WrongToken(why), HTTPStatus.UNAUTHORIZED)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _is_foreign(request: Request) -> bool:
    """Another port of the same host is another site too: an agent's own server may listen there."""
    if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers["host"].lower()


def _host_name(authority: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(f"//{authority}").hostname if "@" not in authority else None
    return None


def _cookie(request: Request) -> str:
    """Browsers share cookies between a host's ports, where two deployments may have their pages."""
    port = request.headers["host"].rpartition(":")[2]
    return f"turnpike-{port}" if port.isascii() and port.isdigit() else "turnpike"


def _address(request: Request, without: str = "") -> str:
    """The request's address on this site. A second slash at its start would lead to another."""
    path = "/" + request.scope["raw_path"].decode(errors="replace").lstrip("/\\")
    query = urlencode([(name, value) for name, value in request.query_params.multi_items() if name != without])
    return f"{path}?{query}" if query else path


def _is_static(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/static/") or scope["path"] == "/favicon.ico")


def _same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode(errors="replace"))
