"""The configuration file: a process's settings, and the seeds of the live configuration."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.config.stock_file import guess_agent, stock_values
from turnpike_core.config.yaml_file import YamlFile
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.base import problems
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import ConfigError, InvalidRequest


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    live: LiveSettings = field(default_factory=LiveSettings)
    agents: Mapping[str, AgentConfig] = field(default_factory=dict)
    file: Path | None = field(default=None, compare=False)
    """The file that it was read from, which may hold passwords."""

    def agent(self, name: str) -> AgentConfig:
        return self.agents.get(name) or AGENTS[name].contract.config_model()


def load(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Configuration:
    """Flags beat variables, which beat the file: `path`, TURNPIKE_CONFIG, III_CONFIG, or any ./config.yaml."""
    flags = flags or {}
    file = _find(path)
    settings = _settings(flags, file=None)
    above_file = settings.model_fields_set
    stock = stock_values(file, {*Settings.model_fields, *LiveSettings.model_fields, *AGENTS})
    sections = {name: file.values[name] for name in AGENTS if name in file.values}

    own = {key: file.values[key] for key in Settings.model_fields.keys() - stock if file.values.get(key, "") != ""}
    for section in sections.values():
        # A stock worker's file that was pasted under a heading has the engine's address there.
        if isinstance(section, dict) and "engine_url" in section:
            own.setdefault("engine_url", section.pop("engine_url"))
    if from_file := {key: own[key] for key in own.keys() - above_file}:
        settings = _settings(from_file | dict(flags), file)
    for key in ("agents", "config_ids"):
        if unknown := set(getattr(settings, key)) - AGENTS.keys():
            where = key if key in above_file else file.at((key,))
            raise ConfigError(f"{where}: there is no agent {min(unknown)!r}; the agents are {', '.join(AGENTS)}")

    agents = {
        name: file.parse(AGENTS[name].contract.config_model, values, (name,)) for name, values in sections.items()
    }
    if stock:
        name = guess_agent(file, stock, [name for name in settings.agents if name not in agents])
        agents[name] = file.parse(AGENTS[name].contract.config_model, stock)
    live = file.parse(LiveSettings, {key: file.values[key] for key in LiveSettings.model_fields if key in file.values})
    _check_free_form_keys(file, live)
    return Configuration(settings, live, agents, file.path if file.values else None)


def _find(path: Path | None) -> YamlFile:
    if named := path or os.environ.get("TURNPIKE_CONFIG") or os.environ.get("III_CONFIG"):
        return YamlFile.read(Path(named))
    default = Path("config.yaml")
    file = YamlFile.read(default) if default.exists() else YamlFile(default)
    # The engine's own configuration file has the same name.
    return YamlFile(default) if file.values.keys() & {"workers", "modules"} else file


def _check_free_form_keys(file: YamlFile, live: LiveSettings) -> None:
    """The agent's contract checks one key at a time, so that a refusal can name the key's line."""
    owners = {section: entry for entry in AGENTS.values() for section in entry.free_form_keys}
    for section, entry in owners.items():
        for key, value in getattr(live, section).items():
            contract, alone = entry.contract, LiveSettings.model_validate({section: {key: value}})
            try:
                contract.check(contract.request_model(), contract.config_model(), alone)
            except InvalidRequest as error:
                cause = str(error).removeprefix("invalid request: ")
                raise ConfigError(f"{file.at((section, key))}: {cause}") from None


def _settings(values: Mapping[str, Any], file: YamlFile | None) -> Settings:
    try:
        return Settings(**values)
    except SettingsError as error:
        raise ConfigError(f"a variable is wrong: {error}; it should be JSON") from None
    except ValidationError as error:
        if file:
            raise file.refusal(Settings, error, ()) from None
        raise ConfigError(f"a flag or a variable is wrong: {'; '.join(problems(error))}") from None
