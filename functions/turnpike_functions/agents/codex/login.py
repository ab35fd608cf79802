"""The login that a turn's Codex would use. The handler's check and the turn itself both ask `find`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

from turnpike_core.runtime.threads import in_thread
from turnpike_core.values import jsonio
from turnpike_functions.agents.codex.configured import Configured
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.hosts.base import Command, Job

_ANSWER_SECONDS = 20
_OWN_CREDENTIALS = ("experimental_bearer_token", "auth")


@dataclass(frozen=True)
class Login:
    problem: str | None = None
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """What the CLI must be given to use this login."""
    is_chatgpt: bool = False
    api_key: str = field(default="", repr=False)
    """The key of this login, if it comes from the environment."""


async def find(cli: Installation, configured: Configured, home: Path, inherited: Mapping[str, str], job: Job) -> Login:
    """This tries the places in Codex's own order. Raises `OSError` if the CLI does not answer."""
    name, provider = configured.provider_name, configured.provider
    variables = {**inherited, **await in_thread(from_dotenv, home)}
    if isinstance(key := provider.get("env_key"), str):
        has_key = variables.get(key, "").strip()
        return Login() if has_key else Login(f'Codex\'s model provider "{name}" has no key; set {key}')
    if name != "openai" and (any(map(provider.get, _OWN_CREDENTIALS)) or not provider.get("requires_openai_auth")):
        return Login()

    takes_keys = configured.login_settings.get("forced_login_method") != "chatgpt"
    if key := variables.get("CODEX_API_KEY", "").strip():
        refused = 'Codex refuses CODEX_API_KEY under forced_login_method = "chatgpt"; remove one of them'
        return Login(api_key=key) if takes_keys else Login(refused)
    if variables.get("CODEX_ACCESS_TOKEN", "").strip():
        return Login()
    if stored := await _stored(cli, configured, home, job):
        return stored
    # Codex ignores this variable. It comes last, so that a key meant for another agent displaces no stored login.
    if takes_keys and (key := variables.get("OPENAI_API_KEY", "").strip()):
        return Login(variables={"CODEX_API_KEY": key}, api_key=key)
    return Login(
        f"Codex is not logged in under {home}; run `codex login` there{', or set CODEX_API_KEY' if takes_keys else ''} "
        "(or switch require_login off, if requests bring their own keys)"
    )


async def _stored(cli: Installation, configured: Configured, home: Path, job: Job) -> Login | None:
    """Only the CLI can look into a keyring, or tell whether `auth.json` is fit for use. A sandbox has neither."""
    if job.host.isolates or not await in_thread(home.is_dir):
        return None
    settings = [f"--config={key}={jsonio.dumps(value).decode()}" for key, value in configured.login_settings.items()]
    variables = {"CODEX_HOME": str(home), "PATH": cli.search_path}
    argv = [str(cli.executable), *settings, "login", "status"]
    status, said = await job.run(Command(argv, await job.make_scratch(), variables, merge_stderr=True), _ANSWER_SECONDS)
    return Login(is_chatgpt=b"using ChatGPT" in said) if status == 0 else None


def from_dotenv(home: Path) -> dict[str, str]:
    """Codex loads this file over its environment, except for its own variables."""
    with suppress(OSError, ValueError):
        if (file := home / ".env").is_file():
            loaded = dotenv_values(file).items()
            return {name: value for name, value in loaded if value and not name.upper().startswith("CODEX_")}
    return {}
