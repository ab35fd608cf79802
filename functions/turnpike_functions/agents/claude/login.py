"""The login that a turn's Claude Code would use, which depends on the settings and variables that the turn gets."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from turnpike_core.runtime.threads import in_thread
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_functions.agents.claude import clouds, command
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.settings_files import read_settings
from turnpike_functions.hosts.base import Command, Job, how_it_ended

MANAGED_SETTINGS = Path("/etc/claude-code/managed-settings.json")

_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
# These flags narrow where the CLI looks for a login.
_NARROWING_FLAGS = ("bare", "restricted", "safe-mode")
# These settings are commands that fetch a cloud's credentials.
_CLOUD_HELPERS = ("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh")
_ANSWER_SECONDS = 20
_CONNECT_SECONDS = 3


@dataclass(frozen=True)
class Login:
    status: Command
    """Asks the CLI, which alone knows all the places where a login can be, a keychain among them."""
    settings: JsonObject
    variables: dict[str, str]
    """The CLI's environment once it has applied its settings."""
    has_plain_key: bool
    unread_file: Path | None
    """The user's settings, if they may hold a login and turns do not load them."""

    @classmethod
    def of(cls, setup: Setup, cli: Command, inherited: Mapping[str, str], home: Path, scratch: Path) -> Self:
        """`cli` is a turn's command without its arguments. This blocks, and raises `AgentStartFailed`."""
        options, user_file = setup.options, home / "settings.json"
        files = {
            "user": user_file,
            "project": setup.cwd / ".claude/settings.json",
            "local": setup.cwd / ".claude/settings.local.json",
        }
        state = read_settings(state_file(home, inherited))
        loaded = (read_settings(file) for source, file in files.items() if source in options.setting_sources)
        layers = [{"env": state.get("env")}, *loaded, command.settings(setup), read_settings(MANAGED_SETTINGS)]
        settings = {key: value for layer in layers for key, value in layer.items()}
        variables = {name: value for name, value in {**inherited, **cli.variables}.items() if value is not None}
        variables |= {name: str(value) for layer in layers for name, value in as_object(layer.get("env")).items()}

        flags = [f"--{flag}" for flag in _NARROWING_FLAGS if flag in options.extra_args]
        sources = f"--setting-sources={','.join(options.setting_sources)}"
        argv = [*cli.argv, *flags, sources, command.settings_flag(setup, scratch), "auth", "status"]
        is_plain = not (flags or clouds.is_chosen(variables))
        is_unread = "user" not in options.setting_sources and {"apiKeyHelper", "env"} & read_settings(user_file).keys()
        has_plain_key = is_plain and any(map(variables.get, _KEYS))
        return cls(replace(cli, argv=argv), settings, variables, has_plain_key, user_file if is_unread else None)

    async def problem(self, job: Job) -> str | None:
        if self.has_plain_key:  # The usual case needs no process.
            return None
        executable = self.status.argv[0]
        try:
            status = await self._ask(job)
        except TimeoutError:
            return f"`{executable} auth status` gave no answer in {_ANSWER_SECONDS} s"
        except OSError as error:
            return f'the Claude Code CLI at "{executable}" cannot be run: {error}'
        if status is None:
            return self._not_logged_in()
        if status.get("authMethod") == "third_party":
            return await self._cloud_problem(as_text(status.get("apiProvider")))
        return await self._helper_problem(job)

    async def is_subscription(self, job: Job) -> bool:
        """Whether it is a stored login to claude.ai, whose token the CLI replaces from time to time."""
        return not self.has_plain_key and (await self._ask(job) or {}).get("authMethod") == "claude.ai"

    async def _ask(self, job: Job) -> JsonObject | None:
        """What the CLI says of its login, or None if it has none."""
        status, output = await job.run(self.status, _ANSWER_SECONDS)
        return as_object(parse_object(output)) if status == 0 else None

    def _not_logged_in(self) -> str:
        if self.unread_file:
            return (
                f"Claude Code is not logged in, and turns do not load {self.unread_file}; if the login is there, "
                'put `settingSources: ["user"]` in the live setting `options`, or else set ANTHROPIC_API_KEY'
            )
        return (
            f"Claude Code is not logged in; set ANTHROPIC_API_KEY or run `{self.status.argv[0]} auth login` "
            "(or switch require_login off, if requests bring their own keys)"
        )

    async def _helper_problem(self, job: Job) -> str | None:
        """The CLI counts a helper as a login without running it."""
        if not (helper := as_text(self.settings.get("apiKeyHelper"))) or any(map(self.variables.get, _KEYS)):
            return None
        run = Command(("/bin/sh", "-c", helper), self.status.cwd, self.variables, inherit=False)
        try:
            status, key = await job.run(run, _ANSWER_SECONDS)
            if status == 0 and key.strip():
                return None
            what = how_it_ended(status) if status else "printed no key"
        except TimeoutError:
            what = f"gave no answer in {_ANSWER_SECONDS} s"
        return f"Claude Code's apiKeyHelper {what}; mend it, or take it out of the settings and set ANTHROPIC_API_KEY"

    async def _cloud_problem(self, cloud: str) -> str | None:
        if any(map(self.settings.get, _CLOUD_HELPERS)):
            return None
        if not (need := await in_thread(clouds.need, cloud, self.variables)):
            return None
        if not need.service:
            return f"Claude Code has no {need.lacking}; {need.remedy}"
        if await _accepts_connections(need.service):
            return None
        return (
            f"Claude Code has no {need.lacking}, and cannot reach {need.service} for them; {need.remedy}, "
            "or let handlers reach that address (in the chart, with networkPolicy.cloudCredentials)"
        )


async def _accepts_connections(url: str) -> bool:
    """Nothing is sent, so no credentials are fetched."""
    with suppress(OSError, ValueError):
        address = urlsplit(url)
        port = address.port or (443 if address.scheme == "https" else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(address.hostname or "", port)
        writer.close()
        return True
    return False


def state_file(home: Path, inherited: Mapping[str, str]) -> Path:
    """It lies beside the default home, and inside any other."""
    return (home if "CLAUDE_CONFIG_DIR" in inherited else home.parent) / ".claude.json"
