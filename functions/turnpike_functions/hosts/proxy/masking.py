"""Keeping a secret out of an answer, since a server's error may quote the request."""

import json
from collections.abc import Iterable
from urllib.parse import quote

_SHORTEST = 8  # Masking a stand-in such as "none" would only garble the answer.


class Mask:
    """Overwrites secrets in a stream, whose length stays the same."""

    def __init__(self, secrets: Iterable[str] = (), header_values: Iterable[str] = ()) -> None:
        """A header's value may be quoted without its first word, such as `Bearer`."""
        parts = [part for value in header_values for part in (value, value.rpartition(" ")[2])]
        plain = [secret for secret in (*secrets, *parts) if len(secret) >= _SHORTEST]
        forms = {form.encode(errors="surrogateescape") for secret in plain for form in _forms(secret)}
        self._secrets = sorted(forms, key=len, reverse=True)
        self.held = b""
        """The end of the stream so far, if that could be the start of a secret."""

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def piece(self, data: bytes) -> bytes:
        data = self.whole(self.held + data)
        cut = min((_start_of(secret, data) for secret in self._secrets), default=len(data))
        self.held = data[cut:]
        return data[:cut]


def _forms(secret: str) -> set[str]:
    escaped = json.dumps(secret)[1:-1]
    return {secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="", errors="surrogateescape")}


def _start_of(secret: bytes, data: bytes) -> int:
    at = max(0, len(data) - len(secret) + 1)
    while (at := data.find(secret[0], at)) >= 0:
        if secret.startswith(data[at:]):
            return at
        at += 1
    return len(data)
