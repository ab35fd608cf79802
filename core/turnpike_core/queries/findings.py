"""What a check has found."""

import re
from typing import Literal

from pydantic import BaseModel

ANSWER_SECONDS = 10
NEARLY_FULL = 0.9


class Finding(BaseModel, frozen=True):
    check: str
    status: Literal["ok", "warning", "fault"]
    message: str
    remedy: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, status="ok", message=message)


def warning(check: str, message: str, remedy: str = "") -> Finding:
    """Turns run, but something is missing or at risk."""
    return Finding(check=check, status="warning", **_message_and_remedy(message, remedy))


def fault(check: str, message: str, remedy: str = "") -> Finding:
    """Turns do not run, or a promise does not hold."""
    return Finding(check=check, status="fault", **_message_and_remedy(message, remedy))


def version_of(text: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", str(text))))


def _message_and_remedy(message: str, remedy: str) -> dict[str, str]:
    """Without a given remedy, the message is split at its first semicolon, where Turnpike's errors put theirs."""
    if not remedy:
        message, _, remedy = message.partition("; ")
    return {"message": message} | ({"remedy": remedy} if remedy else {})
