"""A conversation's folder, `opencode/turnpike/<id>` in the home. All of this blocks.

    conversation.jsonl   its rows; see log.py
    outputs/             the large outputs of its finished tool calls
    opencode/            OpenCode's data directory while a turn runs, so that no log or output is shared

Only the first two travel. The data directory has links to the handler's logins, which OpenCode may refresh.
"""

import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.runtime.trees import remove
from turnpike_core.values.units import MiB

MAX_OUTPUT_BYTES = 16 * MiB  # One command that prints without end must not take a session past max_transcript_bytes.
LOGINS = ("auth.json", "mcp-auth.json")

_NATIVE_ID = re.compile(r"ses_[A-Za-z0-9]{1,100}")


def new_id() -> str:
    return f"ses_{uuid.uuid4().hex[:26]}"


@dataclass(frozen=True)
class Folder:
    home: Path
    path: Path

    @classmethod
    def of(cls, home: Path, native_id: str) -> Self | None:
        """None for an id that is not OpenCode's, and so might not be a safe name."""
        return cls(home, home / "opencode" / "turnpike" / native_id) if _NATIVE_ID.fullmatch(native_id) else None

    @property
    def log(self) -> Path:
        return self.path / "conversation.jsonl"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs"

    @property
    def live_outputs(self) -> Path:
        """The one place outside its directory where OpenCode lets the model read an output."""
        return self._data / "tool-output"

    def transcript_files(self) -> list[str]:
        files = [self.log, *self._kept_outputs()] if os.path.isfile(self.log) else []  # noqa: PTH113
        return [file.relative_to(self.home).as_posix() for file in files]

    def open(self) -> None:
        """Make the data directory."""
        remove(self._data)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.live_outputs.mkdir(parents=True)
        for name in LOGINS:
            (self._data / name).symlink_to(self.home / "opencode" / name)
        for output in self._kept_outputs():
            (self.live_outputs / output.name).hardlink_to(output)

    def keep_output(self, output: Path) -> bool:
        """Add a file to the transcript. Returns False if it is too large."""
        with suppress(FileNotFoundError, FileExistsError):
            if not os.path.isfile(output):  # noqa: PTH113 (a `Path` raises for a folder that cannot be entered)
                return True
            if output.stat().st_size > MAX_OUTPUT_BYTES:
                return False
            self.outputs.mkdir(exist_ok=True)
            (self.outputs / output.name).hardlink_to(output)
        return True

    def close(self) -> None:
        """A folder without a log is of a conversation that never began, so nothing would ever come to delete it."""
        remove(self._data if self.log.exists() else self.path)

    def _kept_outputs(self) -> list[Path]:
        return sorted(filter(os.path.isfile, self.outputs.glob("tool_*")))

    @property
    def _data(self) -> Path:
        return self.path / "opencode"
