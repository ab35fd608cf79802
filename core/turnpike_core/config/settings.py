"""A process's settings. Each is a flag, a variable and a key in the configuration file, in that order."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    SecretStr,
    create_model,
)
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from turnpike_core.agents import AGENTS
from turnpike_core.net.destinations import Destination
from turnpike_core.values.units import DAY, GiB, KiB, MiB, Name, Seconds, Size


def _split(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


def _address(*schemes: str) -> AfterValidator:
    def check(url: str) -> str:
        with suppress(ValueError):  # The error's message may quote a password.
            if (parts := urlsplit(url)).scheme in schemes and parts.hostname and parts.port != 0:
                return url
        raise ValueError("must look like " + " or ".join(f"{scheme}://host:port" for scheme in schemes))

    return AfterValidator(check)


def _mounts(mounts: tuple[str, ...]) -> tuple[str, ...]:
    for mount in mounts:
        if not re.fullmatch(r"/[^:\0]*(:ro|:rw)?", mount):
            raise ValueError(f"{mount!r} must be an absolute path, with `:rw` at its end if it is to be writable")
    return mounts


def _destinations(entries: tuple[str, ...]) -> tuple[str, ...]:
    for entry in entries:
        Destination.parse(entry)
    return entries


WebSocketUrl = Annotated[str, _address("ws", "wss")]
HttpUrl = Annotated[str, _address("http", "https")]


class _FirstSettings(BaseSettings):
    """The settings that `--help` lists before the agents' executables."""

    model_config = SettingsConfigDict(
        env_prefix="TURNPIKE_",
        env_ignore_empty=True,
        populate_by_name=True,
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,  # Only `Settings` is ever validated, so its bases are never built.
    )

    # The engine
    engine_url: WebSocketUrl = Field("ws://127.0.0.1:49134", validation_alias=AliasChoices("III_URL", "III_ENGINE_URL"))
    """The iii engine's address."""
    namespace: str | None = Field(None, validation_alias="III_NAMESPACE")
    """The iii namespace that the functions are registered in."""
    worker_name: str | None = Field(None, validation_alias="III_WORKER_NAME")
    """The name that the relay announces; by default one of its own."""
    token: SecretStr | None = Field(None, validation_alias="III_TOKEN")
    """A bearer token for the engine."""
    agent_engine_url: WebSocketUrl | None = None
    """The engine's address as agents reach it from the handlers, if not `engine_url`."""
    agents: Words = tuple(name for name, entry in AGENTS.items() if entry.served_by_default)
    """The agents to serve, separated by commas."""
    config_ids: dict[str, str] = {}
    """Configuration ids by agent, as JSON, where the stock workers ran under other ids than their own."""
    start_and_wait: bool = True
    """Register `run::start_and_wait`, an id that other agent workers register too."""
    take_over: bool = False
    """Push aside another worker that owns the function ids, on engines that allow it."""
    state_mirror: bool = True
    """Copy session records into the `state` scopes that the console reads."""
    streams: bool = True
    """Copy events into the engine's streams, where they stay for ever."""
    gate_function: Literal["auto", "policy::check_permissions", "approval::evaluate"] = "auto"
    """What the approval gate asks: `policy::check_permissions`, `approval::evaluate`, or `auto` to find out."""

    # The servers
    nats_url: SecretStr = SecretStr("nats://127.0.0.1:4222")
    """NATS servers, separated by commas: `nats://`, `tls://` or `ws[s]://`, with `user:password@` or `token@`."""
    nats_credentials: Path | None = None
    """A NATS `.creds` file."""
    nats_tls_first: bool = False
    """Begin with the TLS handshake, for a NATS server that has `handshake_first`."""
    nats_domain: Annotated[str, Field(pattern=r"^[^\s.*>]+$")] | None = None
    """The JetStream domain that keeps the streams, if a leaf node leads to it."""
    nats_replicas: PositiveInt = 1
    """Copies of the work queue and the object store; 3 on a NATS cluster."""
    nats_queue_bytes: Size | None = None
    """The size of the work queue; by default it has none, unless the NATS account demands one."""
    nats_blob_bytes: Size | None = None
    """The size of the object store; by default it has none, unless the NATS account demands one."""
    redis_url: SecretStr = SecretStr("redis://127.0.0.1:6379")
    """Redis, single or a cluster: `redis://`, `rediss://`, or `redis+sentinel://host:port,host:port/service[/db]`."""
    redis_replicas: int = Field(0, ge=0)
    """Replicas that must have a turn's admission, prompt and outcome before it goes on."""
    tls_ca: Path | None = None
    """The certificate authority that NATS and Redis are checked against; by default the system's."""
    tls_cert: Path | None = None
    """A client certificate for NATS and Redis."""
    tls_key: Path | None = None
    """The client certificate's key."""
    blob_url: str | None = None
    """`s3://bucket/prefix` to keep workspaces in S3; by default they go to the NATS object store."""
    s3_endpoint: HttpUrl | None = None
    """The address of an S3 service other than Amazon's."""
    s3_region: Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?$", max_length=63)] | None = None
    """The bucket's region; by default the usual AWS sources."""
    s3_access_key: SecretStr | None = None
    """The S3 access key; by default the usual AWS sources."""
    s3_secret_key: SecretStr | None = None
    """The S3 secret key."""
    prefix: Name = "turnpike"
    """Begins every name in Redis and NATS, so that several deployments can share the servers."""

    # A handler
    name: str | None = None
    """What this process is called in logs and replies; by default its host name and process id."""
    pool: Name = "default"
    """The pool that this handler serves."""
    slots: PositiveInt = 4
    """Turns that a handler runs at once."""
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("turnpike"))
    """A handler's caches; by default in the user's data directory."""
    workspace_root: Path | None = None
    """Where workspaces live; by default under `data_dir`. Use the same path on all of a pool's machines."""
    repo_transports: Words = ("https", "ssh")
    """The git transports that `workspace.repo` may use, separated by commas."""
    repo_paths: Words = ()
    """Local directories under which `workspace.repo` may lie, separated by commas."""
    git_name: str = "Turnpike"
    """The author and committer of an agent's commits, where git knows of no other."""
    git_email: str = "turnpike@localhost"
    """The address that goes with `git_name`."""


