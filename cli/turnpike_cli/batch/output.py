"""A batch's directory. Every file appears whole or not at all, and what people read is made from what `.state` keeps.

`.state` has each attempt's record and patch. Turnpike has them too, but only until the session expires or is deleted.
"""

import fcntl
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_cli.batch.attempts import Attempt, Standing
from turnpike_cli.running_dev import AlreadyRunning
from turnpike_core.errors import ConfigError, TurnpikeError
from turnpike_core.values.text import printable

TABLE = "results.csv"
_STATE, _SUCCEEDED, _OTHERS = ".state", "patches", "failed"
_OURS = (f"{_SUCCEEDED}/*.patch", f"{_OTHERS}/*.patch", f"{_OTHERS}/*.check.txt", f"{_STATE}/draft-*")


class CannotWrite(TurnpikeError):
    code = "cannot_write"


@dataclass
class Output:
    directory: Path
    read_only: bool = False
    _shown: dict[str, str] = field(default_factory=dict)
    """For each file that this run has written for people, the attempt that it is from."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second copy out. Copies with directories of their own are safe, since they join the same turns."""
        if self.read_only:
            yield
            return
        state = self.directory / _STATE
        try:
            taken = [name for name in (TABLE, _SUCCEEDED, _OTHERS) if (self.directory / name).exists()]
            if taken and not state.is_dir():
                raise ConfigError(
                    f"{self.directory / taken[0]} is no batch's, and would be replaced; choose another --out"
                )
            state.mkdir(parents=True, exist_ok=True)
            lock = (state / "lock").open("a")
        except OSError as error:
            raise ConfigError(f"cannot write to {self.directory}: {error.strerror}; choose another --out") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise AlreadyRunning(
                    f"another `turnpike batch` is writing to {self.directory}; let it end first"
                ) from None
            yield

    def attempts(self) -> Iterator[Attempt]:
        """A record that cannot be read is left out, and a lost patch is noted, so that both are asked for again."""
        for path in (self.directory / _STATE).glob("*.json"):
            with suppress(OSError, ValueError):
                attempt = Attempt.model_validate(json.loads(path.read_bytes()))
                self.verify(attempt)
                yield attempt

    def verify(self, attempt: Attempt) -> None:
        if attempt.has_patch and not self._kept_patch(attempt).exists():
            attempt.files_changed, attempt.truncated = None, False

    def keep(self, attempt: Attempt, patch: str | None = None) -> None:
        if patch is not None:
            self._write(self._kept_patch(attempt), patch.encode())
        self._write(self.directory / _STATE / f"{attempt.id}.json", json.dumps(attempt.model_dump()).encode())

    def patch_name(self, standing: Standing) -> str | None:
        """`patches` has only what is whole and has succeeded, so all of it can be applied."""
        if not (standing.last and standing.last.has_patch):
            return None
        return f"{_SUCCEEDED if standing.outcome == 'succeeded' else _OTHERS}/{standing.job.name}.patch"

    def publish(self, standings: list[Standing], table: bytes) -> None:
        """Make the directory show these rows, and no others."""
        if self.read_only:
            return
        wanted: dict[str, Attempt] = {}
        for standing in standings:
            if (last := standing.last) and (name := self.patch_name(standing)):
                wanted[name] = last
            if last and last.verdict == "failed" and last.check_output:
                wanted[f"{_OTHERS}/{standing.job.name}.check.txt"] = last
        with self._writing():
            for pattern in _OURS:
                # `Path.glob` would raise for a folder that is deleted meanwhile.
                for name in set(glob.glob(pattern, root_dir=self.directory)) - wanted.keys():  # noqa: PTH207
                    (self.directory / name).unlink(missing_ok=True)
            for name, attempt in wanted.items():
                if self._shown.get(name) != attempt.id or not (self.directory / name).exists():
                    with suppress(FileNotFoundError):  # `verify` finds a patch that was deleted meanwhile.
                        self._write(self.directory / name, self._contents(name, attempt))
                        self._shown[name] = attempt.id
        self._write(self.directory / TABLE, table)

    def _contents(self, name: str, attempt: Attempt) -> bytes:
        if name.endswith(".patch"):
            return self._kept_patch(attempt).read_bytes()
        return printable(attempt.check_output).encode()

    def _kept_patch(self, attempt: Attempt) -> Path:
        return self.directory / _STATE / f"{attempt.id}.patch"

    def _write(self, path: Path, data: bytes) -> None:
        if self.read_only:
            return
        draft = self.directory / _STATE / f"draft-{os.getpid()}"
        with self._writing():
            for folder in (draft.parent, path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            # If somebody deletes the directory just now, this file has gone with the rest.
            with suppress(FileNotFoundError), draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotWrite(f"cannot write to {self.directory}: {error.strerror}") from None
