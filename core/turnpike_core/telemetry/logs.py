"""Logs as JSON lines or as text. They carry session and turn ids, and never a prompt, a result or a credential."""

import json
import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

from pydantic import ValidationError

from turnpike_core.config.settings import Settings
from turnpike_core.contract.base import problems
from turnpike_core.values.text import printable, quoted

_about: ContextVar[dict[str, str] | None] = ContextVar("about", default=None)
_process: dict[str, str] = {}


def name_process(role: str, name: str) -> None:
    """Add the process's role and name to every line, also to those from libraries' own threads."""
    _process[role] = name


def about(**ids: str) -> None:
    """Add ids to every later line of the current task, and of the tasks that it starts."""
    _about.set((_about.get() or {}) | {name: value[:200] for name, value in ids.items()})


def configure(settings: Settings) -> None:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if as_text else _Json())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Libraries stay quiet at every level: their debug output quotes payloads.
    for package in ("turnpike_core", "turnpike_relay", "turnpike_functions", "turnpike_cli", "turnpike_web"):
        logging.getLogger(package).setLevel(settings.log_level.upper())


def _ids() -> dict[str, str]:
    return _process | (_about.get() or {})


def _traceback(error: BaseException) -> str:
    """Format a traceback. Validation errors are reworded, because pydantic's messages quote the input."""
    text = "".join(traceback.format_exception(error)).rstrip()
    pending, seen = [error], set()
    while pending:
        seen.add(id(link := pending.pop()))
        if isinstance(link, ValidationError):
            text = text.replace(str(link), f"{link.title}: {'; '.join(problems(link))}")
        causes = (link.__cause__, link.__context__, *getattr(link, "exceptions", ()))
        pending += (cause for cause in causes if isinstance(cause, BaseException) and id(cause) not in seen)
    return text


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_ids(),
        }
        if record.exc_info and (error := record.exc_info[1]):
            line["exception"] = _traceback(error)
        return json.dumps(line)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={quoted(value)}" for name, value in _ids().items())
        trace = f"\n{_traceback(error)}" if record.exc_info and (error := record.exc_info[1]) else ""
        when = datetime.fromtimestamp(record.created).strftime("%H:%M:%S")
        return printable(f"{when} {record.levelname.lower():7} {record.getMessage()}{ids}{trace}")
