"""The route to a session's own repository, with the handler's credentials.

A sandbox's git is led here by `insteadOf`. It speaks HTTP if the handler's git would, and otherwise the protocol of
`git://`, which is what ssh carries too. Either way the sandbox names only a service, and never a server or a path.
"""

import asyncio
import os
import re
import socket
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import h11

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.children import read_tails, run_child
from turnpike_core.runtime.tasks import forever, race
from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.git_identity import quoted
from turnpike_functions.hosts.grant import PROXY_PORT, Grant
from turnpike_functions.hosts.proxy.forwarding import Call, connection, forward, is_encoded, pass_back
from turnpike_functions.hosts.proxy.git_config import GitConfig, Login, Remote, path_in
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import Origin, Outside, basic
from turnpike_functions.hosts.proxy.peer import GONE, Headers, Peer, framing, header
from turnpike_functions.hosts.proxy.tunnels import splice
from turnpike_functions.hosts.proxy.visit import Refused, Visit

PREFIX = b"/git/"

_INSIDE = f"127.0.0.1:{PROXY_PORT}/git/repo"
_INSIDE_SCHEMES = {"http": "http", "https": "http", "ssh": "git", "git": "git"}
_REPO, _SERVICE = rb"/git/repo(?:\.git)?/?", rb"(?P<service>git-(?:upload|receive)-pack)"
_BY_HTTP = re.compile(rb"(?:GET %s/info/refs\?service=|POST %s/)%s" % (_REPO, _REPO, _SERVICE))
_BY_DAEMON = re.compile(rb"%s %s\0(?P<options>.*)" % (_SERVICE, _REPO), re.DOTALL)
_PASSED = (b"accept", b"content-type", b"content-encoding", b"git-protocol", b"user-agent")
_PUSH = "git-receive-pack"
_MAX_TRIES = 5
_MAX_SSH = 4
_DAEMON_PORT = 9418
_NOT_ITS_OWN = "git may only fetch from and push to the session's own repository; for another, use allowed_domains"


async def configuration(repo: str, environment: Mapping[str, str], *, spares_neighbours: bool) -> bytes:
    """The part of a sandbox's git configuration that leads here. Raises `OSError`.

    `insteadOf` takes the longest prefix. So `app-docs` passes for `app`, and is refused, unless it has a longer rule.
    """
    config, stem = await GitConfig.read(environment), repo.rstrip("/").removesuffix(".git")
    fetch, push = (_INSIDE_SCHEMES.get(config.remote(repo, for_push=flag).transport) for flag in (False, True))
    others = [stem + letter for letter in string.ascii_letters + string.digits + "-_." if spares_neighbours]
    text = ""
    for rule, scheme in (("insteadOf", fetch), ("pushInsteadOf", push != fetch and push)):
        if scheme:
            rules = {other: other for other in others} | dict.fromkeys((stem, f"{stem}.git"), f"{scheme}://{_INSIDE}")
            text += "".join(f"[url {quoted(new)}]\n{rule} = {quoted(old)}\n" for old, new in rules.items())
    return os.fsencode(text)


@dataclass
class _Server:
    """What one turn has learnt of a server that speaks HTTP."""

    url: SplitResult
    origin: Origin
    extras: Headers
    login: Login | None

    @property
    def headers(self) -> Headers:
        if not self.login or b"authorization" in dict(self.extras):
            return self.extras
        return [*self.extras, (b"authorization", basic(*self.login))]

    @property
    def mask(self) -> Mask:
        user, password = self.login or ("", "")
        return Mask([password or user], [os.fsdecode(value) for _, value in self.headers])


