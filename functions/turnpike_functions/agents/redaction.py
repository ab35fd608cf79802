"""Copies of the operator's settings that a sandbox may read."""

import re
from collections.abc import Iterable, Iterator

from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.tables import merged, places

_NAMES_A_VARIABLE = re.compile(r"(?!.*:-).*\$\{.*", re.DOTALL)  # A default would be a value of its own.


def without(settings: JsonObject, patterns: Iterable[str], *, unless: re.Pattern[str] | None = None) -> JsonObject:
    """A copy without what the dotted patterns lead to, but for the values that match `unless`."""
    settings = merged(settings)
    for pattern in patterns:
        for table, key in places(settings, pattern):
            if not (unless and unless.fullmatch(as_text(table[key]))):
                del table[key]
    return settings


def without_url_logins(settings: JsonObject) -> JsonObject:
    """A copy with no password or token in any URL, unless a variable stands for it."""

    def scrubbed(value: object) -> object:
        if isinstance(value, dict):
            return without_url_logins(value)
        if isinstance(value, list):
            return list(map(scrubbed, value))
        if isinstance(value, str) and "@" in value and "}@" not in value:
            return scrub_credentials(value.encode(errors="replace")).decode()
        return value

    return {key: scrubbed(value) for key, value in settings.items()}


def without_mcp_secrets(settings: JsonObject) -> JsonObject:
    """For `mcpServers` as Claude Code and pi have it. A variable or a header stays if it names one of the sandbox's."""
    settings = without(settings, ("mcpServers.*.oauth", "mcpServers.*.headersHelper"))
    return without(settings, ("mcpServers.*.env.*", "mcpServers.*.headers.*"), unless=_NAMES_A_VARIABLE)


def redacted_paths(given: JsonObject, kept: JsonObject, within: str = "") -> Iterator[str]:
    """The path of each value of `given` that `kept` lacks, or has only a part of."""
    for key, value in given.items():
        if isinstance(value, dict):
            yield from redacted_paths(value, as_object(kept.get(key)), f"{within}{key}.")
        elif kept.get(key) != value:
            yield within + key
