"""Bringing a stored transcript to this machine."""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import zstandard

from turnpike_core.errors import TranscriptLost
from turnpike_core.runtime.files import open_regular
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.transcripts import DAMAGED, Manifest, Replacements, StoredFile, Transcripts
from turnpike_core.values.text import quoted
from turnpike_functions.agents.driver import Driver
from turnpike_functions.transcripts.files import (
    CHUNK_BYTES,
    REMEDY,
    begins_with,
    create,
    path_in,
    replace_in,
    stays_inside,
)
from turnpike_functions.transcripts.staging import install, staging


@dataclass(frozen=True)
class StoredTranscript:
    """A session's conversation, as the store has it."""

    store: Transcripts
    session: SessionKey
    incarnation: str
    native_id: str
    manifest: Manifest

    def check(self) -> None:
        if not self.manifest:
            raise TranscriptLost(f"the transcript of conversation {self.native_id} is no longer in Redis; {REMEDY}")
        for name, stored in self.manifest.items():
            if stored == DAMAGED:
                raise _damaged(name)

    async def download(self, name: str, folder: Path) -> Path:
        """Write one file under a staging folder, and return its path."""
        path, stored, found = path_in(folder, name), self.manifest[name], StoredFile()
        await in_thread(lambda: create(path).close())
        try:
            async for item in self.store.read(self.session, name, stored):
                if isinstance(item, Replacements):
                    found = await in_thread(replace_in, path, item.pairs)
                else:
                    found = await in_thread(_unpack, item, path, found)
        except zstandard.ZstdError:
            raise _damaged(path.name) from None
        if (found.size, found.crc) != (stored.size, stored.crc):
            raise TranscriptLost(f"the stored transcript file {quoted(path.name)} is incomplete; {REMEDY}")
        return path


async def restore(driver: Driver, stored: StoredTranscript, *, is_tracked: bool = True) -> None:
    """Make the conversation's files under the agent's home equal the stored ones.

    `is_tracked` says that the cache has known of the local files throughout this life of the session. Any others that
    have gone further than the store may be from before a rewind, and are deleted with all that their later turns made.
    """
    stored.check()
    async with staging(driver.home, stored.incarnation) as folder:
        if not is_tracked and await in_thread(_has_gone_further, driver, stored):
            await in_thread(driver.forget, stored.native_id)
        for name in await in_thread(_reconcile, driver, stored.native_id, stored.manifest):
            await in_thread(install, await stored.download(name, folder), path_in(driver.home, name))


def _damaged(name: str) -> TranscriptLost:
    return TranscriptLost(f"the stored transcript file {quoted(name)} is damaged; {REMEDY}")


def _unpack(chunks: list[bytes], path: Path, so_far: StoredFile) -> StoredFile:
    decompressor, size, crc = zstandard.ZstdDecompressor(), so_far.size, so_far.crc
    with open_regular(path, "ab") as file:
        for chunk in chunks:
            # The decompressor allocates whatever size a chunk claims to have.
            if zstandard.frame_content_size(chunk) > CHUNK_BYTES:
                raise zstandard.ZstdError
            file.write(data := decompressor.decompress(chunk))
            size, crc = size + len(data), zlib.crc32(data, crc)
    return StoredFile(size, crc)


def _has_gone_further(driver: Driver, stored: StoredTranscript) -> bool:
    return any(
        (driver.home / main).stat().st_size > stored.manifest.get(main, StoredFile()).size
        for main in driver.transcript_files(stored.native_id)[:1]
    )


def _reconcile(driver: Driver, native_id: str, manifest: Manifest) -> list[str]:
    """Remove local data that the store lacks, such as the end of a lost turn. Returns the files to download."""
    paths = {name: path_in(driver.home, name) for name in manifest}
    for name in _outdated(driver.transcript_files(native_id), manifest):
        (driver.home / name).unlink(missing_ok=True)
    missing = []
    for name, stored in manifest.items():
        if not begins_with(paths[name], stored):
            missing.append(name)
        elif paths[name].stat().st_size > stored.size:
            os.truncate(paths[name], stored.size)
    return logs_first(missing)


def logs_first(names: list[str]) -> list[str]:
    """A driver finds a conversation's other files by its logs, so it could not delete them if the logs never came."""
    return sorted(names, key=lambda name: (not name.endswith(".jsonl"), name.count("/"), name))


def _outdated(names: list[str], manifest: Manifest) -> Iterator[str]:
    """The local files that the stored conversation has dropped or moved.

    Older releases did not store every folder. A file in a folder that is not stored may be the only copy, so it stays.
    """
    stored = [PurePosixPath(name) for name in manifest]
    folders, base_names = {path.parent for path in stored}, {path.name for path in stored}
    for name in filter(stays_inside, set(names) - manifest.keys()):
        path = PurePosixPath(name)
        if path.suffix == ".jsonl" or path.parent in folders or path.name in base_names:
            yield name
