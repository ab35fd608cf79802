"""Where files lie while they are downloaded: in the agent's home, so that a rename puts them in place."""

import errno
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from turnpike_core.errors import TranscriptLost
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_functions.transcripts.files import REMEDY

_NO_SUCH_NAME = (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EEXIST)


class Obstructed(TranscriptLost):
    """Another kind of file is where one of the transcript's belongs."""


@asynccontextmanager
async def staging(home: Path, incarnation: str) -> AsyncIterator[Path]:
    """An empty folder, which is deleted on exit. It is named after the session's life, for `remove_abandoned`."""
    stack = ExitStack()

    def make() -> Path:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.callback(remove, folder := Path(tempfile.mkdtemp(prefix=_prefix(incarnation), dir=home)))
        return folder

    try:
        folder = await in_thread(make)
        try:
            yield folder
        except OSError as error:
            if error.errno not in _NO_SUCH_NAME:
                raise
            raise Obstructed(
                f"the stored transcript names a file that cannot be made ({error.strerror}); {REMEDY}"
            ) from None
    finally:
        await in_thread(stack.close)


def install(staged: Path, path: Path) -> None:
    """Put a file in its place. This blocks."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        staged.replace(path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        path.unlink(missing_ok=True)  # This folder of the home is a mount of its own.
        shutil.copy(staged, path)


def remove_abandoned(home: Path, incarnation: str) -> None:
    """Delete what a handler was downloading for the session when it was killed. This blocks."""
    for folder in home.glob(f"{_prefix(incarnation)}*"):
        remove(folder)


def _prefix(incarnation: str) -> str:
    return f".turnpike-download.{incarnation}."
