"""Giving a fork's conversation names of its own, so that neither the CLI nor the model reaches the parent's files.

Subagents keep their ids, since their files lie in the conversation's folder. What the model has read of the parent's
workspace stays as it was: the API signs the model's thinking, and caches a history by its exact text.
"""

import re
import secrets
import uuid
from collections.abc import Iterator
from pathlib import Path

from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.claude.home import NATIVE_ID, slugs_in
from turnpike_functions.agents.claude.moves import folders_named, in_json
from turnpike_functions.agents.claude.sdk import project_key_for_directory

_WORKSPACE_FOLDER = re.compile(r"projects/[^/]*claude-[0-9a-f]{32}")
# By these keys the CLI goes back to a worktree, resumes a subagent in one, and restores files from their history.
_PLACE_KEYS = (
    *("cwd", "originalCwd", "preEnterOriginalCwd", "relocatedCwd", "worktreePath", "extensionRoot"),
    *("trackingPath", "realParentDir"),
)
_PLACE = re.compile(rf'("(?:{"|".join(_PLACE_KEYS)})":")(/[^"]{{0,4096}}claude-[0-9a-f]{{32}})(/\.claude/plans/)?')
_FORK_SUFFIX = re.compile(r"-fork-[0-9a-f]{12}$")
_MAX_PAIRS = 1000  # An agent can write anything in its transcript, and each pair costs a pass over all of it.


def renaming(borrowed: Borrowed, home: Path) -> Renaming:
    """This blocks."""
    if not NATIVE_ID.fullmatch(borrowed.native_id):
        raise borrowed.unusable("that is no id of Claude Code's")
    native_id = str(uuid.uuid4())
    # The CLI's notes on a workspace lie in the folder that is named after it.
    own_folder = f"projects/{project_key_for_directory(borrowed.workspace)}"
    pairs = {found[0]: own_folder for name in borrowed.names if (found := _WORKSPACE_FOLDER.match(name))}
    slugs: set[str] = set()
    for name in borrowed.names:
        if name.startswith("projects/") and name.endswith((".jsonl", ".meta.json")):
            for line in borrowed.lines(name):
                pairs.update(_paths(line.decode(errors="replace"), borrowed, home))
                slugs |= slugs_in(line, unless=slugs)
                if len(pairs) + len(slugs) > _MAX_PAIRS:
                    raise borrowed.unusable(f"it names more than {_MAX_PAIRS} homes, workspaces and plans")
    for slug in sorted(slugs):
        pairs.update(_plan_names(slug))
    pairs[borrowed.native_id] = native_id
    return Renaming(native_id, [(old, new) for old, new in pairs.items() if old != new])


def _paths(line: str, borrowed: Borrowed, home: Path) -> Iterator[tuple[str, str]]:
    """The parent's home, if that is another, and its workspace in the CLI's own records."""
    for other, rest in folders_named(line, borrowed.native_id, borrowed.names):
        yield other + rest, in_json(home) + rest
    for key, workspace, is_home in _PLACE.findall(line):
        if not (is_home and "/homes/" in workspace):  # A sandbox's home has the same name as its workspace.
            yield key + workspace, key + in_json(borrowed.workspace)


def _plan_names(slug: str) -> Iterator[tuple[str, str]]:
    """All conversations' plans share one folder, so the fork needs a slug of its own even if it has no plan yet."""
    own = f"{_FORK_SUFFIX.sub('', slug)[:100]}-fork-{secrets.token_hex(6)}"
    for form in ('"slug":"{}"', "plans/{}.md", "plans/{}-agent-"):
        yield form.format(slug), form.format(own)
