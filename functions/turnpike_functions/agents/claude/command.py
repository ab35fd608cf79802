"""A setup as the CLI takes it. What may be large or secret goes in a file or in `initialize`, never on argv."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from turnpike_core.agents.claude.options import CustomPrompt, Flag, Initialize, Options
from turnpike_core.agents.claude.refusals import HOOKLESS_VARIABLES, check_values
from turnpike_core.errors import AgentStartFailed, InvalidRequest
from turnpike_core.runtime.files import read_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_functions.agents.claude.sdk import SDK_VERSION
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.settings_files import MAX_SETTINGS_BYTES

# Nothing would honour what these tools schedule, since the process ends with the turn.
SCHEDULING_TOOLS = ("CronCreate", "CronDelete", "CronList", "Monitor", "ScheduleWakeup")
# These variables, as an enclosing Claude Code leaves them, would break the mirror or revive a stopped turn.
_NOT_INHERITED = ("CLAUDECODE", "CLAUDE_CODE_SKIP_PROMPT_HISTORY", "CLAUDE_CODE_RESUME_INTERRUPTED_TURN")
# Sessions on one handler share a home, so `SendMessage` would let any of them prompt the others.
_DEFAULT_SETTINGS = {"crossSessionInbound": "refuse"}
_GATED_SETTINGS = {"disableAllHooks": False, "disableSkillShellExecution": True}
_MAX_RULES_ON_ARGV = 16_000
_BUILT_IN_TOOL = re.compile(r"[A-Za-z]{1,40}")


def arguments(setup: Setup, resumed: str | None, native_id: str, scratch: Path) -> list[str]:
    options = setup.options
    argv = ["--output-format=stream-json", "--input-format=stream-json", "--verbose", *_table_flags(options)]
    values = {
        "resume": resumed,
        "session-id": native_id if native_id != resumed else None,
        "resume-session-at": options.resume_session_at,
        "resume-drops-turn": options.resume_drops_turn,
        "model": options.model or None,
        "max-turns": options.max_turns,
        "max-budget-usd": options.max_budget_usd,
        "task-budget": options.task_budget and options.task_budget.total,
        "tools": ",".join(options.tools) if isinstance(options.tools, list) else options.tools and "default",
        "permission-prompt-tool": "stdio" if setup.asks else None,
        "prompt-suggestions": "true" if options.prompt_suggestions else None,
        **_thinking(options),
    }
    argv += [f"--{name}={value}" for name, value in values.items() if value is not None]
    argv += ["--fork-session"] if options.fork_session else []
    argv += [f"--add-dir={directory}" for directory in options.additional_directories]
    argv += [f"--plugin-dir={plugin.path}" for plugin in options.plugins]

    lists = {"allowedTools": _allowed(options), "disallowedTools": _denied(options)}
    if _has_many_rules(options):  # `late_settings` has all the rules, but only a flag hides a whole tool.
        lists = {"disallowedTools": sorted(filter(_BUILT_IN_TOOL.fullmatch, set(_denied(options))))[:400]}
    argv += [f"--{flag}={','.join(rules)}" for flag, rules in lists.items() if rules]
    argv.append(settings_flag(setup, scratch))
    if options.mcp_servers:
        argv.append(f"--mcp-config={_write(scratch / 'mcp.json', {'mcpServers': options.mcp_servers})}")
    return argv + [f"--{flag}" if value is None else f"--{flag}={value}" for flag, value in options.extra_args.items()]


def settings(setup: Setup) -> JsonObject:
    given = setup.options.settings
    merged: JsonObject = {**_DEFAULT_SETTINGS}
    merged |= read_settings(setup.cwd / given, setup) if isinstance(given, str) else given or {}
    if setup.options.sandbox is not None:
        merged["sandbox"] = setup.options.sandbox
    return merged | _GATED_SETTINGS if setup.gate else merged


def settings_flag(setup: Setup, scratch: Path) -> str:
    return f"--settings={_write(scratch / 'settings.json', settings(setup))}"


def late_settings(setup: Setup) -> JsonObject | None:
    """Tool rules that are too many for argv. They are sent once the CLI runs, as it reads no settings over 2 MiB."""
    if not _has_many_rules(setup.options):
        return None
    own = as_object(settings(setup).get("permissions"))
    lists = {"allow": _allowed(setup.options), "deny": _denied(setup.options)}
    merged = {
        key: [*given, *rules] if isinstance(given := own.get(key), list) else rules for key, rules in lists.items()
    }
    return {"permissions": own | merged}


def initialization(options: Options) -> JsonObject:
    """What the `initialize` request carries besides the hooks."""
    names = {name for name, field in Options.model_fields.items() if Initialize() in field.metadata}
    request = options.model_dump(include=names, by_alias=True, exclude_none=True)
    prompt = options.system_prompt
    request["systemPromptSnapshot"] = prompt.snapshot
    if isinstance(prompt, CustomPrompt):
        request["systemPrompt"] = [prompt.prompt] if isinstance(prompt.prompt, str) else prompt.prompt
    else:
        request["appendSystemPrompt"] = prompt.append or None
        request["excludeDynamicSections"] = prompt.exclude_dynamic_sections
    request["jsonSchema"] = options.output_format and options.output_format.json_schema
    request["skills"] = options.skills if isinstance(options.skills, list) else None
    return {key: value for key, value in request.items() if value is not None}


def variables(setup: Setup, scratch: Path, inherited: Mapping[str, str]) -> dict[str, str | None]:
    """The changes to the inherited environment."""
    changes: dict[str, str | None] = {
        **dict.fromkeys((*_NOT_INHERITED, *(HOOKLESS_VARIABLES if setup.asks else ()))),
        # The CLI's own notes stay on one machine, and would outlive a deleted session.
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": inherited.get("CLAUDE_CODE_DISABLE_AUTO_MEMORY", "1"),
        "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
        "CLAUDE_AGENT_SDK_VERSION": SDK_VERSION,
        "CLAUDE_CODE_SDK_READS_SESSION_STATE": "1",
        "PATH": inherited.get("PATH"),
        "PWD": str(setup.cwd),
        "TMPDIR": str(scratch / "tmp"),
        "CLAUDE_CODE_TMPDIR": str(scratch / "tmp"),
        **({"CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING": "true"} if setup.options.enable_file_checkpointing else {}),
        # Without this, a deferred call of a tool that is gone would fail every prompt of the process.
        **({"CLAUDE_CODE_DROP_UNAVAILABLE_DEFERRED_TOOL": "1"} if setup.waits else {}),
        **setup.bus,
        **setup.options.env,
    }
    # The CLI copies PATH into its shell snapshots, and nothing else in them says whose they are.
    return changes | {"PATH": os.pathsep.join((changes["PATH"] or os.defpath, str(scratch / "bin")))}


def _table_flags(options: Options) -> Iterator[str]:
    for name, field in Options.model_fields.items():
        value = getattr(options, name)
        for flag in field.metadata:
            if not isinstance(flag, Flag) or value is None or value is False:
                continue
            text = ",".join(value) if isinstance(value, list) else value
            yield flag.name if value is True else f"{flag.name}={text}"


def _thinking(options: Options) -> dict[str, object]:
    if (thinking := options.thinking) is None:
        return {"max-thinking-tokens": options.max_thinking_tokens}
    if thinking.type == "disabled":
        return {"thinking": "disabled"}
    amount = {"max-thinking-tokens": thinking.budget_tokens} if thinking.budget_tokens else {"thinking": "adaptive"}
    return {**amount, "thinking-display": thinking.display}


def _has_many_rules(options: Options) -> bool:
    return sum(len(rule) + 1 for rule in (*_allowed(options), *_denied(options))) > _MAX_RULES_ON_ARGV


def _allowed(options: Options) -> list[str]:
    skills = ["Skill"] if options.skills == "all" else [f"Skill({name})" for name in options.skills or ()]
    return [*options.allowed_tools, *skills]


def _denied(options: Options) -> list[str]:
    named = [*options.allowed_tools, *(options.tools if isinstance(options.tools, list) else ())]
    asked_for = {rule.partition("(")[0] for rule in named}
    return [*options.disallowed_tools, *(tool for tool in SCHEDULING_TOOLS if tool not in asked_for)]


def read_settings(path: Path, setup: Setup) -> JsonObject:
    try:
        if not path.is_file():
            raise ValueError("it is not a file on this handler")
        if not isinstance(read := jsonio.loads(read_regular(path, MAX_SETTINGS_BYTES)), dict):
            raise ValueError("it does not hold a JSON object")
        check_values(Options.model_validate({"settings": read}), "options", gate=setup.gate, waits=setup.waits)
    except (OSError, ValueError, InvalidRequest) as error:
        raise AgentStartFailed(f'options.settings "{path}" cannot be used: {error}') from None
    return read


def _write(path: Path, value: JsonObject) -> Path:
    path.touch(mode=0o600)
    path.write_bytes(jsonio.dumps(value))
    return path
