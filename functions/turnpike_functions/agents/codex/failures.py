"""Naming the cause of a failed turn, from what Codex printed and how it exited."""

import re
from typing import NamedTuple

from turnpike_core.errors import (
    AgentCrashed,
    AgentStartFailed,
    AuthFailed,
    ContextTooLong,
    ModelNotFound,
    ModelUnavailable,
    QuotaExceeded,
    RateLimited,
    RequestRefused,
    TranscriptLost,
    TurnFailed,
)
from turnpike_functions.hosts.base import how_it_ended


class _Signs(NamedTuple):
    """Any one of these signs shows that the model's API failed in this way."""

    error: type[TurnFailed]
    status: str
    kind: str
    """Codex's own name for the error."""
    words: str


# The first entry that fits is taken. A plan's usage limit lifts by itself, so it counts as a rate limit.
_API_ERRORS = (
    _Signs(RateLimited, "429", "rate_limit_exceeded", r"hit your usage limit|rate limit (reached|exceeded)"),
    _Signs(AuthFailed, "401", "unauthorized", r"access token could not be refreshed|Missing environment variable"),
    _Signs(QuotaExceeded, "402", "usage_limit_exceeded", r"quota exceeded|insufficient_quota|out of credits"),
    _Signs(
        ModelNotFound,
        "404",
        "model_not_found",
        r"model_not_found|model \S+ (does not exist|not found)|' model is not supported|have access to model",
    ),
    _Signs(
        ContextTooLong,
        "",
        "context_window_exceeded",
        r"context_length_exceeded|context window|maximum context length",
    ),
    _Signs(AuthFailed, "403", "", ""),
    _Signs(ModelUnavailable, r"408|5\d\d", "internal_server_error|server_overloaded", r"high demand|at capacity"),
    # Codex gives the body of a 400 as it is, with no status.
    _Signs(RequestRefused, r"4\d\d", r"bad_request|invalid_\w+|\w+_policy\w*", r"^\s*[{<]|invalid.image|bad request"),
    _Signs(
        ModelUnavailable,
        "",
        r"http_connection_failed|response_\w+",
        r"^(connection failed|stream disconnected|request timed out|error while reading the server response)",
    ),
)

_CHATTER = ("Reading prompt from stdin", "WARNING: proceeding, even though we could not create PATH aliases")
_LOG_CHATTER = re.compile(r"\S+ +((TRACE|DEBUG|INFO|WARN) .*codex_mcp::|ERROR .*will use the bundled bubblewrap)")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_STATUS = re.compile(r"\bstatus:? (\d{3})\b")
_NO_ROLLOUT = re.compile(
    r"no rollout found|thread not loaded|failed to (read|load) (thread|rollout)|rollout at .* is empty"
)
# Only the sandbox's own phrases count, since the log also quotes paths and the lines of files.
_SANDBOX = re.compile(
    r"bwrap: |sandbox-exec: |sandbox helper|Landlock(Restrict|Ruleset| was not)"
    r"|bubblewrap is unavailable|Linux sandbox uses bubblewrap|failed to [\w ]+ bubblewrap"
)
_CAUSE_CHARACTERS = 2000


def api_error_code(message: str, kind: str = "") -> str | None:
    message = message[: 10 * _CAUSE_CHARACTERS]
    status = match[1] if (match := _STATUS.search(message)) else ""
    for signs in _API_ERRORS:
        if (
            (status and re.fullmatch(signs.status, status))
            or (kind and re.fullmatch(signs.kind, kind))
            or (signs.words and re.search(signs.words, message, re.IGNORECASE))
        ):
            return signs.error.code
    return None


def sandbox_complaint(stderr: bytes) -> str:
    """The last thing that stderr says about a sandbox that does not work, or nothing."""
    lines = (line[:_CAUSE_CHARACTERS] for line in reversed(_lines(stderr)))
    return next((line for line in lines if _SANDBOX.search(line)), "")


def exit_error(status: int, stderr: bytes, notice: str, *, began: bool) -> TurnFailed:
    """Why a CLI that reported no end of its turn has exited."""
    cause = _shortened("\n".join([*_lines(stderr), notice]).strip())
    suffix = f": {cause}" if cause else ""
    if status < 0:
        return AgentCrashed(f"codex {how_it_ended(status)}{suffix}")
    if began:
        return AgentCrashed(f"codex exited with status {status} before the end of its turn{suffix}")
    if _NO_ROLLOUT.search(cause):
        return lost_thread(cause)
    return AgentStartFailed(f"codex exited with status {status} before it began the turn{suffix}")


def start_error(message: str) -> TurnFailed:
    """Why the app-server refused a request that leads up to the turn."""
    if _NO_ROLLOUT.search(cause := _shortened(message.strip())):
        return lost_thread(cause)
    return AgentStartFailed(f"codex did not begin the turn: {cause}")


def lost_thread(cause: str) -> TranscriptLost:
    return TranscriptLost(
        f"codex cannot resume the conversation ({cause}); send new_conversation: true to start afresh"
    )


def without_colour(log: bytes) -> bytes:
    return _COLOUR.sub(b"", log)


def _shortened(cause: str) -> str:
    """An error may quote a long value between its subject and its reason."""
    half = _CAUSE_CHARACTERS // 2
    return f"{cause[:half]} ... {cause[-half:]}" if len(cause) > _CAUSE_CHARACTERS else cause


def _lines(stderr: bytes) -> list[str]:
    lines = without_colour(stderr).decode(errors="replace").splitlines()
    return [line for line in lines if line.strip() and not line.startswith(_CHATTER) and not _LOG_CHATTER.match(line)]
