"""The linked worktrees of a workspace's repositories.

Git links a worktree and its repository by two absolute paths: `<worktree>/.git` names `<repository>/worktrees/<name>`,
and the file `gitdir` in that directory names `<worktree>/.git`.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.runtime.files import open_regular
from turnpike_core.runtime.links import real_path
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.repositories import first_line, git_directory


@dataclass
class Worktrees:
    inside: list[str] = field(default_factory=list)  # relative to the workspace
    outside: list[str] = field(default_factory=list)  # absolute


def find(repo: SnapshotRepo, dot_gits: Iterable[str]) -> Worktrees:
    found, root = Worktrees(), repo.work_tree.resolve()
    for dot_git in dot_gits:
        for worktree in _linked_to(git_directory(root, dot_git, repo.confined_to), root, repo.confined_to):
            if not worktree.is_relative_to(root):
                found.outside.append(str(worktree))
            elif (parts := worktree.relative_to(root).parts) and ".git" not in parts:
                found.inside.append("/".join(parts))
    return found


def _linked_to(repository: Path | None, root: Path, confined_to: Path | None) -> list[Path]:
    """A path outside a confined workspace means a place in its sandbox, so the record is taken at its word."""
    worktrees = []
    with suppress(OSError):
        for record in (repository / "worktrees").iterdir() if repository else ():
            link = record / first_line(record / "gitdir")
            if link.name == ".git":
                with suppress(OSError):
                    worktree = real_path(link.parent, confined_to)
                    if (confined_to and not worktree.is_relative_to(root)) or first_line(worktree / ".git"):
                        worktrees.append(worktree)
    return worktrees


def relink(root: Path, git_files: Collection[str]) -> list[str]:
    """Rewrite both ends of each link that was made under another root, and return the rewritten files."""
    root = root.resolve()
    rewritten: list[str] = []
    for link in (path for path in git_files if path.rpartition("/")[2] == ".git"):
        if not (named := first_line(root / link)).startswith("gitdir: /"):
            continue
        parts = named.split("/")
        for record in ("/".join(parts[at:]) for at in range(1, len(parts))):
            if (back := f"{record}/gitdir") in git_files and first_line(root / back).endswith(f"/{link}"):
                for path, line in ((link, f"gitdir: {root}/{record}\n"), (back, f"{root}/{link}\n")):
                    with open_regular(root / path, "wb") as file:
                        file.write(os.fsencode(line))
                rewritten += (link, back)
                break
    return rewritten
