"""How a running `turnpike dev` is found. Both files count only while they are locked, so a killed one leaves no lie."""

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


class Beacon(BaseModel, frozen=True):
    pid: int
    scripted: bool
    engine_url: str
    asked_engine_url: str
    """What its settings named. It may have put a stand-in bus in the place of that."""
    namespace: str | None
    redis_url: str
    nats_url: str
    prefix: str


def dev_directory(settings: Settings) -> Path:
    return settings.data_dir.expanduser().absolute() / "dev"


@contextmanager
def only_dev(settings: Settings) -> Iterator[None]:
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
            which = f", as process {beacon.pid}" if (beacon := find(settings)) else ""
            raise AlreadyRunning(
                f"`turnpike dev` is already running{which}; use that one, stop it, or choose another --data-dir"
            ) from None
        yield


@contextmanager
def shining(settings: Settings, beacon: Beacon) -> Iterator[None]:
    path = dev_directory(settings) / "addresses.json"
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(beacon.model_dump_json())
        file.flush()
        os.replace(file.name, path)  # noqa: PTH105
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find(settings: Settings) -> Beacon | None:
    try:
        with (dev_directory(settings) / "addresses.json").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return Beacon.model_validate_json(file.read())
    except OSError:
        pass
    return None


def located(settings: Settings) -> tuple[Settings, Beacon | None]:
    """The settings with a running dev's addresses in place of the defaults. Whoever names a server means another."""
    given = settings.model_fields_set
    if given & {"redis_url", "nats_url"} or (beacon := find(settings)) is None:
        return settings, None
    found: dict[str, object] = {"redis_url": SecretStr(beacon.redis_url), "nats_url": SecretStr(beacon.nats_url)}
    found |= {"blob_url": None, "nats_credentials": None, "redis_replicas": 0}
    found |= {} if "prefix" in given else {"prefix": beacon.prefix}
    return on_the_bus(settings)[0].model_copy(update=found), beacon


def on_the_bus(settings: Settings) -> tuple[Settings, Beacon | None]:
    """The settings with a running dev's engine, unless they name another one than it was given."""
    if (beacon := find(settings)) is None:
        return settings, None
    given = settings.model_fields_set
    other_engine = "engine_url" in given and settings.engine_url not in (beacon.engine_url, beacon.asked_engine_url)
    if other_engine or ("namespace" in given and settings.namespace != beacon.namespace):
        return settings, None
    return settings.model_copy(update={"engine_url": beacon.engine_url, "namespace": beacon.namespace}), beacon
