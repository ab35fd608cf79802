"""The marker, which records the state of a workspace's local copy. It is on disk, as handlers may share a machine."""

import os
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.snapshots.format import ObjectId

NOTHING = "nothing"

_SPARE_BYTES = 4096  # The file is padded, so that a full disk still has room to record that a save failed.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_BOOT = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""


class Unsaved(BaseModel):
    """Work whose save failed, with what a session that has no snapshot yet needs to go on from it."""

    on_top_of: str
    """The stored commit, or NOTHING."""
    source: WorkspaceSource
    start_commit: str | None
    start_tree: ObjectId


class Marker(BaseModel, validate_by_name=True, serialize_by_alias=True):
    blob_prefix: str = Field(validation_alias="life", serialization_alias="life")
    """The session's blob prefix: a session that is deleted and started again has another."""
    turn: str
    """A token for the last `Workspaces.open`. Only the turn that holds it may save the workspace or mark it."""
    equals: str | None = None
    """The commit that the directory is known to equal, or NOTHING for a workspace that is still empty."""
    unsaved: Unsaved | None = None
    """Set while the directory is the only copy of some work. The next turn keeps such work, but not a crash's."""
    setup: str | None = None
    """The set-up command that succeeded here."""
    sandboxed: bool = False
    """Whether the directory is fit for a sandbox: no file in it has another name outside."""
    boot: str = _BOOT
    """The boot that wrote the marker, since a machine that lost power may have kept it and lost the files."""

    def proves_equal_to(self, commit: str) -> bool:
        return self.equals == commit and self.boot == _BOOT

    def write(self, file: Path) -> None:
        # The file is written in place, because a rename over it makes ext4 flush. A torn marker is unreadable, which is
        # safe.
        data = self.model_dump_json().encode()
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, data.ljust(os.fstat(descriptor).st_size or len(data) + _SPARE_BYTES))
        finally:
            os.close(descriptor)


def read_marker(file: Path) -> Marker | None:
    try:
        return Marker.model_validate_json(file.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValidationError):
        return None
