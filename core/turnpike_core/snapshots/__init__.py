"""Snapshots of a workspace: their format, and how they are stored, restored and compared."""

from turnpike_core.snapshots.format import Snapshot
from turnpike_core.snapshots.reading import Diff, FileChange, diff, export

__all__ = ["Diff", "FileChange", "Snapshot", "diff", "export"]
