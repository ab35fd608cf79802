"""The operator's login, which a sandbox's proxy holds for Claude Code. This blocks, and raises `AgentStartFailed`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from turnpike_core.agents.claude.options import Options
from turnpike_core.errors import AgentStartFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.claude import clouds
from turnpike_functions.agents.claude.login import MANAGED_SETTINGS
from turnpike_functions.agents.settings_files import read_settings
from turnpike_functions.hosts.grant import ModelApi
from turnpike_functions.hosts.keys import Key

_TOKEN, _API_KEY = "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"
KEY_VARIABLES = (_TOKEN, _API_KEY, "CLAUDE_CODE_OAUTH_TOKEN")  # The CLI prefers them in this order.
URL_VARIABLE, _HEADERS = "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS"
_ANTHROPIC = "https://api.anthropic.com"
# These variables hold a login to the model, or say where it is sent.
LOGIN_VARIABLE = re.compile(
    r"ANTHROPIC_\w*(KEY|TOKEN|URL|HEADERS|SOCKET)(_FILE)?|CLAUDE_CODE_(OAUTH_|CLIENT_KEY)\w*|(?i:(https?|all)_proxy)"
)
_HELPERS = (
    *("apiKeyHelper", "customHeadersHelper", "otelHeadersHelper", "proxyAuthHelper"),
    *("awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh"),
)
_GIVE_A_KEY = "set ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN or CLAUDE_CODE_OAUTH_TOKEN, or name a file with its _FILE"


def model_api(operators: Mapping[str, str]) -> ModelApi | None:
    """The API and the key that the CLI would use."""
    if clouds.is_chosen(operators):
        raise AgentStartFailed(
            "the sandbox's proxy cannot sign requests for Bedrock, Vertex or Foundry; unset CLAUDE_CODE_USE_* and name "
            "a gateway that speaks Anthropic's API in ANTHROPIC_BASE_URL, or run this handler with `isolation: none`"
        )
    keys = {name: key for name in KEY_VARIABLES if (key := Key.named(name, operators))}
    if not (variable := next(iter(keys), None)):
        return None
    keys[variable].read()  # A file that cannot be read is the handler's problem, and not the model's.
    lines = (line.partition(":") for line in operators.get(_HEADERS, "").splitlines())
    headers = {name.strip(): value.strip() for name, colon, value in lines if colon}
    if variable == _TOKEN and _API_KEY in keys:  # The CLI sends both.
        headers["x-api-key"] = keys[_API_KEY].read()
    base_url = operators.get(URL_VARIABLE, _ANTHROPIC).rstrip("/")
    api = ModelApi("anthropic", "anthropic", base_url, keys[variable], "authorization", headers)
    return replace(api, header="x-api-key") if variable == _API_KEY else api


def why_no_key(home: Path, layers: list[JsonObject], user: JsonObject) -> str:
    if any(layer.get("apiKeyHelper") for layer in layers):
        return (
            "Claude Code's apiKeyHelper would give its key to the sandbox; "
            "have it write the key to a file instead, and name that in ANTHROPIC_API_KEY_FILE"
        )
    if has_key(variables_after({}, [user]), []):
        return (
            f"Claude Code's key is in {home / 'settings.json'}, which turns do not load; "
            f'put `settingSources: ["user"]` in the live setting `options`, or {_GIVE_A_KEY}'
        )
    return (
        f"Claude Code has no key for the sandbox's proxy to add, and a stored login will not do; {_GIVE_A_KEY}. "
        "`claude setup-token` makes a token for a subscription. If requests bring their keys, switch require_login off"
    )


def refuse_visible_logins(options: Options) -> None:
    """The CLI reads these files as they are, so the sandbox has them whole."""
    files = [MANAGED_SETTINGS, *sorted(MANAGED_SETTINGS.with_suffix(".d").glob("*.json"))]
    files += [Path(options.settings)] if isinstance(options.settings, str) and options.settings.startswith("/") else []
    for file in files:
        settings = read_settings(file)
        found = [*filter(LOGIN_VARIABLE.fullmatch, variables_after({}, [settings])), *filter(settings.get, _HELPERS)]
        if found or clouds.is_chosen(variables_after({}, [settings])):
            raise AgentStartFailed(
                f"every sandbox would read {file}, which sets {', '.join(found) or 'a cloud'}; "
                "take that out, and give the login in the handler's environment"
            )


def refuse_live_address(operators: Mapping[str, str], live: Mapping[str, str]) -> None:
    """Whoever reaches the engine can change a live setting, so one never says where the handler's own key goes."""
    if URL_VARIABLE not in live:
        return
    for name in (*KEY_VARIABLES, *(f"{key}_FILE" for key in KEY_VARIABLES), _HEADERS):
        if name in operators and (name not in live or name.endswith("_FILE")):
            raise AgentStartFailed(
                f"the live setting `options` would send the handler's {name} to its own {URL_VARIABLE}; "
                "set that address in the handler's environment instead"
            )


def variables_after(environment: Mapping[str, str | None], layers: Iterable[JsonObject]) -> dict[str, str]:
    """The variables that are set once the CLI has applied these settings."""
    merged = {**environment, **{name: v for layer in layers for name, v in as_object(layer.get("env")).items()}}
    return {name: str(value) for name, value in merged.items() if value not in (None, "")}


def without_login(settings: JsonObject, variables: Iterable[str]) -> JsonObject:
    """The settings with no helper, and with those of the named variables that are no part of a login."""
    kept = {key: value for key, value in settings.items() if key not in (*_HELPERS, "env")}
    env = {name: settings["env"][name] for name in variables if not LOGIN_VARIABLE.fullmatch(name)}
    return kept | {"env": env} if env else kept


def has_key(variables: Mapping[str, str], layers: Iterable[JsonObject]) -> bool:
    in_header = re.search(r"(?im)^\s*(x-api-key|authorization)\s*:", variables.get(_HEADERS, ""))
    return bool(
        in_header or variables.keys() & KEY_VARIABLES or any(as_text(layer.get("apiKeyHelper")) for layer in layers)
    )
