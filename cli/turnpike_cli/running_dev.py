"""How other commands find a running `turnpike dev`.

`dev` keeps a lock file and a file of addresses. Each counts only while it is locked, so the files that a killed `dev`
leaves behind are ignored.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, SecretStr

from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError, TurnpikeError


class AlreadyRunning(TurnpikeError):
    code = "already_running"


class RunningDev(BaseModel, frozen=True):
    pid: int
    scripted: bool
    sandboxed: bool = False
    engine_url: str
    asked_engine_url: str
    """The address in `dev`'s settings. It differs from `engine_url` if the stand-in bus had to take another port."""
    namespace: str | None
    redis_url: str
    nats_url: str
    prefix: str


def dev_directory(settings: Settings) -> Path:
    return settings.data_dir.expanduser().absolute() / "dev"


@contextmanager
def lock_dev_directory(settings: Settings) -> Iterator[None]:
    directory = dev_directory(settings)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / "lock").open("a")
    except OSError as error:
        raise ConfigError(f"cannot keep data in {directory}: {error.strerror}; choose another --data-dir") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            which = f", as process {dev.pid}" if (dev := find_dev(settings)) else ""
            raise AlreadyRunning(
                f"`turnpike dev` is already running{which}; use that one, stop it, or choose another --data-dir"
            ) from None
        yield


@contextmanager
def publish_addresses(settings: Settings, dev: RunningDev) -> Iterator[None]:
    path = dev_directory(settings) / "addresses.json"
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(dev.model_dump_json())
        file.flush()
        os.replace(file.name, path)  # noqa: PTH105
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find_dev(settings: Settings) -> RunningDev | None:
    try:
        with (dev_directory(settings) / "addresses.json").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return RunningDev.model_validate_json(file.read())
    except OSError:
        pass
    return None


def with_dev_servers(settings: Settings) -> tuple[Settings, RunningDev | None]:
    """The settings with a running dev's addresses in place of the defaults, unless they name a Redis or a NATS."""
    given = settings.model_fields_set
    if given & {"redis_url", "nats_url"} or (dev := find_dev(settings)) is None:
        return settings, None
    found: dict[str, object] = {"redis_url": SecretStr(dev.redis_url), "nats_url": SecretStr(dev.nats_url)}
    found |= {"blob_url": None, "nats_credentials": None, "redis_replicas": 0}
    found |= {} if "prefix" in given else {"prefix": dev.prefix}
    return with_dev_engine(settings)[0].model_copy(update=found), dev


def with_dev_engine(settings: Settings) -> tuple[Settings, RunningDev | None]:
    """The settings with a running dev's engine, unless they name another engine or namespace than dev's."""
    if (dev := find_dev(settings)) is None:
        return settings, None
    given = settings.model_fields_set
    other_engine = "engine_url" in given and settings.engine_url not in (dev.engine_url, dev.asked_engine_url)
    if other_engine or ("namespace" in given and settings.namespace != dev.namespace):
        return settings, None
    return settings.model_copy(update={"engine_url": dev.engine_url, "namespace": dev.namespace}), dev
