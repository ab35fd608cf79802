"""What the programs of one turn may reach. Only a sandbox enforces it, and nothing in it comes from a request's say."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Usage
from turnpike_functions.hosts.keys import Key

PROXY_PORT, ENGINE_PORT = 24_601, 24_602
"""Where the proxy listens, on each sandbox's own loopback."""
PLACEHOLDER_KEY = "the-proxy-adds-the-key"

_HARMLESS = (
    *("PATH", "SHELL", "TERM", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE"),
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"),
)


@dataclass(frozen=True)
class ModelApi:
    """An API that the proxy adds the handler's key for."""

    name: str
    """A word that tells it from the agent's other APIs."""
    dialect: Literal["anthropic", "openai"]
    base_url: str
    """The real address, as the CLI would be given it: with `/v1` if the CLI does not add that."""
    key: Key
    header: Literal["x-api-key", "authorization"]
    """The header that takes the key. `authorization` takes it as a bearer token."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Further headers that the operator has configured, which may be secret too."""

    @property
    def inside_url(self) -> str:
        """What stands for `base_url` in a sandbox."""
        return f"http://127.0.0.1:{PROXY_PORT}/model/{self.name}"


@dataclass(frozen=True)
class Needs:
    """What an agent's CLI needs in a sandbox, by the operator's configuration alone."""

    programs: Sequence[Path] = ()
    """Files and directories that it reads, beyond the system's and Turnpike's own."""
    apis: Sequence[ModelApi] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """Whatever runs in the sandbox can read these."""


@dataclass
class Grant:
    """A turn's steps fill this in as they go. A program sees the files that were granted when it started."""

    home: Path | None = None
    """The session's own, which lasts as long as the handler caches the session."""
    workspace: Path | None = None
    set_aside: Path | None = None
    """Where the workspace's copies with unsaved work lie, if there are any. They can only be read."""
    environment: Mapping[str, str] = field(default_factory=dict)
    needs: Needs = field(default_factory=Needs)
    repo: str | None = None
    """The URL that the workspace was cloned from."""
    engine_url: str | None = None
    holds: Callable[[], bool] = lambda: False
    """Whether the turn's lease is known to hold. The proxy serves only while it does."""
    is_late: Callable[[], bool] = lambda: False
    """Whether the lease is overdue, and may yet be renewed. The proxy then waits."""
    on_refusal: Callable[[str], None] = lambda message: None
    on_model_call: Callable[[str, Usage], None] = lambda model, usage: None
    watchers: set[Callable[[], None]] = field(default_factory=set, repr=False, compare=False)

    def withdrawn(self) -> None:
        """Say that a job has this grant no longer, so that the proxy ends its calls and reports their tokens now."""
        for watcher in list(self.watchers):
            watcher()


def passed_on(environment: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """The handler's variables that every sandbox gets."""
    names = (*_HARMLESS, *settings.sandbox_variables)
    return {"PATH": os.defpath} | {name: environment[name] for name in names if name in environment}
