"""A model's key, as the proxy gets it: from a variable, or from the file that `<variable>_FILE` names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from turnpike_core.errors import AgentStartFailed


@dataclass(frozen=True)
class Key:
    variable: str
    value: str = field(default="", repr=False)
    file: Path | None = None

    @classmethod
    def named(cls, variable: str, environment: Mapping[str, str]) -> Self | None:
        """The file outranks the variable. None if there is neither."""
        if file := environment.get(f"{variable}_FILE"):
            return cls(f"{variable}_FILE", file=Path(file).absolute())
        return cls(variable, value) if (value := environment.get(variable)) else None

    def read(self) -> str:
        """The key as it is now, so that a file can be rotated. This blocks, and raises `AgentStartFailed`."""
        try:
            key = (self.file.read_text("utf-8-sig", "replace") if self.file else self.value).strip()
        except OSError as error:
            raise AgentStartFailed(f'{self.variable}: "{self.file}" cannot be read: {error.strerror}') from None
        if not (key and key.isascii() and key.isprintable()):
            raise AgentStartFailed(f"{self.variable} must give one line of ASCII text, which is the key alone")
        return key
