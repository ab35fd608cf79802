"""What an agent in a sandbox is told of the bus. The relay, which wrote that, does not know where a turn will run."""

import re

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.hosts.grant import ENGINE_PORT

_INSIDE_URL = f"ws://127.0.0.1:{ENGINE_PORT}"
_URL = re.compile(r"'wss?://[^']+'|wss?://[^\s`]*[^\s`,]")
_FLAGS = re.compile(r"--address \S+ --port \d+")


def as_reachable(spec: TurnSpec, settings: Settings) -> TurnSpec:
    """The turn with the engine's address as its agent can reach it, or with no word of an engine that it cannot."""
    if settings.isolation == "none" or spec.iii_context is None:
        return spec
    if not settings.allow_engine:
        return spec.model_copy(update={"iii_context": None})
    text, gap, address = spec.iii_context.rpartition("\n\n")  # The relay's last paragraph says where the engine is.
    address = _FLAGS.sub(f"--address 127.0.0.1 --port {ENGINE_PORT}", _URL.sub(_INSIDE_URL, address))
    return spec.model_copy(update={"iii_context": text + gap + address, "engine_url": _INSIDE_URL})
