"""Error boundaries: a fault in one turn, message, record or errand costs that item and one log line."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from turnpike_core.errors import TurnpikeError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 300
_REMEMBERED = 1024
_reported: dict[tuple[str, type], float] = {}  # The oldest entry is first.


@contextmanager
def boundary(work: str) -> Iterator[None]:
    """Log whatever the block raises, and go on. `work` says what the block does, as in "reading session X"."""
    try:
        yield
    except Exception as error:
        report(work, error)


def report(work: str, error: BaseException) -> None:
    """Log a fault that no caller will see. A bad item that a loop meets again and again is logged once in a while."""
    key, now = (work, type(error)), time.monotonic()
    if now < _reported.get(key, 0):
        return
    _reported.pop(key, None)
    _reported[key] = now + _QUIET_SECONDS
    if len(_reported) > _REMEMBERED:
        del _reported[next(iter(_reported))]
    if isinstance(error, TurnpikeError):  # Its message names the cause, so a traceback would add nothing.
        log.warning("%s failed: %s", work, error)
    else:
        log.error("%s failed", work, exc_info=error)
