"""A YAML file that knows the line of each key, so that every error can name its place."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from turnpike_core.errors import ConfigError
from turnpike_core.values.jsonio import JsonObject

M = TypeVar("M", bound=BaseModel)
KeyPath = tuple[str | int, ...]

_MAX_DEPTH = 32


@dataclass
class YamlFile:
    path: Path
    values: JsonObject = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `ConfigError`. PyYAML's own messages are not passed on, since they quote lines, passwords included."""
        try:
            data = path.read_bytes()
            values, root = yaml.safe_load(data), yaml.compose(data, yaml.SafeLoader)
        except OSError as error:
            raise ConfigError(f"cannot read the configuration file {path}: {error.strerror}") from None
        except yaml.reader.ReaderError as error:
            raise ConfigError(_not_text(path, data, error)) from None
        except yaml.MarkedYAMLError as error:
            raise ConfigError(_not_yaml(path, error)) from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
        if not isinstance(values, dict | None):
            raise ConfigError(f"{path}, line 1: expected `key: value` lines")
        file = cls(path, {str(key): value for key, value in (values or {}).items() if value is not None})
        file._note_lines(root, ())
        return file

    def _note_lines(self, node: yaml.Node | None, where: KeyPath) -> None:
        if len(where) > _MAX_DEPTH:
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

    def parse(self, model: type[M], values: object, where: KeyPath = ()) -> M:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise self.refusal(model, error, where) from None

    def refusal(self, model: type[BaseModel], error: ValidationError, within: KeyPath) -> ConfigError:
        fault = error.errors()[0]
        where = (*within, *fault["loc"])
        if fault["type"] == "extra_forbidden":
            return self.unknown_key(where, set(_keys_beside(model, fault["loc"])))
        return ConfigError(f"{self.at(where)}: {fault['msg'].removeprefix('Value error, ')}")

    def unknown_key(self, where: KeyPath, known: set[str]) -> ConfigError:
        nearest = difflib.get_close_matches(str(where[-1]).strip().lower(), known, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else "see docs/configuration.md for the keys"
        return ConfigError(f"{self.at(where)}: unknown key; {hint}")

    def at(self, where: KeyPath) -> str:
        """The file, the line and the key, with which an error message begins."""
        line = next((self.lines[where[:n]] for n in range(len(where), 0, -1) if where[:n] in self.lines), 1)
        return f"{self.path}, line {line}: {'.'.join(map(str, where))}"


def _not_text(path: Path, data: bytes, error: yaml.reader.ReaderError) -> str:
    if error.encoding == "unicode":  # PyYAML decoded the file, and counts in characters.
        found = f"character {error.position + 1} is the control character U+{error.character:04X}"
        return f"{path} is not valid YAML: {found}; remove it, or save the file as UTF-8"
    line = data.count(b"\n", 0, error.position) + 1
    return f"{path}, line {line}: this is not {error.encoding.upper()}; save the file as UTF-8"


def _not_yaml(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    rows = (mark.buffer or "").split("\n")[: mark.line + 1] if mark else []
    # Text that was copied from a web page often has no-break spaces, and they look like any other.
    pasted = next((number for number, row in enumerate(rows, 1) if "\xa0" in row), None)
    hint = f"; line {pasted} has a no-break space, which is no space to YAML" if pasted else ""
    return f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}{hint}"


def _keys_beside(model: type[BaseModel], where: KeyPath) -> Iterator[str]:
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
