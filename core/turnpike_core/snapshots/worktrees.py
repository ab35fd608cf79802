"""The linked worktrees of a workspace's repositories.

Git links a worktree and its repository by two absolute paths: `<worktree>/.git` names `<repository>/worktrees/<name>`,
and the file `gitdir` in that directory names `<worktree>/.git`.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.snapshots.repositories import first_line, git_directory


@dataclass
class Worktrees:
    inside: list[str] = field(default_factory=list)  # relative to the workspace
    outside: list[str] = field(default_factory=list)  # absolute


def find(root: Path, dot_gits: Iterable[str]) -> Worktrees:
    found, root = Worktrees(), root.resolve()
    for dot_git in dot_gits:
        for worktree in _linked_to(git_directory(root, dot_git)):
            if not worktree.is_relative_to(root):
                found.outside.append(str(worktree))
            elif (parts := worktree.relative_to(root).parts) and ".git" not in parts:
                found.inside.append("/".join(parts))
    return found


def _linked_to(repository: Path | None) -> list[Path]:
    worktrees = []
    with suppress(OSError):
        for record in (repository / "worktrees").iterdir() if repository else ():
            link = record / first_line(record / "gitdir")
            if link.name == ".git" and first_line(link):
                worktrees.append(Path(os.path.realpath(link.parent)))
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
                (root / link).write_bytes(os.fsencode(f"gitdir: {root}/{record}\n"))
                (root / back).write_bytes(os.fsencode(f"{root}/{link}\n"))
                rewritten += (link, back)
                break
    return rewritten
