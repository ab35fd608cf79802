"""Claude Code in a sandbox: the operator's login goes to the proxy, and the rest of its configuration goes inside.

All of this blocks, and raises `AgentStartFailed`.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from turnpike_core.agents.claude.options import Options, present
from turnpike_core.agents.claude.resolve import default_options
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed, InvalidRequest
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_functions.agents.claude import command
from turnpike_functions.agents.claude.home import LASTING
from turnpike_functions.agents.claude.login import MANAGED_SETTINGS, state_file
from turnpike_functions.agents.claude.proxy_login import (
    KEY_VARIABLES,
    LOGIN_VARIABLE,
    URL_VARIABLE,
    has_key,
    model_api,
    refuse_live_address,
    refuse_visible_logins,
    variables_after,
    why_no_key,
    without_login,
)
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.driver import Driver, shown_or_refused
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.redaction import redacted_paths, without_mcp_secrets, without_url_logins
from turnpike_functions.agents.settings_files import read_settings
from turnpike_functions.agents.shown_files import links_to, matching, program_files, with_linked_entries
from turnpike_functions.hosts.base import Job
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, Needs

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


def needs(driver: Driver, executable: Path, live: LiveSettings) -> CliNeeds:
    """`driver` is the operator's."""
    options, home, inside = _default_options(live), driver.home, driver.entry.default_home
    login_files = [state_file(home, driver.environment), home / "settings.json"]
    state, user = map(read_settings, login_files)
    refuse_visible_logins(options)
    loaded = [state, user] if "user" in options.setting_sources else [state]
    given = as_object(options.settings)
    operators = variables_after({**driver.environment, **options.env}, [*loaded, given])
    refuse_live_address(operators, variables_after(options.env, [given]))

    variables = {
        name: value for name, value in variables_after(driver.environment, [state]).items() if _passes(name, driver)
    }
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}  # The proxy would refuse it, with a warning.
    if api := model_api(operators):
        # The kind of variable decides the CLI's headers, and its default model.
        variables |= {api.key.variable.removesuffix("_FILE"): PLACEHOLDER_KEY, URL_VARIABLE: api.inside_url}
    elif driver.settings.require_login:
        raise AgentStartFailed(why_no_key(home, [*loaded, given], user))
    elif URL_VARIABLE in operators:
        variables[URL_VARIABLE] = _without_user(operators[URL_VARIABLE])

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
            shown_or_refused(f"options.{name}", setup.cwd / path, job)
    if isinstance(settings := options.settings or {}, str):
        settings = command.read_settings(shown_or_refused("options.settings", setup.cwd / settings, job), setup)
    elif "settings" not in own:
        settings = without_login(settings, as_object(settings.get("env")))
    env = {name: value for name, value in options.env.items() if "env" in own or not LOGIN_VARIABLE.fullmatch(name)}

    layers = [*_project_settings(setup, job), settings]
    if granted.apis and has_key(variables_after(env, layers), layers):  # The proxy would bill this turn to the handler.
        env = {**dict.fromkeys(KEY_VARIABLES), URL_VARIABLE: _without_user(granted.apis[0].base_url), **env}
    # WebFetch would first ask Anthropic about each domain, which the proxy refuses.
    changes = {"env": env, "settings": {"skipWebFetchPreflight": True, **settings}}
    return replace(setup, options=options.model_copy(update=changes))


def _copies(driver: Driver, state: JsonObject, user: JsonObject) -> tuple[dict[str, JsonObject], list[str]]:
    """The files of a sandbox's home, and the settings that they lack."""
    servers = {"mcpServers": state["mcpServers"]} if state.get("mcpServers") else {}
    settings = without_login(user, (name for name in as_object(user.get("env")) if _passes(name, driver)))
    settings.pop("pluginConfigs", None)
    files = {name: read_settings(driver.home / name) for name in _COPIED}
    files |= {"settings.json": settings, ".claude.json": without_mcp_secrets(servers)}
    files = {name: without_url_logins(file) for name, file in files.items()}
    left_out = [*redacted_paths(user, files["settings.json"], "settings.json's ")]
    left_out += redacted_paths(servers, files[".claude.json"])
    return files, [path for path in left_out if not LOGIN_VARIABLE.fullmatch(path.rpartition(".")[2])]


def _default_options(live: LiveSettings) -> Options:
    try:
        return default_options(live, gate=False, waits=False)
    except InvalidRequest as error:
        raise AgentStartFailed(str(error)) from None


def _passes(name: str, driver: Driver) -> bool:
    return bool(_HARMLESS.fullmatch(name)) or name in driver.settings.sandbox_variables


def _project_settings(setup: Setup, job: Job) -> Iterable[JsonObject]:
    for source, name in (("project", "settings.json"), ("local", "settings.local.json")):
        if source in setup.options.setting_sources:
            with suppress(OSError):
                yield read_settings(job.shown(setup.cwd / ".claude" / name))


def _without_user(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)
