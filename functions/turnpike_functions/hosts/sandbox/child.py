"""A program in a sandbox. The handler's own child is bubblewrap, which passes on the pipes but no signal."""

import asyncio
import os
import select
import signal
import socket
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from turnpike_core.runtime.tasks import Background, within
from turnpike_functions.hosts.base import how_it_ended
from turnpike_functions.hosts.local import LocalChild

_START_SECONDS = 60
_SIGNALLED = 128  # bubblewrap reports a signal as a shell does.

Serve = Callable[[Mapping[int, socket.socket]], Coroutine[Any, Any, NoReturn]]


class SandboxedChild(LocalChild):
    _inner_pid = 0

    async def launched(self, channel: socket.socket, ports: Sequence[int], serve: Serve) -> None:
        """Wait until the launcher has become the program, and serve its listeners. Raises `OSError`."""
        pid, descriptors = await _receive(channel, 1 + len(ports))
        if pid and len(descriptors) <= len(ports):  # The kernel drops those that there is no room for.
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError("the sandbox did not start: the handler has too many open files; raise its limit")
        if not descriptors:
            await within(1, self._exited)
            said = self.stderr + b"".join(self._pieces)
            why = said.decode(errors="replace").strip() or f"bubblewrap {how_it_ended(self.status or 0)}"
            raise OSError(f"the sandbox did not start: {why}")
        self._inner_pid, self._pidfd = int(pid), descriptors[0]
        listeners = {port: socket.socket(fileno=fd) for port, fd in zip(ports, descriptors[1:], strict=True)}
        self._held.callback(os.close, self._pidfd)
        for listener in listeners.values():
            self._held.enter_context(listener)
        self._serving.start("serving a sandbox", serve(listeners))
        if failure := (await _receive(channel, 0))[0]:
            number, _, name = failure.partition(b" ")
            raise OSError(int(number), f"{os.strerror(int(number))} in the sandbox", os.fsdecode(name))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._held, self._serving, self._pidfd = ExitStack(), Background(), -1

    @property
    def pid(self) -> int:
        return self._inner_pid

    @property
    def status(self) -> int | None:
        status = super().status
        return _SIGNALLED - status if status and _SIGNALLED < status <= _SIGNALLED + signal.SIGRTMAX else status

    @property
    def is_alive(self) -> bool:
        """bubblewrap is paused along with a warm program, and cannot report its end until it is resumed."""
        if self.status is not None or self._pidfd < 0:
            return False
        (poller := select.poll()).register(self._pidfd, select.POLLIN)
        return not poller.poll(0)

    def send_signal(self, number: signal.Signals, *, to_group: bool = False) -> None:
        if to_group:
            super().send_signal(number, to_group=True)
        elif self.status is None:
            with suppress(OSError):
                signal.pidfd_send_signal(self._pidfd, number)

    async def abandon(self) -> None:
        """End a sandbox whose program did not start."""
        self.send_signal(signal.SIGKILL, to_group=True)
        await self.close()

    async def close(self) -> None:
        with self._held:
            try:
                await self._serving.cancel()
            finally:
                await super().close()
                self._pidfd = -1


async def _receive(channel: socket.socket, max_descriptors: int) -> tuple[bytes, list[int]]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel, readable.set)
    try:
        if not await within(_START_SECONDS, readable):
            raise OSError(f"the sandbox did not start within {_START_SECONDS} s")
    finally:
        loop.remove_reader(channel)
    message, descriptors, _, _ = socket.recv_fds(channel, 2048, max_descriptors)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return message, descriptors
