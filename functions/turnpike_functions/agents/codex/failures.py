"""Naming the cause of a failed turn, from what Codex printed and how it exited."""

import re
import signal

from turnpike_core.errors import AgentCrashed, AgentStartFailed, AuthFailed, RateLimited, TranscriptLost, TurnFailed

_CHATTER = ("Reading prompt from stdin", "WARNING: proceeding, even though we could not create PATH aliases")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_STATUS = re.compile(r"\bstatus:? (\d{3})\b")
_RATE_LIMIT = re.compile(r"hit your usage limit|rate limit (reached|exceeded)", re.IGNORECASE)
_LOGGED_OUT = re.compile(r"access token could not be refreshed|Missing environment variable")
_NO_ROLLOUT = re.compile(r"no rollout found|failed to (read|load) (thread|rollout)|rollout at .* is empty")
_SANDBOX = re.compile(
    r"bwrap: |sandbox-exec: |landlock|(sandbox|bubblewrap).*(fail|cannot|could not|unavailable|needs access)"
    r"|(fail|cannot|could not).*sandbox",
    re.IGNORECASE,
)
_CAUSE_CHARACTERS = 2000


def api_error_code(message: str) -> str | None:
    status = match[1] if (match := _STATUS.search(message)) else None
    if status == "429" or _RATE_LIMIT.search(message):
        return RateLimited.code
    return AuthFailed.code if status == "401" or _LOGGED_OUT.search(message) else None


def sandbox_complaint(stderr: bytes) -> str:
    """The last thing that stderr says about a sandbox that does not work, or nothing."""
    lines = (line[:_CAUSE_CHARACTERS] for line in reversed(_lines(stderr)))
    return next((line for line in lines if _SANDBOX.search(line)), "")


def exit_error(status: int | None, stderr: bytes, notice: str, *, began: bool) -> TurnFailed:
    """Why a CLI that reported no end of its turn has exited."""
    cause = "\n".join([*_lines(stderr), notice]).strip()
    if len(cause) > _CAUSE_CHARACTERS:  # an error may quote a long value between its subject and its reason
        cause = f"{cause[: _CAUSE_CHARACTERS // 2]} ... {cause[-_CAUSE_CHARACTERS // 2 :]}"
    suffix = f": {cause}" if cause else ""
    if status is not None and status < 0:
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        hint = " (perhaps for lack of memory)" if name == "SIGKILL" else ""
        return AgentCrashed(f"codex was killed by {name}{hint}{suffix}")
    if began:
        return AgentCrashed(f"codex exited with status {status} before the end of its turn{suffix}")
    if _NO_ROLLOUT.search(cause):
        return lost_thread(cause)
    return AgentStartFailed(f"codex exited with status {status} before it began the turn{suffix}")


def lost_thread(cause: str) -> TranscriptLost:
    return TranscriptLost(
        f"codex cannot resume the conversation ({cause}); send new_conversation: true to start afresh"
    )


def _lines(stderr: bytes) -> list[str]:
    lines = _COLOUR.sub("", stderr.decode(errors="replace")).splitlines()
    return [line for line in lines if line.strip() and not line.startswith(_CHATTER)]
