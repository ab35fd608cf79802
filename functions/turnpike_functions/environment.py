"""Agents inherit the handler's environment, so what is Turnpike's own is taken out of it first."""

import ctypes
import os
import re

_OURS = re.compile(r"TURNPIKE_.*|III_(TOKEN|WORKER_NAME|CONFIG|CONFIG_NAME)|OTEL_EXPORTER_OTLP_(TRACES_)?HEADERS", re.I)


def remove_own_variables() -> None:
    """`ps e` and /proc go on showing the environment that a process began with, so the values are overwritten too."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    for name in [name for name in os.environ if _OURS.fullmatch(name)]:
        if value := getenv(os.fsencode(name)):
            ctypes.memset(value, ord("*"), len(ctypes.string_at(value)))
        del os.environ[name]
