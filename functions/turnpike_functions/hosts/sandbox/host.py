"""Each program in a bubblewrap sandbox, with its own processes, network and temporary directory."""

import marshal
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from turnpike_core.config.config_file import Configuration
from turnpike_core.runtime.children import guarded
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.units import MiB
from turnpike_functions import git_identity
from turnpike_functions.guard import Guard
from turnpike_functions.hosts.base import SEALED, Child, Command, Host, Job, OnStderr
from turnpike_functions.hosts.grant import Grant, passed_on
from turnpike_functions.hosts.local import start_child
from turnpike_functions.hosts.proxy import Proxy
from turnpike_functions.hosts.sandbox import launcher, mounts, proof, syscalls
from turnpike_functions.hosts.sandbox.child import SandboxedChild
from turnpike_functions.hosts.sandbox.mounts import Mount, View
from turnpike_functions.hosts.sandbox.shield import Shield
from turnpike_functions.hosts.sandbox.vetting import Vetting

_USER = "agent"
_SHARED_MEMORY_BYTES = 256 * MiB  # This is memory that no process is charged for.
# `--new-session` is left out: the program has no terminal, and the guard knows an agent's helpers by their session.
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox", "--chdir", "/"),
    *("--proc", "/proc", "--dev", "/dev", "--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"),
)
_SEALING = ("--remount-ro", "/dev", "--remount-ro", "/")


class _Surveyed(NamedTuple):
    bubblewrap: str
    vetting: Vetting
    common: View
    """What every sandbox sees."""


