"""What pi needs in a sandbox, and what its home there gets of the operator's. This blocks."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.files import read_regular
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import parse_object
from turnpike_core.values.text import quoted
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.furniture import (
    MAX_SETTINGS_BYTES,
    Furniture,
    as_file,
    dropped,
    left_out_caveat,
    links_to,
    matching,
    read_settings,
    with_linked_entries,
    without_secrets,
)
from turnpike_functions.agents.pi.providers import Providers

SHARED_SKILLS = ".agents"
"""The folder of the user's home from which several agents, pi among them, load skills."""

_HARMLESS = ("PI_CACHE_RETENTION", "PI_CODEMODE_MAX_WORKERS")
_COMPILED = "NODE_COMPILE_CACHE"
_LINKED = ("*.[mM][dD]", "bin", "extensions", "git", "npm", "prompts", "skills", "themes")
_COMMENT_OR_LAST_COMMA = re.compile(rb'("(?:\\.|[^"\\])*")|//[^\n]*|,(?=(?:\s|//[^\n]*\n)*[}\]])')


@dataclass(frozen=True)
class PiFurniture(Furniture):
    unserved: Mapping[str, str] = field(default_factory=dict)
    """Why the proxy cannot serve each provider that is missing."""

    @property
    def caveat(self) -> str | None:
        caveats = [
            f"pi's sandboxes lack the provider {quoted(name)}, which {why}" for name, why in self.unserved.items()
        ]
        return ". ".join(filter(None, (*caveats, left_out_caveat("pi", self.left_out)))) or None


def needs(driver: Driver, programs: list[Path], agent_dir: Path, model: str) -> PiFurniture:
    """`driver` is the operator's, and `model` the configured one. Raises `AgentStartFailed`."""
    environment, inside = driver.environment, driver.entry.default_home
    _refuse_if_writable(agent_dir, driver)
    providers = Providers(_read_models(agent_dir), read_settings(agent_dir / "auth.json"), environment)
    if driver.settings.require_login:
        _refuse_without_key(providers, model)

    settings, mcp = read_settings(agent_dir / "settings.json"), read_settings(agent_dir / "mcp.json")
    files = {
        "models.json": {"providers": providers.inside},
        "settings.json": {key: value for key, value in settings.items() if key != "httpProxy"},
        "mcp.json": mcp and mcp | {"mcpServers": without_secrets(mcp.get("mcpServers"))},
        "trust.json": read_settings(agent_dir / "trust.json"),
    }
    links = links_to(agent_dir, matching(agent_dir, _LINKED), under=inside)
    links |= links_to(Path(environment.get("HOME") or Path.home(), SHARED_SKILLS), ["skills"], under=SHARED_SKILLS)
    variables = {name: environment[name] for name in _HARMLESS if name in environment}
    if os.path.isdir(compiled := environment.get(_COMPILED, "")):  # noqa: PTH112 (`Path("")` is a directory)
        programs, variables[_COMPILED] = [*programs, Path(compiled)], str(Path(compiled).absolute())
    return PiFurniture(
        programs=[*programs, *with_linked_entries(links.values())],
        apis=providers.apis,
        variables=variables | {"PI_OFFLINE": "1"},  # The proxy would refuse pi's own traffic, with a warning.
        files={f"{inside}/{name}": as_file(file) for name, file in files.items() if file},
        links=links,
        left_out=[*dropped(mcp, files["mcp.json"], "")],
        unserved=providers.left_out,
    )


def _read_models(agent_dir: Path) -> JsonObject:
    """Without this file a gateway's key would go to the vendor, so one that cannot be read is not passed over."""
    try:
        text = read_regular(file := agent_dir / "models.json", MAX_SETTINGS_BYTES).removeprefix(b"\xef\xbb\xbf")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise AgentStartFailed(f"pi's {agent_dir / 'models.json'} cannot be read: {error.strerror}") from None
    if (models := parse_object(_COMMENT_OR_LAST_COMMA.sub(lambda found: found[1] or b"", text))) is None:
        raise AgentStartFailed(f"pi's {file} does not hold a JSON object; mend it")
    return models


def _refuse_if_writable(agent_dir: Path, driver: Driver) -> None:
    settings = driver.settings
    shared = (Path(mount.removesuffix(":rw")) for mount in settings.sandbox_mounts if mount.endswith(":rw"))
    for root in (settings.workspaces_dir, settings.homes_dir, *shared):
        if Path(os.path.realpath(agent_dir)).is_relative_to(os.path.realpath(root)):
            raise AgentStartFailed(
                f'pi\'s "{agent_dir}" says where keys go, and sandboxes write under "{root}"; move it'
            )


def _refuse_without_key(providers: Providers, model: str) -> None:
    if why := providers.left_out.get(provider := model.partition("/")[0]):
        raise AgentStartFailed(f"pi cannot use its defaults.model in a sandbox: the provider {quoted(provider)} {why}")
    if not providers.apis:
        reasons = "".join(f". The provider {quoted(name)} {why}" for name, why in providers.left_out.items())
        raise AgentStartFailed(
            "pi has no key for the sandbox's proxy to add; set ANTHROPIC_API_KEY or OPENAI_API_KEY, "
            f"or describe a provider of one of those APIs in models.json{reasons}"
        )
