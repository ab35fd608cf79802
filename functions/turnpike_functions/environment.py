"""Agents inherit the handler's environment, so what is Turnpike's own is taken out of it first."""

import os
import re

_OURS = re.compile(r"TURNPIKE_.*|III_(TOKEN|WORKER_NAME|CONFIG|CONFIG_NAME)|OTEL_EXPORTER_OTLP_(TRACES_)?HEADERS", re.I)


def remove_own_variables() -> None:
    for name in [name for name in os.environ if _OURS.fullmatch(name)]:
        del os.environ[name]
