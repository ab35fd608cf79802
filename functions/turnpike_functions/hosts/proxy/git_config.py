"""How the handler's own git would reach a repository: its address, its credentials and its settings for HTTP."""

import asyncio
import logging
import netrc
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import SplitResult, unquote, urlsplit

from turnpike_core.errors import WorkspaceFailed
from turnpike_core.runtime.threads import detached
from turnpike_core.snapshots.git import run_git
from turnpike_functions.hosts.proxy.outside import Origin, Trust, proxy_for
from turnpike_functions.hosts.proxy.peer import Headers

log = logging.getLogger(__name__)

GIT_SECONDS = 30
_NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}
_SCP_LIKE = re.compile(r"(?P<user>[^/@]*@)?(?P<host>\[[^/]*]|[^/:]*):(?P<path>.*)")
_FALSE = ("false", "no", "off", "0")

Login = tuple[str, str]


class Remote(NamedTuple):
    transport: str
    url: str


class HttpSettings(NamedTuple):
    origin: Origin
    headers: Headers
    login: Login | None
    """The one that git sends without asking a credential helper."""


@dataclass(frozen=True)
class GitConfig:
    """The methods that run git raise `OSError`."""

    environment: Mapping[str, str]
    entries: list[tuple[str, str]]

    @classmethod
    async def read(cls, environment: Mapping[str, str]) -> Self:
        return cls(environment, _entries(await _git(environment, "config", "-z", "--list")))

    def remote(self, repo: str, *, for_push: bool) -> Remote:
        url = (for_push and self._rewritten(repo, "pushinsteadof")) or self._rewritten(repo, "insteadof") or repo
        scheme, is_url, _ = url.partition("://")
        if is_url:
            return Remote("ssh" if scheme in ("git+ssh", "ssh+git") else scheme, url)
        return Remote("ssh" if _SCP_LIKE.fullmatch(url) else "file", url)

    async def http(self, url: SplitResult) -> HttpSettings:
        """Also raises `ValueError`."""
        # Git gives one value for each name, so every extra header is asked for under a name of its own.
        extras = [(name, value) for name, value in self.entries if re.fullmatch(r"http\.(.*\.)?extraheader", name)]
        asked = [("http.asked", ""), *((f"{name}-{number}", "") for number, (name, _) in enumerate(extras))]
        environment = dict(self.environment)
        for number, (name, value) in enumerate(asked, int(environment.get("GIT_CONFIG_COUNT") or 0)):
            environment |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
            environment["GIT_CONFIG_COUNT"] = str(number + 1)
        found = dict(_entries(await _git(environment, "config", "-z", "--get-urlmatch", "http", _public(url))))
        headers: Headers = []
        for number, (_, line) in enumerate(extras):
            if f"http.extraheader-{number}" in found:
                field, _, content = os.fsencode(line).partition(b":")
                headers = [*headers, (field.strip().lower(), content.strip())] if line else []
        login = (unquote(url.username or ""), unquote(url.password)) if url.password else None
        return HttpSettings(self._origin(url, found), headers, login or await detached(lambda: self._netrc(url)))

    async def login(self, url: SplitResult) -> Login | None:
        """What the credential helpers give."""
        try:
            said = await _git(self.environment, "credential", "fill", stdin=os.fsencode(f"url={url.geturl()}\n\n"))
        except OSError:
            return (unquote(url.username), "") if url.username else None  # A token may stand in the user's place.
        fields = dict(line.partition("=")[::2] for line in said.split("\n"))
        return fields.get("username", ""), fields.get("password", "")

    def ssh_command(self, url: str, service: str, *, protocol_2: bool) -> list[str]:
        """Raises `ValueError`."""
        if "://" in url:
            parts = urlsplit(url)
            user, host, port = parts.username and f"{unquote(parts.username)}@", parts.hostname, parts.port
            path = path_in(parts)
            path = path[1:] if path.startswith("/~") else path
        else:
            found = _SCP_LIKE.fullmatch(url)
            assert found
            user, host, port, path = found["user"], found["host"].strip("[]"), None, found["path"]
        if not host or "-" in (host[:1], (user or "")[:1], path[:1]):
            raise ValueError("ssh would read a part of the address as an option")
        variables, options = self.environment, ["-p", str(port)] if port else []
        configured = variables.get("GIT_SSH_COMMAND") or dict(self.entries).get("core.sshcommand")
        ssh = configured or shlex.quote(variables.get("GIT_SSH") or "ssh")
        options += ["-o", "SendEnv=GIT_PROTOCOL"] if protocol_2 else []
        quoted = "'" + re.sub(r"['!]", r"'\\\g<0>'", path) + "'"  # Servers expect git's own way of quoting.
        return ["/bin/sh", "-c", f'{ssh} "$@"', "ssh", *options, f"{user or ''}{host}", f"{service} {quoted}"]

    def _rewritten(self, url: str, rule: str) -> str | None:
        rules = [(name, start) for name, start in self.entries if re.fullmatch(rf"url\..*\.{rule}", name)]
        name, start = max((r for r in rules if url.startswith(r[1])), key=lambda r: len(r[1]), default=("", ""))
        return name[len("url.") : -len(f".{rule}")] + url[len(start) :] if name else None

    def _origin(self, url: SplitResult, found: Mapping[str, str]) -> Origin:
        def path(variable: str, name: str) -> str | None:
            given = self.environment.get(f"GIT_SSL_{variable}") or found.get(f"http.ssl{name}")
            return str(self._home / given[2:]) if given and given.startswith("~/") else given

        origin = Origin.of(url)
        verifies = "GIT_SSL_NO_VERIFY" not in self.environment and found.get("http.sslverify", "").lower() not in _FALSE
        files = (path("CAINFO", "cainfo"), path("CAPATH", "capath"), path("CERT", "cert"), path("KEY", "key"))
        variables = dict(self.environment)
        if (proxy := found.get("http.proxy")) is not None:
            variables = {name: value for name, value in variables.items() if name.lower() == "no_proxy"}
            variables["all_proxy"] = proxy
        via = proxy_for(origin.host, origin.port, variables, secure=bool(origin.tls))
        return origin._replace(tls=origin.tls and Trust(*files, verifies), via=via)

    @property
    def _home(self) -> Path:
        return Path(self.environment.get("HOME", "/"))

    def _netrc(self, url: SplitResult) -> Login | None:
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            if entry := netrc.netrc(self._home / ".netrc").authenticators(url.hostname or ""):
                return entry[0], entry[2] or ""
        return None


def path_in(url: SplitResult) -> str:
    """The path to name to a server that does not speak HTTP. Raises `ValueError`."""
    if re.search(r"[\0-\x1f]", path := unquote(url.path, errors="surrogateescape")):
        raise ValueError("a control character would end the path early")
    return path


def _public(url: SplitResult) -> str:
    """The URL for a command line, which other users can read."""
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def _entries(listing: str) -> list[tuple[str, str]]:
    return [(name, value) for name, _, value in (entry.partition("\n") for entry in listing.split("\0")[:-1])]


async def _git(environment: Mapping[str, str], *arguments: str, stdin: bytes = b"") -> str:
    """What git says of a failure may quote its configuration, so that goes only to the log."""
    variables = {name: value for name, value in environment.items() if name != "GIT_DIR"} | _NO_PROMPT
    try:
        async with asyncio.timeout(GIT_SECONDS):
            return os.fsdecode(await run_git(*arguments, cwd=Path("/"), env=variables, stdin=stdin))
    except (WorkspaceFailed, TimeoutError) as error:
        log.warning("asking git on a sandbox's behalf: %s", str(error) or f"no answer within {GIT_SECONDS} s")
        raise OSError(f"the handler's `git {arguments[0]}` failed; its log says why") from None
