"""`turnpike workspace`: `ls`, `cat`, `diff` and `export`."""

import asyncio
import codecs
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import click

from turnpike_cli import completing
from turnpike_cli.messaging import open_blob_store
from turnpike_cli.options import SERVERS, agent_option, json_option, with_settings
from turnpike_cli.running_dev import with_dev_servers
from turnpike_cli.servers import agent_of_session, open_store
from turnpike_cli.terminal import line, note, print_json, print_table, say, table
from turnpike_core import snapshots
from turnpike_core.blobs import Blobs
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.names import meant, spelled
from turnpike_core.contract.queries import DirectoryQuery, WorkspaceQuery
from turnpike_core.contract.replies import DirectoryEntry
from turnpike_core.errors import WorkspaceFailed
from turnpike_core.queries.workspace import Span, WorkspaceReader, read_workspace
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.snapshots.files import Files
from turnpike_core.store import Store
from turnpike_core.values.text import printable, quoted
from turnpike_core.values.units import MiB

_MAX_BYTES = 256 * MiB

_with_servers = with_settings((*SERVERS, "blob_url"))
_turn_option = click.option(
    "--turn",
    metavar="ID",
    shell_complete=completing.turns,
    help="The files as this turn left them, and not as last saved.",
)


@click.group()
def workspace() -> None:
    """Get a session's files out.

    These commands need no handler, relay or engine.
    """


@workspace.command()
@_with_servers
@completing.session_argument
@click.argument("path", default="")
@_turn_option
@agent_option
@json_option
def ls(
    configuration: Configuration, session: str, path: str, turn: str | None, agent: str | None, as_json: bool
) -> None:
    """List a directory of a session's workspace."""

    async def every_page() -> list[DirectoryEntry]:
        query = DirectoryQuery.parse({"session_id": session, "turn_id": turn, "path": spelled(meant(path))})
        entries: list[DirectoryEntry] = []
        async with _reader(configuration, session, agent) as reader:
            while True:
                page = await reader.list(query)
                entries += page["entries"]
                if page["next_cursor"] is None:
                    return entries
                query = query.model_copy(update={"cursor": page["next_cursor"]})

    entries = asyncio.run(every_page())
    if as_json:
        print_json({"session_id": session, "entries": entries})
        return
    rows = table("type", "size", "path", numbers=["size"], ids=["path"])
    for entry in entries:
        rows.add_row(entry["type"], "" if entry["size"] is None else f"{entry['size']:,}", line(entry["path"]))
    print_table(rows)


@workspace.command()
@_with_servers
@completing.session_argument
@click.argument("path")
@_turn_option
@agent_option
def cat(configuration: Configuration, session: str, path: str, turn: str | None, agent: str | None) -> None:
    """Print a file of a session's workspace. A terminal gets control characters escaped, and a pipe the exact bytes."""

    async def copy(files: Files) -> None:
        await files.copy(await files.file(path), output.write)

    async def print_file() -> None:
        async with _reader(configuration, session, agent) as reader:
            await reader.with_files(_query(session, turn), copy)

    output = _Output()
    try:
        asyncio.run(print_file())
    except WorkspaceFailed as error:
        raise error.__cause__ if isinstance(error.__cause__, BrokenPipeError) else error from None
    output.write(b"", last=True)


@workspace.command()
@_with_servers
@completing.session_argument
@click.option("--turn", metavar="ID", shell_complete=completing.turns, help="Only this turn's changes.")
@agent_option
@json_option
def diff(configuration: Configuration, session: str, turn: str | None, agent: str | None, as_json: bool) -> None:
    """Print what has changed in a session's workspace since it began, as a patch for `git apply`."""

    async def compare() -> snapshots.Diff:
        async with _servers(configuration, session, agent) as (store, blobs, found):

            async def read(span: Span) -> snapshots.Diff:
                return await snapshots.diff(span.after, blobs, max_bytes=_MAX_BYTES, since=span.before)

            return await read_workspace(store, found, _query(session, turn), read, changes=True)

    changes = asyncio.run(compare())
    if as_json:
        print_json({"session_id": session, **changes.model_dump(mode="json")})
        return
    _Output().write(changes.patch.encode(), last=True)
    if changes.truncated:
        note("The patch leaves out files that are too large, or whose names git refuses; `export` gives them all.")


@workspace.command()
@_with_servers
@completing.session_argument
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@_turn_option
@agent_option
@json_option
def export(
    configuration: Configuration, session: str, directory: Path, turn: str | None, agent: str | None, as_json: bool
) -> None:
    """Write a session's workspace, as last saved, into a new or empty directory."""

    async def write_out() -> bool:
        async with _servers(configuration, session, agent) as (store, blobs, found):

            async def write(span: Span) -> bool:
                await snapshots.export(span.after, blobs, directory)
                return span.after is not None

            return await read_workspace(store, found, _query(session, turn), write)

    had_files = asyncio.run(write_out())
    if as_json:
        print_json({"session_id": session, "directory": str(directory.absolute()), "empty": not had_files})
    else:
        empty = "" if had_files else " It is empty."
        say(f"Wrote the workspace of session {quoted(session)} to {directory}.{empty}")


class _Output:
    """Standard output for a file's bytes, which must not reach a terminal as escape sequences."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes, last: bool = False) -> None:
        if sys.stdout.isatty():
            data = printable(self._decoder.decode(data, last)).encode(sys.stdout.encoding, "backslashreplace")
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


class _Servers(NamedTuple):
    store: Store
    blobs: Blobs
    agent: str


@asynccontextmanager
async def _servers(configuration: Configuration, session_id: str, agent: str | None) -> AsyncIterator[_Servers]:
    settings = with_dev_servers(configuration.settings)[0]
    async with open_store(settings) as store, AsyncExitStack() as stack:
        agent = await agent_of_session(store, session_id, agent)
        yield _Servers(store, await stack.enter_async_context(open_blob_store(settings)), agent)


@asynccontextmanager
async def _reader(configuration: Configuration, session_id: str, agent: str | None) -> AsyncIterator[WorkspaceReader]:
    async with _servers(configuration, session_id, agent) as servers, PackCache(servers.blobs) as cache:
        yield WorkspaceReader(servers.store, cache, servers.agent, _MAX_BYTES)


def _query(session_id: str, turn_id: str | None) -> WorkspaceQuery:
    return WorkspaceQuery.parse({"session_id": session_id, "turn_id": turn_id})
