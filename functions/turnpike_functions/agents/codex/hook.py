"""The program that Codex runs before each tool call of a gated turn: `hook.py SOCKET SECONDS`.

It passes Codex's description of the call to the handler, and lets the call run only if the answer is `allow`. It
imports built-in modules alone, so that it starts in a few milliseconds.
"""

import _socket
import sys

ALLOW = b"allow"
BLOCK = 2
"""Codex runs the call after any other status, and after this one too unless stderr has a reason."""


def ask(path: str, seconds: float) -> bytes:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.settimeout(seconds)
    connection.connect(path)
    connection.sendall(sys.stdin.buffer.read().replace(b"\n", b" ") + b"\n")
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def main() -> int:
    try:
        answer = ask(sys.argv[1], float(sys.argv[2]))
    except OSError:
        return 1
    if answer == ALLOW:
        return 0
    sys.stderr.buffer.write(answer)
    return BLOCK if answer.strip() else 1


if __name__ == "__main__":
    sys.exit(main())
