"""Showing that a sandbox holds on this machine, before any turn relies on it."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from turnpike_core.runtime.threads import in_thread
from turnpike_functions.hosts.base import Command, Job, how_it_ended
from turnpike_functions.hosts.sandbox import mounts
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
    if found := unfit_process() or await in_thread(_unfit_files, host):
        return found
    try:
        await in_thread(host.shield)
        return await _try_canary(host)
    except OSError as error:
        return f"{error}; it needs Linux 5.14 and bubblewrap 0.7 or later. With those, {_NAMESPACES}"


def unfit_process() -> str | None:
    """This moves the process into its namespaces, so it must first be called before any thread is started."""
    if sys.platform != "linux":
        return "it needs Linux; run this handler there, or with `isolation: none`"
    if os.geteuid() == 0:
        return "the handler runs as root, who would own the system's files inside too; run it as another user"
    return f"{error.strerror}; {_NAMESPACES}" if (error := enter_namespaces()) else None


def _unfit_files(host: "SandboxHost") -> str | None:
    settings = host.settings
    if not host.bubblewrap:
        return f'there is no "{settings.bwrap_executable}"; install bubblewrap, or set bwrap_executable'
    for mount in mounts.of_operator(settings):
        if not os.path.exists(mount.path):  # noqa: PTH110 (a `Path` raises for a directory that cannot be entered)
            return f'sandbox_mounts names "{mount.path}", which this user cannot find; mount it, or take it out'
    try:
        host.common = mounts.View(mounts.for_all(settings))
    except OSError as error:
        return f"sandbox_mounts: {error}"
    for what, path in _private(host):
        if host.common.shows(path.resolve()):
            return f'every sandbox would see {what}, "{path}"; move that, or narrow sandbox_mounts'
    return None


def _private(host: "SandboxHost") -> Iterator[tuple[str, Path]]:
    settings, scratch = host.settings, host.scratch
    yield from (("data_dir", settings.data_dir.expanduser()), ("workspace_root", settings.workspaces_dir))
    yield from (("the handler's temporary directory", scratch), ("the machine's processes", Path("/proc")))
    if (home := Path.home()).is_dir():
        yield "the handler's home", home
    files = {
        "tls_key": settings.tls_key,
        "nats_credentials": settings.nats_credentials,
        "the configuration": host.config_file,
    }
    yield from ((name, path) for name, path in files.items() if path)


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
                return f'a program in it can reach {said}; check that "{host.bubblewrap}" is bubblewrap'
            if link.exists():
                return "the handler can follow a link that was made inside; check that TMPDIR is on a local disk"
    return None
