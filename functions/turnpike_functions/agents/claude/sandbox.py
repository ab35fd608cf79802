"""Claude Code in a sandbox: the operator's login goes to the proxy, and the rest of its configuration goes inside.

All of this blocks, and raises `AgentStartFailed`.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from turnpike_core.agents.claude.options import Options, present
from turnpike_core.agents.claude.resolve import default_options
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed, InvalidRequest
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.claude import clouds, command
from turnpike_functions.agents.claude.home import LASTING
from turnpike_functions.agents.claude.login import MANAGED_SETTINGS, state_file
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.redaction import redacted_paths, without_mcp_secrets, without_url_logins
from turnpike_functions.agents.settings_files import read_settings
from turnpike_functions.agents.shown_files import links_to, matching, program_files, with_linked_entries
from turnpike_functions.hosts.base import Job
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, ModelApi, Needs
from turnpike_functions.hosts.keys import Key

_TOKEN, _API_KEY = "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"
_KEYS = (_TOKEN, _API_KEY, "CLAUDE_CODE_OAUTH_TOKEN")  # The CLI prefers them in this order.
_URL, _HEADERS = "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS"
_ANTHROPIC = "https://api.anthropic.com"
# These variables hold a login to the model, or say where it is sent.
_LOGIN = re.compile(
    r"ANTHROPIC_\w*(KEY|TOKEN|URL|HEADERS|SOCKET)(_FILE)?|CLAUDE_CODE_(OAUTH_|CLIENT_KEY)\w*|(?i:(https?|all)_proxy)"
)
_HELPERS = (
    *("apiKeyHelper", "customHeadersHelper", "otelHeadersHelper", "proxyAuthHelper"),
    *("awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh"),
)
_HARMLESS = re.compile(
    r"ANTHROPIC_(BETAS|MODEL|SMALL_FAST_MODEL|(DEFAULT_[A-Z]+_MODEL|CUSTOM_MODEL_OPTION)\w*)"
    r"|CLAUDE_CODE_((DISABLE|MAX)_\w+|\w+_MS|EFFORT_LEVEL|SUBAGENT_MODEL|AUTO_COMPACT_WINDOW|ATTRIBUTION_HEADER"
    r"|FILE_READ_MAX_\w+|ENABLE_(TASKS|FINE_GRAINED_TOOL_STREAMING)|EXPERIMENTAL_AGENT_TEAMS|SHELL)"
    r"|CLAUDE_(AUTOCOMPACT_PCT_OVERRIDE|BASH_MAINTAIN_PROJECT_WORKING_DIR|STREAM_\w+_MS)"
    r"|DISABLE_(AUTO_COMPACT|COMPACT|INTERLEAVED_THINKING|PROMPT_CACHING\w*)|ENABLE_(TOOL_SEARCH|PROMPT_CACHING_1H)"
    r"|MAX_(THINKING_TOKENS|MCP_OUTPUT_TOKENS|STRUCTURED_OUTPUT_RETRIES)|API_TIMEOUT_MS|MCP_(TOOL_)?TIMEOUT"
    r"|BASH_(DEFAULT_TIMEOUT_MS|MAX_TIMEOUT_MS|MAX_OUTPUT_LENGTH)"
)
_LINKED = (
    *("*.md", "agents", "commands", "hooks", "output-styles", "rules", "skills", "workflows"),
    # The rest of a marketplace is a clone, whose configuration may hold a token.
    *("plugins/cache", "plugins/marketplaces/*/.claude-plugin"),
)
SHELL_PROFILES = (".bash_login", ".bash_profile", ".bashrc", ".profile", ".zlogin", ".zprofile", ".zshenv", ".zshrc")
"""The CLI runs these with no tool call, and they can change what an allowed command does."""
_COPIED = ("plugins/installed_plugins.json", "plugins/known_marketplaces.json")
_GIVE_A_KEY = "set ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN or CLAUDE_CODE_OAUTH_TOKEN, or name a file with its _FILE"


def needs(driver: Driver, executable: Path, live: LiveSettings) -> CliNeeds:
    """`driver` is the operator's."""
    options, home, inside = _default_options(live), driver.home, driver.entry.default_home
    login_files = [state_file(home, driver.environment), home / "settings.json"]
    state, user = map(read_settings, login_files)
    _refuse_visible_logins(options)
    loaded = [state, user] if "user" in options.setting_sources else [state]
    given = as_object(options.settings)
    operators = _applied({**driver.environment, **options.env}, [*loaded, given])
    _refuse_live_address(operators, _applied(options.env, [given]))

    variables = {name: value for name, value in _applied(driver.environment, [state]).items() if _passes(name, driver)}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}  # The proxy would refuse it, with a warning.
    if api := _api(operators):
        # The kind of variable decides the CLI's headers, and its default model.
        variables |= {api.key.variable.removesuffix("_FILE"): PLACEHOLDER_KEY, _URL: api.inside_url}
    elif driver.settings.require_login:
        raise AgentStartFailed(_why_no_key(home, [*loaded, given], user))
    elif _URL in operators:
        variables[_URL] = _without_user(operators[_URL])

    files, left_out = _copies(driver, state, user)
    links = links_to(home, matching(home, _LINKED), under=inside)
    managed = [MANAGED_SETTINGS.parent] if os.access(MANAGED_SETTINGS.parent, os.R_OK) else []
    return CliNeeds(
        programs=[*program_files(executable, driver.environment), *managed, *with_linked_entries(links.values())],
        apis=[api] if api else [],
        variables=variables,
        files={f"{inside}/{name}": jsonio.dumps(file) for name, file in files.items() if file},
        links=links,
        kept=LASTING,
        login_files=login_files,
        left_out=left_out,
    )


