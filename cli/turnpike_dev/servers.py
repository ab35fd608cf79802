"""Redis, NATS and the stand-in bus on loopback. Each keeps its port and its data when it is restarted."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from turnpike_dev.bus import DROPPED, LISTENING, BusOptions
from turnpike_dev.processes import Process, StartFailed

# Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
_ALSO_SEARCHED = ("/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin")
_HOMEBREW_FORMULAS = {"redis-server": "redis", "nats-server": "nats-server"}


def find_program(name: str, *also_needed: str) -> str:
    """The first program's path. If any is missing, the error has the one line that installs all that are."""
    path = os.pathsep.join([*os.get_exec_path(), *_ALSO_SEARCHED])
    found = {program: shutil.which(program, path=path) for program in (name, *also_needed)}
    if missing := [program for program, where in found.items() if not where]:
        raise StartFailed(
            f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed. Install with\n"
            f"  Debian, Ubuntu:  sudo apt-get install {' '.join(missing)}\n"
            f"  macOS:           brew install {' '.join(_HOMEBREW_FORMULAS.get(name, name) for name in missing)}"
        )
    return str(Path(found[name] or name).absolute())


class Server(Process):
    def __init__(
        self, name: str, command: Sequence[str | Path], directory: Path, scheme: str, port: int, ready_text: str = ""
    ) -> None:
        # Readiness is read from the log, which works whatever passwords or TLS the configuration asks for.
        super().__init__(name, command, directory, {"HOME": str(directory), "LC_ALL": "C"}, ready_text=ready_text)
        self.port = port
        self.url = f"{scheme}://127.0.0.1:{port}"
        directory.mkdir(parents=True, exist_ok=True)

    def destroy_disk(self) -> None:
        """Kill the server, and delete all that it has stored."""
        self.kill()
        shutil.rmtree(self.directory / "data", ignore_errors=True)
        (self.directory / "data").mkdir()


class RedisServer(Server):
    def __init__(self, directory: Path, port: int, config: str = "") -> None:
        """`config` is further lines of redis.conf, which override the lines written here."""
        command = [find_program("redis-server"), "./redis.conf"]
        super().__init__(directory.name, command, directory, "redis", port, "Ready to accept connections")
        (directory / "data").mkdir(exist_ok=True)
        ours = f'bind 127.0.0.1\nport {port}\ndir data\nappendonly yes\nsave ""\nmaxmemory-policy noeviction'
        (directory / "redis.conf").write_text(f"{ours}\n{config}\n")


class NatsServer(Server):
    def __init__(self, directory: Path, port: int, config: str = "") -> None:
        """`config` is further lines of nats.conf, which override the lines written here."""
        command = [find_program("nats-server"), "--config", "nats.conf"]
        super().__init__(directory.name, command, directory, "nats", port, "Server is ready")
        (directory / "nats.conf").write_text(f'listen: "127.0.0.1:{port}"\njetstream {{ store_dir: data }}\n{config}\n')


class BusServer(Server):
    def __init__(self, directory: Path, port: int, options: BusOptions | None = None) -> None:
        switches = (options or BusOptions()).arguments()
        command = [sys.executable, "-m", "turnpike_dev.bus", f"--port={port}", *switches]
        super().__init__(directory.name, command, directory, "ws", port, LISTENING)

    @property
    def dropped(self) -> list[str]:
        """The log's line for each frame that an engine could not have decoded."""
        return [line for line in self.log.splitlines() if DROPPED in line]
