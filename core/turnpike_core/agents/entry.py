"""What every process knows of an agent, whether or not it serves it."""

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
class ScriptedModel:
    """A model on loopback that follows a script, and the empty home in which a CLI is to be run against it."""

    url: str
    key: str
    home: Path
    retries: int = 0


@dataclass(frozen=True, kw_only=True)
class AgentEntry:
    """The settings are built from the entries, so an entry's module imports neither the settings nor its contract."""

    name: str
    """The name of its folders, and the noun of its function ids."""
    served_by_default: bool = False
    executable_help: str
    """The description of the setting `<name>_executable`."""
    live_keys: type[Section] | None = None
    """The keys that it adds to the live settings."""
    home_variable: str
    """The environment variable that moves its home, where its history files lie."""
    default_home: str
    """Its home otherwise, relative to the user's."""
    scripted_environment: Callable[[ScriptedModel], dict[str, str]]
    """Writes its configuration under the empty home, and returns the variables that lead it to that model alone."""
    unscripted_keys: frozenset[str] = frozenset()
    """Its configuration keys and live keys that could lead it to another model. A scripted run refuses them."""

    @cached_property
    def contract(self) -> "AnyContract":
        """Its requests, configuration and capabilities, imported on first use."""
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
        user_home = Path(environment.get("HOME") or Path.home())
        return Path(environment.get(self.home_variable) or user_home / self.default_home).expanduser().absolute()
