"""What a turn ran without, read from the CLI's lines and put as warnings. No I/O."""

from collections.abc import Iterable, Iterator
from itertools import islice

from turnpike_core.agents.claude.options import Options
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_objects, as_text
from turnpike_core.values.text import printable, quoted
from turnpike_functions.agents.protocol import input_withdrawn

_KEPT = 100
_REFUSED_KEPT = 10_000
_ASK_A_PERSON = 'have a person asked with on_input: "wait"'
_TOOL_NAMES = {"Agent": "Task"}  # These are spelt as in the `init` line.
_LOST_WORKTREE = "for this session no longer exists"


class Omissions:
    """Collects one turn's warnings."""

    def __init__(self, options: Options, known: Iterable[TurnWarning] = (), *, waits: bool = False) -> None:
        self.lasting = False
        """Whether something was left out that the CLI would go on without, and not mention again."""
        self.servers: list[JsonObject] = []
        """The MCP servers as the turn began."""
        self._options, self._waits = options, waits
        self._found: dict[TurnWarning, None] = {}
        self._began = False
        self._refused: set[str] = set()
        """The ids of the calls that the handler itself kept from running. The CLI lists them among its own denials."""
        self._add(known)

    def note(self, line: JsonObject) -> None:
        if line.get("type") == "system" and line.get("subtype") == "init" and not self._began:
            self._began, self.servers = True, as_objects(line.get("mcp_servers"))
            self._add(_not_loaded(line, self._options))
            self.note_servers(server for server in self.servers if server.get("status") != "pending")
        denied = (call for call in _denials(line) if as_text(call.get("tool_use_id")) not in self._refused)
        tools = dict.fromkeys(as_text(call.get("tool_name")) for call in denied)
        self._add(_permission_denied(tool, waits=self._waits) for tool in tools)
        self._add(_reported(line))

    def note_servers(self, servers: Iterable[JsonObject]) -> None:
        for server in servers:
            if (status := as_text(server.get("status"))) not in ("connected", "disabled"):
                self._add([_server_failed(server.get("name"), f"its status is {quoted(status)}")])

    def note_stderr(self, said: str) -> None:
        if _LOST_WORKTREE in said:
            message = (
                "the git worktree that the agent had entered is not at its old path on this handler, so the turn ran "
                "in the session's directory; give all handlers the same workspace_root"
            )
            self._add([TurnWarning(code="worktree_left", message=message)])

    def note_refused(self, call_id: str) -> None:
        if len(self._refused) < _REFUSED_KEPT:
            self._refused.add(call_id)

    def note_denial(self, tool: str, reason: str, *, by_gate: bool) -> None:
        if by_gate:
            message = f"the approval gate denied the tool {quoted(tool)}: {_said(reason)}; allow it in the policy"
        else:
            message = f"a call of the tool {quoted(tool)} was denied: {_said(reason)}"
        if "(needs_approval)" in reason and not self._waits:
            message += f", or {_ASK_A_PERSON}"
        self._add([TurnWarning(code="tool_denied", message=message)])

    def applied_to(self, outcome: Outcome) -> Outcome:
        return outcome.warned(self._found)

    def _add(self, warnings: Iterable[TurnWarning]) -> None:
        for warning in islice(warnings, _KEPT):
            self.lasting |= warning.code in ("directory_missing", "model_fallback", "settings_ignored")
            if len(self._found) < _KEPT:
                self._found[warning] = None


def directory_missing(directory: str) -> TurnWarning:
    message = f"options.additionalDirectories names {quoted(directory)}, which is not a directory on the handler"
    return TurnWarning(code="directory_missing", message=message)


def no_structured_output() -> TurnWarning:
    message = "the agent answered without the output that options.outputFormat asks for; ask again"
    return TurnWarning(code="structured_output_missing", message=message)


