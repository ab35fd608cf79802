"""What OpenCode is given in a sandbox. Its configuration there is written anew for each process."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.agents.opencode.contract import OpenCodeConfig
from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_text, parse_object
from turnpike_functions.agents import furniture
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.furniture import Furniture, links_to, names_in, with_linked_entries
from turnpike_functions.agents.opencode.home import LOGINS
from turnpike_functions.agents.opencode.providers import REFERENCE, Providers
from turnpike_functions.agents.tables import merged, places
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY

_MANAGED = Path("/etc/opencode")
_FILES = ("opencode.json", "opencode.jsonc")
_CONFIG, _CACHE = ".config/opencode", ".cache/opencode"
_KINDS = [kind + ending for kind in ("agent", "command", "mode", "plugin", "skill", "tool") for ending in ("", "s")]
_SHARED = (".agents/skills", ".claude/skills", ".claude/CLAUDE.md")
_SWITCHES = re.compile(r"OPENCODE_((DISABLE|ENABLE)_\w+|EXPERIMENTAL\w*|PERMISSION|PURE)")
_SECRETS = ("mcp.*.environment.*", "mcp.*.headers.*", "mcp.*.oauth.clientSecret")
_PROMPTS = ("agent.*.prompt", "mode.*.prompt", "command.*.template")
_STRING = rb'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(_STRING + rb"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + rb"|,(?=\s*[]}])")
# With these OpenCode takes its package for installed. The operator's plugins find it beside their own files.
_INSTALLED = {
    f"{_CONFIG}/node_modules/.package-lock.json": b"{}",
    f"{_CONFIG}/package-lock.json": b'{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}',
}


@dataclass(frozen=True, kw_only=True)
class OpenCodeNeeds(Furniture):
    providers: Providers

    @classmethod
    def of(cls, driver: Driver, config: OpenCodeConfig) -> Self:
        """`driver` is the operator's. This blocks, and raises `AgentStartFailed`."""
        environment, own = driver.environment, _Operator(driver.environment)
        executable = driver.executable(config.executable)
        below, above = own.configuration()
        stored = parse_object(environment.get("OPENCODE_AUTH_CONTENT", "").encode())
        logins = stored or _read(driver.home / "opencode" / "auth.json", own.home)
        providers = Providers(merged(below, above), own.catalogue, logins, environment)
        _check(providers, config.defaults.model or as_text(merged(below, above).get("model")), driver)
        below, above = providers.without_routes(below), providers.without_routes(above)
        left_out = [*_take_secrets(below), *_take_secrets(above)]
        variables = {name: value for name, value in environment.items() if _SWITCHES.fullmatch(name)} | {
            "OPENCODE_CONFIG_CONTENT": jsonio.dumps(above).decode(),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "TURNPIKE_PROVIDERS": jsonio.dumps({"key": PLACEHOLDER_KEY, "urls": providers.own_addresses()}).decode(),
            **({"OPENCODE_MODELS_PATH": str(own.catalogue)} if own.catalogue else {}),
        }
        links, mounted = own.folders()
        file = jsonio.dumps(merged(below, {"provider": providers.routes()}))
        return cls(
            programs=[*furniture.program_files(executable, environment), *mounted, *_named_files(below, above)],
            apis=list(providers.apis.values()),
            variables=variables,
            providers=providers,
            files=_INSTALLED | {f"{_CONFIG}/opencode.json": file},
            links=links,
            left_out=left_out,
        )

    def furnish(self, user_home: Path, home: Path) -> None:
        logins = [
            f"{home.relative_to(user_home)}/opencode/{name}" for name in LOGINS
        ]  # One could name a configuration.
        furniture.vacate(user_home, (_CONFIG, ".opencode", f"{_CACHE}/models.json", *_SHARED, *logins, *self.links))
        self.put_in(user_home)


