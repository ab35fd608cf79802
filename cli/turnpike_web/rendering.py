"""Filling the templates. Every value is escaped as text, and none is ever marked as markup."""

import json
import re
import time
from datetime import UTC, date, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from turnpike_core.agents import AGENTS
from turnpike_core.errors import TurnpikeError
from turnpike_core.queries.describing import questions, tool_name, what_waits
from turnpike_core.store.keys import agent_of
from turnpike_core.values.amounts import counted, dollars, duration
from turnpike_core.values.text import printable
from turnpike_web.site import session_address

# A browser hides these, cannot be sent them, or lets them reorder the text that follows.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(request: Request, template: str, status: HTTPStatus = HTTPStatus.OK, **values: Any) -> Response:
    waiting = getattr(request.state, "waiting", None)
    return HTMLResponse(_templates.get_template(template).render(values, waiting=waiting), status)


def done(location: str | None = None) -> Response:
    """The answer to a form. The browser goes to the location, or else brings its page up to date."""
    return JSONResponse({"location": location})


def failure(request: Request, error: TurnpikeError, status: HTTPStatus) -> Response:
    message = _visible(str(error)).rstrip(".")
    message = f"{message[:1].upper()}{message[1:]}."
    if request.method == "POST":
        return JSONResponse({"code": error.code, "message": message}, status)
    return render(request, "failure.html", status, message=message, may_pass=status >= HTTPStatus.INTERNAL_SERVER_ERROR)


def address(base: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{base}?{urlencode(given, errors='replace')}" if given else base


def as_attachment(name: str) -> dict[str, str]:
    """The header that has a browser save a response, and never show it."""
    return {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, safe='', errors='replace')}"}


def _visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def _shown(value: object) -> object:
    """What a macro returns is markup of ours, and not a plain `str`."""
    return _visible(value) if type(value) is str else "" if value is None else value


def _exactly(value: object) -> str:
    """An argument for a person to approve, with no character left that cannot be seen."""
    return printable(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, indent=2))


def _size(size: float) -> str:
    for unit in ("B", "KB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("turnpike_web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"address": address, "session_address": session_address, "questions": questions, "zip": zip}
_templates.filters |= {
    "age": lambda at_ms: duration(time.time() * 1000 - at_ms),
    "time_left": lambda at_ms: duration(at_ms - time.time() * 1000),
    "moment": lambda at_ms: datetime.fromtimestamp(at_ms / 1000, UTC),
    "agent": agent_of,
    "agent_title": lambda name: AGENTS[name].contract.title if name in AGENTS else name,
    "brief": lambda text, most=200: text if len(text) <= most else f"{text[:most]}…",
    "counted": counted,
    "dollars": dollars,
    "duration": duration,
    "exactly": _exactly,
    "json": json.dumps,
    "short_date": lambda day: f"{date.fromisoformat(day):%-d %b}",
    "size": _size,
    "tool_name": tool_name,
    "what_waits": what_waits,
}
