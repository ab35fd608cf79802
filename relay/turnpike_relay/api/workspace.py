"""`workspace::list`, `workspace::read` and `workspace::diff`."""

from turnpike_core.contract.queries import DirectoryQuery, FileQuery, WorkspaceQuery
from turnpike_core.contract.replies import DiffReply, DirectoryReply, FileReply
from turnpike_core.engine import Call
from turnpike_core.queries.workspace import WorkspaceReader
from turnpike_relay.admission import parse
from turnpike_relay.resources import Resources


class WorkspaceFunctions:
    """A file's page takes its share of the relay's memory budget once its size is known. Its lane bounds a diff."""

    def __init__(self, resources: Resources, agent: str) -> None:
        self._settings = settings = resources.settings
        self._reader = WorkspaceReader(resources.store, resources.packs, agent, settings.max_bus_bytes)

    async def list(self, call: Call) -> DirectoryReply:
        return await self._reader.list(parse(DirectoryQuery, call, self._settings), call.ticket.need_to_read)

    async def read(self, call: Call) -> FileReply:
        return await self._reader.read(parse(FileQuery, call, self._settings), call.ticket.need_to_read)

    async def diff(self, call: Call) -> DiffReply:
        return await self._reader.diff(parse(WorkspaceQuery, call, self._settings))
