"""A sandboxed session's home, in which its programs may have left anything. Nothing in it is an only copy."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.files import FULL_DISK
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import delete_names
from turnpike_functions.transcripts.staging import Obstructed

T = TypeVar("T")


async def reset_and_restore(driver: Driver, restoring: Callable[[], Awaitable[T]]) -> T:
    """Reset the home and restore the transcript. If junk is in the way, begin again with the agent's folder empty."""
    with suppress(OSError, RecursionError, Obstructed):
        await in_thread(driver.reset_home)
        return await restoring()
    try:
        await in_thread(_empty, driver)
        await in_thread(driver.reset_home)
        return await restoring()
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        raise AgentStartFailed(
            f"the session's home could not be made ready ({error}); its next turn gets a new one"
        ) from error


def mark_spoilt(home: Path) -> None:
    """Have the session's next turn replace the home. This turn may yet have to read it. This blocks."""
    if home.exists():
        _mark(home).touch()


def delete_if_spoilt(home: Path) -> None:
    """This blocks."""
    if _mark(home).exists():
        delete(home)


def delete(home: Path) -> None:
    """This blocks."""
    remove(home)
    remove(_mark(home))


def _mark(home: Path) -> Path:
    return home.with_name(f"{home.name}.spoilt")  # It lies where no sandbox sees it.


def _empty(driver: Driver) -> None:
    """Delete the agent's folder, or whatever stands in for a directory on the way to it."""
    homes = Path(driver.environment["HOME"]).parent
    delete_names(homes, [driver.home.relative_to(homes).as_posix()])
