"""A request's `files`, which are in the workspace from before the agent starts, unless it is never prompted."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnpike_core.contract.files import is_configuration
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.inbox import CutShort
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspace
from turnpike_functions.workspaces.incoming import Incoming


@asynccontextmanager
async def sent_files(attempt: Attempt, turn: ResolvedTurn, workspace: Workspace, warm: WarmPool) -> AsyncIterator[None]:
    """Raises `FilesRefused`.

    A turn can be continued only from a checkpoint, and its first one has the files. So a turn that is continued
    finds them as the agent left them.
    """
    files, root = turn.spec.files, workspace.path
    incoming = await in_thread(Incoming, root, turn.subdir, workspace.staging, is_sandboxed=workspace.is_sandboxed)
    places = await in_thread(incoming.places, files)
    workspace.carry(places)
    is_withdrawn = False
    try:
        if not turn.continuing:
            await in_thread(incoming.write, files, is_gated=turn.is_gated)
        if any(map(is_configuration, (*places, *(file.path for file in files)))):
            await warm.discard(attempt.claim.session)  # A CLI reads some of its configuration only as it starts.
        yield
    except BaseException as error:
        # The store may report a stop just as the prompt is about to be sent.
        is_withdrawn = not attempt.report.prompted or isinstance(error, CutShort)
        raise
    finally:
        with boundary("tidying up after a request's files"):
            await in_thread(_tidy_up, incoming, workspace, is_withdrawn)


def _tidy_up(incoming: Incoming, workspace: Workspace, is_withdrawn: bool) -> None:
    """The next turn's restore would not take back a file that is ignored, or one that lies among unsaved work."""
    if workspace.is_ours():
        if is_withdrawn:
            incoming.undo()
        incoming.close()
