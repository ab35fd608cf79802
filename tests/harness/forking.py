"""Starting services, buses and commands as forks of a process that has imported their code already.

The imports take more CPU time than most tests ask of a service. A fork is a process like any other, with a session,
an environment and an exit status of its own. Only `ps` and /proc show the fork server's command and environment.
"""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.harness.waiting import scaled
from turnpike_cli.main import COMMANDS
from turnpike_core.agents import AGENTS

_DRIVERS = tuple(f"turnpike_functions.agents.{name}.driver" for name in AGENTS)
_HANDLER = (
    "turnpike_functions.service",
    "turnpike_functions.hosts.sandbox.host",
    "anyio._backends._asyncio",
    *_DRIVERS,
)
_ON_DEMAND = ("turnpike_core.runtime.cancellation", *(f"turnpike_core.agents.{name}.contract" for name in AGENTS))
_SERVICE = ("turnpike_cli.main", "turnpike_cli.commands.services", *_ON_DEMAND)
# `demo` and `dev` always start as a user starts them.
_SHORT_LIVED = {name: at for name, at in COMMANDS.items() if name not in ("relay", "handler", "web", "demo", "dev")}
_COMMANDS = (
    *dict.fromkeys(f"turnpike_cli.commands.{at.partition(':')[0]}" for at in _SHORT_LIVED.values()),
    *_ON_DEMAND,
)
# For the words that follow `python -m`, what their fork server imports.
_IMPORTS = {
    ("turnpike_cli", "relay"): (*_SERVICE, "turnpike_relay.service"),
    ("turnpike_cli", "handler"): (*_SERVICE, *_HANDLER),
    ("turnpike_cli", "web"): (*_SERVICE, "turnpike_web.service"),
    ("turnpike_dev.bus",): ("turnpike_dev.bus", "jsonschema"),
    **{("turnpike_cli", name): _COMMANDS for name in _SHORT_LIVED},
}
_READ_AT_EXEC = ("PYTHON", "LD_")
_ON_ITS_OWN_TERMINAL = "import os, sys; os.login_tty(1); os.execv(sys.argv[1], sys.argv[1:])"
_lock = threading.Lock()


def launch(command, *, cwd, env, stdin, stdout, stderr, keyboard=False, **options):
    """As `subprocess.Popen`, to which it leaves any other program, and any environment that a fork would not obey.

    With `keyboard`, `stdout` is a terminal, which becomes the program's input and controlling terminal too.
    """
    if sys.platform == "linux" and not any(name.startswith(_READ_AT_EXEC) for name in env):
        for words, imports in _IMPORTS.items():
            if command[: 2 + len(words)] == [sys.executable, "-m", *words]:
                with open(os.devnull) as nothing:  # noqa: PTH123
                    streams = nothing if stdin == subprocess.DEVNULL else stdin, stdout, stderr
                    request = {"argv": command[2:], "cwd": cwd, "env": env, "user": options.get("user")}
                    return Fork(imports, request | {"keyboard": keyboard}, streams)
    if keyboard:
        command = [sys.executable, "-ISc", _ON_ITS_OWN_TERMINAL, *command]
    return subprocess.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, **options)


@functools.cache
def _server(imports):
    """The socket of a fork server, which exits when this process closes it."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *imports]
        server = subprocess.Popen(command, stdin=theirs, env={"LANG": "C.UTF-8"}, cwd="/", start_new_session=True)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class Fork:
    """The part of `subprocess.Popen` that a fleet or a shell uses."""

    def __init__(self, imports, request, streams):
        self.args, self.returncode = request["argv"], None
        self._reading = threading.Lock()
        ours, theirs = socket.socketpair()
        with _lock, theirs:
            descriptors = [file if isinstance(file, int) else file.fileno() for file in (theirs, *streams)]
            socket.send_fds(_server(imports), [b"."], descriptors)
        with ours:
            ours.settimeout(scaled(60))
            ours.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
            self._reports = ours.makefile("rb", buffering=0)
        self.pid = int(self._reports.readline())

    def poll(self):
        with self._reading:
            if self.returncode is None and _is_readable(self._reports):
                with self._reports:
                    self.returncode = int(self._reports.readline())
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _is_readable(file):
    (poller := select.poll()).register(file, select.POLLIN)
    return bool(poller.poll(0))
