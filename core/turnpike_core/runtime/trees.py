"""Work on directory trees of any depth. Nothing here recurses, follows a symlink, or needs a path to fit PATH_MAX."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def remove(path: Path) -> None:
    """Delete whatever is there, read-only and unreadable directories too."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
    else:
        _bottom_up(path, _open_for_change, _unlink, _rmdir)


def prune(directory: Path) -> None:
    """Remove the empty directories here, this one included."""
    with suppress(OSError):
        _bottom_up(directory, _open_if_possible, lambda name, parent: None, _rmdir_if_empty)


def unlock(directory: Path) -> None:
    """Give a directory's owner back the rights to list it, enter it and change it."""
    if (mode := directory.stat().st_mode) & 0o700 != 0o700:
        directory.chmod(stat.S_IMODE(mode) | 0o700)


def break_hard_links(top: Path, draft: Path) -> None:
    """Replace each file that has a second name with a copy. `draft` is a free path on the same mount."""

    def copy_if_shared(name: str, parent: int) -> None:
        status = os.lstat(name, dir_fd=parent)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            if not os.access(name, os.R_OK, dir_fd=parent):
                os.chmod(name, stat.S_IMODE(status.st_mode) | stat.S_IRUSR, dir_fd=parent)
            remove(draft)
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(name, flags, dir_fd=parent), "rb") as source, draft.open("xb") as copy:
                shutil.copyfileobj(source, copy)
            draft.chmod(status.st_mode & 0o777)
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.replace(draft, name, dst_dir_fd=parent)

    _bottom_up(top, _open_for_change, copy_if_shared, lambda name, parent: None)


def make_directory(root: Path, path: str) -> None:
    """Make each part of the path a real directory, in place of any file or symlink."""
    here = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in path.split("/") if path else ():
            try:
                child = os.open(part, _DIRECTORY, dir_fd=here)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
                _unlink(part, here)
                os.mkdir(part, dir_fd=here)
                child = os.open(part, _DIRECTORY, dir_fd=here)
            here = _move(here, child)
    finally:
        os.close(here)


def _bottom_up(
    top: Path,
    enter: Callable[[str, int | None], int | None],
    on_file: Callable[[str, int], None],
    on_leaving: Callable[[str, int | None], None],
) -> None:
    """Visit a tree with one open directory at a time. Each callback gets a name and its parent's descriptor."""
    if (here := enter(str(top), None)) is None:
        return
    try:
        levels = [(str(top), os.fstat(here), _subdirectories(here, on_file))]
        while levels[-1][2] or len(levels) > 1:
            name, _, pending = levels[-1]
            if not pending:
                levels.pop()
                here = _move(here, os.open("..", _DIRECTORY, dir_fd=here))
                if not os.path.samestat(os.fstat(here), levels[-1][1]):
                    raise OSError(errno.ESTALE, "a directory was moved while it was being removed", str(top))
                on_leaving(name, here)
            elif (child := enter(name := pending.pop(), here)) is not None:
                here = _move(here, child)
                levels.append((name, os.fstat(here), _subdirectories(here, on_file)))
    finally:
        os.close(here)
    on_leaving(str(top), None)


def _move(old: int, new: int) -> int:
    os.close(old)
    return new


def _subdirectories(directory: int, on_file: Callable[[str, int], None]) -> list[str]:
    with os.scandir(directory) as scan:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in scan]
    for name, is_directory in entries:
        if not is_directory:
            on_file(name, directory)
    return [name for name, is_directory in entries if is_directory]


def _open_for_change(name: str, parent: int | None) -> int | None:
    with suppress(FileNotFoundError):
        if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
            os.chmod(name, 0o700, dir_fd=parent)
        return os.open(name, _DIRECTORY, dir_fd=parent)
    return None


def _open_if_possible(name: str, parent: int | None) -> int | None:
    with suppress(OSError):
        if os.access(name, os.X_OK, dir_fd=parent):  # Without this permission, `..` cannot be opened.
            return os.open(name, _DIRECTORY, dir_fd=parent)
    return None


def _unlink(name: str, parent: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)


def _rmdir(name: str, parent: int | None) -> None:
    with suppress(FileNotFoundError):
        os.rmdir(name, dir_fd=parent)


def _rmdir_if_empty(name: str, parent: int | None) -> None:
    with suppress(OSError):
        os.rmdir(name, dir_fd=parent)