class _Operator:
    """Where the operator's OpenCode keeps its files. All of this blocks."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self.home = environment, Path(environment.get("HOME") or Path.home())
        self._config = Path(environment.get("XDG_CONFIG_HOME") or self.home / ".config", "opencode").absolute()
        self._cache = Path(environment.get("XDG_CACHE_HOME") or self.home / ".cache", "opencode").absolute()
        self._further = [self.home / ".opencode", *self._named("OPENCODE_CONFIG_DIR")]
        catalogues = [*self._named("OPENCODE_MODELS_PATH"), self._cache / "models.json"]
        self.catalogue = next(filter(os.path.isfile, catalogues), None)

    def configuration(self) -> tuple[JsonObject, JsonObject]:
        """The settings that a project's outrank, and those that outrank a project's."""
        below = [*(self._config / name for name in ("config.json", *_FILES)), *self._named("OPENCODE_CONFIG")]
        above = [_read(folder / name, self.home) for folder in self._further for name in _FILES]
        if content := self._environment.get("OPENCODE_CONFIG_CONTENT"):
            above.append(_parsed(content.encode(), "OPENCODE_CONFIG_CONTENT", Path.cwd(), self.home))
        above += [_read(_MANAGED / name, self.home) for name in _FILES]
        return _combined([_read(path, self.home) for path in below]), _combined(above)

    def folders(self) -> tuple[dict[str, Path], list[Path]]:
        """The links for a sandbox's home, and what they need mounted."""
        links = {name: self.home / name for name in _SHARED if os.access(self.home / name, os.R_OK)}
        links |= links_to(self._config, ["AGENTS.md"], under=_CONFIG) | links_to(self._cache, ["bin/rg"], under=_CACHE)
        mounted = [*links.values(), packages := self._cache / "packages", *filter(None, [self.catalogue])]
        links |= links_to(packages, names_in(packages), under=f"{_CACHE}/packages")
        for folder in (self._config, *self._further):
            for kind in filter(_KINDS.__contains__, names_in(folder)):
                links |= links_to(folder / kind, names_in(folder / kind), under=f"{_CONFIG}/{kind}")
                mounted += [folder / kind, folder / "node_modules"]
        return links, with_linked_entries(filter(os.path.exists, mounted))

    def _named(self, variable: str) -> list[Path]:
        return [Path(value).absolute()] if (value := self._environment.get(variable)) else []


def _check(providers: Providers, model: str, driver: Driver) -> None:
    """Whether a provider that is left has the model shows when OpenCode is started for the health check."""
    chosen, problems = model.partition("/")[0], providers.problems
    for name, api in providers.apis.items():
        if chosen in ("", name):
            api.key.read()
    if driver.settings.require_login and (chosen in problems or (problems and not providers.apis)):
        raise AgentStartFailed(problems.get(chosen) or next(iter(problems.values())))


def _read(file: Path, user_home: Path) -> JsonObject:
    try:
        return _parsed(file.read_bytes(), str(file), file.parent, user_home)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise AgentStartFailed(f"OpenCode's {file} cannot be read: {error.strerror}") from None


def _parsed(text: bytes, origin: str, folder: Path, user_home: Path) -> JsonObject:
    """JSON that may have comments. The files that it names are given absolute paths, since it is about to move."""
    plain = _LAST_COMMA.sub(rb"\1", _COMMENT.sub(rb"\1", text.removeprefix(b"\xef\xbb\xbf"))).decode(errors="replace")

    def anchor(reference: re.Match[str]) -> str:
        kind, name = reference.groups()
        path = user_home / name[2:] if name.startswith("~/") else folder / name
        return f"{{file:{path}}}" if kind == "file" else reference[0]

    if (config := parse_object(REFERENCE.sub(anchor, plain).strip().encode() or b"{}")) is None:
        raise AgentStartFailed(f"OpenCode's {origin} is not a JSON object; a sandbox needs each {{env:...}} in quotes")
    if plugins := as_list(config.get("plugin")):
        config["plugin"] = [str(folder / one) if as_text(one).startswith(".") else one for one in plugins]  # type: ignore[operator]
    return config


def _combined(layers: list[JsonObject]) -> JsonObject:
    lists = {key: [item for layer in layers for item in as_list(layer.get(key))] for key in ("plugin", "instructions")}
    return merged(*layers) | {key: items for key, items in lists.items() if items}


def _take_secrets(config: JsonObject) -> list[str]:
    """A value that only names a variable stays, and is empty unless the operator has passed that variable on."""
    taken = []
    for pattern in _SECRETS:
        for table, key, path in places(config, pattern):
            if not re.fullmatch(r"(\w+ )?\{env:\w+\}", as_text(table[key])):
                del table[key]
                taken.append(path)
    return taken


def _named_files(*configs: JsonObject) -> list[Path]:
    """The prompts, instructions and plugins that the configuration names by their paths."""
    named = []
    for config in configs:
        prompts = (as_text(table[key]) for each in _PROMPTS for table, key, _ in places(config, each))
        named += [name for prompt in prompts for kind, name in REFERENCE.findall(prompt) if kind == "file"]
        listed = (*as_list(config.get("instructions")), *as_list(config.get("plugin")))
        named += [as_text(name).removeprefix("file://") for name in listed]
    return [Path(name) for name in named if name.startswith("/") and os.path.isfile(name)]  # noqa: PTH113 (may raise)
