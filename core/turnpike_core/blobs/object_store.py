"""Blobs in a NATS object store bucket.

The layout is the standard one, so `nats object` reads it, but the client library's calls are not used: they put chunks
on random subjects and leave a tombstone for each object. Here a chunk's subject spells its blob's name, so the server
can find and purge one session's blobs, unfinished ones too.
"""

import asyncio
import hashlib
import json
import secrets
from base64 import b64decode, urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError
from pydantic import BaseModel, Field, ValidationError

from turnpike_core.broker.jetstream import RemoteStream, check_room
from turnpike_core.broker.refusals import NATS_FAILURES, NO_MESSAGE, explained
from turnpike_core.broker.streams import blob_stream
from turnpike_core.config.settings import Settings
from turnpike_core.errors import BlobsUnavailable
from turnpike_core.runtime.tasks import together
from turnpike_core.runtime.threads import in_thread, opened
from turnpike_core.runtime.watch import Problem
from turnpike_core.values.units import KiB

_CHUNK = 256 * KiB
_BATCH = 16  # So many chunks are read or written in one call to a thread.
_WINDOW = 4  # So many are asked for at once.
_HEADROOM = 4 * KiB  # The server counts headers against max_payload.
_TIMEOUT = 10


class _Info(BaseModel):
    """The fields that Turnpike reads from an object's metadata."""

    nuid: str = Field(pattern=r"^[\w=-]+(\.[\w=-]+)*$", max_length=2048)
    size: int
    chunks: int
    digest: str


class _Reader:
    """Reads a blob's chunks in order. It asks for several at once for as long as they lie in a row in the stream."""

    def __init__(self, next_chunk: Callable[[int], Awaitable[tuple[int, bytes] | None]], count: int) -> None:
        self._next_chunk, self.left = next_chunk, count
        self._position, self._window = 0, 1

    async def batch(self) -> list[bytes]:
        """Empty after the last chunk that the store has."""
        batch: list[bytes] = []
        while self.left and len(batch) < _BATCH:
            asked = range(self._position, self._position + min(self._window, self.left))
            # Another message among the chunks makes two of the answers the same.
            if not (found := dict(filter(None, await together(*map(self._next_chunk, asked))))):
                break
            batch += found.values()
            self._position, self.left = max(found), self.left - len(found)
            self._window = min(2 * self._window, _WINDOW) if self._position == asked.stop else 1
        return batch