class GitRoute:
    """One sandbox's."""

    def __init__(self, settings: Settings, outside: Outside) -> None:
        self._settings, self._outside = settings, outside
        self._known: tuple[Grant, GitConfig, dict[str, _Server]] | None = None
        self._asking_git, self._ssh = asyncio.Lock(), asyncio.Semaphore(_MAX_SSH)

    async def serve_http(self, visit: Visit, request: h11.Request, target: bytes) -> None:
        if re.match(_REPO + rb"/info/lfs/locks", target):  # git-lfs asks before every push, and goes on after a 404.
            await visit.answer(HTTPStatus.NOT_FOUND, b"")
            return
        if re.match(_REPO + rb"/info/lfs/", target):
            raise Refused("Git LFS is not carried, since its server answers with credentials; no setting allows it")
        if not (asked := _BY_HTTP.fullmatch(request.method + b" " + target)):
            raise Refused(_NOT_ITS_OWN)
        service = asked["service"].decode()
        config, remote, servers = await self._remote(visit, service, "http")
        async with self._asking_git:
            if remote.url not in servers:
                with _asking_the_handler():
                    url = urlsplit(remote.url)
                    servers[remote.url] = _Server(url, *await config.http(url))
        await self._exchange(visit, request, service, config, servers[remote.url])

    async def serve_daemon(self, visit: Visit, start: bytes) -> None:
        """`start` is the first byte of the request."""
        reader = visit.client.reader
        try:
            line = await reader.readexactly(int(start + await reader.readexactly(3), 16) - 4)
        except (ValueError, asyncio.IncompleteReadError):
            raise ConnectionError("the connection did not carry git's protocol") from None
        if not (asked := _BY_DAEMON.fullmatch(line)):
            raise Refused(_NOT_ITS_OWN)
        service, protocol_2 = asked["service"].decode(), b"version=2" in asked["options"].split(b"\0")
        config, remote, _ = await self._remote(visit, service, "git")
        if remote.transport == "ssh":
            with _asking_the_handler():
                command = config.ssh_command(remote.url, service, protocol_2=protocol_2)
            async with self._ssh:
                await self._over_ssh(visit, command, {"GIT_PROTOCOL": "version=2"} if protocol_2 else {})
            return
        with _asking_the_handler():
            url = urlsplit(remote.url)
            origin, path = Origin(url.hostname or "", url.port or _DAEMON_PORT), path_in(url)
        line = os.fsencode(f"{service} {path}\0host={url.netloc}\0" + "\0version=2\0" * protocol_2)
        async with connection(self._outside, origin, for_http=False) as server:
            await visit.holding()
            await server.write(_packet(line))
            await splice(visit, server, unreceived=await _greeting(server))

    async def _remote(self, visit: Visit, service: str, inside: str) -> tuple[GitConfig, Remote, dict[str, _Server]]:
        if not (repo := visit.grant.repo):
            raise Refused(_NOT_ITS_OWN)
        if service == _PUSH and not self._settings.allow_git_push:
            raise Refused("a push to the session's repository was refused; the operator can set allow_git_push")
        await visit.holding()
        async with self._asking_git:
            if not self._known or self._known[0] is not visit.grant:
                with _asking_the_handler():
                    self._known = visit.grant, await GitConfig.read(self._outside.environment), {}
            _, config, servers = self._known
        remote = config.remote(repo, for_push=service == _PUSH)
        if _INSIDE_SCHEMES.get(remote.transport) != inside:
            raise Refused(_NOT_ITS_OWN)
        if remote.transport not in self._settings.repo_transports:
            raise Refused(f"git over {remote.transport} was refused; the operator can add that to repo_transports")
        return config, remote, servers

    async def _exchange(self, visit: Visit, request: h11.Request, service: str, config: GitConfig, to: _Server) -> None:
        """As in git, only the first request, which has no body, is repeated with a login or after a redirect."""
        is_first, is_done, has_asked = request.method == b"GET", False, False
        ending = f"/info/refs?service={service}" if is_first else f"/{service}"

        async def take(response: h11.Response, server: Peer) -> None:
            nonlocal is_done, has_asked
            status = response.status_code
            if status == HTTPStatus.UNAUTHORIZED:
                if not is_first or has_asked:
                    raise Refused("the repository's server did not accept the handler's git credentials; check those")
                async with self._asking_git:
                    to.login, has_asked = await config.login(to.url), True
            elif 300 <= status < 400:
                to.url = _redirected(to.url, os.fsdecode(header(response, b"location")), ending if is_first else None)
            elif is_encoded(response):
                raise Refused("the repository's server compresses its answers unasked; turn that off there")
            elif status < 300 and not header(response, b"content-type").startswith(b"application/x-git-"):
                raise Refused("the repository's server does not speak git's smart HTTP, and no setting allows more")
            else:
                headers = [(name, value) for name, value in response.headers if name == b"content-type"]
                # A pack is not masked: that would break it, and it holds only what the repository does.
                await pass_back(visit, response, server, headers, Mask() if status == HTTPStatus.OK else to.mask)
                is_done = True

        if is_first:
            async for _ in visit.body():
                pass
        for _ in range(_MAX_TRIES):
            headers = [(name, value) for name, value in request.headers if name in _PASSED] + to.headers
            target = quote(to.url.path.rstrip("/"), safe=string.punctuation).encode() + ending.encode()
            call = Call(to.origin, request.method, target, headers + ([] if is_first else framing(request)))
            await forward(visit, self._outside, call._replace(body=b"") if is_first else call, take)
            if is_done:
                return
        raise Refused("the repository's server redirects again and again; correct workspace.repo")

    async def _over_ssh(self, visit: Visit, command: list[str], variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        server = Peer(*await asyncio.open_connection(sock=ours))

        async def run() -> None:
            with suppress(OSError):
                end, environment = theirs.fileno(), {**self._outside.environment, **variables}
                status, (_, said) = await run_child(
                    command, read_tails, cwd=Path("/"), env=environment, stdin=end, stdout=end
                )
                if status != 0:  # Git shows this in place of the packet that it was waiting for.
                    why = scrub_credentials(said).strip()[-1000:] or b"status %d" % status
                    theirs.send(_packet(b"ERR the handler's ssh failed: " + why), socket.MSG_DONTWAIT)
            theirs.shutdown(socket.SHUT_WR)  # A master connection that ssh has left behind may hold this open.
            await forever()

        try:
            await visit.holding()
            await race(run(), splice(visit, server), expected=GONE)
        finally:
            server.abort()
            theirs.close()


async def answer_daemon(visit: Visit, message: str) -> None:
    await visit.client.write(_packet(b"ERR " + message.encode()))


@contextmanager
def _asking_the_handler() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(str(error)) from None
    except ValueError:  # Its message may quote a password.
        raise Refused("the repository's address cannot be used; check it, and the handler's `insteadOf`") from None


async def _greeting(server: Peer) -> bytes:
    """A git server speaks first. Until it has, a name that now leads to Redis or NATS must carry nothing more."""
    with suppress(asyncio.IncompleteReadError):
        if re.fullmatch(rb"[0-9a-f]{4}", length := await server.reader.readexactly(4)):
            return length
    raise Refused("the repository's server does not speak git, or has no such repository; correct workspace.repo")


def _packet(line: bytes) -> bytes:
    return b"%04x%s" % (len(line) + 4, line)


def _redirected(url: SplitResult, location: str, ending: str | None) -> SplitResult:
    """Where a repository has moved to on the same server."""
    with suppress(ValueError):
        moved = urljoin(url.geturl().rstrip("/") + (ending or ""), location)
        if ending and moved.endswith(ending) and Origin.of(new := urlsplit(moved[: -len(ending)])) == Origin.of(url):
            return url._replace(path=new.path)
    raise Refused("the repository's server redirects elsewhere, and no credentials follow; correct workspace.repo")