def _not_loaded(init: JsonObject, options: Options) -> Iterator[TurnWarning]:
    listed = {as_text(server.get("name")) for server in as_objects(init.get("mcp_servers"))}
    errors = {as_text(error.get("name")): error.get("message") for error in as_objects(init.get("mcp_server_errors"))}
    for name in dict.fromkeys((*errors, *options.mcp_servers)):
        if name not in listed:
            yield _server_failed(name, _said(errors.get(name)) or "Claude Code did not load it")
    for error in as_objects(init.get("plugin_errors")):
        plugin = quoted(as_text(error.get("path")) or as_text(error.get("plugin")))
        message = f"the plugin {plugin} did not load in full: {_said(error.get('message'))}; mend it on the handler"
        yield TurnWarning(code="plugin_failed", message=message)
    for name in _absent(options.skills, init.get("skills")):
        message = (
            f"Claude Code does not list the skill {quoted(name)}; unless it has `user-invocable: false`, "
            "check its name and options.settingSources"
        )
        yield TurnWarning(code="skill_missing", message=message)
    for name in _absent(list(options.agents or ()), init.get("agents")):
        message = f"the subagent {quoted(name)} did not load; check its definition in options.agents"
        yield TurnWarning(code="subagent_missing", message=message)
    not_expected = {"", "default", *options.disallowed_tools}
    for name in _absent(options.tools, init.get("tools")):
        if name not in not_expected and not options.agent:  # An agent's definition may narrow the tools.
            message = f"options.tools names {quoted(name)}, which Claude Code does not offer in this turn"
            yield TurnWarning(code="tool_missing", message=message)
    mode = as_text(init.get("permissionMode"))
    if options.permission_mode in ("auto", "bypassPermissions") and mode and mode != options.permission_mode:
        message = f"the turn ran in the mode {quoted(mode)}: its model or settings rule out {options.permission_mode}"
        yield TurnWarning(code="permission_mode_changed", message=message)


def _absent(wanted: object, offered: object) -> list[str]:
    if not (isinstance(wanted, list) and isinstance(offered, list)):
        return []
    # What a plugin brings may be named without its plugin.
    names = {name for full in map(as_text, offered) for name in (full, full.rpartition(":")[2])}
    return [name for name in wanted if name not in names and _TOOL_NAMES.get(name) not in names]


def _denials(line: JsonObject) -> Iterator[JsonObject]:
    match line:
        case {"type": "system", "subtype": "permission_denied", "tool_name": str()}:
            yield line
        case {"type": "result"}:  # Only this list tells what a hook denied.
            yield from as_objects(line.get("permission_denials"))


def _reported(line: JsonObject) -> Iterator[TurnWarning]:
    match line:
        case {"type": "system", "subtype": "model_fallback" | "model_refusal_fallback"}:
            first, second = (quoted(as_text(line.get(key))) for key in ("original_model", "fallback_model"))
            message = f"Claude Code went on with the model {second} in place of {first}: {_said(line.get('content'))}"
            yield TurnWarning(code="model_fallback", message=message)
        case {"type": "system", "subtype": "informational", "level": "warning", "content": str(content)}:
            code = "settings_ignored" if line.get("tag") == "settings_not_in_effect" else "agent_warning"
            yield TurnWarning(code=code, message=_said(content))
        case {"type": "system", "subtype": "hook_response", "outcome": "error"} if line.get("exit_code") != 2:
            hook = quoted(as_text(line.get("hook_name")))
            yield TurnWarning(code="hook_failed", message=f"the hook {hook} failed: {_said(line.get('output'))}")
        case {"type": "assistant", "api_error": "media_removed"}:
            yield input_withdrawn("an image or a document")
        case {"type": "user", "tool_use_result": {"questions": [*questions], "answers": dict(answers)}} if not answers:
            for question in as_objects(questions):
                asked = quoted(as_text(question.get("question")))
                message = (
                    f"the agent asked {asked}, and got no answer; answer it in the next prompt, or {_ASK_A_PERSON}"
                )
                yield TurnWarning(code="question_unanswered", message=message)


def _permission_denied(tool: str, *, waits: bool) -> TurnWarning:
    if waits:
        rest = " without asking a person, by disallowed_tools, a hook, a rule in the settings or the permission mode"
    else:
        rest = (
            f"; allow it with allowed_tools, permission_mode or options.additionalDirectories, or {_ASK_A_PERSON}, "
            "unless disallowed_tools or a hook is meant to deny it"
        )
    message = f"a call of the tool {quoted(tool)} was denied{rest}"
    return TurnWarning(code="tool_denied", message=message)


def _server_failed(name: object, why: str) -> TurnWarning:
    message = f"the MCP server {quoted(as_text(name))} was not available: {why}; check that the handler can reach it"
    return TurnWarning(code="mcp_server_failed", message=message)


def _said(text: object) -> str:
    return printable(as_text(text)[:1000].strip())