class NatsBlobs:
    def __init__(self, client: Client, settings: Settings) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._client = client
        self._bucket = f"{settings.prefix}-blobs"
        self._remote = RemoteStream(client, blob_stream(settings), settings.nats_domain, _TIMEOUT)

    async def probe(self) -> list[Problem]:
        return await self._remote.probe(bytes(self._chunk_size), vital=True)

    async def put(self, name: str, file: Path) -> None:
        info, size = await self._api("INFO"), (await in_thread(file.stat)).st_size
        async with self._requesting():
            check_room(info, size)
        nuid = f"{_tokens(name)}.{secrets.token_hex(8)}"
        try:
            await self._upload(name, nuid, file)
        except BlobsUnavailable:
            # A blob that did not fit would otherwise keep the store full for every other session.
            with suppress(BlobsUnavailable):
                await self._api("PURGE", filter=self._chunks(nuid))
            raise

    async def get(self, name: str, file: Path) -> bool:
        if not (info := await self._info(name)):
            return False
        digest, reader = hashlib.sha256(), _Reader(partial(self._next_chunk, self._chunks(info.nuid)), info.chunks)

        def write(target: IO[bytes], batch: list[bytes]) -> list[bytes]:
            for chunk in batch:
                digest.update(chunk)
                target.write(chunk)
            return batch

        async with opened(file, "wb") as target:
            batch = await reader.batch()
            while batch:
                _, batch = await together(in_thread(write, target, batch), reader.batch())
        return not reader.left and info.digest == _digest(digest.digest())

    async def exists(self, name: str, size: int | None = None) -> bool:
        if not (info := await self._info(name)) or size not in (None, info.size):
            return False
        subject = self._chunks(info.nuid)
        return (await self._chunk_counts(subject)).get(subject) == info.chunks

    async def delete(self, name: str) -> None:
        await self._api("PURGE", filter=self._meta(name))
        await self._api("PURGE", filter=self._chunks(f"{_tokens(name)}.*"))

    async def delete_prefix(self, prefix: str) -> None:
        under = self._chunks(f"{_tokens(prefix.rstrip('/'))}.>")
        for subject in await self._chunk_counts(under):
            tokens = subject.removeprefix(self._chunks("")).split(".")[:-1]
            with suppress(ValueError):  # A subject that encodes no name has no metadata.
                name = "/".join(urlsafe_b64decode(token[1:]).decode() for token in tokens)
                await self._api("PURGE", filter=self._meta(name))
        await self._api("PURGE", filter=under)  # The chunks go last, so that an interrupted call can be repeated.

    async def _upload(self, name: str, nuid: str, file: Path) -> None:
        chunk_size = self._chunk_size
        digest, size, chunks = hashlib.sha256(), 0, 0

        def read(source: IO[bytes]) -> list[bytes]:
            digest.update(data := source.read(chunk_size * _BATCH))
            return [data[at : at + chunk_size] for at in range(0, len(data), chunk_size)]

        async with opened(file, "rb") as source:
            # An empty blob gets one chunk too, since blobs are found by their chunks.
            while (batch := await in_thread(read, source)) or not chunks:
                for chunk in batch or [b""]:
                    await self._publish(self._chunks(nuid), chunk)
                    size, chunks = size + len(chunk), chunks + 1
        info = _Info(nuid=nuid, size=size, chunks=chunks, digest=_digest(digest.digest())).model_dump()
        info |= {"name": name, "bucket": self._bucket, "options": {"max_chunk_size": chunk_size}}
        await self._publish(self._meta(name), json.dumps(info).encode(), {"Nats-Rollup": "sub"})

    async def _info(self, name: str) -> _Info | None:
        """The blob's metadata, or None if it is missing or damaged."""
        if meta := await self._api("MSG.GET", last_by_subj=self._meta(name)):
            with suppress(ValidationError):
                return _Info.model_validate_json(b64decode(meta["message"].get("data", "")))
        return None

    async def _chunk_counts(self, subjects: str) -> dict[str, int]:
        info = await self._api("INFO", subjects_filter=subjects)
        return info.get("state", {}).get("subjects") or {}

    async def _next_chunk(self, subject: str, after: int) -> tuple[int, bytes] | None:
        """The next chunk after a stream position, with its own position.

        A direct get avoids base64, but any replica may answer it. A lagging replica finds nothing, so the leader is
        asked before the chunk counts as missing.
        """
        request = {"seq": after + 1, "next_by_subj": subject}
        async with self._requesting():
            with suppress(nats.errors.NoRespondersError):
                direct = f"{self._remote.api}.DIRECT.GET.{self._remote.stream.name}"
                message = await self._client.request(direct, json.dumps(request).encode(), _TIMEOUT)
                if position := (message.headers or {}).get("Nats-Sequence"):
                    return int(position), message.data
        stored = (await self._api("MSG.GET", **request)).get("message")
        return (stored["seq"], b64decode(stored.get("data", ""))) if stored else None

    async def _publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        async with self._requesting():
            try:
                await self._remote.send(subject, data, headers)
            except nats.errors.NoRespondersError:
                await self._remote.ensure()
                await self._remote.send(subject, data, headers)

    async def _api(self, action: str, /, **request: object) -> dict[str, Any]:
        """Call JetStream's API for the bucket's stream. The reply is empty if the message is absent.

        A stream that listens and yet is not found lies in another domain, so its blobs are out of reach and not lost.
        """
        async with self._requesting():
            await self._remote.ensure()
            try:
                return await self._remote.call(action, **request)
            except APIError as error:
                if error.err_code != NO_MESSAGE:
                    raise
                return {}

    @asynccontextmanager
    async def _requesting(self) -> AsyncIterator[None]:
        """Bound a request, and turn its failures into `BlobsUnavailable`.

        The client's own timeout starts only once a request is sent, and sending waits for ever on a full socket.
        """
        try:
            async with asyncio.timeout(3 * _TIMEOUT):
                yield
        except NATS_FAILURES as error:
            self.on_failure()
            cause = explained(error, self._remote.stream)
            raise BlobsUnavailable(f'the NATS object store "{self._bucket}" failed: {cause}') from error

    @property
    def _chunk_size(self) -> int:
        return min(_CHUNK, self._client.max_payload - _HEADROOM)

    def _chunks(self, nuid: str) -> str:
        return f"$O.{self._bucket}.C.{nuid}"

    def _meta(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{urlsafe_b64encode(name.encode()).decode()}"


def _tokens(name: str) -> str:
    """Encode each part of a name as one subject token, which is never empty and never a wildcard."""
    return ".".join("_" + urlsafe_b64encode(part.encode()).decode() for part in name.split("/"))


def _digest(sha256: bytes) -> str:
    return "SHA-256=" + urlsafe_b64encode(sha256).decode()
