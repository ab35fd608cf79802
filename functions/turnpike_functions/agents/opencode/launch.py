"""The command that starts OpenCode for a turn or for a check. Nothing here does I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_core.values.shapes import as_list, parse_object
from turnpike_core.values.text import quoted
from turnpike_functions.hosts.base import Command

_PLUGIN = Path(__file__).with_name("plugin.js")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_CONFIG = {
    "autoupdate": False,
    "share": "disabled",
    "snapshot": False,  # OpenCode would copy the directory into a git repository at each step, for its own undo.
}
# The handler's own environment outranks these.
_DEFAULTS = {
    # The watcher goes through the whole directory, for the sake of a terminal that a turn does not have.
    "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER": "1",
    # OpenCode loads no plugin until it has tried to install a package, and npm would keep trying for over a minute.
    "npm_config_fetch_retries": "0",
    "npm_config_fetch_timeout": "15000",
}


@dataclass(frozen=True)
class Launch:
    executable: Path
    environment: Mapping[str, str]
    """The handler's."""
    scratch: Path
    data_home: Path
    """What OpenCode takes for `XDG_DATA_HOME`."""
    statements: Path | None = None
    """In a sandbox, the file from which the plugin fills the database."""

    @property
    def database(self) -> Path:
        return self.scratch / "opencode.db"

    @property
    def undo(self) -> dict[str, str | None]:
        """The changes that give the agent's commands the handler's environment back."""
        return {name: self.environment.get(name) for name in self._own_variables()}

    def command(self, cwd: Path, variables: Mapping[str, str], **options: str) -> Command:
        """`options` are those of `opencode run`. With `=`, no value can be taken for another option."""
        if _ESCAPE.search(str(cwd)):
            raise AgentStartFailed(f"cwd: OpenCode would take the `%` in {quoted(str(cwd))} for an escape; rename it")
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        shared = {"PWD": str(cwd), "TMPDIR": str(self.scratch / "tmp")}  # OpenCode works in `PWD`, not where it starts.
        argv = [str(self.executable), "run", "--format=json", *flags]
        return Command(argv, cwd, {**self._own_variables(), **shared, **variables})

    def _own_variables(self) -> dict[str, str | None]:
        taken = {name.lower() for name in self.environment}  # npm reads its variables in either case.
        return {
            **{name: value for name, value in _DEFAULTS.items() if name.lower() not in taken},
            "XDG_DATA_HOME": str(self.data_home),
            # OpenCode keeps its locks here. One that a killed process left would hold up every start for a minute.
            "XDG_STATE_HOME": str(self.scratch / "state"),
            "OPENCODE_DB": str(self.database),
            **({"TURNPIKE_STATEMENTS": str(self.statements)} if self.statements else {}),
            # For some failures `run` only refers to its log, which is deleted with the process.
            "OPENCODE_PRINT_LOGS": "1",
            "OPENCODE_LOG_LEVEL": "ERROR",
            "OPENCODE_CONFIG_CONTENT": self._config(),
            # OpenCode would send its log, which has the agent's commands, to the collector of Turnpike's traces.
            "OTEL_EXPORTER_OTLP_ENDPOINT": None,
        }

    def _config(self) -> str:
        if self.environment.get("OPENCODE_PURE", "").lower() in ("1", "true", "yes", "on"):
            raise AgentStartFailed("OPENCODE_PURE keeps OpenCode from loading the handler's plugin; unset it")
        operators = parse_object(self.environment.get("OPENCODE_CONFIG_CONTENT", "").encode() or b"{}")
        if operators is None:
            raise AgentStartFailed("OPENCODE_CONFIG_CONTENT must be a JSON object, without comments")
        plugins = [*as_list(operators.get("plugin")), _PLUGIN.as_uri()]
        return jsonio.dumps(operators | _CONFIG | {"plugin": plugins}).decode()
