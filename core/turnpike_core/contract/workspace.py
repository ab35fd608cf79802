"""Where a session's workspace starts from."""

from turnpike_core.contract.base import Section
from turnpike_core.settings import Settings


class WorkspaceSource(Section):
    repo: str | None = None
    """The git repository that the workspace is cloned from. Without one it starts empty."""
    ref: str | None = None
    """The branch, tag or commit to start from; by default the repository's HEAD."""
    setup: str | None = None
    """A shell command that rebuilds ignored files, run once on each machine that the workspace reaches."""


def check_source(source: WorkspaceSource, settings: Settings) -> None:
    """Raise `InvalidRequest` unless the operator allows this source."""
    raise NotImplementedError
