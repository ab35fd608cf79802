"""Deleting the blobs that nothing uses any more."""

import asyncio
from contextlib import suppress

from turnpike_core.blobs import Blobs
from turnpike_core.errors import BlobsUnavailable, StoreUnavailable
from turnpike_core.runtime.tasks import together
from turnpike_core.snapshots.format import damage_report, stored_index
from turnpike_core.store.garbage import Garbage

_CALLERS_PATIENCE = 5


class Trash:
    def __init__(self, garbage: Garbage, blobs: Blobs) -> None:
        self._garbage, self._blobs = garbage, blobs
        self._lock = asyncio.Lock()

    async def empty(self) -> None:
        """Collect the garbage in Redis, and delete its blobs. Raises `BlobsUnavailable` if some have to stay."""
        async with self._lock:
            while (found := await self._garbage.deletable()).prefixes or found.blobs:
                failures = await together(
                    *(self._delete(name, is_prefix=True) for name in found.prefixes),
                    *(self._delete(name, is_prefix=False) for name in found.blobs),
                )
                if failure := next(filter(None, failures), None):
                    raise failure

    async def empty_for_caller(self) -> None:
        """The garbage in Redis is gone after this. The sweeper deletes the blobs that cannot go at once."""
        await self._garbage.collect()
        with suppress(BlobsUnavailable, StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_CALLERS_PATIENCE):
                await self.empty()

    async def _delete(self, name: str, *, is_prefix: bool) -> BlobsUnavailable | None:
        try:
            if is_prefix:
                await self._blobs.delete_prefix(name)
            else:
                for blob in (damage_report(name), stored_index(name), name):
                    await self._blobs.delete(blob)
        except BlobsUnavailable as error:
            return error
        await self._garbage.deleted(name, is_prefix=is_prefix)
        return None
