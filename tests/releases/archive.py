"""All that a stopped deployment has stored, as one file that loads into other servers on any later day.

    redis.json     every key, with its type, value and time to live
    nats.json      every stream, with its configuration and messages
    answers.json   what the release itself answered about that data
    handler/       a handler's data directory and its agents' home
    origin/        the repository that its sessions cloned

The data is kept as the release wrote it, with two exceptions. Times in Redis and in the answers are moved so that the
recording seems to have ended just now, and the machine's boot id in markers becomes that of the machine that loads it.
"""

import asyncio
import base64
import json
import os
import re
import shutil
import tarfile
import time
from pathlib import Path

import nats
from nats.js.errors import NotFoundError

from tests.harness.disks import paths_in
from tests.releases.source import extract

# An archive is dated 2004, so a time that loading failed to move fails the tests at once, and not some weeks later.
_ARCHIVED_AT_MS = 1_100_000_000_000
_YEAR_MS = 365 * 86_400_000
_MILLISECONDS = re.compile(r"(?<![\w.+/-])\d{13}(?![\w+/=-])")
_ARCHIVED_BOOT = "the-boot-id-of-the-loading-machine"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
BOOT = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""

_READ = {
    "string": lambda redis, key: [redis.get(key)],
    "hash": lambda redis, key: sorted(redis.hgetall(key).items()),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "set": lambda redis, key: sorted(redis.smembers(key)),
    "zset": lambda redis, key: redis.zrange(key, 0, -1, withscores=True),
    "stream": lambda redis, key: [(entry, list(fields.items())) for entry, fields in redis.xrange(key)],
}
_WRITE = {
    "string": lambda redis, key, value: redis.set(key, value),
    "hash": lambda redis, key, item: redis.hset(key, *item),
    "list": lambda redis, key, value: redis.rpush(key, value),
    "set": lambda redis, key, value: redis.sadd(key, value),
    "zset": lambda redis, key, item: redis.zadd(key, dict([item])),
    "stream": lambda redis, key, item: redis.xadd(key, dict(item[1]), item[0]),
}


def gather(fleet, handler, answers, folder):
    """Put into `folder` what the fleet has stored. Its services must have stopped."""
    now = _now_ms()
    (folder / "redis.json").write_text(_moved(_encode(_read_keys(fleet.redis)), now, _ARCHIVED_AT_MS))
    (folder / "answers.json").write_text(_moved(_encode(answers), now, _ARCHIVED_AT_MS))
    (folder / "nats.json").write_text(_encode(asyncio.run(_read_streams(fleet.nats_server.url))))
    for directory in (handler.data_dir, handler.home):
        shutil.copytree(directory, folder / "handler" / directory.name, symlinks=True)
    _replace_boot(folder, BOOT, _ARCHIVED_BOOT)


def pack(folder, file):
    def anonymous(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:xz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def load(file, fleet):
    """Fill the fleet's servers, give it the disk of a handler named "handler", and return the release's answers."""
    folder, now = fleet.directory, _now_ms()
    with tarfile.open(file) as tar:
        for member in tar:
            # Claude Code deletes transcripts whose files are a month old.
            member.uid, member.gid, member.mtime = os.getuid(), os.getgid(), now // 1000
        extract(tar, folder)
    _replace_boot(folder, _ARCHIVED_BOOT, BOOT)
    _write_keys(fleet.redis, decode(_moved((folder / "redis.json").read_text(), _ARCHIVED_AT_MS, now)))
    asyncio.run(_write_streams(fleet.nats_server.url, decode((folder / "nats.json").read_text())))
    return decode(_moved((folder / "answers.json").read_text(), _ARCHIVED_AT_MS, now))


def subjects(fleet):
    """The subject of each message that NATS holds."""
    streams = asyncio.run(_read_streams(fleet.nats_server.url))
    return [message["subject"] for stream in streams for message in stream["messages"]]


def _read_keys(redis):
    kinds = {key.decode(): redis.type(key).decode() for key in sorted(redis.scan_iter())}
    return {
        key: {"type": kind, "ttl_ms": redis.pttl(key), "items": _READ[kind](redis, key)} for key, kind in kinds.items()
    }


def _write_keys(redis, keys):
    with redis.pipeline() as pipeline:
        for key, stored in keys.items():
            for item in stored["items"]:
                _WRITE[stored["type"]](pipeline, key, item)
            pipeline.pexpire(key, stored["ttl_ms"])
        pipeline.execute()


async def _read_streams(url):
    async with await nats.connect(url) as client:
        jetstream, streams = client.jetstream(), []
        for info in json.loads((await client.request("$JS.API.STREAM.LIST", timeout=30)).data)["streams"]:
            messages = []
            for seq in range(1, info["state"]["last_seq"] + 1):
                try:
                    message = await jetstream.get_msg(info["config"]["name"], seq)
                except NotFoundError:
                    continue
                messages.append({"subject": message.subject, "headers": message.headers, "data": message.data})
            streams.append({"config": info["config"], "messages": messages})
        return streams


async def _write_streams(url, streams):
    async with await nats.connect(url) as client:
        for stream in streams:
            config = stream["config"]
            created = await client.request(f"$JS.API.STREAM.CREATE.{config['name']}", json.dumps(config).encode(), 30)
            assert "error" not in json.loads(created.data), created.data
            for message in stream["messages"]:
                data = message["data"].encode() if isinstance(message["data"], str) else message["data"]
                await client.jetstream().publish(message["subject"], data, 30, headers=message["headers"])


def _moved(text, old_ms, new_ms):
    """Keep each time near `old_ms` at the same distance from `new_ms`, whatever field or score holds it."""

    def move(found):
        distance = int(found[0]) - old_ms
        return str(new_ms + distance) if abs(distance) < 2 * _YEAR_MS else found[0]

    return _MILLISECONDS.sub(move, text)


def _replace_boot(folder, old, new):
    for path in paths_in(folder / "handler" / "data"):
        if path.suffix == ".json" and path.parent.name == ".turnpike":
            path.write_text(path.read_text().replace(f'"boot":"{old}"', f'"boot":"{new}"'))


def _encode(value):
    def text_or_base64(data):
        try:
            return data.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(data).decode()}

    return json.dumps(value, indent=1, default=text_or_base64)


def decode(text):
    return json.loads(text, object_hook=lambda found: base64.b64decode(found["base64"]) if "base64" in found else found)


def _now_ms():
    return time.time_ns() // 1_000_000
