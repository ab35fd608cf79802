"""What Codex is given in a sandbox. Its home there keeps only conversations from one process to the next."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from turnpike_core.agents.codex import CodexLiveKeys
from turnpike_core.agents.codex.contract import CodexConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_functions.agents.codex import configured, login
from turnpike_functions.agents.codex.command import CodexOptions, as_toml, nested
from turnpike_functions.agents.codex.home import FOLDERS
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.agents.codex.launch import anchored
from turnpike_functions.agents.codex.litter import SNAPSHOTS
from turnpike_functions.agents.codex.providers import BUILT_IN, Providers
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.needs import CliNeeds
from turnpike_functions.agents.redaction import redacted_paths, without, without_url_logins
from turnpike_functions.agents.shown_files import (
    SHARED_FOLDER,
    links_to,
    names_in,
    program_files,
    shared_skills,
    with_linked_entries,
)
from turnpike_functions.agents.tables import merged, places
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY

_LINKED = ("AGENTS.md", "AGENTS.override.md", "agents", "hooks", "hooks.json", "plugins/cache", "prompts", "rules")
_ALIASES = ("apply_patch", "applypatch", "codex-linux-sandbox")
_POLICY = ("requirements.toml", "hooks.json", "rules", "skills")
_SECRETS = (
    *("mcp_servers.*.env", "mcp_servers.*.http_headers", "mcp_servers.*.bearer_token"),
    *("mcp_servers.*.oauth.client_secret", "otel.*.*.headers"),
)
_OF_THE_MACHINE = ("model_providers", "openai_base_url", "profiles", "sqlite_home", "log_dir")
_CHOICE_OF_LOGIN = ("model_provider", "forced_login_method")
_NAMED_FILES = (
    *("model_instructions_file", "experimental_compact_prompt_file", "model_catalog_json", "agents.*.config_file"),
)
# Codex would ask OpenAI for its models, whatever address it has been given.
_FORCED: JsonObject = {"cli_auth_credentials_store": "ephemeral", "features": {"api_key_model_discovery": False}}
# An earlier turn may have written the shell's profile, which would run with no call for the gate to see.
_NO_PROFILE: JsonObject = {"allow_login_shell": False, "features": {"shell_snapshot": False}}


@dataclass(frozen=True, kw_only=True)
class CodexNeeds(CliNeeds):
    operators_home: Path
    providers: Providers
    settings: JsonObject = field(repr=False)
    """The sandbox's `config.toml`."""

    @classmethod
    def of(cls, driver: Driver, config: CodexConfig, live: LiveSettings) -> Self:
        """`driver` is the operator's. This blocks, and raises `AgentStartFailed`."""
        home, environment = driver.home, driver.environment
        cli = Installation.at(driver.executable(config.executable), environment)
        layers, policy = _files(home)
        files = anchored(merged(*layers), home)
        address: JsonObject = {"openai_base_url": config.base_url} if config.base_url else {}
        fleet = nested(live.of(CodexLiveKeys).codex_config, address)
        providers = Providers(merged(files, fleet), home, {**environment, **login.from_dotenv(home)})
        providers.check(require_login=driver.settings.require_login)
        settings, inside = _without_secrets(files), driver.entry.default_home
        links = links_to(home, _LINKED, under=inside) | shared_skills(environment)
        # Codex unpacks its own skills beside the operator's, so their folder is no link.
        skills = links_to(home / "skills", names_in(home / "skills"), under=f"{inside}/skills")
        mounted = with_linked_entries([*links.values(), *([home / "skills"] if skills else [])])
        return cls(
            programs=[*_programs(cli, environment), *policy, *mounted, *_named_files(files)],
            apis=list(providers.apis.values()),
            variables={"CODEX_API_KEY": PLACEHOLDER_KEY} if BUILT_IN in providers.apis else {},
            operators_home=home,
            providers=providers,
            settings=merged(_defaults(merged(files, fleet)), settings, providers.for_the_file(), _FORCED),
            links=links | skills,
            kept=(*FOLDERS, "memories"),
            deleted=[SHARED_FOLDER],
            login_files=[home / name for name in ("auth.json", "config.toml", ".env")],
            left_out=[*redacted_paths(without(files, _OF_THE_MACHINE), settings)],
        )

    def write_home(self, user_home: Path, home: Path) -> None:
        super().write_home(user_home, home)
        settings = merged(self.settings)
        # A hook is trusted under the path of its file.
        trusted = as_object(as_object(settings.get("hooks")).get("state"))
        trusted |= {key.replace(f"{self.operators_home}/", f"{home}/", 1): value for key, value in trusted.items()}
        (home / "config.toml").write_bytes(as_toml(settings).encode())

    def rewrite_home(self, user_home: Path, home: Path, cli: Installation) -> bool:
        """Reset the home of a process that lives on. This spares its shell's snapshot, and its links on `PATH`.

        Returns False, or raises `OSError`, if a command has changed those links or a folder above them.
        """
        paths = [path for path in home.glob("tmp/*/*/*") if path.name != ".lock"]
        if any(path.parent.resolve() != user_home.resolve() / path.parent.relative_to(user_home) for path in paths):
            return False
        links = sorted((path.name, path.readlink()) for path in paths)
        if links != [(name, cli.executable.resolve()) for name in _ALIASES]:
            return False
        replace(self, kept=(*(self.kept or ()), "tmp", SNAPSHOTS)).write_home(user_home, home)
        return True

    def applied_to(self, options: CodexOptions) -> CodexOptions:
        """Relative paths still start at the operator's home, of which a sandbox sees only what is mounted."""
        settings = self.providers.for_a_turn(options.settings, nested(as_object(options.request.codex_config)))
        settings = merged(settings, _NO_PROFILE) if options.turn.is_gated else settings
        return replace(options, settings=anchored(settings, self.operators_home))


def _files(home: Path) -> tuple[list[JsonObject], list[Path]]:
    """The settings to copy, the lowest first, and the machine's files that a sandbox can be shown as they are."""
    system = configured.SYSTEM_FILE.parent
    layers, shown = [], [system / name for name in _POLICY if os.access(system / name, os.R_OK)]
    for path in (configured.SYSTEM_FILE, home / "config.toml", system / "managed_config.toml"):
        settings = configured.read_strictly(path)
        if settings and path.parent == system and _without_secrets(settings) == settings:
            shown.append(path)
            settings = {key: settings[key] for key in _CHOICE_OF_LOGIN if key in settings}
        layers.append(settings)
    return layers, shown


def _defaults(settings: JsonObject) -> JsonObject:
    """Codex would fetch its list of plugins for each new home, and every turn would warn of the proxy's refusals."""
    return {"analytics": {"enabled": False}, "features": {} if settings.get("plugins") else {"plugins": False}}


def _without_secrets(settings: JsonObject) -> JsonObject:
    return without_url_logins(without(settings, (*_OF_THE_MACHINE, *_SECRETS)))


def _named_files(settings: JsonObject) -> Iterator[Path]:
    for pattern in _NAMED_FILES:
        for table, key in places(settings, pattern):
            if isinstance(table[key], str) and os.path.isfile(table[key]):  # noqa: PTH113 (a `Path` may raise)
                yield Path(table[key])


def _programs(cli: Installation, environment: Mapping[str, str]) -> Iterator[Path]:
    """Codex finds its helpers by the file that marks its package."""
    yield from program_files(cli.executable, environment)
    if ((package := cli.executable.resolve().parent.parent) / "codex-package.json").exists():
        yield package
