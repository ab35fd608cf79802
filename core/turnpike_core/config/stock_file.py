"""A stock worker's config.yaml, which has one agent's keys at its top level and does not say which agent's."""

import logging

from pydantic import ValidationError

from turnpike_core.agents import AGENTS
from turnpike_core.config.yaml_file import YamlFile
from turnpike_core.errors import ConfigError
from turnpike_core.values.jsonio import JsonObject

log = logging.getLogger(__name__)


def stock_values(file: YamlFile, own_keys: set[str]) -> JsonObject:
    """The agent's keys of a stock file, or nothing for a file that has only Turnpike's own keys.

    In a stock file, `<agent>_executable` is the agent's key. As a setting it would outrank every later live change.
    """
    if not (others := [key for key in file.values if key not in own_keys]):
        return {}
    stock_keys = {key for entry in AGENTS.values() for key in entry.contract.config_model.model_fields}
    for key in others:
        if key not in stock_keys:
            raise file.unknown_key((key,), own_keys | stock_keys)
    return {key: value for key, value in file.values.items() if key in stock_keys}


def guess_agent(file: YamlFile, values: JsonObject, candidates: list[str]) -> str:
    """The candidate whose configuration the values fit best. A tie goes to the first, with a warning."""
    if not candidates:
        raise ConfigError(f"{file.at((min(values),))}: put this key under one of {', '.join(AGENTS)}")
    misfits = {name: _misfit(name, values) for name in candidates}
    best = min(misfits, key=misfits.__getitem__)
    if list(misfits.values()).count(misfits[best]) > 1:
        log.warning("%s could be for any agent and is taken for %s; a `%s:` heading says so", file.path, best, best)
    return best


def _misfit(agent: str, values: JsonObject) -> tuple[int, bool]:
    """How many of the keys the agent lacks, and whether the stream of raw events has another name than the agent's."""
    names_another = not str(values.get("raw_events_stream", agent)).startswith(agent)
    try:
        AGENTS[agent].contract.config_model.model_validate(values)
    except ValidationError as error:
        return sum(fault["type"] == "extra_forbidden" for fault in error.errors()), names_another
    return 0, names_another
