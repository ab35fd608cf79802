"""Showing that a sandbox holds on this machine, before any turn relies on it."""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from turnpike_core.runtime.threads import in_thread
from turnpike_functions.hosts.base import Command, Job, how_it_ended
from turnpike_functions.hosts.sandbox import mounts, syscalls
from turnpike_functions.hosts.sandbox.shield import enter_namespaces

if TYPE_CHECKING:
    from turnpike_functions.hosts.sandbox.host import SandboxHost

_SECONDS = 30
_NAMESPACES = (
    "allow this user to make user namespaces and to mount /proc in them. Docker, Kubernetes and Ubuntu each forbid "
    "that by default; docs/deployment.md says what they need"
)
# The arguments are a port that listens outside, a link to make, and files outside. It prints what it could reach.
_CANARY = """
import _socket, os, sys
port, link, *files = sys.argv[1:]
os.symlink(files[0], link)
print(*filter(os.path.exists, files), end="")
if _socket.socket().connect_ex(("127.0.0.1", int(port))) == 0: print(" the machine's network", end="")
if len([name for name in os.listdir("/proc") if name.isdigit()]) > 2: print(" other processes", end="")
"""


async def problem(host: "SandboxHost") -> str | None:
    """What is wrong, and how to mend it."""
    if found := unfit_process():
        return found
    try:
        await in_thread(host.survey)
    except OSError as error:
        return str(error)
    try:
        await in_thread(host.shield)
        return await _try_canary(host)
    except OSError as error:
        return f"{error}; it needs Linux 5.14 and bubblewrap 0.7 or later. With those, {_NAMESPACES}"


def unfit_process() -> str | None:
    """This moves the process into its namespaces, so it must first be called before any thread is started."""
    if sys.platform != "linux" or os.uname().machine not in syscalls.MACHINES:
        return "it needs Linux on x86-64 or ARM64; run this handler there, or with `isolation: none`"
    if os.geteuid() == 0:
        return "the handler runs as root, who would own the system's files inside too; run it as another user"
    return f"{error.strerror}; {_NAMESPACES}" if (error := enter_namespaces()) else None


async def _try_canary(host: "SandboxHost") -> str | None:
    settings = host.settings
    async with Job(host) as job:
        link = await job.make_scratch() / "link"
        with ExitStack() as stack:
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            folders = (host.scratch, settings.workspaces_dir, settings.homes_dir)
            files = [stack.enter_context(tempfile.NamedTemporaryFile(prefix=".canary-", dir=at)).name for at in folders]
            argv = [str(mounts.PYTHON), "-I", "-S", "-c", _CANARY, str(port), str(link), *files]
            status, output = await job.run(Command(argv, Path("/"), merge_stderr=True), _SECONDS)
            said = output.decode(errors="replace").strip()
            if status != 0:
                return f"its test program {how_it_ended(status)}: {said}"
            if said:
                return f'a program in it can reach {said}; check that "{settings.bwrap_executable}" is bubblewrap'
            if link.exists():
                return "the handler can follow a link that was made inside; check that TMPDIR is on a local disk"
    return None
