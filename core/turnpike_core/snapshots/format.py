"""What a snapshot is.

It is a git commit with no parent, in a private repository, whose tree holds:

    files/     the workspace's files
    start/     those files as they were cloned, for diffs
    git/       the files of every `.git` in the workspace, each named by its quoted path
    manifest   what a git tree cannot say

The workspace's repositories travel as plain files and are never interpreted. So whatever git keeps there arrives:
stashes, reflogs, a rebase in progress, shallow history, submodules.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from turnpike_core.contract.workspace import WorkspaceSource

ObjectId = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
TREE, FILE, EXECUTABLE, SYMLINK = "40000", "100644", "100755", "120000"


class Pack(BaseModel):
    """A blob that holds what `commit` needs beyond the commit of the pack before it."""

    model_config = ConfigDict(frozen=True)

    blob: str
    commit: ObjectId
    size: int


class Snapshot(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    packs: tuple[Pack, ...] = Field(min_length=1)
    source: WorkspaceSource = WorkspaceSource()
    start_commit: str | None = None
    start_tree: ObjectId = EMPTY_TREE

    @property
    def commit(self) -> str:
        return self.packs[-1].commit


@dataclass(frozen=True)
class Manifest:
    """Not a pydantic model, since a path need not be valid Unicode."""

    empty_directories: list[str] = field(default_factory=list)
    modes: dict[str, int] = field(default_factory=dict)  # only unusual ones, such as a key's 0600

    def encode(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(**json.loads(data))
