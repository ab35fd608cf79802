"""The sandbox's proxy in the test's process, on plain loopback listeners, and servers for it to reach."""

import asyncio
import os
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import h11
import trustme

from tests.harness.waiting import TIMEOUT, scaled
from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Background
from turnpike_functions.hosts.grant import ENGINE_PORT, PROXY_PORT, Grant
from turnpike_functions.hosts.proxy import Proxy
from turnpike_functions.hosts.proxy.peer import Peer

BARE_ENV = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "GIT_CONFIG_NOSYSTEM": "1"}


class Inside:
    """What a sandbox sees of the proxy, and what its turn is told."""

    def __init__(self, proxy, listeners, stack):
        self.proxy, self._stack = proxy, stack
        self.port, self.engine_port = (listeners[port].getsockname()[1] for port in (PROXY_PORT, ENGINE_PORT))
        self.url = f"http://127.0.0.1:{self.port}"
        self.refusals, self.calls, self.is_late = [], [], False
        self.grant = Grant(
            holds=lambda: not self.is_late,
            is_late=lambda: self.is_late,
            on_refusal=self.refusals.append,
            on_model_call=lambda *call: self.calls.append(call),
        )

    def end_turn(self):
        old, self.grant = self.grant, Grant()
        old.withdrawn()

    async def connect(self):
        client = Peer(*await asyncio.open_connection("127.0.0.1", self.port))
        self._stack.callback(client.abort)
        return client

    async def begin(self, line, body=b"", headers=None, *, client=None):
        """Send a request exactly as it is given."""
        client, (method, target) = client or await self.connect(), line.split()
        headers = [("host", "proxy"), ("content-length", str(len(body))), *(headers or {}).items()]
        await client.send(
            h11.Request(method=method, target=target, headers=headers), h11.Data(body), h11.EndOfMessage()
        )
        return client

    async def ask(self, *request, **options):
        return await answer_to(await self.begin(*request, **options))


@dataclass
class Message:
    head: h11.Request | h11.Response
    body: bytes

    @property
    def status(self):
        return self.head.status_code

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.head.headers}


async def answer_to(client):
    async with asyncio.timeout(scaled(TIMEOUT)):
        answer = Message(await client.response(), b"".join([piece async for piece in client.body()]))
    client.next_cycle()
    return answer


@asynccontextmanager
async def proxied(environment=None, **settings):
    async with AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(Proxy.open(Settings(**settings), BARE_ENV | (environment or {})))
        listeners = {
            at: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for at in (PROXY_PORT, ENGINE_PORT)
        }
        inside = Inside(proxy, listeners, stack)
        stack.push_async_callback((serving := Background()).cancel)
        serving.start("the proxy", proxy.serve(listeners, lambda: inside.grant))
        yield inside


class Server:
    """Its `respond(peer, request)` may be replaced."""

    def __init__(self):
        self.port, self.requests, self.connections, self.open = 0, [], 0, 0
        self.respond = replying()

    async def _serve(self, peer):
        self.connections, self.open = self.connections + 1, self.open + 1
        try:
            with suppress(OSError):
                while isinstance(head := await peer.receive(), h11.Request):
                    self.requests.append(request := Message(head, b"".join([piece async for piece in peer.body()])))
                    await self.respond(peer, request)
                    if not peer.next_cycle():
                        break
        finally:
            self.open -= 1
            peer.writer.close()


def replying(*pieces, status=200, headers=None, then_hangs=False):
    """With no `status`, not even a head is sent."""

    async def respond(peer, request):
        if status:
            await peer.send(h11.Response(status_code=status, headers=list((headers or {}).items())))
        for piece in pieces:
            await peer.send(h11.Data(piece))
        await (peer.reader.read() if then_hangs else peer.send(h11.EndOfMessage()))

    return respond


@asynccontextmanager
async def http_server(tls=None):
    server, tasks = Server(), Background()

    def accept(reader, writer):
        tasks.start("a test's server", server._serve(Peer(reader, writer, is_client=True)))

    listener = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls)
    server.port = listener.sockets[0].getsockname()[1]
    try:
        yield server
    finally:
        listener.close()
        await tasks.cancel()


def certified(directory, *names):
    """A server's context, and the file of the authority behind it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    authority.cert_pem.write_to_path(file := str(directory / "ca.pem"))
    return context, file


async def run(*argv, cwd=None, env=None):
    """A program's status and all that it printed."""
    pipes = {
        "stdin": asyncio.subprocess.DEVNULL,
        "stdout": asyncio.subprocess.PIPE,
        "stderr": asyncio.subprocess.STDOUT,
    }
    child = await asyncio.create_subprocess_exec(*argv, cwd=cwd, env=BARE_ENV | (env or {}), **pipes)
    try:
        output, _ = await asyncio.wait_for(child.communicate(), scaled(TIMEOUT))
    except BaseException:
        child.kill()
        raise
    return child.returncode, output.decode(errors="replace")
