"""A relay or a handler as a child process, configured through its environment."""

import http.client
import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal

from turnpike_cli.options import variable
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError
from turnpike_dev.processes import Process

Role = Literal["relay", "handler"]


def settings_environment(settings: Mapping[str, object]) -> dict[str, str]:
    """The variables that give a process these settings. `None` leaves one at its default."""
    if unknown := settings.keys() - Settings.model_fields.keys():
        raise ConfigError(f"there is no setting named {min(unknown)!r}")
    return {variable(name): _text(value) for name, value in settings.items() if value is not None}


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


class Service(Process):
    def __init__(
        self, role: Role, directory: Path, port: int, environment: Mapping[str, str], settings: Mapping[str, object]
    ) -> None:
        settings = {"name": directory.name, "data_dir": directory / "data", "http_port": port, **settings}
        variables = {**environment, **settings_environment(settings)}
        super().__init__(directory.name, [sys.executable, "-m", "turnpike_cli", role], directory, variables)
        self.role = role
        self.port = int(str(settings["http_port"] or port))
        self.url = f"http://127.0.0.1:{self.port}"
        self.data_dir = Path(str(settings["data_dir"]))

    def get(self, path: str) -> tuple[int, str]:
        """The status and the body of one of its HTTP pages."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def is_ready(self) -> bool:
        try:
            return self.get("/readyz")[0] == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


class ScriptedHandler(Service):
    """A handler whose agents have a home of their own, so that it shares no file with the user or another handler."""

    @property
    def home(self) -> Path:
        return self.directory / "home"

    def destroy_disk(self) -> None:
        """Delete its caches, workspaces and transcripts. What stays is what a new machine is set up with."""
        kept = {path: path.read_bytes() for path in self.home.glob(".codex/config.toml")}
        for directory in (self.data_dir, self.home):
            shutil.rmtree(directory, ignore_errors=True)
        for name in (".claude", ".codex", "tmp"):
            (self.home / name).mkdir(parents=True, exist_ok=True)
        for path, content in kept.items():
            path.write_bytes(content)
