"""A flag for every setting."""

import functools
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from turnpike_cli.running_dev import find_dev
from turnpike_core.agents import AGENTS
from turnpike_core.config import config_file
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings, variable
from turnpike_core.contract.descriptions import description
from turnpike_core.errors import ConfigError
from turnpike_core.values.text import quoted

# A command needs these settings to reach the servers and the engine.
SERVERS = ("redis_url", "nats_url", "prefix")
ENGINE = ("engine_url", "namespace", "token")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
agent_option = click.option(
    "--agent", type=click.Choice(list(AGENTS)), help="The session's agent; needed only if several have such a session."
)

_STOCK_FLAGS = {"engine_url": ("--url",)}
_OWN_FLAGS = {("web", "web_port"): ("--port",)}  # By command and setting.
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def milliseconds(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    """The callback of an option that is a length of time."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,9})([smhd])", text)):
        raise click.BadParameter(f"{quoted(text)} is not a time like 90s, 15m, 2h or 7d")
    return int(found[1]) * _UNIT_SECONDS[found[2]] * 1000


def with_settings(shown: Collection[str] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives the command `--config` and the settings' flags, and passes it a `Configuration` as its first argument.

    The help lists only the settings in `shown`, if that is given. A setting gets no flag if the command has a
    parameter of the same name.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        own = {parameter.name for parameter in getattr(command, "__click_params__", ())}
        names = [name for name in Settings.model_fields if name not in own]

        @functools.wraps(command)
        def configured(config: Path | None, **arguments: Any) -> Any:
            flags = {name: value for name in names if (value := arguments.pop(name)) is not None}
            return command(load_configuration(config, flags, client=shown is not None), **arguments)

        decorated: Callable[..., Any] = configured
        for name in reversed(names):
            aliases = *_STOCK_FLAGS.get(name, ()), *_OWN_FLAGS.get((command.__name__, name), ())
            decorated = _option(name, aliases, hidden=shown is not None and name not in shown)(decorated)
        text = "The configuration file. [TURNPIKE_CONFIG; default: ./config.yaml, if present]"
        return click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help=text)(decorated)

    return decorate


def load_configuration(path: Path | None, flags: dict[str, Any], *, client: bool) -> Configuration:
    """People run clients in their own projects, where `./config.yaml` may well be some other program's."""
    try:
        return config_file.load(path, flags)
    except ConfigError as error:
        if path or os.environ.get("TURNPIKE_CONFIG") or not client:
            raise
        without_file = config_file.load(Path(os.devnull), flags)
        if find_dev(without_file.settings):
            return without_file
        raise ConfigError(f"{error} (if the file is not Turnpike's, pass --config {os.devnull})") from None


def _option(name: str, aliases: tuple[str, ...], *, hidden: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    field, flag = Settings.model_fields[name], name.replace("_", "-")
    if field.annotation is bool:
        return click.option(f"--{flag}/--no-{flag}", name, cls=_SettingOption, default=None, hidden=hidden)
    kind = json.loads if isinstance(field.default, dict) else str
    return click.option(f"--{flag}", *aliases, name, cls=_SettingOption, type=kind, metavar="VALUE", hidden=hidden)


class _SettingOption(click.Option):
    """Its help is read from the settings' source, so only when it is shown."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        del self.help

    @functools.cached_property
    def help(self) -> str:  # type: ignore[override]
        assert self.name
        return f"{description(Settings, self.name)} [{variable(self.name)}]"
