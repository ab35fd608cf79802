"""Links on `nosymfollow` mounts: telling such a mount, and following its links by hand."""

import errno
import os
from pathlib import Path

_MAX_LINKS = 40  # Linux follows no more.
_MAX_CHARACTERS = 4096
_ST_NOSYMFOLLOW = 0x2000


def follows_no_links(directory: Path) -> bool:
    """True of the mounts that sandboxes write under."""
    return bool(os.statvfs(directory).f_flag & _ST_NOSYMFOLLOW)


def real_path(path: Path, confined_to: Path | None) -> Path:
    """As `os.path.realpath`, but reads no link outside `confined_to`, so that it tells a sandbox nothing of the rest.

    A path that ends outside is given as it is spelt. If confined, this raises `OSError` for a loop or too long a path.
    """
    if confined_to is None:
        return Path(os.path.realpath(path))
    root, real, pending, followed = os.path.realpath(confined_to), "/", list[str](), 0

    def push(more: Path) -> None:
        more = root / more.relative_to(confined_to) if more.is_relative_to(confined_to) else more
        pending.extend(reversed(more.parts))

    push(path)
    while pending:
        step = os.path.normpath(os.path.join(real, pending.pop())).replace("//", "/")  # noqa: PTH118
        if len(step) > _MAX_CHARACTERS:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        try:
            target = Path(step).readlink() if step.startswith(f"{root}/") else None
        except OSError:
            target = None
        if target is None:
            real = step
        elif (followed := followed + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        else:
            push(target)
    return Path(real)
