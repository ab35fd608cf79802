"""What pi needs in a sandbox, and what its home there gets of the operator's. This blocks."""

import os
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import parse_object
from turnpike_core.values.text import quoted
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.pi.providers import Providers
from turnpike_functions.agents.redaction import redacted_paths, without, without_mcp_secrets, without_url_logins
from turnpike_functions.agents.settings_files import as_plain_json, read_if_present, read_settings
from turnpike_functions.agents.shown_files import SHARED_FOLDER, links_to, matching, shared_skills, with_linked_entries

_HARMLESS = ("PI_CACHE_RETENTION", "PI_CODEMODE_MAX_WORKERS")
_COMPILED = "NODE_COMPILE_CACHE"
_LINKED = ("*.[mM][dD]", "bin", "extensions", "git", "npm", "prompts", "skills", "themes")


def needs(driver: Driver, programs: list[Path], agent_dir: Path, model: str) -> CliNeeds:
    """`driver` is the operator's, and `model` the configured one. Raises `AgentStartFailed`."""
    environment, inside = driver.environment, driver.entry.default_home
    providers = Providers(_read_models(agent_dir), read_settings(agent_dir / "auth.json"), environment)
    if driver.settings.require_login:
        _refuse_without_key(providers, model)

    settings, mcp = read_settings(agent_dir / "settings.json"), read_settings(agent_dir / "mcp.json")
    files = {
        "models.json": {"providers": providers.inside},
        "settings.json": without_url_logins(without(settings, ["httpProxy"])),
        "mcp.json": without_url_logins(without_mcp_secrets(mcp)),
        "trust.json": read_settings(agent_dir / "trust.json"),
    }
    links = links_to(agent_dir, matching(agent_dir, _LINKED), under=inside) | shared_skills(environment)
    variables = {name: environment[name] for name in _HARMLESS if name in environment}
    if os.path.isdir(compiled := environment.get(_COMPILED, "")):  # noqa: PTH112 (`Path("")` is a directory)
        programs, variables[_COMPILED] = [*programs, Path(compiled)], str(Path(compiled).absolute())
    return CliNeeds(
        programs=[*programs, *with_linked_entries(links.values())],
        apis=providers.apis,
        variables=variables | {"PI_OFFLINE": "1"},  # The proxy would refuse pi's own traffic, with a warning.
        files={f"{inside}/{name}": jsonio.dumps(file) for name, file in files.items() if file},
        links=links,
        kept=["sessions"],
        deleted=[SHARED_FOLDER],
        login_files=[agent_dir / name for name in ("auth.json", "models.json", "mcp.json")],
        left_out=[*redacted_paths(mcp, files["mcp.json"])],
        provider_problems=[
            f"pi's sandboxes lack the provider {quoted(name)}, which {why}" for name, why in providers.left_out.items()
        ],
    )


def _read_models(agent_dir: Path) -> JsonObject:
    if (text := read_if_present(file := agent_dir / "models.json", "pi")) is None:
        return {}
    if (models := parse_object(as_plain_json(text))) is None:
        raise AgentStartFailed(f"pi's {file} does not hold a JSON object; mend it")
    return models


def _refuse_without_key(providers: Providers, model: str) -> None:
    if why := providers.left_out.get(provider := model.partition("/")[0]):
        raise AgentStartFailed(f"pi cannot use its defaults.model in a sandbox: the provider {quoted(provider)} {why}")
    if not providers.apis:
        reasons = "".join(f". The provider {quoted(name)} {why}" for name, why in providers.left_out.items())
        raise AgentStartFailed(
            "pi has no key for the sandbox's proxy to add; set ANTHROPIC_API_KEY or OPENAI_API_KEY, "
            f"or describe a provider of one of those APIs in models.json{reasons}"
        )
