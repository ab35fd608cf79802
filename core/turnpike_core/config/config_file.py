"""The configuration file: a process's settings, and the seeds of the live configuration."""

import codecs
import difflib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_settings import SettingsError

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.base import problems
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import ConfigError, InvalidRequest
from turnpike_core.values.jsonio import JsonObject

log = logging.getLogger(__name__)
M = TypeVar("M", bound=BaseModel)
Where = tuple[str | int, ...]


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    live: LiveSettings = field(default_factory=LiveSettings)
    agents: Mapping[str, AgentConfig] = field(default_factory=dict)

    def agent(self, name: str) -> AgentConfig:
        return self.agents.get(name) or AGENTS[name].contract.config_model()


def load(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Configuration:
    """Flags beat variables, which beat the file: `path`, TURNPIKE_CONFIG, III_CONFIG, or any ./config.yaml."""
    flags = flags or {}
    file = _File.find(path)
    above_file = _settings(flags, file=None)
    known = {*Settings.model_fields, *LiveSettings.model_fields, *AGENTS}
    stock_keys = {key for entry in AGENTS.values() for key in entry.contract.config_model.model_fields}
    for key in file.values:
        if key not in known | stock_keys:
            raise file.unknown_key((key,), known | stock_keys)

    sections = {name: file.values[name] for name in AGENTS if name in file.values}
    # In a stock file, `claude_executable` is a seed too: as a setting it would outrank every later change.
    is_stock = bool(stock_keys.intersection(file.values) - known)
    stock = {key: value for key, value in file.values.items() if is_stock and key in stock_keys}
    own = {key: file.values[key] for key in Settings.model_fields.keys() - stock if file.values.get(key, "") != ""}
    for section in sections.values():
        if isinstance(section, dict) and "engine_url" in section:  # a stock worker's file, pasted under its heading
            own.setdefault("engine_url", section.pop("engine_url"))
    settings = _settings({key: own[key] for key in own.keys() - above_file.model_fields_set} | dict(flags), file)
    for key in ("agents", "config_ids"):
        if unknown := set(getattr(settings, key)) - AGENTS.keys():
            where = key if key in above_file.model_fields_set else file.at((key,))
            raise ConfigError(f"{where}: there is no agent {min(unknown)!r}; the agents are {', '.join(AGENTS)}")

    agents = {
        name: file.parse(AGENTS[name].contract.config_model, values, (name,)) for name, values in sections.items()
    }
    if stock:
        name = _stock_agent(file, stock, [name for name in settings.agents if name not in agents])
        agents[name] = file.parse(AGENTS[name].contract.config_model, stock)
    live = file.parse(LiveSettings, {key: file.values[key] for key in LiveSettings.model_fields if key in file.values})
    _check_defaults(file, live)
    return Configuration(settings, live, agents)


def _check_defaults(file: "_File", live: LiveSettings) -> None:
    """One key at a time, so that a refusal can name its line."""
    owners = {section: entry for entry in AGENTS.values() for section in entry.free_form_keys}
    for section, entry in owners.items():
        for key, value in getattr(live, section).items():
            contract, alone = entry.contract, LiveSettings.model_validate({section: {key: value}})
            try:
                contract.check(contract.request_model(), contract.config_model(), alone)
            except InvalidRequest as error:
                cause = str(error).removeprefix("invalid request: ")
                raise ConfigError(f"{file.at((section, key))}: {cause}") from None


def _settings(values: Mapping[str, Any], file: "_File | None") -> Settings:
    try:
        return Settings(**values)
    except SettingsError as error:
        raise ConfigError(f"a variable is wrong: {error}; it should be JSON") from None
    except ValidationError as error:
        if file:
            raise file.refusal(Settings, error, ()) from None
        raise ConfigError(f"a flag or a variable is wrong: {'; '.join(problems(error))}") from None


def _stock_agent(file: "_File", values: JsonObject, candidates: list[str]) -> str:
    """Whose stock config.yaml this is: the agent that it fits best."""

    def faults(name: str) -> tuple[int, bool]:
        names_another = not str(values.get("raw_events_stream", name)).startswith(name)
        try:
            AGENTS[name].contract.config_model.model_validate(values)
        except ValidationError as error:
            return sum(fault["type"] == "extra_forbidden" for fault in error.errors()), names_another
        return 0, names_another

    if not candidates:
        raise ConfigError(f"{file.at((min(values),))}: put this key under one of {', '.join(AGENTS)}")
    best, *others = sorted(candidates, key=faults)
    if others and faults(others[0]) == faults(best):
        log.warning("%s could be for any agent and is taken for %s; a `%s:` heading says so", file.path, best, best)
    return best


@dataclass
class _File:
    path: Path
    values: JsonObject = field(default_factory=dict)
    lines: dict[Where, int] = field(default_factory=dict)

    @classmethod
    def find(cls, path: Path | None) -> "_File":
        named = path or os.environ.get("TURNPIKE_CONFIG") or os.environ.get("III_CONFIG")
        file = cls(Path(named or "config.yaml"))
        if named or file.path.exists():
            file._read()
        if not named and file.values.keys() & {"workers", "modules"}:  # the engine's own file has this name too
            return cls(file.path)
        return file

    def _read(self) -> None:
        try:
            data = self.path.read_bytes()
            text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
            values = yaml.safe_load(text)
        except OSError as error:
            raise ConfigError(f"cannot read the configuration file {self.path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{self.path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
        except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            pasted = next((n for n, row in enumerate(text.split("\n")[:line], 1) if "\xa0" in row), None)
            hint = f"; line {pasted} has a no-break space, which is no space to YAML" if pasted else ""
            raise ConfigError(f"{self.path}, line {line}: not valid YAML: {error.problem}{hint}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(f"{self.path}, line {line}: not valid YAML: it holds a control character") from None
        except (yaml.YAMLError, ValueError) as error:
            raise ConfigError(f"{self.path} is not valid YAML: {str(error).splitlines()[0]}") from None
        if values is None:
            return
        if not isinstance(values, dict):
            raise ConfigError(f"{self.path}, line 1: expected `key: value` lines")
        self._note_lines(yaml.compose(text, yaml.SafeLoader), ())
        self.values = {str(key): value for key, value in values.items() if value is not None}

    def _note_lines(self, node: yaml.Node | None, where: Where) -> None:
        if len(where) > 32:
            raise ConfigError(f"{self.at(where[:1])}: nested too deeply")
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                here, line = (*where, str(key.value)), key.start_mark.line + 1
                if here in self.lines:
                    raise ConfigError(f"{self.at(here)}: set again on line {line}; keep one of the two")
                self.lines[here] = line
                self._note_lines(value, here)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[(*where, index)] = item.start_mark.line + 1
                self._note_lines(item, (*where, index))

    def parse(self, model: type[M], values: object, where: Where = ()) -> M:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise self.refusal(model, error, where) from None

    def refusal(self, model: type[BaseModel], error: ValidationError, within: Where) -> ConfigError:
        fault = error.errors()[0]
        where = (*within, *fault["loc"])
        if fault["type"] == "extra_forbidden":
            return self.unknown_key(where, set(_keys_beside(model, fault["loc"])))
        return ConfigError(f"{self.at(where)}: {fault['msg'].removeprefix('Value error, ')}")

    def unknown_key(self, where: Where, known: set[str]) -> ConfigError:
        nearest = difflib.get_close_matches(str(where[-1]).strip().lower(), known, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else "see docs/configuration.md for the keys"
        return ConfigError(f"{self.at(where)}: unknown key; {hint}")

    def at(self, where: Where) -> str:
        line = next((self.lines[where[:n]] for n in range(len(where), 0, -1) if where[:n] in self.lines), 1)
        return f"{self.path}, line {line}: {'.'.join(map(str, where))}"


def _keys_beside(model: type[BaseModel], where: Where) -> Iterator[str]:
    """The keys of the model in which the last part of `where` stands."""
    for part in where[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    yield from model.model_fields


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
