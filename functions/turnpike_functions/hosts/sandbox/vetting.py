"""Refusing mounts that would undo the sandbox. All of this blocks, and raises `OSError` with the remedy."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import turnpike_core
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_functions.hosts.base import SEALED
from turnpike_functions.hosts.sandbox import mounts
from turnpike_functions.hosts.sandbox.mounts import Mount, View

Named = tuple[str, Path]

_EACH_ONES_OWN = (Path("/dev"), Path("/tmp"), Path("/var/tmp"), Path("/etc/gitconfig"), SEALED)


class Vetting:
    def __init__(self, configuration: Configuration, scratch_root: Path, bubblewrap: str) -> None:
        self._settings = settings = configuration.settings
        self._of_sessions = _real(*_of_sessions(settings, scratch_root))
        self._private = self._of_sessions + _real(*_of_handler(configuration))
        self._obeyed = [("bubblewrap", Path(bubblewrap)), *_obeyed()]

    def common_view(self) -> View:
        """What every sandbox sees."""
        given = [mount.path for mount in mounts.of_operator(self._settings)]
        for path in given:
            if not os.path.exists(path):  # noqa: PTH110 (a `Path` raises for a directory that cannot be entered)
                raise OSError(f'sandbox_mounts names "{path}", which this user cannot find; mount it, or take it out')
        self.check_hidden(view := View(mounts.for_all(self._settings)), "narrow sandbox_mounts")
        for what, folder in self._of_sessions:
            if inner := next((path for path in given if path.resolve().is_relative_to(folder)), None):
                raise OSError(f'every sandbox would see a part of {what}, "{inner}"; take it out of sandbox_mounts')
        if covered := next(filter(view.shows, _EACH_ONES_OWN), None):
            raise OSError(f'a sandbox\'s mounts would cover its own "{covered}"; narrow sandbox_mounts')
        for entry in os.get_exec_path():
            if not Path(entry).is_absolute():
                raise OSError(f'PATH has the relative entry "{entry}", which could lead into a workspace; take it out')
        for what, path in self._obeyed:
            try:
                View([Mount(path)], view)
            except OSError as error:
                raise OSError(f"a sandbox could change {what}: {error}") from None
        return view

    def check_hidden(self, view: View, remedy: str) -> None:
        for what, path in self._private:
            if view.shows(path):
                raise OSError(f'every sandbox would see {what}, "{path}"; move that, or {remedy}')


def _real(*named: Named) -> list[Named]:
    return [(what, Path(os.path.realpath(path))) for what, path in named]


def _of_sessions(settings: Settings, scratch_root: Path) -> Iterator[Named]:
    """The directories of which no part may be mounted."""
    yield from (("data_dir", settings.data_dir.expanduser()), ("workspace_root", settings.workspaces_dir))
    yield from (("the handler's temporary directory", scratch_root), ("the machine's processes", Path("/proc")))


def _of_handler(configuration: Configuration) -> Iterator[Named]:
    """A socket can be connected to even in a mount that is read-only."""
    settings, home = configuration.settings, Path.home()
    redis = urlsplit(settings.redis_url.get_secret_value())
    found = {
        "the handler's home": home.is_dir() and home,
        "tls_key": settings.tls_key,
        "nats_credentials": settings.nats_credentials,
        "the configuration": configuration.file,
        "Redis's socket": redis.scheme == "unix" and unquote(redis.path),
        "the handler's ssh agent": os.environ.get("SSH_AUTH_SOCK"),
    }
    yield from ((what, Path(path)) for what, path in found.items() if isinstance(path, str | Path) and path)


def _obeyed() -> Iterator[Named]:
    """What the handler and its children take programs and settings from, outside any sandbox."""
    home, variable = Path.home(), os.environ.get
    yield from (("a directory on the handler's PATH", Path(folder)) for folder in os.get_exec_path())
    yield from (("the handler's Python modules", Path(folder)) for folder in (*sys.path, *turnpike_core.__path__))
    for path in (home / ".gitconfig", Path(variable("XDG_CONFIG_HOME") or home / ".config", "git", "config")):
        yield "the configuration of the handler's git", Path(variable("GIT_CONFIG_GLOBAL") or path)
    yield "the configuration of the handler's ssh", home / ".ssh" / "config"
