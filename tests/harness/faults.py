"""The means of causing faults, and of seeing what they did."""

import contextlib
import itertools
import shlex
import socket
import threading
import time
import uuid

import psutil
import pytest

from tests.harness import Fleet, eventually, sandbox, scaled
from tests.harness.tools import PI
from tests.harness.watched import WatchedSession
from turnpike_core.store.keys import session_key
from turnpike_functions.agents.claude.sdk import BUNDLED_CLI
from turnpike_functions.guard.members import TAG

LEASE = scaled(4)


class Gate:
    """A shell command that runs until the test opens it, and leaves signs of life outside any workspace."""

    def __init__(self, directory):
        directory = directory / f"gate-{uuid.uuid4().hex[:8]}"
        directory.mkdir()
        self._ticks, self._entries, self._open = directory / "ticks", directory / "entries", directory / "open"
        self.command = f"echo >> {self._entries}; until [ -e {self._open} ]; do echo >> {self._ticks}; sleep 0.2; done"
        self.step = {"shell": self.command}

    @property
    def entries(self):
        return self._entries.stat().st_size if self._entries.exists() else 0

    @property
    def ticks(self):
        return self._ticks.stat().st_size if self._ticks.exists() else 0

    def wait_entered(self, times=1):
        eventually(lambda: self.entries >= times, f"the command to be started {times} times", timeout=60)

    def open(self):
        self._open.touch()


def agent_processes(fleet, handler):
    """A handler's agents and their commands."""
    found = []
    for process in fleet.local.strays():
        with contextlib.suppress(psutil.Error):
            if TAG in (variables := process.environ()) and variables.get(sandbox.HANDLER_NAME) == handler.name:
                found.append(process)
    return found


def home_of(handler, session):
    """`HOME` for a session's agent on this handler."""
    if not handler.is_sandboxed:
        return handler.home
    return handler.data_dir / "homes" / session.caller.prefix / session_key(session.agent, session.id)


def transcript_files(fleet, handler, session):
    """For each file of a session's transcript that Redis knows: the part that is stored, and the rest on disk."""
    manifest = fleet.redis.hgetall(f"turnpike:manifest:{session_key(session.agent, session.id)}")
    files = []
    for name, entry in manifest.items():
        data = next(home_of(handler, session).glob(f".{session.agent}/{name.decode()}")).read_bytes()
        size = int(entry.split(b":")[0])
        files.append((data[:size], data[size:]))
    return files


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def answers_of(processes, question):
    """Each process's answer to a method of `psutil.Process`. Any that has ended since it was listed is left out."""
    answers = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers[process] = getattr(process, question)()
    return answers


def are_paused(processes):
    states = set(answers_of(processes, "status").values())
    # A parent whose child was stopped between `vfork` and `exec` is held in the kernel.
    return states - {psutil.STATUS_ZOMBIE, psutil.STATUS_DISK_SLEEP} == {psutil.STATUS_STOPPED}


def are_gone(processes):
    return set(answers_of(processes, "status").values()) <= {psutil.STATUS_ZOMBIE}


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return are_gone([psutil.Process(pid)])
    return True


def why_not_ready(service):
    with contextlib.suppress(OSError):
        status, text = service.get("/readyz")
        return "" if status == 200 else text
    return ""


def drain(handler):
    """Send SIGTERM, and return once the handler has acted on it."""
    drains = handler.log.count("draining")
    handler.terminate()
    eventually(lambda: handler.log.count("draining") > drains)


def packaged_cli(agent):
    import codex_cli_bin

    return {"claude": BUNDLED_CLI, "codex": codex_cli_bin.bundled_codex_path(), "pi": PI}[agent]


def wrapped_cli(path, agent, after):
    """Write a script that runs the packaged CLI, followed by the shell text `after`."""
    path.write_text(f'#!/bin/sh\n{shlex.quote(str(packaged_cli(agent)))} "$@" {after}\n')
    path.chmod(0o755)
    return path


def redis_contents(client, pattern="*"):
    """Each key's value, in a form that can be compared and searched."""
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"stream": client.xrange,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1),
    }
    return {key: read(key) for key in client.scan_iter(pattern, 1000) if (read := readers.get(client.type(key)))}


def stay_for(seconds, condition):
    """For promises about a length of time: the condition must hold throughout."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert condition()
        time.sleep(0.25)


class Proxy:
    """Forwards a loopback port to another. While it is cut, it ends each connection as soon as it is made."""

    def __init__(self, target_port):
        self.refused = 0
        self._target_port, self._cut, self._sockets = target_port, False, set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *details):
        self.cut()
        _hang_up(self._listener)
        self._listener.close()

    def cut(self):
        with self._lock:
            self._cut = True
            while self._sockets:
                _hang_up(self._sockets.pop())

    def mend(self):
        self._cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._forward, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward(self, near):
        with near, socket.socket() as far:
            with self._lock:
                if self._cut or far.connect_ex(("127.0.0.1", self._target_port)):
                    self.refused += 1
                    return
                self._sockets |= {near, far}
            back = threading.Thread(target=_copy, args=(far, near), daemon=True)
            back.start()
            _copy(near, far)
            back.join()


def _copy(source, target):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            target.sendall(data)
    _hang_up(source)
    _hang_up(target)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Site:
    """One test's view of a fleet that outlives it. The handlers that it adds are killed after it."""

    _numbers = itertools.count(1)

    def __init__(self, fleet, mixed=False):
        self.fleet, self.model, self.redis, self.caller = fleet, fleet.model, fleet.redis, fleet.caller()
        self.added, self._mixed = [], mixed

    def session(self, agent="claude", session_id=None, **fields):
        return WatchedSession(self.caller, agent, session_id, **fields)

    def gate(self):
        return Gate(self.fleet.shared)

    def add_handler(self, **options):
        if self._mixed:
            options.setdefault("isolation", sandbox.alternating(len(self.added)))
        handler = self.fleet.add_handler(f"h{next(self._numbers)}", **{"agents": "claude", **options})
        self.added.append(handler)
        return handler


def site_fixtures(prepare, *, mixed=False, **fleet_options):
    """The fixtures `module_fleet` and `site`. `prepare(fleet)` adds what the module's tests share.

    With `mixed`, the first handler that a test adds is sandboxed, the second is plain, and so on.
    """

    @pytest.fixture(scope="module")
    def module_fleet(tmp_path_factory):
        with Fleet(tmp_path_factory.mktemp("site"), **fleet_options) as fleet:
            prepare(fleet)
            yield fleet

    @pytest.fixture
    def site(request, module_fleet):
        with module_fleet.lent_to(request):
            yield (site := Site(module_fleet, mixed))
            for handler in site.added:
                handler.kill()

    return module_fleet, site
