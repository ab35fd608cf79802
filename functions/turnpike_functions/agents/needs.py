"""What a CLI is given in a sandbox, and how its home there is reset for each process."""

import re
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.runtime import trees
from turnpike_functions.hosts.grant import Needs


@dataclass(frozen=True)
class CliNeeds(Needs):
    """The names in `files`, `links` and `deleted` are relative to the user's home in the sandbox."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    links: Mapping[str, Path] = field(default_factory=dict)
    """These lead to what `programs` mounts, so nothing is copied, and no session can change it."""
    kept: Collection[str] | None = None
    """The folders of the CLI's own directory that outlast a process. None keeps all that is not in `deleted`."""
    deleted: Collection[str] = ()
    """The other places from which the CLI would load what an earlier turn has left."""
    login_files: Sequence[Path] = ()
    """The operator's files that may hold a key, or say where one goes. No sandbox may see them."""
    left_out: Sequence[str] = ()
    """The operator's settings that stay outside, since they may be secret."""
    provider_problems: Sequence[str] = ()
    """A sentence for each provider that the proxy cannot serve."""

    def caveat(self, title: str) -> str | None:
        """What the operator should know that the sandboxes of the agent with this title lack."""
        left_out = (
            f"{title}'s sandboxes do not get {', '.join(self.left_out)}, which may be secret; to show one to every "
            "agent, have the configuration read it from a variable, and name that in sandbox_variables"
        )
        return ". ".join([*self.provider_problems, *([left_out] if self.left_out else [])]) or None

    def write_home(self, user_home: Path, home: Path) -> None:
        """`home` is the CLI's own directory. Earlier programs may have left anything in either. This blocks."""
        if self.kept is not None:
            _clear(home, but_for=self.kept)
        delete_names(user_home, self.deleted)
        for name in (*self.files, *self.links):
            trees.make_directory(user_home, name.rpartition("/")[0])
        for name, content in self.files.items():
            with (user_home / name).open("xb") as file:
                file.write(content)
        for name, target in self.links.items():
            (user_home / name).symlink_to(target)


def route_name(provider: str) -> str:
    """A `ModelApi`'s name, which becomes part of a URL."""
    return provider if re.fullmatch(r"[A-Za-z0-9_-]+", provider) else provider.encode().hex()


def delete_names(user_home: Path, names: Iterable[str]) -> None:
    """Delete these from a sandbox's home, with any link or file that is in the place of a folder above them."""
    for name in names:
        path = user_home
        for part in name.split("/"):
            path /= part
            if path.is_symlink() or not path.is_dir():
                break
            path.chmod(0o700)
        trees.remove(path)


def _clear(folder: Path, *, but_for: Collection[str]) -> None:
    """Delete all but the named directories, since a later CLI may take any other name for configuration."""
    for entry in list(folder.iterdir()):
        if entry.name in but_for and stat.S_ISDIR(entry.lstat().st_mode):
            entry.chmod(0o700)
        else:
            trees.remove(entry)
