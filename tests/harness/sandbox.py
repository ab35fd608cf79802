"""Handlers with `isolation: sandbox`. Those refuse root, so a test that runs as root starts them as `nobody`.

A test that is about the sandbox asks for `isolation="sandbox"`. One that holds under both hosts may ask for
`isolation=sandbox.preferred()`. Any other handler is plain, unless `TEST_ISOLATION=sandbox`.
"""

import atexit
import contextlib
import functools
import itertools
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness.tools import AGENT_VARIABLES, TOOLS, is_ci
from turnpike_core.runtime.trees import remove

BWRAP = TOOLS / "env" / "bin" / "bwrap"
NOBODY = 65534
ISOLATION = os.environ.get("TEST_ISOLATION") or None
"""The host of every handler whose test leaves the choice open."""
VARIABLES = {"TEST_UNPRIVILEGED": "1"}
"""A handler of either kind that has these runs without privileges."""
HANDLER_NAME = "TEST_HANDLER"
"""The variable that says whose agent a process is."""
OWN_PID = 'echo $PPID "$(readlink /proc/self/ns/pid)"'
"""A command that names its parent for `outer_pid`."""

_AS_NOBODY = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
# As a directory's default ACL, this overrules the umask of whoever makes a file in it.
_OPEN_TO_ALL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, 0o7, -1) for tag in (0x01, 0x04, 0x20))
_no_pids = itertools.count(-2, -1)


@functools.cache
def problem():
    """Why this machine cannot run the tests' sandboxes, if it cannot."""
    if sys.platform != "linux":
        return "they need Linux"
    isolation = ["--unshare-user", "--unshare-pid", "--unshare-net", "--ro-bind", "/", "/", "--proc", "/proc"]
    command = [BWRAP, *isolation, sys.executable, "-ISc", f"open({__file__!r})"]
    options = _AS_NOBODY if os.geteuid() == 0 else {}
    try:
        done = subprocess.run(command, env={}, cwd="/", capture_output=True, text=True, timeout=60, **options)
    except OSError as error:
        return f"{error}; run infra/tools.sh, in a checkout that every user can read"
    return f"{done.stderr.strip()}; see docs/sandbox.md" if done.returncode else None


def require():
    if problem():
        (pytest.fail if is_ci() or ISOLATION == "sandbox" else pytest.skip)(f"no sandboxes here: {problem()}")


def preferred():
    """`sandbox`, unless the run asks for `none` or a developer's machine cannot make one."""
    return ISOLATION or ("none" if problem() and not is_ci() else "sandbox")


def alternating(number):
    """The host of a fleet's handler with this number, from 0, such that sessions move between the two kinds."""
    return ISOLATION or ("none" if number % 2 else preferred())


def with_settings(settings):
    """A test's settings, with what the harness needs of a sandboxed handler."""
    lists = {"sandbox_variables": ["LOCAL_FLEET_ID", HANDLER_NAME, "BUN_JSC_useGC", *AGENT_VARIABLES]}
    lists["sandbox_mounts"] = [f"{shared()}:rw"]
    for name, words in lists.items():
        given = settings.get(name) or []
        words += given if isinstance(given, list | tuple) else [given]
    # A test that names no host may count on the engine, without which an agent is not told of the bus.
    defaults = {"bwrap_executable": BWRAP, "allow_engine": "isolation" not in settings}
    return defaults | settings | lists | {"isolation": "sandbox"}


@functools.cache
def shared():
    """A directory in which the tests and every agent can write, whoever they run as and whatever their host."""
    atexit.register(remove, private := Path(tempfile.mkdtemp(prefix="shared-")).resolve())
    (path := private / "all").mkdir()
    if os.geteuid() == 0 and sys.platform == "linux":
        let_in(private)
        path.chmod(0o777)
        os.setxattr(path, "system.posix_acl_default", _OPEN_TO_ALL)
    return path


def shared_directory():
    """A new directory in `shared`."""
    (path := Path(tempfile.mkdtemp(prefix="", dir=shared()))).rmdir()
    path.mkdir()
    return path


@contextlib.contextmanager
def open_directory():
    """A temporary directory that `nobody` can enter."""
    require()
    let_in(path := Path(tempfile.mkdtemp(prefix="sb-")))
    try:
        yield path
    finally:
        remove(path)


def let_in(directory):
    """Let the handlers' user read a directory that the tests have made."""
    if os.geteuid() == 0:
        os.chown(directory, -1, NOBODY)
        directory.chmod(directory.stat().st_mode | 0o050)


def give_away(path):
    """Make a tree the handler's own."""
    if os.geteuid() == 0:
        subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", path], check=True)


def launching(launch):
    def launch_as_needed(command, *, cwd, env, **options):
        if os.geteuid() == 0 and VARIABLES.items() <= env.items():
            give_away(cwd)
            options |= _AS_NOBODY
        return launch(command, cwd=cwd, env=env, **options)

    return launch_as_needed


def outer_pid(printed):
    """The id that the tests know a process by, from the output of `OWN_PID`. Negative if its sandbox has ended."""
    pid, _, namespace = printed.partition(" ")
    if not namespace or namespace == str(Path("/proc/self/ns/pid").readlink()):
        return int(pid)
    for outer in psutil.pids():
        with contextlib.suppress(OSError):
            if str(Path(f"/proc/{outer}/ns/pid").readlink()) == namespace and _inner_pid(outer) == pid:
                return outer
    return next(_no_pids)


def _inner_pid(outer):
    return Path(f"/proc/{outer}/status").read_text().partition("NSpid:")[2].partition("\n")[0].split()[-1]


def has_ended(process):
    """Whether its parent has collected it, or cannot: a warm agent's bubblewrap is paused too."""
    try:
        is_dead = (process.status(), process.num_threads()) == (psutil.STATUS_ZOMBIE, 1)
        return is_dead and psutil.Process(process.ppid()).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return True


def started_by(handler):
    """The programs that a handler has started. For a sandbox that is the one inside, below bubblewrap's two."""
    found, pending = [], psutil.Process(handler.pid).children()
    while pending:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := pending.pop(0)).name() != "bwrap":
                found.append(process)
            else:
                pending += [one for one in process.children() if one.name() == "bwrap" or _is_program(one)]
    return found


def _is_program(process):
    with contextlib.suppress(OSError):
        return _inner_pid(process.pid) == "2"
