"""What OpenCode is given in a sandbox. Its configuration there is written anew for each process."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.agents.opencode.contract import OpenCodeConfig
from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_text, parse_object
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.opencode.home import LOGINS
from turnpike_functions.agents.opencode.providers import REFERENCE, Providers
from turnpike_functions.agents.redaction import redacted_paths, without, without_url_logins
from turnpike_functions.agents.settings_files import as_plain_json, read_if_present
from turnpike_functions.agents.shown_files import links_to, names_in, program_files, user_home, with_linked_entries
from turnpike_functions.agents.tables import merged, places
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY

_MANAGED = Path("/etc/opencode")
_FILES = ("opencode.json", "opencode.jsonc")
_AUTH = "opencode/auth.json"
_CONFIG, _CACHE = ".config/opencode", ".cache/opencode"
_KINDS = [kind + ending for kind in ("agent", "command", "mode", "plugin", "skill", "tool") for ending in ("", "s")]
_SHARED = (".agents/skills", ".claude/skills", ".claude/CLAUDE.md")
_SWITCHES = re.compile(r"OPENCODE_((DISABLE|ENABLE)_\w+|EXPERIMENTAL\w*|PERMISSION|PURE)")
_SECRETS = (
    *("mcp.*.environment.*", "mcp.*.headers.*", "mcp.*.oauth.clientSecret"),
    *("lsp.*.env.*", "formatter.*.environment.*"),
)
_PROMPTS = ("agent.*.prompt", "mode.*.prompt", "command.*.template")
# Such a value is empty unless the operator has passed that variable on.
_NAMES_A_VARIABLE = re.compile(r"(\w+ )?\{env:\w+\}")
# With these OpenCode takes its package for installed. The operator's plugins find it beside their own files.
_INSTALLED = {
    f"{_CONFIG}/node_modules/.package-lock.json": b"{}",
    f"{_CONFIG}/package-lock.json": b'{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}',
}


def needs(driver: Driver, config: OpenCodeConfig) -> CliNeeds:
    """`driver` is the operator's. This blocks, and raises `AgentStartFailed`."""
    environment, own = driver.environment, _Operator(driver.environment)
    executable, layers = driver.executable(config.executable), own.configuration()
    stored = parse_object(environment.get("OPENCODE_AUTH_CONTENT", "").encode())
    logins = stored or _read(driver.home / _AUTH, own.home)
    providers = Providers(whole := merged(*layers), own.catalogue, logins, environment)
    _check(providers, config.defaults.model or as_text(whole.get("model")), driver)
    below, above = (_without_secrets(providers.without_routes(layer)) for layer in layers)
    variables = {name: value for name, value in environment.items() if _SWITCHES.fullmatch(name)} | {
        "OPENCODE_CONFIG_CONTENT": jsonio.dumps(above).decode(),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "TURNPIKE_PROVIDERS": jsonio.dumps({"key": PLACEHOLDER_KEY, "urls": providers.own_addresses()}).decode(),
        **({"OPENCODE_MODELS_PATH": str(own.catalogue)} if own.catalogue else {}),
    }
    links, mounted = own.folders()
    # A login that a turn has stored could name a configuration.
    stored_logins = (f"{driver.entry.default_home}/opencode/{name}" for name in LOGINS)
    return CliNeeds(
        programs=[*program_files(executable, environment), *mounted, *_named_files(below, above)],
        apis=list(providers.apis.values()),
        variables=variables,
        files=_INSTALLED | {f"{_CONFIG}/opencode.json": jsonio.dumps(merged(below, {"provider": providers.routes()}))},
        links=links,
        deleted=(_CONFIG, ".opencode", f"{_CACHE}/models.json", *_SHARED, *stored_logins, *links),
        login_files=[driver.home / _AUTH, *own.files_below, *own.files_above],
        left_out=[*redacted_paths(providers.without_routes(whole), merged(below, above))],
        provider_problems=list(providers.problems.values()),
    )


class _Operator:
    """Where the operator's OpenCode keeps its files. All of this blocks."""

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
        above = [_read(path, self.home) for path in self.files_above]
        if content := self._environment.get("OPENCODE_CONFIG_CONTENT"):
            above.append(_parsed(content.encode(), "OPENCODE_CONFIG_CONTENT", Path.cwd(), self.home))
        above += [_read(_MANAGED / name, self.home) for name in _FILES]
        return _combined([_read(path, self.home) for path in self.files_below]), _combined(above)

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


def _read(file: Path, home: Path) -> JsonObject:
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


def _without_secrets(config: JsonObject) -> JsonObject:
    return without_url_logins(without(config, _SECRETS, unless=_NAMES_A_VARIABLE))


def _named_files(*configs: JsonObject) -> list[Path]:
    """The prompts, instructions and plugins that the configuration names by their paths."""
    named = []
    for config in configs:
        prompts = (as_text(table[key]) for each in _PROMPTS for table, key in places(config, each))
        named += [name for prompt in prompts for kind, name in REFERENCE.findall(prompt) if kind == "file"]
        listed = (*as_list(config.get("instructions")), *as_list(config.get("plugin")))
        named += [as_text(name).removeprefix("file://") for name in listed]
    return [Path(name) for name in named if name.startswith("/") and os.path.isfile(name)]  # noqa: PTH113 (may raise)
