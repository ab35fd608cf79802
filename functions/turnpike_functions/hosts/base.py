"""What a handler needs of the place where its programs run."""

import asyncio
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import uninterrupted
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.values.units import KiB
from turnpike_functions.guard import Guard
from turnpike_functions.hosts.grant import Grant, Needs

OnStderr = Callable[[bytes], None]

SEALED = Path("/run/turnpike")
"""Where a sandbox has its job's sealed directory. Under its own path, in `/tmp`, a folder above it could be renamed."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    """It begins with the program's path. A sandbox does not search `PATH`."""
    cwd: Path
    variables: Mapping[str, str | None] = field(default_factory=dict)
    """Changes to the host's environment. None removes a variable."""
    inherit: bool = True
    """If false, `variables` are the whole environment."""
    merge_stderr: bool = False


class Child(Protocol):
    """A running program. A program whose output is not read is made to wait."""

    @property
    def pid(self) -> int:
        """The id that the program knows itself by."""

    @property
    def status(self) -> int | None:
        """None while the program runs, and negative if a signal killed it."""

    @property
    def is_alive(self) -> bool:
        """False once the program has ended, even if its `status` is not known yet."""

    @property
    def stderr(self) -> bytes:
        """The end of its standard error."""

    @property
    def unread_bytes(self) -> int: ...

    @property
    def unsent_bytes(self) -> int: ...

    async def read(self) -> bytes:
        """The next piece of standard output, or nothing once the program has exited. Cancelling this loses none."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def send_signal(self, number: signal.Signals, *, to_group: bool = False) -> None:
        """This may be called from any thread."""

    async def close(self) -> None:
        """Release the pipes of a program that has been killed."""


class Host(ABC):
    isolates = False
    """Whether a job's programs reach only what its grant names."""

    def __init__(self, guard: Guard, scratch: Path) -> None:
        self.guard, self.scratch = guard, scratch

    async def problem(self) -> str | None:
        """Why no program can be run here, and how to mend that."""
        return None

    def shield(self) -> None:  # noqa: B027
        """Keep the handler from following the links that isolated programs make. This blocks, and raises `OSError`."""

    def shown(self, path: Path, job: "Job") -> Path:
        """The path by which the handler may use a file that a request names, on behalf of the job.

        This blocks, and raises `OSError` if the job's programs could not see that file.
        """
        return path

    async def wrapper(self, job: "Job") -> Sequence[str]:
        """The start of a command line, by which a child of the handler's sees only what every job does."""
        return ()

    @abstractmethod
    async def spawn(self, command: Command, job: "Job", on_stderr: OnStderr) -> Child:
        """Start a program in `job.tree`, or raise `OSError`. `on_stderr` is given standard error in whole lines."""


class Completed(NamedTuple):
    status: int
    output: bytes


class Sealed(NamedTuple):
    outside: Path
    inside: Path
    """The same directory, as the job's programs name it."""


class Job:
    """Programs that are paused and ended together, with all that they start, and their temporary files."""

    def __init__(self, host: Host, grant: Grant | None = None) -> None:
        self.host, self.grant = host, grant or Grant()
        self.tree = host.guard.new_tree()
        self.scratch: Path | None = None
        """All of the job's temporary files."""
        self._children: list[Child] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.end()

    @property
    def shared_scratch(self) -> Path | None:
        """The part of `scratch` that the programs see. A sandbox keeps the makings of its mounts in the rest."""
        return self.scratch / "s" if self.scratch and self.host.isolates else self.scratch

    async def make_scratch(self) -> Path:
        """The job's private directory, which holds an empty `tmp`. Its path is short enough for sockets."""
        return self.shared_scratch or await in_thread(self._make_scratch)

    async def make_sealed(self) -> Sealed:
        """A directory that the handler writes, and that a sandbox which starts later can neither change nor move."""
        shared = await self.make_scratch()
        if not (self.scratch and self.host.isolates):
            return Sealed(shared, shared)
        await in_thread(partial((sealed := self.scratch / SEALED.name).mkdir, exist_ok=True))
        return Sealed(sealed, SEALED)

    def apart(self) -> AbstractAsyncContextManager["Job"]:
        """The job in which to ask a CLI what other sessions will rely on. In a sandbox it sees nothing of this one."""
        return (
            Job(self.host, Grant(needs=Needs(self.grant.needs.programs))) if self.host.isolates else nullcontext(self)
        )

    def shown(self, path: Path) -> Path:
        return self.host.shown(path, self)

    async def spawn(self, command: Command, on_stderr: OnStderr = lambda lines: None) -> Child:
        """A start is never cancelled halfway, which would leave a program that the job does not know of."""

        async def start() -> Child:
            self._children.append(child := await self.host.spawn(command, self, on_stderr))
            return child

        return await uninterrupted(start())

    async def run(
        self, command: Command, seconds: float, *, kept_bytes: int = 64 * KiB, into: bytearray | None = None
    ) -> Completed:
        """Run a program without input, and keep the end of its output. Raises `OSError`, and so `TimeoutError`.

        The output is kept in `into`, if the caller wants it even when the program is cut short.
        """
        child, output = await self.spawn(command), bytearray() if into is None else into
        child.close_input()
        try:
            async with asyncio.timeout(seconds):
                while piece := await child.read():
                    output += piece
                    del output[:-kept_bytes]
        except TimeoutError:
            raise TimeoutError(f"{command.argv[0]} was still running after {seconds:g} s") from None
        finally:
            child.send_signal(signal.SIGKILL, to_group=True)
        return Completed(child.status or 0, bytes(output))

    async def kill(self) -> None:
        """The programs are not asked to exit: an agent that was behind would write to its transcript on the way out."""
        async with AsyncExitStack() as stack:
            while self._children:
                stack.push_async_callback(self._children.pop().close)
            await self.tree.end()

    async def end(self) -> None:
        """Kill the programs and delete their temporary files. This may be repeated."""
        try:
            await self.kill()
        finally:
            scratch, self.scratch = self.scratch, None
            if scratch:
                with boundary(f"deleting the temporary files in {scratch}"):
                    await in_thread(remove, scratch)

    def _make_scratch(self) -> Path:
        self.scratch = Path(tempfile.mkdtemp(prefix="", dir=self.host.scratch))
        assert self.shared_scratch
        (self.shared_scratch / "tmp").mkdir(parents=True)
        return self.shared_scratch


def how_it_ended(status: int) -> str:
    """An exit status in words, to follow a program's name."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else "")
