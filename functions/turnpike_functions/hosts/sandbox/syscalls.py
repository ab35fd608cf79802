"""A seccomp filter against what namespaces leave shared. It is no defence against the kernel's bugs.

The kernel's keyrings belong to the user, so they would give a sandbox the handler's tickets, and a way to the other
sessions. A vsock reaches a virtual machine's host from any network namespace, and io_uring could open one unseen.
"""

import errno
import struct
from collections.abc import Iterator
from typing import NamedTuple

MACHINES = ("x86_64", "aarch64")

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.ENOSYS  # Programs do without what the kernel seems to lack.
_WITHOUT_X32_BIT = 0xBFFFFFFF
_IO_URING_SETUP, _AF_VSOCK, _SYS_SOCKET = 425, 40, 1


class _Abi(NamedTuple):
    architecture: int
    add_key: int
    """`request_key` and `keyctl` have the next two numbers."""
    by_argument: dict[int, int]
    """The calls that make sockets, each with the first argument that it is refused for."""


_ABIS = (
    _Abi(0xC000003E, 248, {41: _AF_VSOCK}),  # x86-64
    _Abi(0xC00000B7, 217, {198: _AF_VSOCK}),  # ARM64
    _Abi(0x40000003, 286, {359: _AF_VSOCK, 102: _SYS_SOCKET}),  # i386, whose `socketcall` hides the family.
    _Abi(0x40000028, 309, {281: _AF_VSOCK}),  # ARM
)


def _step(operation: int, value: int, *, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", operation, 0, else_skip, value)


def _if_equal(value: int, *steps: bytes) -> tuple[bytes, ...]:
    return _step(_IF_EQUAL, value, else_skip=len(steps)), *steps


def _rules(abi: _Abi) -> Iterator[bytes]:
    refuse, allow = _step(_RETURN, _REFUSE), _step(_RETURN, _ALLOW)
    yield from (_step(_LOAD, _NUMBER), _step(_AND, _WITHOUT_X32_BIT))
    for number in (*range(abi.add_key, abi.add_key + 3), _IO_URING_SETUP):
        yield from _if_equal(number, refuse)
    for number, argument in abi.by_argument.items():
        yield from _if_equal(number, _step(_LOAD, _FIRST_ARGUMENT), *_if_equal(argument, refuse), allow)
    yield allow


FILTER = b"".join(
    (
        _step(_LOAD, _ARCHITECTURE),
        *(step for abi in _ABIS for step in _if_equal(abi.architecture, *_rules(abi))),
        _step(_RETURN, _REFUSE),
    )
)
"""A program in classic BPF, for bubblewrap's `--seccomp`."""
