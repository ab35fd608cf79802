"""Connections from the handler to other machines: through its own proxy if it has one, and kept for reuse."""

import asyncio
import base64
import ipaddress
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import SplitResult, unquote, urlsplit

import h11

from turnpike_core.agents import AGENTS
from turnpike_core.runtime.threads import detached
from turnpike_functions.hosts.proxy.peer import Headers, Peer

CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 4
_IDLE_SECONDS = 60
_MAX_IDLE = 32
# OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR. The agents' CLIs and curl would read these.
_CA_FILES = (
    *("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *(name for entry in AGENTS.values() for name in entry.ca_variables),
)


class Trust(NamedTuple):
    """TLS settings beyond the handler's own."""

    ca_file: str | None = None
    ca_directory: str | None = None
    certificate: str | None = None
    key: str | None = None
    verifies: bool = True


class Origin(NamedTuple):
    host: str
    port: int
    tls: Trust | None = None
    via: str = ""
    """The URL of the proxy that leads there, if any."""
    addresses: Sequence[str] = ()
    """Where `host` was found to be. If these are given, it is not looked up again."""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> tuple[bytes, bytes]:
        return b"host", self.authority.removesuffix(":443" if self.tls else ":80").encode()

    @classmethod
    def of(cls, url: SplitResult) -> Self:
        """Raises `ValueError`."""
        if url.scheme not in ("http", "https", "ws", "wss") or not url.hostname:
            raise ValueError("the address must begin with http:// or https:// and a host")
        secure = url.scheme in ("https", "wss")
        return cls(
            url.hostname.encode("idna").decode(), url.port or (443 if secure else 80), Trust() if secure else None
        )


def basic(user: str, password: str) -> bytes:
    return b"Basic " + base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape"))


def login_in(url: SplitResult) -> bytes | None:
    return basic(unquote(url.username or ""), unquote(url.password or "")) if url.username or url.password else None


def proxy_for(host: str, port: int, environment: Mapping[str, str], *, secure: bool) -> str:
    """The proxy that the usual variables name for a host. Loopback is never reached through one."""

    def variable(name: str) -> str:
        return environment.get(name) or environment.get(name.upper(), "")

    address = None
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
    if host == "localhost" or (address and address.is_loopback):
        return ""
    for entry in variable("no_proxy").lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}").lstrip("*.").strip("[]")
        if entry == "*" or f".{host}".endswith(f".{name}"):
            return ""
        with suppress(ValueError):
            if address and address in ipaddress.ip_network(name, strict=False):
                return ""
    return variable("https_proxy" if secure else "http_proxy") or variable("all_proxy")


async def look_up(host: str, port: int) -> list[str]:
    """A resolver that hangs keeps no thread of a pool that Redis and NATS need to reconnect."""
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    async with asyncio.timeout(CONNECT_SECONDS):
        found = await detached(lambda: socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM))
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


class Outside:
    """Its methods raise `OSError`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._contexts: dict[Trust, ssl.SSLContext] = {}
        self._idle: dict[Peer, tuple[Origin, asyncio.TimerHandle]] = {}  # The oldest is first.

    def routed(self, origin: Origin) -> Origin:
        return origin._replace(via=proxy_for(origin.host, origin.port, self.environment, secure=bool(origin.tls)))

    async def connect(self, origin: Origin, *, for_http: bool = False) -> Peer:
        """`for_http` is for requests that have been through `addressed`. Proxies allow no tunnel for plain ones."""
        async with asyncio.timeout(CONNECT_SECONDS):
            peer = await (self.connect(_proxy(origin.via)[0]) if origin.via else _dial(origin))
            try:
                if origin.via and (origin.tls or not for_http):
                    await _tunnel(peer, origin)
                if origin.tls:
                    await peer.writer.start_tls(await self._context(origin.tls), server_hostname=origin.host)
            except BaseException:
                peer.abort()
                raise
        return Peer(peer.reader, peer.writer)

    def reuse(self, origin: Origin) -> Peer | None:
        for peer in [peer for peer, (kept_for, _) in reversed(self._idle.items()) if kept_for == origin]:
            if not (peer.reader.at_eof() or peer.writer.is_closing()):
                self._idle.pop(peer)[1].cancel()
                return peer
            self._drop(peer)
        return None

    def release(self, origin: Origin, peer: Peer) -> None:
        if not peer.next_cycle() or peer.http.trailing_data[0]:
            peer.abort()
            return
        self._idle[peer] = origin, asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, peer)
        if len(self._idle) > _MAX_IDLE:
            self._drop(next(iter(self._idle)))

    def close(self) -> None:
        for peer in list(self._idle):
            self._drop(peer)

    def _drop(self, peer: Peer) -> None:
        self._idle.pop(peer)[1].cancel()
        peer.abort()

    async def _context(self, trust: Trust) -> ssl.SSLContext:
        if trust not in self._contexts:
            self._contexts[trust] = await detached(lambda: _load(trust, self.environment))
        return self._contexts[trust]


def addressed(origin: Origin, method: bytes, target: bytes, headers: Headers) -> h11.Request:
    if origin.via and not origin.tls:
        target, headers = b"http://" + origin.host_header[1] + target, headers + _proxy(origin.via)[1]
    try:
        return h11.Request(method=method, target=target, headers=[origin.host_header, *headers])
    except h11.LocalProtocolError:  # Its message would quote the header.
        raise OSError("a configured header or address has a character that HTTP does not allow") from None


def _proxy(url: str) -> tuple[Origin, Headers]:
    try:
        origin = Origin.of(parts := urlsplit(url if "://" in url else f"http://{url}"))
    except ValueError:
        raise OSError("the handler's own proxy must be given as http://host:port or https://host:port") from None
    return origin, [(b"proxy-authorization", login)] if (login := login_in(parts)) else []


async def _dial(origin: Origin) -> Peer:
    *first, last = origin.addresses or await look_up(origin.host, origin.port)
    for address in first:
        with suppress(OSError):
            async with asyncio.timeout(_NEXT_ADDRESS_SECONDS):
                return Peer(*await asyncio.open_connection(address, origin.port))
    return Peer(*await asyncio.open_connection(last, origin.port))


async def _tunnel(peer: Peer, origin: Origin) -> None:
    headers = [(b"host", origin.authority.encode()), *_proxy(origin.via)[1]]
    await peer.send(h11.Request(method="CONNECT", target=origin.authority, headers=headers), h11.EndOfMessage())
    # Only the head is read, since the server's first bytes may follow at once.
    try:
        peer.http.receive_data(await peer.reader.readuntil(b"\r\n\r\n"))
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        raise ConnectionError("the handler's own proxy gave no answer") from None
    if (status := (await peer.response()).status_code) >= 300:
        raise ConnectionRefusedError(f"the handler's own proxy answered {status}")


def _load(trust: Trust, environment: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=trust.ca_file, capath=trust.ca_directory)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CLIs and git accept many a company's CA that this refuses.
    if not (trust.ca_file or trust.ca_directory):
        for file in filter(None, map(environment.get, ("SSL_CERT_FILE", *_CA_FILES))):
            with suppress(FileNotFoundError):
                context.load_verify_locations(file)
    if trust.certificate:
        context.load_cert_chain(trust.certificate, trust.key, password="")
    if not trust.verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
