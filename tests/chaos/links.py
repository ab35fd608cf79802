"""Links between a client and its server that can lose the server's replies."""

import re
import socket
import time

from tests.harness.faults import Proxy

_REPLY = re.compile(rb'\{"type": ?"invocationresult"')
_FUNCTION = re.compile(rb'"function_id": ?"([^"]*)"')
_WHOLE_TEXT = 0x81  # the first byte of a WebSocket frame that holds all of a text message
_REDIS_LOSS_SECONDS = 0.15


class _Filtered(socket.socket):
    """A client's socket, on which each piece that the server sends goes through `passed` first."""

    def sendall(self, data):
        super().sendall(self.passed(data))


class _Link(Proxy):
    def _forward(self, near):
        filtered = _Filtered(fileno=near.detach())
        filtered.passed = self._new_filter()
        super()._forward(filtered)


class RedisLink(_Link):
    """TCP loses a reply only with its connection, so that is ended once Redis has run the command."""

    losing = False
    lost = 0
    _next_loss = 0

    def _new_filter(self):
        def passed(data):
            if self.losing and time.monotonic() > self._next_loss:
                self._next_loss = time.monotonic() + _REDIS_LOSS_SECONDS
                self.lost += 1
                raise ConnectionResetError
            return data

        return passed


class BusLink(_Link):
    """Drops the engine's replies one by one. All else passes byte for byte, so the engine sees its real clients."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.url = f"ws://127.0.0.1:{self.port}"
        self.rules = {}
        """A reply is dropped if one of these says so of its function's id."""

    def _new_filter(self):
        pending, upgraded = bytearray(), False

        def passed(data):
            nonlocal upgraded
            pending.extend(data)
            kept = []
            if not upgraded and (end := pending.find(b"\r\n\r\n")) >= 0:
                kept.append(_take(pending, end + 4))
                upgraded = True
            while upgraded and (sizes := _frame_sizes(pending)):
                header, body = sizes
                frame = _take(pending, header + body)
                if not (frame[0] == _WHOLE_TEXT and self._drops(frame[header : header + 300])):
                    kept.append(frame)
            return b"".join(kept)

        return passed

    def _drops(self, start):
        function = _REPLY.match(start) and _FUNCTION.search(start)
        return bool(function) and any(rule(function[1].decode()) for rule in list(self.rules.values()))


def _frame_sizes(data):
    """The sizes of the header and the body of a server's first frame, once `data` has all of it."""
    if len(data) < 2:
        return None
    header = {126: 4, 127: 10}.get(data[1], 2)
    body = int.from_bytes(data[2:header]) if header > 2 else data[1]
    return (header, body) if len(data) >= header + body else None


def _take(data, count):
    taken = data[:count]
    del data[:count]
    return taken
