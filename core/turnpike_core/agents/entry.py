"""What every process knows of an agent, whether or not the process serves that agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, cast

from turnpike_core.contract.base import Section
from turnpike_core.values.jsonio import JsonObject

if TYPE_CHECKING:
    from turnpike_core.contract.agent import AnyContract


@dataclass(frozen=True)
class ScriptedRun:
    """What an agent's CLI needs to run against the scripted model on loopback."""

    model_url: str
    api_key: str
    home: Path
    """The agent's home, which exists and holds no login."""
    retries: int = 0
    """How often the CLI may repeat a failed request to the model."""


@dataclass(frozen=True, kw_only=True)
class AgentEntry:
    """The settings are built from the entries, so an entry's module imports neither the settings nor its contract."""

    name: str
    """The name of the agent's folders, and the noun of its function ids."""
    served_by_default: bool = False
    """Whether the default of the setting `agents` includes the agent."""
    is_packaged: bool = True
    """Whether a Python package brings the CLI. If none does, even `dev --scripted` runs the one that the user has."""
    can_be_gated: bool = False
    """Whether its driver can hold a tool call back, for the policy or for a person."""
    executable_help: str
    """The description of the setting `<name>_executable`."""
    live_keys: type[Section] | None = None
    """The keys that the agent adds to the live settings. Its own code reads them with `LiveSettings.of`."""
    home_variable: str
    """The environment variable that moves the agent's home, where its history files lie."""
    default_home: str
    """The agent's home when that variable is unset, relative to the user's home."""
    ca_variables: tuple[str, ...] = ()
    """The CLI's own variables that name a file of certificate authorities. A sandbox's proxy trusts those too."""
    project_configuration: tuple[str, ...]
    """The names of the files and directories in a project from which the CLI takes settings, code or instructions."""
    scripted_environment: Callable[[ScriptedRun], dict[str, str]]
    """Writes the CLI's configuration in its home, and returns the variables that lead it to the scripted model."""
    scripted_keys: tuple[str, ...] = ()
    """The agent's own configuration keys and live keys, as dotted paths, that `dev --scripted` passes on.

    List only keys that cannot lead to another CLI, another home or a real model. All others are left out.
    """

    @cached_property
    def contract(self) -> "AnyContract":
        """The agent's requests, configuration and capabilities, imported on first use."""
        return cast("AnyContract", import_module(f"{__package__}.{self.name}.contract").CONTRACT)

    @property
    def executable_setting(self) -> str:
        return f"{self.name}_executable"

    @property
    def free_form_keys(self) -> list[str]:
        """The live keys that hold any JSON object, whose contents only the agent's contract can check."""
        fields = self.live_keys.model_fields if self.live_keys else {}
        return [key for key, field in fields.items() if field.annotation == JsonObject]

    def home(self, environment: Mapping[str, str]) -> Path:
        """The agent's home for a CLI that is started with this environment."""
        user_home = Path(environment.get("HOME") or Path.home())
        return Path(environment.get(self.home_variable) or user_home / self.default_home).expanduser().absolute()
