"""What a snapshot is.

A snapshot is a git commit with no parent, built in a `SnapshotRepo`, whose tree holds:

    files/     the workspace's files
    start/     those files as they were cloned, for diffs
    git/       the files of every `.git` in the workspace, each named by its quoted path
    refused/   files that git allows in no tree, such as `.Git/x`, named likewise; only if there are any
    manifest   what a git tree cannot record: empty directories and unusual modes

The workspace's repositories travel as plain files and are never interpreted. So whatever git keeps there arrives:
stashes, reflogs, a rebase in progress, shallow history, submodules.
"""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import WorkspaceLost

ObjectId = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
TREE, FILE, EXECUTABLE, SYMLINK = "40000", "100644", "100755", "120000"

_DOT_GIT = re.compile(r"(^|/)\.git(/|$)", re.IGNORECASE | re.ASCII)
_MODULES = re.compile(r"(^|/)\.gitmodules(/|$)", re.IGNORECASE | re.ASCII)
_IGNORED_BY_MACOS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def lost(cause: str, kind: type[WorkspaceLost] = WorkspaceLost) -> WorkspaceLost:
    return kind(
        f"the session's workspace is lost: {cause}. A handler with a whole copy mends it in its next turn of the "
        "session; else bring the store back from a backup, or delete the session to start afresh"
    )


def git_refuses(path: str, *, symlink: bool = False) -> bool:
    """Whether git refuses to index this path, because some file system would read it as `.git` or `.gitmodules`."""
    path = _IGNORED_BY_MACOS.sub("", path)
    return bool(_DOT_GIT.search(path) or (symlink and _MODULES.search(path)))


def is_inside(path: str) -> bool:
    return {"", ".", ".."}.isdisjoint(path.split("/"))


def checked_path(path: object) -> str:
    """Return a stored path, or raise `ValueError` if it does not name something inside the workspace."""
    if not isinstance(path, str) or b"\0" in os.fsencode(path) or not is_inside(path):
        raise ValueError(f"{path!r:.200} is no path inside a workspace")
    return path


class Pack(BaseModel):
    """A blob that holds what `commit` needs beyond the commit of the pack before it."""

    model_config = ConfigDict(frozen=True)

    blob: str = Field(pattern=r"^[!-~]{1,512}$")
    commit: ObjectId
    size: int
    shared: bool = Field(False, exclude_if=lambda shared: not shared)
    """Whether it is part of a shared base. Format 1 has none, and forbids the field."""
    index: ObjectId | None = Field(None, exclude_if=lambda index: not index)
    """The checksum of its `stored_index`, if it has one. That covers the pack's own checksum."""


Packs = tuple[Pack, ...]


def damage_report(blob: str) -> str:
    """The name of the empty blob that marks this pack, and so each chain that has it, as unreadable."""
    return f"{blob}.damaged"


def stored_index(blob: str) -> str:
    """The name of git's index of a shared base's first pack, which saves a reader from hashing its objects again."""
    return f"{blob}.idx"


class Snapshot(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    packs: Packs = Field(min_length=1)
    source: WorkspaceSource = WorkspaceSource()
    start_commit: str | None = None
    start_tree: ObjectId = EMPTY_TREE

    @classmethod
    def decode(cls, stored: str) -> Self:
        try:
            return cls.model_validate_json(stored)
        except ValidationError:
            raise WorkspaceLost(
                "the session's workspace is lost: its snapshot's record in Redis is damaged; bring Redis back from a "
                "backup, or delete the session to start afresh"
            ) from None

    @property
    def commit(self) -> str:
        return self.packs[-1].commit


@dataclass(frozen=True)
class SnapshotManifest:
    """What a git tree cannot record. Add no field, because older handlers fail on one that they do not know.

    This is not a pydantic model, because a path need not be valid Unicode.
    """

    empty_directories: list[str] = field(default_factory=list)
    modes: dict[str, int] = field(default_factory=dict)  # only unusual ones, such as a key's 0600

    def encode(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `ValueError` for anything that `encode` did not write."""
        try:
            fields = json.loads(data)
            modes = {checked_path(path): mode & 0o777 for path, mode in fields["modes"].items()}
            return cls([checked_path(path) for path in fields["empty_directories"]], modes)
        except (TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError("its manifest has the wrong shape") from error