def confined(setup: Setup, request: JsonObject, granted: Needs, job: Job) -> Setup:
    """The setup as a sandbox may see it: without the operator's login, and with its settings file read."""
    options, own = setup.options, present(request.get("options"))
    paths = {"pathToClaudeCodeExecutable": options.path_to_claude_code_executable, "debugFile": options.debug_file}
    for name, path in paths.items():
        if path:
            _shown(name, setup.cwd / path, job)
    if isinstance(settings := options.settings or {}, str):
        settings = command.read_settings(_shown("settings", setup.cwd / settings, job), setup)
    elif "settings" not in own:
        settings = _without_login(settings, as_object(settings.get("env")))
    env = {name: value for name, value in options.env.items() if "env" in own or not _LOGIN.fullmatch(name)}

    layers = [*_project_settings(setup, job), settings]
    if granted.apis and _has_key(_applied(env, layers), layers):  # The proxy would bill this turn to the handler.
        env = {**dict.fromkeys(_KEYS), _URL: _without_user(granted.apis[0].base_url), **env}
    # WebFetch would first ask Anthropic about each domain, which the proxy refuses.
    changes = {"env": env, "settings": {"skipWebFetchPreflight": True, **settings}}
    return replace(setup, options=options.model_copy(update=changes))


def _copies(driver: Driver, state: JsonObject, user: JsonObject) -> tuple[dict[str, JsonObject], list[str]]:
    """The files of a sandbox's home, and the settings that they lack."""
    servers = {"mcpServers": state["mcpServers"]} if state.get("mcpServers") else {}
    settings = _without_login(user, (name for name in as_object(user.get("env")) if _passes(name, driver)))
    settings.pop("pluginConfigs", None)
    files = {name: read_settings(driver.home / name) for name in _COPIED}
    files |= {"settings.json": settings, ".claude.json": without_mcp_secrets(servers)}
    files = {name: without_url_logins(file) for name, file in files.items()}
    left_out = [*redacted_paths(user, files["settings.json"], "settings.json's ")]
    left_out += redacted_paths(servers, files[".claude.json"])
    return files, [path for path in left_out if not _LOGIN.fullmatch(path.rpartition(".")[2])]


def _api(operators: Mapping[str, str]) -> ModelApi | None:
    """The API and the key that the CLI would use."""
    if clouds.is_chosen(operators):
        raise AgentStartFailed(
            "the sandbox's proxy cannot sign requests for Bedrock, Vertex or Foundry; unset CLAUDE_CODE_USE_* and name "
            "a gateway that speaks Anthropic's API in ANTHROPIC_BASE_URL, or run this handler with `isolation: none`"
        )
    keys = {name: key for name in _KEYS if (key := Key.named(name, operators))}
    if not (variable := next(iter(keys), None)):
        return None
    keys[variable].read()  # A file that cannot be read is the handler's problem, and not the model's.
    lines = (line.partition(":") for line in operators.get(_HEADERS, "").splitlines())
    headers = {name.strip(): value.strip() for name, colon, value in lines if colon}
    if variable == _TOKEN and _API_KEY in keys:  # The CLI sends both.
        headers["x-api-key"] = keys[_API_KEY].read()
    base_url = operators.get(_URL, _ANTHROPIC).rstrip("/")
    api = ModelApi("anthropic", "anthropic", base_url, keys[variable], "authorization", headers)
    return replace(api, header="x-api-key") if variable == _API_KEY else api


