"""Writing a request's `files` into a workspace, all or none. Everything here blocks.

No program of the session's runs meanwhile, so a path that has been checked stays as it was. If one in a sandbox did,
the handler could still go through no link that it made.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from turnpike_core.contract.files import NOT_WITH_GATE, SentFile, is_configuration
from turnpike_core.errors import FilesRefused
from turnpike_core.runtime.files import FULL_DISK
from turnpike_core.runtime.links import real_path
from turnpike_core.runtime.trees import remove
from turnpike_core.values.text import quoted

_REASONS = {
    errno.EISDIR: "the workspace has a directory there",
    errno.ENOTDIR: "the workspace has a file in place of one of its directories",
    errno.ELOOP: "its links form a loop",
}


class Incoming:
    def __init__(self, root: Path, subdir: str, staging: Path, *, is_sandboxed: bool = False) -> None:
        """`staging` is a private directory on the workspace's file system. It is made when it is needed."""
        self._root, self._subdir, self._staging = root.resolve(), subdir, staging
        self._confined_to = root if is_sandboxed else None
        self._undo = ExitStack()

    def places(self, files: Sequence[SentFile]) -> list[str]:
        """Where in the workspace the files lie once links are followed. One that would lie outside is left out."""
        real = _real_paths(map(self._named, files), self._confined_to)
        return [str(path.relative_to(self._root)) for path in real if self._root in path.parents]

    def write(self, files: Sequence[SentFile], *, is_gated: bool) -> None:
        """Raises `FilesRefused`, or `OSError` for a full disk. Call `undo` after any failure."""
        targets = [self._target(index, file) for index, file in enumerate(files)]
        self._check(files, targets, is_gated)
        remove(self._staging)
        self._staging.mkdir(parents=True)
        for index, file in enumerate(files):
            (self._staging / f"{index}.new").write_bytes(file.content())
        written: dict[int, SentFile] = {}
        for index, (file, target) in enumerate(zip(files, targets, strict=True)):
            with _refusing(index, file):
                # Two paths may be one file through a link, or on a file system that ignores case.
                if (old := _status(target)) and old.st_ino in written:
                    raise _refusal(index, file, f"it is the same file as {quoted(written[old.st_ino].path)}")
                self._put(self._staging / f"{index}.new", target, old)
                written[target.lstat().st_ino] = file

    def undo(self) -> None:
        self._undo.close()

    def close(self) -> None:
        """Delete the files that were replaced."""
        remove(self._staging)

    def _named(self, file: SentFile) -> Path:
        return self._root / self._subdir / file.os_path

    def _target(self, index: int, file: SentFile) -> Path:
        with _refusing(index, file):
            return real_path(self._named(file), self._confined_to)

    def _check(self, files: Sequence[SentFile], targets: Sequence[Path], is_gated: bool) -> None:
        linked = _linked_configuration(self._root, self._confined_to) if is_gated else set()
        for index, (file, target) in enumerate(zip(files, targets, strict=True)):
            if target != self._root and self._root not in target.parents:
                raise _refusal(index, file, "a link leads it out of the workspace")
            named = self._named(file)
            with _refusing(index, file):
                _status(target if self._confined_to else named, follow=True)  # `realpath` passes over a loop.
            if is_gated and any(_is_configuration(self._root, path, linked) for path in (named, target)):
                raise _refusal(index, file, NOT_WITH_GATE)

    def _put(self, new: Path, target: Path, old: os.stat_result | None) -> None:
        """A file is replaced and not written to, since it may have a hard link outside the workspace."""
        if old is None:
            for missing in reversed([directory for directory in target.parents if not _status(directory)]):
                missing.mkdir()
                self._undo.callback(remove, missing)
        elif stat.S_ISDIR(old.st_mode):
            raise IsADirectoryError(errno.EISDIR, "")
        else:
            new.chmod(old.st_mode & 0o777)
            self._undo.callback(target.rename(new.with_suffix(".old")).rename, target)
        self._undo.callback(remove, new.rename(target))


def _status(path: Path, *, follow: bool = False) -> os.stat_result | None:
    try:
        return path.stat(follow_symlinks=follow)
    except FileNotFoundError:
        return None


def _refusal(index: int, file: SentFile, why: str) -> FilesRefused:
    return FilesRefused(f"files.{index}.path: {quoted(file.path)}: {why}. No file was written")


@contextmanager
def _refusing(index: int, file: SentFile) -> Iterator[None]:
    """A full disk keeps its own error, since that is the handler's fault and not the request's."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        raise _refusal(index, file, _REASONS.get(error.errno or 0) or str(error.strerror)) from None


def _is_configuration(root: Path, path: Path, linked: set[Path]) -> bool:
    """Whether a path is configuration by its name, by a link to it or above it, or as a repository's file."""
    places = [place for place in (path, *path.parents) if place.is_relative_to(root)]
    by_name = is_configuration(str(path.relative_to(root)))
    return by_name or not linked.isdisjoint(places) or any(map(_may_be_git_dir, places[1:]))


def _may_be_git_dir(directory: Path) -> bool:
    return os.path.lexists(head := directory / "HEAD") and not os.path.isdir(head)  # noqa: PTH112 (`Path` may raise)


def _linked_configuration(root: Path, confined_to: Path | None) -> set[Path]:
    """All that configuration leads to, as when `.claude` is a link to `config`, and `config/hooks` one to `bin`."""
    links, linked = set(_links(root)), set[Path]()
    while found := {link for link in links if _is_configuration(root, link, linked)}:
        links -= found
        linked |= set(_real_paths(found, confined_to))
    return linked


def _real_paths(paths: Iterable[Path], confined_to: Path | None) -> Iterator[Path]:
    for path in paths:
        with suppress(OSError):  # It leads nowhere.
            yield real_path(path, confined_to)


def _links(root: Path) -> Iterator[Path]:
    pending = [str(root)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:  # No CLI can read such a directory either.
            for entry in entries:
                if entry.is_symlink():
                    yield Path(entry.path)
                elif entry.is_dir():
                    pending.append(entry.path)
