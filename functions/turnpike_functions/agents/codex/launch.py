"""From a turn to the app-server's arguments and requests. Nothing here does I/O.

The server takes no profile, so the turn's settings go with the request that opens its thread. The few that it reads
only as it starts are arguments too, and hold no secret.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_functions.agents.codex import gate
from turnpike_functions.agents.codex.command import CodexOptions, Inputs, as_arguments, clean, put, switches
from turnpike_functions.agents.codex.configured import Configured

_SANDBOX_MODES = ("read-only", "workspace-write", "danger-full-access")
_SWITCHED_AT_START = ("features", "analytics", "feedback")
_READ_AT_START = (
    *("cli_auth_credentials_store", "forced_login_method", "forced_chatgpt_workspace_id"),
    *("chatgpt_base_url", "model_catalog_json", "model_provider"),
)
# A profile's relative paths start at the home, and a request's would start at the turn's directory.
_PATHS = (
    *("model_instructions_file", "experimental_compact_prompt_file", "model_catalog_json", "agents.*.config_file"),
    *("sandbox_workspace_write.writable_roots.*", "skills.config.*.path", "model_providers.*.auth.cwd"),
    *("debug.config_lockfile.export_dir", "debug.config_lockfile.load_path"),
)
_OF_A_PROVIDER = ("name", "requires_openai_auth")
_NO_REPOSITORY = "Not inside a trusted directory and skip_git_repo_check is false"


@dataclass(frozen=True)
class Launch:
    cwd: Path
    thread: JsonObject = field(repr=False)
    """The parameters of `thread/start` or `thread/resume`."""
    arguments: list[str] = field(default_factory=list)
    images: list[JsonObject] = field(default_factory=list)
    output_schema: object = None
    api_key: str = field(default="", repr=False)
    """The server ignores `CODEX_API_KEY`, so it is logged in with the key, which it keeps only in memory."""
    hook: str = ""
    """The command of the gate's hook, if the turn is gated."""
    refusal: str = ""
    """Why `exec` would not run this turn, where the server makes no such check."""

    @classmethod
    def of(
        cls, options: CodexOptions, configured: Configured, inputs: Inputs, tag: dict[str, str], api_key: str, hook: str
    ) -> Self:
        turn, settings = options.turn, _settings(options, configured, tag)
        policy = _approval_policy(options, configured, settings)
        thread = {
            "model": turn.model or None,
            "cwd": str(turn.cwd),
            "runtimeWorkspaceRoots": [str(path) for path in (turn.cwd, *options.directories)],
            "sandbox": options.sandbox,
            "approvalPolicy": policy,
            "config": dict(_dotted(settings)),
        }
        at_start = _at_start(options, settings, configured.provider_name) | {"sqlite_home": str(inputs.state)}
        # The server would exit at an `untrusted` in the home's file, which the turn's own policy displaces.
        at_start["approval_policy"] = "never" if policy == "never" else "on-request"
        if api_key:
            at_start["cli_auth_credentials_store"] = "ephemeral"
        if hook:
            at_start |= gate.SETTINGS | gate.hook_setting(hook)
        if configured.untrusted:  # To list a thread's MCP servers, the server reads the files anew, and starts them.
            at_start["projects"] = settings["projects"]
        return cls(
            cwd=turn.cwd,
            thread=thread,
            arguments=["app-server", *as_arguments(at_start.items())],
            images=[{"type": "localImage", "path": str(path)} for path in inputs.images],
            output_schema=options.request.output_schema,
            api_key=api_key,
            hook=hook,
            refusal="" if options.skips_git_check or configured.repository else _NO_REPOSITORY,
        )


def _settings(options: CodexOptions, configured: Configured, tag: dict[str, str]) -> JsonObject:
    settings = deepcopy(options.settings)
    settings.pop("bypass_hook_trust", None)  # `exec` ignores it, and the server would run any repository's hooks.
    settings = anchored(settings, configured.home)
    forced: JsonObject = {f"shell_environment_policy.set.{name}": value for name, value in tag.items()}
    if options.turn.is_gated:
        settings.pop("hooks", None)
        forced |= gate.SETTINGS
        if configured.untrusted:
            forced["projects"] = {folder: {"trust_level": "untrusted"} for folder in configured.untrusted}
    for key, value in forced.items():
        put(settings, key.split("."), value)
    return settings


def anchored(settings: JsonObject, home: Path) -> JsonObject:
    """The settings with an absolute path for each that starts at the home."""
    for pattern in _PATHS:
        settings = as_object(_anchored(settings, pattern.split("."), home))
    return settings


def _anchored(value: object, pattern: list[str], home: Path) -> object:
    """The value with absolute paths wherever the pattern leads. A `*` stands for any key or item."""
    if not pattern:
        return str(home / value) if isinstance(value, str) and value.partition("/")[0] != "~" else value
    key, *rest = pattern
    if isinstance(value, dict):
        return {name: _anchored(inner, rest, home) if key in ("*", name) else inner for name, inner in value.items()}
    return [_anchored(item, rest, home) for item in value] if key == "*" and isinstance(value, list) else value


def _approval_policy(options: CodexOptions, configured: Configured, settings: JsonObject) -> object:
    """`exec` asks for no approvals, whatever the setting, unless a model is to review them."""
    if not (options.turn.waits_for_input or configured.reviews_itself):
        return "never"
    policy = settings.pop("approval_policy", "never")  # The server takes `untrusted` only as a parameter.
    return "on-request" if policy == "on-failure" else policy


def _at_start(options: CodexOptions, settings: JsonObject, provider: str) -> JsonObject:
    tables = {key: settings[key] for key in _SWITCHED_AT_START if key in settings}
    at_start = dict(switches(tables, plain=())) | {key: settings[key] for key in _READ_AT_START if key in settings}
    if options.sandbox in _SANDBOX_MODES:  # Otherwise the server complains of a sandbox that the turn does not use.
        at_start["sandbox_mode"] = options.sandbox
    # The server starts no turn with another provider than its own. The rest of the table may hold secrets.
    if table := as_object(as_object(settings.get("model_providers")).get(provider)):
        at_start["model_providers"] = {provider: {key: table[key] for key in _OF_A_PROVIDER if key in table}}
    if "openai_base_url" in settings or "model_provider" in settings:
        at_start["features.api_key_model_discovery"] = False  # It would take the key to the usual address.
    return at_start


def _dotted(table: JsonObject, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value under its whole path, since a table would displace what arguments have set inside it."""
    for key, value in table.items():
        if isinstance(value, dict) and not any("." in inner for inner in value):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield clean(prefix + key), _cleaned(value)


def _cleaned(value: object) -> object:
    if isinstance(value, dict):
        return {clean(key): _cleaned(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    return clean(value) if isinstance(value, str) else value
