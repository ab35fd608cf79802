"""The drivers. Each folder here translates between one agent's CLI and the handler."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_functions.agents.driver import Driver


class Drivers(Mapping[str, Driver]):
    """Each listed agent's driver. It is imported on first use, so a handler pays only for the agents that it serves."""

    def __init__(self, settings: Settings, environment: Mapping[str, str] = os.environ) -> None:
        self._settings, self._environment = settings, environment
        self._loaded: dict[str, Driver] = {}

    def __getitem__(self, name: str) -> Driver:
        if name not in self._loaded:
            entry = AGENTS[name]
            driver = import_module(f"{__name__}.{name}.driver").DRIVER(entry, self._settings, self._environment)
            self._loaded.setdefault(name, driver)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in AGENTS

    def __iter__(self) -> Iterator[str]:
        return iter(AGENTS)

    def __len__(self) -> int:
        return len(AGENTS)
