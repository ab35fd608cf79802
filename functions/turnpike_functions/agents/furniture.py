"""What a sandbox's home gets of the operator's, in place of whatever earlier turns left. All of this blocks."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.runtime import trees
from turnpike_core.runtime.files import open_regular, read_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.hosts.grant import Needs

MAX_SETTINGS_BYTES = 64 * MiB

_USER_IN_URL = re.compile(rb'(https?://)[^/"@]*@')


@dataclass(frozen=True)
class Furniture(Needs):
    """The names are relative to the user's home in the sandbox."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    links: Mapping[str, Path] = field(default_factory=dict)
    """These lead to what `programs` mounts, so nothing is copied, and no session can change it."""
    left_out: Sequence[str] = ()
    """The operator's settings that stay outside, since they may be secret."""

    def put_in(self, user_home: Path) -> None:
        for name in (*self.files, *self.links):
            trees.make_directory(user_home, name.rpartition("/")[0])
        for name, content in self.files.items():
            with (user_home / name).open("xb") as file:
                file.write(content)
        for name, target in self.links.items():
            (user_home / name).symlink_to(target)


def clear(folder: Path, *, but_for: Collection[str]) -> None:
    """Delete all but the named directories, since a later CLI may take any other name for configuration."""
    for entry in list(folder.iterdir()):
        if entry.name in but_for and stat.S_ISDIR(entry.lstat().st_mode):
            entry.chmod(0o700)
        else:
            trees.remove(entry)


def vacate(user_home: Path, names: Iterable[str]) -> None:
    """Delete these from a sandbox's home, with any link or file that is in the place of a folder above them."""
    for name in names:
        path = user_home
        for part in name.split("/"):
            path /= part
            if path.is_symlink() or not path.is_dir():
                break
            path.chmod(0o700)
        trees.remove(path)


def names_in(folder: Path) -> list[str]:
    """What one of the operator's folders holds, if it is there, without its hidden files."""
    with suppress(OSError):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    return []


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207


def program_files(executable: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """A CLI, and if that is a launcher from npm, Node and the packages among which it finds its binary."""
    yield executable
    with suppress(OSError), open_regular(executable) as file:
        is_launcher = re.match(rb"#!.*\bnode\b", file.readline(200))
        if is_launcher and (node := shutil.which("node", path=environment.get("PATH"))):
            yield Path(node)
            yield from [folder for folder in executable.resolve().parents if folder.name == "node_modules"][-1:]


def left_out_caveat(title: str, settings: Sequence[str]) -> str | None:
    if not settings:
        return None
    return (
        f"{title}'s sandboxes do not get {', '.join(settings)}, which may be secret; to show one to every agent, "
        "have the configuration read it from a variable, and name that in sandbox_variables"
    )


def links_to(folder: Path, names: Iterable[str], *, under: str) -> dict[str, Path]:
    """A link for each of these that the operator's folder has."""
    return {f"{under}/{name}": folder / name for name in names if os.access(folder / name, os.R_OK)}


def with_linked_entries(paths: Iterable[Path]) -> list[Path]:
    """The paths, and those of their entries that are links, as a skill that is kept elsewhere is."""
    found = []
    for path in paths:
        found.append(path)
        with suppress(OSError), os.scandir(path) as entries:
            found += sorted(Path(entry) for entry in entries if entry.is_symlink() and os.access(entry, os.R_OK))
    return found


def read_settings(path: Path) -> JsonObject:
    """Empty if the file cannot be read, since a CLI goes on without such a file too."""
    with suppress(OSError):
        return as_object(parse_object(read_regular(path, MAX_SETTINGS_BYTES)))
    return {}


def as_file(settings: JsonObject) -> bytes:
    """The settings as JSON, with no user or password in any URL."""
    return _USER_IN_URL.sub(rb"\1", jsonio.dumps(settings))


def without_secrets(mcp_servers: object) -> JsonObject:
    """The servers, with only those variables and headers that name a variable of the sandbox's for their value."""

    def cleaned(server: JsonObject) -> JsonObject:
        kept = {key: value for key, value in server.items() if key not in ("oauth", "headersHelper")}
        for key in kept.keys() & {"env", "headers"}:
            kept[key] = {name: value for name, value in as_object(kept[key]).items() if _names_a_variable(value)}
        return kept

    return {name: cleaned(as_object(server)) for name, server in as_object(mcp_servers).items()}


def dropped(given: JsonObject, kept: JsonObject, within: str) -> Iterator[str]:
    """The path of each value of `given` that `kept` lacks."""
    for key, value in given.items():
        if isinstance(value, dict):
            yield from dropped(value, as_object(kept.get(key)), f"{within}{key}.")
        elif key not in kept:
            yield within + key


def _names_a_variable(value: object) -> bool:
    return "${" in as_text(value) and ":-" not in as_text(value)  # A default would be a value of its own.
