"""Where the operator's OpenCode keeps its files, and what they say. All of this blocks."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_text, parse_object
from turnpike_functions.agents.opencode.providers import REFERENCE
from turnpike_functions.agents.settings_files import as_plain_json, read_if_present
from turnpike_functions.agents.shown_files import links_to, names_in, user_home, with_linked_entries
from turnpike_functions.agents.tables import merged

_MANAGED = Path("/etc/opencode")
_FILES = ("opencode.json", "opencode.jsonc")
CONFIG_FOLDER, CACHE_FOLDER = ".config/opencode", ".cache/opencode"
_KINDS = [kind + ending for kind in ("agent", "command", "mode", "plugin", "skill", "tool") for ending in ("", "s")]
SHARED_FILES = (".agents/skills", ".claude/skills", ".claude/CLAUDE.md")


class OperatorFiles:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self.home = environment, user_home(environment)
        self._config = Path(environment.get("XDG_CONFIG_HOME") or self.home / ".config", "opencode").absolute()
        self._cache = Path(environment.get("XDG_CACHE_HOME") or self.home / ".cache", "opencode").absolute()
        self._further = [self.home / ".opencode", *self._named("OPENCODE_CONFIG_DIR")]
        self.files_below = [
            *(self._config / name for name in ("config.json", *_FILES)),
            *self._named("OPENCODE_CONFIG"),
        ]
        self.files_above = [folder / name for folder in self._further for name in _FILES]
        catalogues = [*self._named("OPENCODE_MODELS_PATH"), self._cache / "models.json"]
        self.catalogue = next(filter(os.path.isfile, catalogues), None)

    def configuration(self) -> tuple[JsonObject, JsonObject]:
        """The settings that a project's outrank, and those that outrank a project's."""
        above = [read_config(path, self.home) for path in self.files_above]
        if content := self._environment.get("OPENCODE_CONFIG_CONTENT"):
            above.append(_parsed(content.encode(), "OPENCODE_CONFIG_CONTENT", Path.cwd(), self.home))
        above += [read_config(_MANAGED / name, self.home) for name in _FILES]
        return _combined([read_config(path, self.home) for path in self.files_below]), _combined(above)

    def folders(self) -> tuple[dict[str, Path], list[Path]]:
        """The links for a sandbox's home, and what they need mounted."""
        links = {name: self.home / name for name in SHARED_FILES if os.access(self.home / name, os.R_OK)}
        links |= links_to(self._config, ["AGENTS.md"], under=CONFIG_FOLDER) | links_to(
            self._cache, ["bin/rg"], under=CACHE_FOLDER
        )
        mounted = [*links.values(), packages := self._cache / "packages", *filter(None, [self.catalogue])]
        links |= links_to(packages, names_in(packages), under=f"{CACHE_FOLDER}/packages")
        for folder in (self._config, *self._further):
            for kind in filter(_KINDS.__contains__, names_in(folder)):
                links |= links_to(folder / kind, names_in(folder / kind), under=f"{CONFIG_FOLDER}/{kind}")
                mounted += [folder / kind, folder / "node_modules"]
        return links, with_linked_entries(filter(os.path.exists, mounted))

    def _named(self, variable: str) -> list[Path]:
        return [Path(value).absolute()] if (value := self._environment.get(variable)) else []


def read_config(file: Path, home: Path) -> JsonObject:
    return _parsed(read_if_present(file, "OpenCode") or b"", str(file), file.parent, home)


def _parsed(text: bytes, origin: str, folder: Path, home: Path) -> JsonObject:
    """JSON that may have comments. The files that it names are given absolute paths, since it is about to move."""
    plain = as_plain_json(text).decode(errors="replace")

    def anchor(reference: re.Match[str]) -> str:
        kind, name = reference.groups()
        path = home / name[2:] if name.startswith("~/") else folder / name
        return f"{{file:{path}}}" if kind == "file" else reference[0]

    if (config := parse_object(REFERENCE.sub(anchor, plain).strip().encode() or b"{}")) is None:
        raise AgentStartFailed(f"OpenCode's {origin} is not a JSON object; a sandbox needs each {{env:...}} in quotes")
    if plugins := as_list(config.get("plugin")):
        config["plugin"] = [str(folder / one) if as_text(one).startswith(".") else one for one in plugins]  # type: ignore[operator]
    return config


def _combined(layers: list[JsonObject]) -> JsonObject:
    lists = {key: [item for layer in layers for item in as_list(layer.get(key))] for key in ("plugin", "instructions")}
    return merged(*layers) | {key: items for key, items in lists.items() if items}
