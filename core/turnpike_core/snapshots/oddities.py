"""Finding what git's listings pass over in silence: each `.git`, special files, and paths that cannot be opened."""

import errno
import os
from pathlib import Path

from turnpike_core.snapshots import listing
from turnpike_core.snapshots.vault import Vault
from turnpike_core.threads import in_thread

SPECIAL = "a socket, pipe or device"
TOO_LONG = "its path is too long"
UNREADABLE = "a directory that cannot be read"
OUTSIDE = "a worktree outside the workspace"

_PATH_MAX = os.pathconf("/", "PC_PATH_MAX")


async def find(vault: Vault, indexed: set[str], new: listing.Untracked) -> tuple[set[str], dict[str, str]]:
    """Each `.git` that is not ignored, and what cannot travel, with the reason. `indexed` are directories."""
    listed = await in_thread(lambda: indexed | listing.parents([*new.files, *(f"{p}/" for p in new.repositories)]))
    repositories, stuck = await in_thread(_walk, vault.work_tree, listed, set(new.directories))
    ignored = await listing.ignored_among(vault, [*repositories - listed, *stuck])
    dot_gits = {f"{directory}/.git".lstrip("/") for directory in repositories - ignored}
    return dot_gits, {path: reason for path, reason in stuck.items() if path not in ignored}


def _walk(root: Path, listed: set[str], new: set[str]) -> tuple[set[str], dict[str, str]]:
    """Look through the directories in which git has listed files, and through the new ones, which may have none."""
    repositories, stuck, pending = set(), {}, [("", False)]
    while pending:
        directory, is_new = pending.pop()
        prefix = f"{directory}/".lstrip("/")
        try:
            with os.scandir(f"{root}/{directory}") as scan:
                entries = list(scan)
        except OSError as error:
            if error.errno == errno.EACCES:
                stuck[directory] = UNREADABLE
            continue
        room = _PATH_MAX - len(os.fsencode(f"{root}/{prefix}"))
        children, has_files = [], False
        for entry in entries:
            if room < 256 and len(os.fsencode(entry.name)) >= room:
                stuck[prefix + entry.name] = TOO_LONG
            elif entry.name == ".git":
                repositories.add(directory)
            elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                has_files = True
            elif entry.is_dir(follow_symlinks=False):
                children.append(prefix + entry.name)
            else:
                stuck[prefix + entry.name] = SPECIAL
        # Files that git did not list are ignored ones, and what lies below those is not worth a walk.
        go_on = is_new and (directory in listed or not has_files)
        pending += ((path, go_on or path in new) for path in children if go_on or path in new or path in listed)
    return repositories, stuck
