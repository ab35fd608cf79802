"""What a used app-server has read once and would not read again, so that a change starts a new one.

For each turn Codex itself reads the home's AGENTS.md and the subagents' roles, and is made to read the skills.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text
from turnpike_functions.agents.codex.configured import SYSTEM_FILE, Configured
from turnpike_functions.hosts.base import Job

_SYSTEM = SYSTEM_FILE.parent
_OF_A_FOLDER = ("AGENTS.md", "AGENTS.override.md")
_OF_THE_HOME = ("auth.json", ".env")
_OF_THE_SYSTEM = ("requirements.toml", "managed_config.toml")
_PROFILES = (".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile", ".zshrc")
_TRUSTED = {"trust_level": "trusted"}
# These start programs, act as a thread opens or closes, or name files of their own.
_NOT_WITH = (
    *("mcp_servers", "plugins", "hooks", "notify", "otel"),
    *("model_instructions_file", "experimental_compact_prompt_file", "model_catalog_json"),
)


def fingerprint(configured: Configured, cwd: Path, home: Path, user_home: Path, job: Job) -> object | None:
    """None if every turn needs a new process. `home` is the operator's, and `user_home` the commands'. This blocks."""
    has_keyring = configured.login_settings.get("cli_auth_credentials_store") in ("keyring", "auto")
    has_hooks = any(os.path.lexists(folder / "hooks.json") for folder in (home, _SYSTEM))
    if has_keyring or has_hooks or configured.has_project or any(map(_needs_new_process, configured.layers)):
        return None
    folders = [cwd, *cwd.parents]
    further = (name for layer in configured.layers for name in as_list(layer.get("project_doc_fallback_filenames")))
    names = [*_OF_A_FOLDER, *map(as_text, further)]
    operators = [
        *(home / name for name in _OF_THE_HOME),
        *(_SYSTEM / name for name in _OF_THE_SYSTEM),
        *(rule for folder in (home, _SYSTEM) for rule in sorted(folder.glob("rules/*"))),
    ]
    sessions = [*(folder / name for folder in folders for name in names), *(user_home / name for name in _PROFILES)]
    return (
        [_for_folders(layer, folders) for layer in configured.layers],
        [*_stamps(operators), *_stamps(sessions, job)],
    )


def _needs_new_process(layer: JsonObject) -> bool:
    """Codex works on its memories between turns."""
    return any(map(layer.get, _NOT_WITH)) or bool(as_object(layer.get("features")).get("memories"))


def _for_folders(layer: JsonObject, folders: list[Path]) -> JsonObject:
    """Codex notes its trust in each repository that it first works in. Without a `.codex` folder, that does nothing."""
    projects = [as_object(layer.get("projects")).get(str(folder)) for folder in folders]
    return layer | {"projects": projects if any(entry not in (None, _TRUSTED) for entry in projects) else []}


def _stamps(paths: list[Path], job: Job | None = None) -> Iterator[tuple[Path, int, int]]:
    """With a job, a link leads where it does for that job's programs."""
    for path in filter(os.path.lexists, paths):
        with suppress(OSError):
            status = (job.shown(path) if job else path).stat()
            yield path, status.st_ino, status.st_ctime_ns
