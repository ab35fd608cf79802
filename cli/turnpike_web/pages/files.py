"""A session's files: the tree, one file, and what a turn or all of them have changed."""

import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from turnpike_core.contract.queries import DirectoryQuery, FileQuery, WorkspaceQuery
from turnpike_core.contract.replies import DirectoryReply, FileReply
from turnpike_core.errors import NotAFile, OutsideWorkspace, UnknownPath
from turnpike_core.queries.workspace import WorkspaceReader
from turnpike_core.snapshots.files import Files
from turnpike_core.store.catalog import Listing
from turnpike_core.store.keys import agent_of
from turnpike_core.values.units import KiB, MiB
from turnpike_web.patches import Line, lines_by_path
from turnpike_web.rendering import as_attachment, render
from turnpike_web.site import Fields, Site

_SHOWN_BYTES = 4 * MiB
_DOWNLOADED_BYTES = 512 * MiB
_FILE_BYTES = 256 * KiB
_ENTRIES = 500
_LEVELS = 12
_LINES, _LINES_OF_A_FILE = 10_000, 2000


class _Query(Fields, frozen=True):
    turn: str | None = Field(None, max_length=200)
    path: str = ""
    cursor: str | None = None


@dataclass(frozen=True)
class _Workspace:
    site: Site
    session: Listing
    asked: _Query

    @classmethod
    async def of(cls, site: Site, request: Request) -> "_Workspace":
        return cls(site, await site.session(request), _Query.of_query(request))

    @property
    def is_a_cwd(self) -> bool:
        return bool(self.session.record.cwd) and self.asked.turn is None

    def reader(self, max_bytes: int = _SHOWN_BYTES) -> WorkspaceReader:
        return WorkspaceReader(self.site.store, self.site.packs, agent_of(self.session.key), max_bytes)

    def query(self, **fields: object) -> dict[str, object]:
        return {"session_id": self.session.record.session_id, "turn_id": self.asked.turn, **fields}


async def show_tree(site: Site, request: Request) -> Response:
    workspace = await _Workspace.of(site, request)
    if workspace.is_a_cwd:
        return render(request, "no_files.html", session=workspace.session, tab="files")
    path, file, problem = workspace.asked.path.strip("/"), None, None
    try:
        file = await workspace.reader().read(FileQuery.parse(workspace.query(path=path, limit=_FILE_BYTES)))
    except NotAFile:
        directory = path
    except (UnknownPath, OutsideWorkspace) as error:  # A symlink in the tree may lead anywhere.
        directory, problem = "", str(error)
    else:
        directory = posixpath.dirname(path)
    lines = _file_lines(file)
    return render(
        request,
        "files.html",
        session=workspace.session,
        turn=workspace.asked.turn,
        path=path,
        tree=await _tree(workspace, directory),
        file=file,
        lines=lines and lines[:_LINES],
        is_cut=bool(file and file["next_offset"]) or len(lines or ()) > _LINES,
        problem=problem,
    )


async def _tree(workspace: _Workspace, directory: str) -> dict[str, DirectoryReply]:
    """The directory and those above it, the outermost first. A very deep one is shown with only the nearest."""
    names = directory.split("/") if directory else []
    tree = {}
    for level in ["/".join(names[:depth]) for depth in range(len(names) + 1)][-_LEVELS:]:
        cursor = workspace.asked.cursor if level == directory else None
        query = DirectoryQuery.parse(workspace.query(path=level, limit=_ENTRIES, cursor=cursor))
        tree[level] = await workspace.reader().list(query)
        tree[level]["entries"].sort(key=lambda entry: entry["type"] != "directory")
    return tree


def _file_lines(file: FileReply | None) -> list[str] | None:
    return re.split(r"\r?\n", file["text"].removesuffix("\n").removesuffix("\r")) if file and "text" in file else None


async def download_file(site: Site, request: Request) -> Response:
    """The file goes by way of the disk, so that a slow browser holds no part of the cache."""
    workspace = await _Workspace.of(site, request)
    query = FileQuery.parse(workspace.query(path=workspace.asked.path))
    with ExitStack() as stack:
        copy = stack.enter_context(tempfile.TemporaryFile())

        def write(piece: bytes) -> None:
            copy.write(piece)

        async def fetch(files: Files) -> None:
            copy.seek(0)
            copy.truncate()
            await files.copy(await files.file(query.path), write)

        await workspace.reader().with_files(query, fetch)
        stack.pop_all()
    headers = as_attachment(posixpath.basename(query.path)) | {"Content-Length": str(copy.tell())}
    return StreamingResponse(_pieces(copy), headers=headers, media_type="application/octet-stream")


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(MiB):
            yield piece


async def show_changes(site: Site, request: Request) -> Response:
    workspace = await _Workspace.of(site, request)
    if workspace.is_a_cwd:
        return render(request, "no_files.html", session=workspace.session, tab="changes")
    diff = await workspace.reader().diff(WorkspaceQuery.parse(workspace.query()))
    by_path, room = lines_by_path(diff["patch"]), _LINES
    shown: dict[str, tuple[list[Line], int]] = {}  # Each path has its first lines, and how many more there are.
    for path, lines in by_path.items():
        count = min(len(lines), room, _LINES_OF_A_FILE)
        shown[path], room = (lines[:count], len(lines) - count), room - count
    return render(
        request,
        "changes.html",
        session=workspace.session,
        turn=workspace.asked.turn,
        diff=diff,
        shown=shown,
        files_shown=_ENTRIES,
    )


async def download_patch(site: Site, request: Request) -> Response:
    workspace = await _Workspace.of(site, request)
    diff = await workspace.reader(_DOWNLOADED_BYTES).diff(WorkspaceQuery.parse(workspace.query()))
    name = re.sub(r"[^\w-]+", "-", workspace.session.record.session_id[:80]).strip("-") or "session"
    headers = as_attachment(f"{name}{'-incomplete' if diff['truncated'] else ''}.patch")
    return Response(diff["patch"].encode(), headers=headers, media_type="application/octet-stream")
