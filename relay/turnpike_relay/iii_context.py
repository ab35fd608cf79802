"""The text that teaches an agent to use the bus: the directory worker's where there is one, and else our own."""

import asyncio
import logging
import shlex
import time
from typing import NoReturn
from urllib.parse import urlsplit

from turnpike_core.config.settings import Settings
from turnpike_core.engine import Absent, Disconnected, Link, Missing, Neighbour
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.tasks import together, within
from turnpike_core.values.jsonio import JsonObject

log = logging.getLogger(__name__)

_FRESH_SECONDS = 60
_MAX_BODY = 1_000_000  # The text is stored with every turn.
_WAIT_SECONDS = 2  # A slow directory delays no turn by more than this, and its text serves a later turn.

_OWN_WORDS = """\
# iii runtime

You are working for a caller on an iii bus. Workers connected to its engine offer functions with ids such as
`noun::verb`{how}

Look for a function before writing code that does the same, and use only ids that the engine has listed."""

_BY_COMMAND = """, and you can call them from the shell with the `iii` command.

- See what there is: `{iii} engine::functions::list`. Add `prefix=state::` or `search=queue` to narrow it.
- Read a function's fields before its first call: `{iii} <id> --help`.
- Call it: `{iii} <id> key=value`, or `{iii} <id> --json '{{"key": "value"}}'`. It prints the result as JSON.
- A call gives up after 30 seconds. For slow work, add `--timeout-ms 600000`."""

_BY_SDK = """. `engine::functions::list` says what there is, and `engine::functions::info` gives a function's fields."""

_ALWAYS = """\
The iii engine is at {url}, which is not necessarily this machine{how}
Ask the user before you install anything, whether a worker, a package or the `iii` command itself."""

_FLAGS = ": give every `{iii}` the flags `{flags}`."
# The handler's `iii` need not be as new as the engine.
_OLDER_COMMAND = "\nIf your `iii` has no `call`, use `iii trigger` with the flags `{flags}` in their place."
_NO_COMMAND = """. The `iii` command cannot connect to that address, so
call functions through an iii SDK, which reads it from the variable III_URL{namespace}."""


def agents_engine_url(settings: Settings) -> str:
    return without_credentials(settings.agent_engine_url or settings.engine_url)


def own_texts(settings: Settings, *, observes: bool) -> tuple[str, str]:
    """What stands in for the directory's text, and what follows either. Engine 0.26 renamed the command."""
    url = urlsplit(agents_engine_url(settings))
    if url.scheme == "wss" or url.path.strip("/"):  # The command takes a host and a port, and has no TLS.
        namespace = f", in the namespace {settings.namespace}" if settings.namespace else ""
        how, where = _BY_SDK, _NO_COMMAND.format(namespace=namespace)
    else:
        host, port = f"[{url.hostname}]" if ":" in str(url.hostname) else url.hostname, url.port or 80
        within_namespace = ["-n", settings.namespace] if settings.namespace else []
        flags = shlex.join(["--address", str(host), "--port", str(port), *within_namespace])
        iii = "iii call" if observes else "iii trigger"
        how, where = _BY_COMMAND.format(iii=iii), _FLAGS.format(iii=iii, flags=flags)
        if observes:
            where = _FLAGS.format(iii=iii, flags=shlex.join(["--engine", f"ws://{host}:{port}", *within_namespace]))
            where += _OLDER_COMMAND.format(flags=flags)
    return _OWN_WORDS.format(how=how), _ALWAYS.format(url=url.geturl(), how=where)


class IiiContext:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._directory = Neighbour(link, "directory", seconds=15)
        self._own_words, self._always = own_texts(settings, observes=link.observes)
        self._runtime = self._skills = ""
        self._text = self._joined()
        self._fetched_at = self._wait_until = -float("inf")
        self._wanted, self._fetched = asyncio.Event(), asyncio.Event()

    @property
    def size(self) -> int:
        return len(self._text)

    @property
    def last_text(self) -> str:
        return self._text

    async def text(self) -> str:
        now = time.monotonic()
        if now - self._fetched_at >= _FRESH_SECONDS and self._directory.expected:
            if not self._wanted.is_set():
                # All turns share one deadline. Otherwise each turn in a lane would add its own wait.
                self._wait_until = now + _WAIT_SECONDS
                self._fetched.clear()
                self._wanted.set()
            await within(self._wait_until - now, self._fetched)
        return self._text

    async def run(self) -> NoReturn:
        """Fetch the directory's text whenever a turn finds it stale."""
        while True:
            await self._wanted.wait()
            self._runtime, self._skills = await together(
                self._body("system-prompts::get", {"name": "iii-runtime"}, self._runtime),
                self._body("skills::index", {}, self._skills),
            )
            self._text = self._joined()
            if self._runtime or self._skills or self._directory.expected:
                self._fetched_at = time.monotonic()
            self._wanted.clear()
            self._fetched.set()

    def _joined(self) -> str:
        return "\n\n".join(part for part in (self._runtime or self._own_words, self._skills, self._always) if part)

    async def _body(self, verb: str, data: JsonObject, last: str) -> str:
        """Fetch one text. `last` stays in force if the directory exists but fails to give a new text."""
        try:
            reply = await self._directory.call(verb, data)
        except Missing:
            return ""
        except (Absent, Disconnected):
            return last
        if not (isinstance(reply, dict) and isinstance(body := reply.get("body"), str)):
            return ""
        if len(body) > _MAX_BODY:
            log.warning("directory::%s gave over %d characters; carrying on without them", verb, _MAX_BODY)
            return last
        return body.strip()
