"""Importing a command's code, which is most of the time that a short command takes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Redis's client imports this if it is installed, for metrics that Turnpike never switches on. That is a quarter of the
# client's import.
_UNUSED = "opentelemetry.sdk.metrics"


@contextmanager
def lean_imports() -> Iterator[None]:
    """What imports make is never garbage, so no collection looks through it, in the block or later."""
    gc.disable()
    sys.modules.setdefault(_UNUSED, None)  # type: ignore[arg-type]  # Python takes None for "not installed".
    try:
        yield
    finally:
        if sys.modules[_UNUSED] is None:
            del sys.modules[_UNUSED]
        gc.freeze()
        gc.enable()
