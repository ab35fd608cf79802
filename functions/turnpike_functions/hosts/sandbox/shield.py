"""Keeping the handler, and its git, from following any link that a sandbox has made.

A check before each use would lose the race with an agent that swaps a directory for a link. So the handler moves into
a mount namespace of its own, in which every directory that sandboxes write under is mounted `nosymfollow`. There a link
can be read, stored and made, but the kernel refuses to go through it. Sandboxes are given a second, plain view of the
same files, in which links work as usual.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Sequence
from pathlib import Path

from turnpike_core.runtime.links import follows_no_links

_NEW_USERS_AND_MOUNTS = 0x10000000 | 0x20000
_BIND_RECURSIVELY = 0x1000 | 0x4000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000
_ATTRIBUTE = 0x200000  # `nosymfollow`, as `mount_setattr` takes it.
_CAPABILITIES_V3, _SYS_ADMIN = 0x20080522, 1 << 21

_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def enter_namespaces() -> OSError | None:
    """Move this process into its namespaces, or say why not. The kernel refuses once the process has a second thread.

    The user keeps its ids. Of the capabilities that it gains in there, it keeps the one to mount, which no child has.
    """
    user, group = os.geteuid(), os.getegid()
    try:
        _checked("unshare", _libc.unshare(_NEW_USERS_AND_MOUNTS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
        kept = struct.pack("6I", _SYS_ADMIN, _SYS_ADMIN, 0, 0, 0, 0)
        _checked("capset", _libc.capset(struct.pack("Ii", _CAPABILITIES_V3, 0), kept))
    except OSError as error:
        return error
    return None


class Shield:
    """Its methods block, and raise `OSError`."""

    def __init__(self, roots: Sequence[Path], views: Path) -> None:
        """`roots` have no link in their paths. The plain views are mounted under `views`."""
        self._views = {root: views / str(number) for number, root in enumerate(roots)}
        self._mounting = threading.Lock()  # A new view is shielded for a moment, and would be mounted again.

    def uphold(self) -> None:
        """Make whichever mounts are missing. Deleting a directory from outside takes its mount away."""
        views = {root: view for root, view in self._views.items() if root.is_dir()}  # A file can hold no link.
        with self._mounting:
            for root in views:
                if not follows_no_links(root):
                    _mount(root, root, follow_links=False)
            for root, view in views.items():
                view.mkdir(mode=0o700, parents=True, exist_ok=True)
                if follows_no_links(view) or not view.samefile(root):
                    _mount(root, view, follow_links=True)

    def plain(self, path: Path) -> Path:
        """The same file in its plain view, or the path itself if it lies under no root."""
        root = next((root for root in self._views if path.is_relative_to(root)), None)
        return self._views[root] / path.relative_to(root) if root and root.is_dir() else path


def _mount(source: Path, target: Path, *, follow_links: bool) -> None:
    _checked("mount", _libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(_BIND_RECURSIVELY), None))
    change = struct.pack("4Q", *((0, _ATTRIBUTE) if follow_links else (_ATTRIBUTE, 0)), 0, 0)
    arguments = (_AT_CWD, bytes(target), _AT_RECURSIVE, change, ctypes.c_size_t(len(change)))
    _checked("mount_setattr", _libc.syscall(_MOUNT_SETATTR, *arguments))


def _checked(call: str, result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call} failed: {os.strerror(number)}")