def _why_no_key(home: Path, layers: list[JsonObject], user: JsonObject) -> str:
    if any(layer.get("apiKeyHelper") for layer in layers):
        return (
            "Claude Code's apiKeyHelper would give its key to the sandbox; "
            "have it write the key to a file instead, and name that in ANTHROPIC_API_KEY_FILE"
        )
    if _has_key(_applied({}, [user]), []):
        return (
            f"Claude Code's key is in {home / 'settings.json'}, which turns do not load; "
            f'put `settingSources: ["user"]` in the live setting `options`, or {_GIVE_A_KEY}'
        )
    return (
        f"Claude Code has no key for the sandbox's proxy to add, and a stored login will not do; {_GIVE_A_KEY}. "
        "`claude setup-token` makes a token for a subscription. If requests bring their keys, switch require_login off"
    )


def _refuse_visible_logins(options: Options) -> None:
    """The CLI reads these files as they are, so the sandbox has them whole."""
    files = [MANAGED_SETTINGS, *sorted(MANAGED_SETTINGS.with_suffix(".d").glob("*.json"))]
    files += [Path(options.settings)] if isinstance(options.settings, str) and options.settings.startswith("/") else []
    for file in files:
        settings = read_settings(file)
        found = [*filter(_LOGIN.fullmatch, _applied({}, [settings])), *filter(settings.get, _HELPERS)]
        if found or clouds.is_chosen(_applied({}, [settings])):
            raise AgentStartFailed(
                f"every sandbox would read {file}, which sets {', '.join(found) or 'a cloud'}; "
                "take that out, and give the login in the handler's environment"
            )


def _refuse_live_address(operators: Mapping[str, str], live: Mapping[str, str]) -> None:
    """Whoever reaches the engine can change a live setting, so one never says where the handler's own key goes."""
    if _URL not in live:
        return
    for name in (*_KEYS, *(f"{key}_FILE" for key in _KEYS), _HEADERS):
        if name in operators and (name not in live or name.endswith("_FILE")):
            raise AgentStartFailed(
                f"the live setting `options` would send the handler's {name} to its own {_URL}; "
                "set that address in the handler's environment instead"
            )


def _default_options(live: LiveSettings) -> Options:
    try:
        return default_options(live, gate=False, waits=False)
    except InvalidRequest as error:
        raise AgentStartFailed(str(error)) from None


def _applied(environment: Mapping[str, str | None], layers: Iterable[JsonObject]) -> dict[str, str]:
    """The variables that are set once the CLI has applied these settings."""
    merged = {**environment, **{name: v for layer in layers for name, v in as_object(layer.get("env")).items()}}
    return {name: str(value) for name, value in merged.items() if value not in (None, "")}


def _passes(name: str, driver: Driver) -> bool:
    return bool(_HARMLESS.fullmatch(name)) or name in driver.settings.sandbox_variables


def _without_login(settings: JsonObject, variables: Iterable[str]) -> JsonObject:
    """The settings with no helper, and with those of the named variables that are no part of a login."""
    kept = {key: value for key, value in settings.items() if key not in (*_HELPERS, "env")}
    env = {name: settings["env"][name] for name in variables if not _LOGIN.fullmatch(name)}
    return kept | {"env": env} if env else kept


def _has_key(variables: Mapping[str, str], layers: Iterable[JsonObject]) -> bool:
    in_header = re.search(r"(?im)^\s*(x-api-key|authorization)\s*:", variables.get(_HEADERS, ""))
    return bool(in_header or variables.keys() & _KEYS or any(as_text(layer.get("apiKeyHelper")) for layer in layers))


def _project_settings(setup: Setup, job: Job) -> Iterable[JsonObject]:
    for source, name in (("project", "settings.json"), ("local", "settings.local.json")):
        if source in setup.options.setting_sources:
            with suppress(OSError):
                yield read_settings(job.shown(setup.cwd / ".claude" / name))


def _shown(option: str, path: Path, job: Job) -> Path:
    try:
        return job.shown(path)
    except OSError as error:
        raise AgentStartFailed(f"options.{option} cannot be used: {error}") from None


def _without_user(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)
