"""What OpenCode is given in a sandbox. Its configuration there is written anew for each process."""

import os
import re
from pathlib import Path

from turnpike_core.agents.opencode.contract import OpenCodeConfig
from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_text, parse_object
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.opencode.home import LOGINS
from turnpike_functions.agents.opencode.operator_files import (
    CACHE_FOLDER,
    CONFIG_FOLDER,
    SHARED_FILES,
    OperatorFiles,
    read_config,
)
from turnpike_functions.agents.opencode.providers import REFERENCE, Providers
from turnpike_functions.agents.redaction import redacted_paths, without, without_url_logins
from turnpike_functions.agents.shown_files import program_files
from turnpike_functions.agents.tables import merged, places
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY

_AUTH = "opencode/auth.json"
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
    f"{CONFIG_FOLDER}/node_modules/.package-lock.json": b"{}",
    f"{CONFIG_FOLDER}/package-lock.json": b'{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}',
}


def needs(driver: Driver, config: OpenCodeConfig) -> CliNeeds:
    """`driver` is the operator's. This blocks, and raises `AgentStartFailed`."""
    environment, own = driver.environment, OperatorFiles(driver.environment)
    executable, layers = driver.executable(config.executable), own.configuration()
    stored = parse_object(environment.get("OPENCODE_AUTH_CONTENT", "").encode())
    logins = stored or read_config(driver.home / _AUTH, own.home)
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
        files=_INSTALLED
        | {f"{CONFIG_FOLDER}/opencode.json": jsonio.dumps(merged(below, {"provider": providers.routes()}))},
        links=links,
        deleted=(CONFIG_FOLDER, ".opencode", f"{CACHE_FOLDER}/models.json", *SHARED_FILES, *stored_logins, *links),
        login_files=[driver.home / _AUTH, *own.files_below, *own.files_above],
        left_out=[*redacted_paths(providers.without_routes(whole), merged(below, above))],
        provider_problems=list(providers.problems.values()),
    )


def _check(providers: Providers, model: str, driver: Driver) -> None:
    """Whether a provider that is left has the model shows when OpenCode is started for the health check."""
    chosen, problems = model.partition("/")[0], providers.problems
    for name, api in providers.apis.items():
        if chosen in ("", name):
            api.key.read()
    if driver.settings.require_login and (chosen in problems or (problems and not providers.apis)):
        raise AgentStartFailed(problems.get(chosen) or next(iter(problems.values())))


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