class SandboxHost(Host):
    isolates = True

    def __init__(
        self, guard: Guard, scratch: Path, configuration: Configuration, proxy: Proxy, git_config: bytes
    ) -> None:
        super().__init__(guard, scratch)
        self.settings = settings = configuration.settings
        self._configuration, self._proxy, self._git_config = configuration, proxy, git_config
        self._own_roots = [path.resolve() for path in (settings.workspaces_dir, settings.homes_dir, scratch.parent)]
        shared = [mount.path.resolve() for mount in mounts.of_operator(settings) if mount.writable]
        self._shield = Shield([*self._own_roots, *shared], settings.homes_dir.resolve().parent / ".views")
        self._surveyed: _Surveyed | None = None
        self._is_proven = False

    @classmethod
    @asynccontextmanager
    async def open(cls, configuration: Configuration) -> AsyncIterator[Self]:
        settings, scratch = configuration.settings, Path(tempfile.mkdtemp(prefix="", dir=_scratch_root()))
        async with Guard.start(remove=scratch) as guard, Proxy.open(settings) as proxy:
            yield cls(guard, scratch, configuration, proxy, await git_identity.as_configuration(settings))

    async def problem(self) -> str | None:
        """The proof stands until a sandbox fails to start."""
        if self._is_proven:
            return None
        problem = await proof.problem(self)
        self._is_proven = problem is None
        return problem and f"the sandbox does not work here: {problem}"

    def survey(self) -> None:
        """Find bubblewrap and vet the mounts, which must precede the first start. This blocks, and raises `OSError`."""
        if not (found := shutil.which(name := self.settings.bwrap_executable)):
            raise OSError(f'there is no "{name}"; install bubblewrap, or set bwrap_executable')
        vetting = Vetting(self._configuration, self.scratch.parent, bubblewrap := str(Path(found).absolute()))
        self._surveyed = _Surveyed(bubblewrap, vetting, vetting.common_view())

    def shield(self) -> None:
        """Must precede every start, since a cache may be deleted at any time. This blocks, and raises `OSError`."""
        with self._doubting_on_failure():
            for root in self._own_roots:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._shield.uphold()

    def shown(self, path: Path, job: Job) -> Path:
        if not self._view(job).shows(real := Path(os.path.realpath(path))):
            raise PermissionError(f'"{path}" is outside the sandbox; the operator can add it to sandbox_mounts')
        return real

    async def wrapper(self, job: Job) -> Sequence[str]:
        await job.make_scratch()
        return [*map(str, await in_thread(self._lay_out, job, self._found.common)), "--"]

    async def spawn(self, command: Command, job: Job, on_stderr: OnStderr) -> Child:
        await job.make_scratch()
        bubblewrap = await in_thread(self._lay_out, job, git_routes=await self._proxy.git_configuration(job.grant))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs, _in_memory(self._order(command, job)) as order, _in_memory(syscalls.FILTER) as seccomp:
            launch = [mounts.PYTHON, "-I", "-S", launcher.__file__, order, theirs.fileno()]
            argv = list(map(str, (*bubblewrap, "--seccomp", seccomp, "--", *launch)))
            outside = Command(argv, Path("/"), inherit=False, merge_stderr=command.merge_stderr)
            with self._doubting_on_failure():
                # A sandbox dies with the thread that started it, so this must happen on the event loop's.
                child = await start_child(SandboxedChild(on_stderr), outside, job, (order, theirs.fileno(), seccomp))
                theirs.close()
                try:
                    await child.launched(ours, self._proxy.ports, partial(self._proxy.serve, grant=lambda: job.grant))
                except BaseException:
                    await child.abandon()
                    raise
        return child

    @property
    def _found(self) -> _Surveyed:
        if not self._surveyed:
            raise OSError("the sandbox has not been proven on this handler")
        return self._surveyed

    @contextmanager
    def _doubting_on_failure(self) -> Iterator[None]:
        """The check that follows a failed start then tells the handler's fault from the turn's."""
        try:
            yield
        except OSError:
            self._is_proven = False
            raise

    def _order(self, command: Command, job: Job) -> bytes:
        """What the launcher is to do. The guard's tags go along, since a driver may pass them on."""
        grant = job.grant
        inherited = grant.environment or passed_on(os.environ, self.settings) | {"HOME": "/tmp"}
        changed = {**(inherited if command.inherit else {}), "USER": _USER, **self._proxy.variables()}
        merged = guarded(
            {name: value for name, value in (changed | {**command.variables}).items() if value is not None}
        )
        try:
            argv = list(map(os.fsencode, command.argv))
            variables = {os.fsencode(n): os.fsencode(v) for n, v in (merged | job.tree.environment()).items()}
        except UnicodeError as error:
            raise OSError(str(error)) from None
        if any(b"\0" in text for text in (*argv, *variables, *variables.values())):
            raise OSError("embedded null byte")
        if any(not name or b"=" in name for name in variables):
            raise OSError("illegal environment variable name")
        # The kernel's refusal would hit the agent too, so it lies beyond the limit at which a command is ended.
        return marshal.dumps(
            (argv, bytes(command.cwd), variables, self._proxy.ports, 2 * self.settings.max_turn_processes)
        )

    def _lay_out(self, job: Job, view: View | None = None, git_routes: bytes = b"") -> list[str | Path]:
        """Make a sandbox's own files, and give bubblewrap's command. Nothing is mounted from or on what one has had."""
        assert job.scratch
        self.shield()
        if job.grant.home:
            job.grant.home.mkdir(mode=0o700, exist_ok=True)
        own = Path(tempfile.mkdtemp(prefix="", dir=job.scratch))
        for name in ("tmp", "var-tmp"):
            (own / name).mkdir()
        argv: list[str | Path] = [self._found.bubblewrap, *_ISOLATION]
        argv += ["--bind", self._shield.plain(own / "tmp"), "/tmp"]
        argv += ["--bind", self._shield.plain(own / "var-tmp"), "/var/tmp"]
        for name, text in self._etc(job.grant, git_routes).items():
            (own / name).write_bytes(text)
            argv += ["--ro-bind", own / name, f"/etc/{name}"]
        if (sealed := job.scratch / SEALED.name).exists():
            argv += ["--ro-bind", sealed, SEALED]
        return [*argv, *(view or self._view(job)).arguments(self._shield.plain), *_SEALING]

    def _view(self, job: Job) -> View:
        grant = job.grant
        own = (Mount(path, writable=True) for path in (grant.home, grant.workspace, job.shared_scratch) if path)
        # `setup` and `check` must start even if the agent's CLI has been removed since the turn began.
        read = (Mount(path, optional=True) for path in (*grant.needs.programs, grant.set_aside) if path)
        view = View([*read, *own], self._found.common)
        self._found.vetting.check_hidden(view, "keep the agent's CLI and its extensions in folders of their own")
        return view

    def _etc(self, grant: Grant, git_routes: bytes) -> dict[str, bytes]:
        user, group, home = os.geteuid(), os.getegid(), grant.environment.get("HOME", "/tmp")
        return {
            "passwd": os.fsencode(f"{_USER}:x:{user}:{group}::{home}:/bin/bash\n"),
            "group": f"{_USER}:x:{group}:\n".encode(),
            "hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
            "gitconfig": self._git_config + git_routes,
        }


@contextmanager
def _in_memory(data: bytes) -> Iterator[int]:
    """A descriptor from which a child can read the data."""
    with os.fdopen(os.memfd_create("sandbox"), "wb") as file:
        file.write(data)
        file.seek(0)
        yield file.fileno()


def _scratch_root() -> Path:
    """A directory that this user's handlers share. It is a mount point, which the guard could not delete."""
    (root := Path(tempfile.gettempdir()).resolve() / f"turnpike-{os.geteuid()}").mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} is not this user's private directory; delete it, or set TMPDIR")
    return root
