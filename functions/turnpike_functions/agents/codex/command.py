"""From a turn to Codex's settings, and to the arguments of `exec`. Nothing here does I/O.

`exec` gets its settings in a profile file: an argument holds only 128 KiB, and every user of the machine can read it.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from turnpike_core.agents.codex.contract import CodexConfig, CodexDefaults, CodexRequest, merged_config
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.turn.resolve import ResolvedTurn

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]{1,100}")
_MAX_OVERRIDES = 200
_PLAIN_SETTINGS = ("approval_policy", "model_reasoning_effort", "web_search")


@dataclass(frozen=True)
class Inputs:
    """The files that a turn's process is given."""

    state: Path
    images: Sequence[Path] = ()


@dataclass(frozen=True)
class CodexOptions:
    """A request, resolved against the configuration."""

    turn: ResolvedTurn
    request: CodexRequest
    config: CodexConfig
    settings: JsonObject
    """This turn's `config.toml`."""

    @classmethod
    def of(cls, turn: ResolvedTurn, *, in_workspace: bool = False) -> Self:
        request, config = CodexRequest.parse(turn.spec.request), CodexConfig.parse(turn.spec.config)
        derived = {
            "openai_base_url": config.base_url,
            "model_reasoning_effort": request.reasoning_effort or config.defaults.reasoning_effort,
            "approval_policy": request.approval_policy or config.defaults.approval_policy,
            "developer_instructions": turn.spec.iii_context,
        }
        given = {key: value for key, value in derived.items() if value}
        settings = nested(merged_config(request, turn.spec.live), given)
        options = cls(turn, request, config, settings)
        # Codex trusts a repository that it may write to, and would note each one in the handler's config.toml.
        projects = settings.get("projects", {})
        if in_workspace and options.sandbox != "read-only" and isinstance(projects, dict):
            settings["projects"] = {str(turn.cwd): {"trust_level": "trusted"}} | projects
        return options

    @property
    def sandbox(self) -> str:
        return self.request.sandbox_mode or self.config.defaults.sandbox_mode or CodexDefaults().sandbox_mode

    @property
    def skips_git_check(self) -> bool:
        own = self.request.skip_git_repo_check
        return self.config.defaults.skip_git_repo_check if own is None else own

    @property
    def asks_people(self) -> bool:
        return self.turn.waits_for_input and self.settings.get("approval_policy", "never") != "never"

    @property
    def instructions(self) -> str:
        value = self.settings.get("developer_instructions")
        return clean(value) if isinstance(value, str) else ""

    @property
    def directories(self) -> list[Path]:
        return [self.turn.cwd / directory for directory in self.request.additional_directories or []]

    @property
    def images(self) -> dict[str, str]:
        """The data URLs and paths that go with the prompt, each under its place in the request."""
        own = [] if self.turn.continuing else self.request.images or []
        blocks = {attached.origin: attached.data_url for attached in self.turn.attachments if attached.is_image}
        return {f"images.{index}": image for index, image in enumerate(own)} | blocks

    def profile(self) -> str:
        return as_toml(self.settings)

    def exec_arguments(self, inputs: Inputs, tag: dict[str, str], profile: str, schema: Path | None) -> list[str]:
        """Every value is joined to its option by `=`, so that none can be read as an option itself."""
        turn = self.turn
        overrides = [
            *switches(self.settings, plain=_PLAIN_SETTINGS),
            ("sqlite_home", str(inputs.state)),
            *((f"shell_environment_policy.set.{name}", value) for name, value in tag.items()),
        ]
        words = ["exec", "--json", f"--profile={profile}", *as_arguments(overrides)]
        if turn.model:
            words.append(f"--model={turn.model}")
        words += [f"--sandbox={self.sandbox}", f"--cd={turn.cwd}"]
        if self.skips_git_check:
            words.append("--skip-git-repo-check")
        if schema:
            words.append(f"--output-schema={schema}")
        words += [f"--add-dir={directory}" for directory in self.directories]
        if turn.native_id:
            words += ["resume", turn.native_id]
        # The images come last, since `--image` takes the words after it for more images.
        return words + [f"--image={image}" for image in inputs.images]


def nested(codex_config: JsonObject, base: JsonObject | None = None) -> JsonObject:
    """A copy in which the dots of each key have become tables, put over `base`."""
    settings = dict(base or {})
    for key, value in codex_config.items():
        # TOML has no null; the stock worker sends such a value as the text of its JSON.
        copy = jsonio.dumps(value).decode() if _holds_null(value) else deepcopy(value)
        put(settings, key.strip().split("."), copy)
    return settings


def as_toml(settings: JsonObject) -> str:
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in settings.items())


def clean(text: str) -> str:
    """Text without lone surrogates, which JSON can carry and Codex refuses."""
    return text.encode(errors="replace").decode()


def switches(settings: JsonObject, plain: Collection[str]) -> Iterator[tuple[str, object]]:
    """Settings that hold no secret, to repeat as arguments: the booleans, and the words under the `plain` keys."""
    # Codex would wait for ever for an API that it cannot reach. A request may still ask for that.
    yield "features.unbounded_connection_retries", False
    yield from islice(_switches(settings, plain), _MAX_OVERRIDES)


def as_arguments(settings: Iterable[tuple[str, object]]) -> list[str]:
    return [f"--config={key}={_toml(value)}" for key, value in settings]


def _switches(table: JsonObject, plain: Collection[str], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if not _BARE_KEY.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _switches(value, plain, f"{prefix}{key}.")
        elif isinstance(value, bool) or (prefix + key in plain and _BARE_KEY.fullmatch(str(value))):
            yield prefix + key, value


def put(table: JsonObject, path: list[str], value: object) -> None:
    for key in path[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[path[-1]] = value


def _holds_null(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _toml(value: object) -> str:
    """An inline value. tomlkit takes time that grows with the square of a table's size: half a minute for 10,000."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, str):  # JSON's escapes are TOML's too.
        return jsonio.dumps(clean(value)).decode().replace("\x7f", "\\u007f")
    return str(value).lower()
