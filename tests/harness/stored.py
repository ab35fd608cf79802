"""All that a fleet has stored, decompressed, to search it for a secret."""

import asyncio
import re
import zlib
from contextlib import suppress

import nats
import zstandard

from tests.harness.disks import contents, paths_in
from tests.harness.faults import redis_contents

# Transcripts and feeds are Zstandard frames, and git's objects and packs have zlib streams.
_FORMATS = {
    re.escape(zstandard.FRAME_HEADER): lambda: zstandard.ZstdDecompressor().decompressobj(),
    rb"\x78[\x01\x5e\x9c\xda]": zlib.decompressobj,
}


def stored(fleet):
    """The bytes of each place, by its name."""
    plain = {
        "Redis": list(_strings(redis_contents(fleet.redis))),
        "blobs": asyncio.run(_blobs(fleet.nats_server.url)),
        "disks": [data for one in fleet.handlers.values() for _, data in contents(paths_in(one.directory))],
        "logs": [process.log.encode() for process in fleet.local.processes.values()],
    }
    found = {name: b"\n".join(items) for name, items in plain.items()}
    return found | {f"{name}, decompressed": b"\n".join(_inflated(items)) for name, items in plain.items()}


def _strings(value):
    if isinstance(value, bytes):
        yield value
    else:
        for item in value.items() if isinstance(value, dict) else value or ():
            yield from _strings(item)


async def _blobs(url):
    async with await nats.connect(url) as client:
        store = await client.jetstream().object_store("turnpike-blobs")
        return [(await store.get(blob.name)).data for blob in await store.list(ignore_deletes=True)]


def _inflated(items):
    for data in items:
        for start, decompressor in _FORMATS.items():
            for match in re.finditer(start, data):
                with suppress(zlib.error, zstandard.ZstdError):
                    yield decompressor().decompress(data[match.start() :])
