"""What a sandbox sees of the machine's files. Each keeps its own path, so that nothing needs translating."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import turnpike_functions
from turnpike_core.config.settings import Settings

PYTHON = Path(sys.executable)

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# The rest of /etc may hold secrets, and describes a network and users that a sandbox does not have.
_ETC = (
    *("alternatives", "bash.bashrc", "ca-certificates", "crypto-policies", "fonts", "java*", "ld.so.*", "localtime"),
    *("mime.types", "os-release", "pki/ca-trust", "pki/tls/certs", "pki/tls/openssl.cnf", "profile", "protocols"),
    *("python3*", "services", "ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf", "terminfo", "timezone"),
)
_MAX_LINKS = 40
_WRITABLE, _READ_ONLY, _OPTIONAL = "--bind", "--ro-bind", "--ro-bind-try"


class Mount(NamedTuple):
    path: Path
    writable: bool = False
    optional: bool = False
    """Whether a sandbox starts without it if it is gone."""


def for_all(settings: Settings) -> list[Mount]:
    """The system, the Python that runs the launcher and the hooks, Turnpike's scripts, and the operator's mounts."""
    system = [*(Path("/", name) for name in _SYSTEM), *(path for name in _ETC for path in Path("/etc").glob(name))]
    ours = [PYTHON, Path(sys.prefix), Path(sys.base_prefix), Path(turnpike_functions.__file__).parent]
    return [*(Mount(path) for path in (*system, *ours) if path.exists()), *of_operator(settings)]


def of_operator(settings: Settings) -> list[Mount]:
    return [
        Mount(Path(given.removesuffix(":ro").removesuffix(":rw")), given.endswith(":rw"))
        for given in settings.sandbox_mounts
    ]


class View:
    """Mounts by their real paths, and the links that lead from the paths as they were given. Making one blocks."""

    def __init__(self, mounts: Iterable[Mount], base: "View | None" = None) -> None:
        """Raises `OSError` if the way to a mount leads through a writable one, where an agent could redirect it."""
        self._options: dict[Path, str] = dict(base._options) if base else {}
        self._links: dict[Path, Path] = dict(base._links) if base else {}
        self._prefixes: tuple[str, ...] = base._prefixes if base else ()  # Every start asks `shows` many times.
        for mount in sorted(mounts, key=lambda mount: (not mount.writable, os.path.realpath(mount.path))):
            real = self._follow(mount.path.absolute())
            if mount.writable or not self.shows(real):
                self._options[real] = _WRITABLE if mount.writable else _OPTIONAL if mount.optional else _READ_ONLY
                self._prefixes += (f"{real}/".replace("//", "/"),)

    def shows(self, real: Path) -> bool:
        return f"{real}/".startswith(self._prefixes)

    def arguments(self, source: Callable[[Path], Path]) -> Iterator[str | Path]:
        """bubblewrap's arguments. `source` gives the path that a directory is to be mounted from."""
        for path, option in sorted(self._options.items()):
            yield from (option, source(path), path)
        for link, target in self._links.items():
            if not self.shows(link):
                yield from ("--symlink", target, link)

    def _follow(self, path: Path) -> Path:
        real, pending, followed = Path("/"), list(reversed(path.parts[1:])), 0
        while pending:
            if self._options.get(step := Path(os.path.normpath(real / pending.pop()))) == _WRITABLE:
                raise OSError(f'"{path}" lies in "{step}", which every sandbox can write to; keep them apart')
            if not os.path.islink(step):  # noqa: PTH114 (a `Path` raises for a directory that cannot be entered)
                real = step
            elif (followed := followed + 1) > _MAX_LINKS:
                raise OSError(f'the links in "{path}" lead in a circle')
            else:
                self._links[step] = target = step.readlink()
                pending += reversed(target.parts)
        return real
