"""Child processes that log to files and do not outlive this one, and loopback ports for them."""

import contextlib
import random
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from turnpike_core.errors import TurnpikeError

# This range is below the ephemeral ports of Linux and macOS, so no connection takes a restarting server's port.
_PORTS = range(20_000, 32_000)
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.01, 0.05

Launch = Callable[..., "subprocess.Popen[bytes]"]


class StartFailed(TurnpikeError):
    code = "start_failed"


@contextlib.contextmanager
def reserved_port(preferred: int | None = None) -> Iterator[int]:
    """A free TCP port, the `preferred` one if it can be, that no other process gets from here until the block ends.

    The reservation is the UDP port of the same number: it stays out of the server's way, and ends with this process.
    """
    for port in filter(None, (preferred, *random.SystemRandom().sample(_PORTS, 200))):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    # The connections of an earlier run, which may still be closing, do not keep a server from its port.
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port == preferred)
                    probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
    raise StartFailed(f"found no free loopback port from {_PORTS.start} to {_PORTS.stop}; stop what is using them")


class _Reaper:
    """A shell that kills this process's children when its input closes, which happens however this process ends.

    Linux's parent-death signal would not do: it fires when the starting *thread* ends, and macOS has none.
    """

    _SCRIPT = 'while read -r line; do pids=$line; done; [ -z "$pids" ] || kill -KILL $pids'

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pids: set[int] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    def watch(self, pid: int) -> None:
        with self._lock:
            self._pids.add(pid)
            self._send_pids()

    def forget(self, pid: int) -> None:
        with self._lock:
            if pid in self._pids:
                self._pids.remove(pid)
                self._send_pids()

    def _send_pids(self) -> None:
        self._shell = self._shell or subprocess.Popen(
            ["/bin/sh", "-c", self._SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={},
            cwd="/",
            start_new_session=True,
        )
        assert self._shell.stdin
        self._shell.stdin.write(" ".join(map(str, self._pids)).encode() + b"\n")
        if not self._pids:
            self._shell.communicate()
            self._shell = None


_reaper = _Reaper()


class Process:
    """A program that can be started again and again, with one log for all of its runs.

    It runs in `directory` and sees `environment` alone. It is ready once it has logged `ready_text`.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        directory: Path,
        environment: Mapping[str, str],
        *,
        ready_text: str = "",
    ) -> None:
        self.name = name
        self.command = list(command)
        self.directory = directory
        self.environment = dict(environment)
        self.log_path = directory / "output.log"
        self.timeout = 60.0
        """How long `wait_ready` and `wait` wait, in seconds."""
        self.launch: Launch = subprocess.Popen
        self._ready_text = ready_text.encode()
        self._run_logged_from = 0
        self._child: subprocess.Popen[bytes] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def running(self) -> bool:
        if self._child and self._child.poll() is not None:
            _reaper.forget(self._child.pid)
        return self._child is not None and self._child.returncode is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def start(self, *, wait: bool = True) -> None:
        if self.running:
            raise StartFailed(f"{self.name} is running already, as process {self.pid}")
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._run_logged_from = log.tell()
            # The child has its own session, so Ctrl-C reaches only this process, which chooses the order of stopping.
            self._child = self.launch(
                self.command,
                cwd=self.directory,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        _reaper.watch(self._child.pid)
        if wait:
            self.wait_ready()

    def is_ready(self) -> bool:
        return self._ready_text in self._log_of_this_run()

    def wait_ready(self) -> None:
        deadline, pause = time.monotonic() + self.timeout, _FIRST_POLL_SECONDS
        while not self.is_ready():
            if not self.running:
                raise self.failure(f"exited with status {self._started().returncode} before it was ready")
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {self.timeout:g} s")
            time.sleep(pause)
            pause = min(pause * 1.3, _LAST_POLL_SECONDS)

    def signal(self, number: int) -> None:
        """Signal this process alone, and none of its children."""
        if self.running:
            self._started().send_signal(number)

    def terminate(self) -> None:
        self.signal(signal.SIGTERM)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def kill(self) -> None:
        """Send SIGKILL, and return once the process is dead."""
        if self.running:
            self.signal(signal.SIGKILL)
            self.wait()

    def wait(self, timeout: float | None = None) -> int:
        """Returns the exit status, or the negated number of the signal that killed the process."""
        status = self._started().wait(self.timeout if timeout is None else timeout)
        _reaper.forget(self.pid)
        return status

    def stop(self, grace: float = 10) -> None:
        """Send SIGTERM, and SIGKILL if the process still runs after `grace` seconds."""
        if self.running:
            self.terminate()
            self.thaw()
            try:
                self.wait(grace)
            except subprocess.TimeoutExpired:
                self.kill()

    def restart(self, *, wait: bool = True) -> None:
        self.stop()
        self.start(wait=wait)

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._child is None:
            raise StartFailed(f"{self.name} has not been started")
        return self._child

    def _log_of_this_run(self) -> bytes:
        with self.log_path.open("rb") as log:
            log.seek(self._run_logged_from)
            return log.read()

    def failure(self, what: str) -> StartFailed:
        tail = "\n".join(self._log_of_this_run().decode(errors="replace").splitlines()[-20:])
        return StartFailed(f"{self.name} {what}. Its log, {self.log_path}, ends:\n{tail}")
