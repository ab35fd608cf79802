"""A relay, a handler or the web page as a child process, configured through its environment."""

import http.client
import json
import secrets
import shutil
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal

from turnpike_core.config.settings import Settings, variable
from turnpike_core.errors import ConfigError
from turnpike_dev.environment import agent_environment
from turnpike_dev.processes import Process

Role = Literal["relay", "handler", "web"]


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


class WebService(Service):
    """The web page. Its token is chosen here, so a browser stays signed in when the process is started again."""

    def __init__(
        self, directory: Path, port: int, environment: Mapping[str, str], settings: Mapping[str, object]
    ) -> None:
        self.token = str(settings.get("web_token") or secrets.token_urlsafe(24))
        self.page_port = int(str(settings["web_port"]))
        self.page_url = f"http://127.0.0.1:{self.page_port}"
        super().__init__("web", directory, port, environment, {**settings, "web_token": self.token})


class ScriptedHandler(Service):
    """A handler whose agents ask the scripted model, from a home that it shares with no user and no other handler."""

    def __init__(
        self, directory: Path, port: int, model_url: str, environment: Mapping[str, str], settings: Mapping[str, object]
    ) -> None:
        self.home = directory / "home"
        self._model_url = model_url
        scripted = agent_environment(self.home, model_url)
        super().__init__("handler", directory, port, {**scripted, **environment}, settings)

    def destroy_disk(self) -> None:
        """Delete the handler's caches, workspaces and transcripts, and set its home up as on a new machine."""
        for directory in (self.data_dir, self.home):
            shutil.rmtree(directory, ignore_errors=True)
        agent_environment(self.home, self._model_url)