_EXECUTABLES: dict[str, Any] = {
    entry.executable_setting: (str | None, Field(None, description=entry.executable_help)) for entry in AGENTS.values()
}
_WithExecutables = create_model("_WithExecutables", __base__=_FirstSettings, **_EXECUTABLES)


class Settings(_WithExecutables, defer_build=False):
    # A handler, continued
    require_login: bool = True
    """Claim turns only for agents that are logged in. Switch it off if requests bring their own keys."""
    warm_processes: int = Field(4, ge=0)
    """Agent processes kept paused for their session's next turn; 0 switches this off."""
    warm_seconds: Seconds = 300
    """How long a warm or a spare process is kept."""
    spare_processes: int = Field(1, ge=0)
    """Agent processes started ahead, for new sessions' first turns; 0 switches this off."""
    exit_after_turns: PositiveInt | None = None
    """Exit after this many turns."""
    exit_when_idle: Seconds | None = None
    """Exit after this many seconds without a turn."""

    # The sandbox
    isolation: Literal["none", "sandbox"] = "none"
    """`sandbox` to run each session's programs in a sandbox of their own, or `none`."""
    bwrap_executable: str = "bwrap"
    """The bubblewrap that makes the sandboxes."""
    sandbox_mounts: Annotated[Words, AfterValidator(_mounts)] = ()
    """Paths that every sandbox sees, separated by commas. One is read-only unless it ends in `:rw`."""
    sandbox_variables: Words = ()
    """The handler's variables that every sandbox gets, by name, separated by commas."""
    allowed_domains: Annotated[Words, AfterValidator(_destinations)] = ()
    """Where a sandbox may connect to, separated by commas: `example.com`, `*.example.com` or `example.com:8443`."""
    allow_git_push: bool = False
    """Let a sandbox push to its session's repository, with the handler's credentials."""
    allow_engine: bool = False
    """Let a sandbox reach the engine, and so every session."""

    # Time
    lease_seconds: Seconds = 15
    """How long a handler or the active relay may be silent before it is taken for dead."""
    drain_seconds: Seconds = 300
    """The longest that a service takes to exit after SIGTERM."""
    queue_seconds: Seconds = 3600
    """How long a turn waits for a handler before it ends as `no_handler`."""
    idle_seconds: Seconds = 900
    """How long an agent may be silent with no command running (`agent_idle`), or take to start, pauses included."""
    hold_seconds: float = Field(30, ge=0, le=1800)
    """How long a handler keeps a turn that waits for a person, before it saves the turn and gives up its slot."""
    setup_seconds: Seconds = 6 * 3600
    """How long a workspace's `setup` command may run, and a request's `check`."""
    affinity_seconds: float = Field(0.1, ge=0)
    """How long a session's last handler has to take its next turn; 0 switches affinity off."""
    session_retention_seconds: Seconds = 30 * DAY
    """How long a session, its transcript and its workspace are kept after its last turn."""
    turn_retention_seconds: Seconds = 7 * DAY
    """How long a turn's outcome is kept, and so how long its `turn_id` makes a retry safe."""
    feed_retention_seconds: Seconds = 7 * DAY
    """How long a session's events are kept after its last turn."""
    archive_after_seconds: Seconds | None = None
    """Move a session to the blob store once it has been idle for so long; by default none is moved."""
    max_restore_points: int = Field(100, ge=1, le=10_000)
    """How many of a session's latest turns it can be forked from or rewound to."""
    max_format: int = Field(2, ge=1, le=2)
    """The newest format that sessions are stored in. With 1, an upgrade can be rolled back, and nothing is forked."""

    # Limits
    max_request_bytes: Size = ByteSize(15 * MiB)
    """The largest request, as JSON."""
    max_request_values: int = Field(2_000_000, ge=1000)
    """The JSON values and keys in a request, or in an answer from another worker."""
    max_bytes_in_flight: Size = ByteSize(128 * MiB)
    """The requests that a relay has not answered yet, and 6 KiB for each; further calls are refused as `overloaded`."""
    max_nesting: int = Field(64, ge=4, le=120)
    """How deeply a request may nest."""
    max_line_bytes: Size = ByteSize(64 * MiB)
    """The longest line that an agent may print."""
    max_bus_bytes: Size = Field(ByteSize(16 * MiB - 64 * KiB), ge=16 * KiB)
    """The largest frame sent to the engine; larger events and replies are cut down."""
    max_transcript_bytes: Size = ByteSize(512 * MiB)
    """The largest transcript of one session, before compression."""
    max_workspace_bytes: Size = ByteSize(2 * GiB)
    """The largest workspace, ignored files aside."""
    max_feed_bytes: Size = ByteSize(256 * MiB)
    """The events of one turn, both feeds together, before compression."""
    max_session_disk_bytes: Size = ByteSize(100 * GiB)
    """What a running turn's workspace and temporary files take on its handler's disk, ignored files included."""
    max_turn_memory_bytes: Size | None = None
    """The memory that a turn's processes use together; by default there is no limit."""
    max_turn_processes: int = Field(4096, ge=256)
    """The processes and threads of a turn in a sandbox."""
    max_cache_bytes: Size = ByteSize(20 * GiB)
    """What a handler keeps on disk of idle or parked sessions and clones. Unsaved work may exceed it for a day."""
    max_relay_cache_bytes: Size = ByteSize(2 * GiB)
    """What a relay keeps in its temporary directory of the workspaces that callers list, read or compare."""
    min_free_bytes: Size = ByteSize(256 * MiB)
    """A handler with less free disk than this claims no turns."""
    max_queued: PositiveInt = 10_000
    """Turns that may be queued in a pool that sets no limit of its own."""
    max_waiting: PositiveInt = 100
    """Turns that may wait behind a session's live turn."""
    max_bindings: PositiveInt = 256
    """Bindings of each trigger type, or observers of each feed."""
    max_continuations: int = Field(3, ge=0)
    """How often a turn with `on_crash: "continue"`, or one that needs input, goes on after losing its handler."""

    # The web page
    web_port: int = Field(49180, ge=1, le=65535)
    """The port of `turnpike web`."""
    web_host: str = "127.0.0.1"
    """The address that `turnpike web` listens on, or `*` for all of IPv4 and IPv6."""
    web_names: Words = ()
    """Host names under which browsers reach the page, besides loopback's, separated by commas."""
    web_token: Annotated[SecretStr, Field(min_length=16)] | None = None
    """The token that the page asks for, of 16 characters or more; by default one is made at each start, and printed."""

    # Observability
    http_port: int | None = Field(None, ge=1, le=65535)
    """Serve `/healthz`, `/readyz`, `/metrics` and the relay's `/load` on this port."""
    http_host: str = "127.0.0.1"
    """The address that the HTTP port listens on, or `*` for all of IPv4 and IPv6."""
    otlp_endpoint: str | None = Field(
        None, validation_alias=AliasChoices("TURNPIKE_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    )
    """Send traces to this OTLP/HTTP collector."""
    log_format: Literal["auto", "text", "json"] = "auto"
    """`text`, `json`, or `auto`: text on a terminal and JSON elsewhere."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages that are logged."""

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: PydanticBaseSettingsSource, **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """There is no `.env` file, and its source would go through every field all the same."""
        return sources["init_settings"], sources["env_settings"]

    def executable(self, agent: str) -> str | None:
        """The setting `<agent>_executable`."""
        path: str | None = getattr(self, AGENTS[agent].executable_setting)
        return path

    @property
    def process_name(self) -> str:
        return self.name or f"{socket.gethostname()}-{os.getpid()}"

    @property
    def workspaces_dir(self) -> Path:
        return (self.workspace_root or self.data_dir / "workspaces").expanduser().absolute()

    @property
    def homes_dir(self) -> Path:
        """Where each sandboxed session has its home."""
        return self.data_dir.expanduser().absolute() / "homes" / self.prefix


def variable(name: str) -> str:
    """The environment variable of a setting."""
    alias = Settings.model_fields[name].validation_alias
    return str(alias.choices[0] if isinstance(alias, AliasChoices) else alias or f"TURNPIKE_{name.upper()}")
