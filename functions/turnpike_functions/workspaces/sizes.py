"""What is said of a workspace that is over its limit, and which of its changes are left out so that the rest fit."""

import heapq
from collections import defaultdict
from collections.abc import Container, Mapping

from pydantic import ByteSize

from turnpike_core.errors import WorkspaceTooLarge
from turnpike_core.snapshots.git import printable


def too_large(sizes: Mapping[str, int], limit: int) -> WorkspaceTooLarge:
    largest = heapq.nlargest(5, sizes.items(), key=lambda item: item[1])
    listed = ", ".join(f'"{printable(path)}" ({ByteSize(size).human_readable()})' for path, size in largest)
    return WorkspaceTooLarge(
        f"the workspace holds {ByteSize(sum(sizes.values())).human_readable()}, over its limit of "
        f"{ByteSize(limit).human_readable()}, so not all of its latest changes were saved. Its largest files "
        f"are {listed}; name such files in .gitignore, delete them, or raise TURNPIKE_MAX_WORKSPACE_BYTES"
    )


def heaviest(
    changes: Mapping[str, int], old_directories: Container[str], excess: int, limit: int
) -> dict[str, list[str]] | None:
    """The fewest groups of changed files that weigh `excess`, by name. None if all of them together weigh less.

    A large file is a group of its own. Others go by directory, as half of a `node_modules` is of no use to anybody.
    """
    groups = defaultdict[str, list[str]](list)
    for path, size in changes.items():
        groups[path if size > limit // 10 else _group_of(path, old_directories)].append(path)
    weights = {name: sum(changes[path] for path in paths) for name, paths in groups.items()}
    chosen = {}
    for name in sorted(weights, key=lambda name: (-weights[name], name)):
        chosen[name] = groups[name]
        if (excess := excess - weights[name]) <= 0:
            return chosen
    return None


def _group_of(path: str, old_directories: Container[str]) -> str:
    """The outermost new directory above a file, or else its own, or at the top the file itself."""
    group = path.rpartition("/")[0] or path
    while (parent := group.rpartition("/")[0]) and parent not in old_directories:
        group = parent
    return group
