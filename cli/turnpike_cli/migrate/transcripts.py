"""What a conversation's files say: which of two copies has gone further, and where it ran."""

import tempfile
from collections.abc import Iterator
from enum import Flag, auto
from itertools import zip_longest
from pathlib import Path

from turnpike_core.runtime.threads import in_thread
from turnpike_core.store.transcripts import Manifest, StoredFile
from turnpike_core.values.shapes import parse_object
from turnpike_functions.agents.driver import Driver
from turnpike_functions.transcripts.files import begins_with, path_in
from turnpike_functions.transcripts.restoring import StoredTranscript


class Ahead(Flag):
    """Which side has messages that the other lacks."""

    NEITHER = 0
    STOCK = auto()
    TURNPIKE = auto()
    BOTH = STOCK | TURNPIKE


async def compare(agent: Driver, stored: StoredTranscript) -> Ahead:
    """Compare the conversation in the agent's home with the stored one."""
    ahead, local, manifest = Ahead.NEITHER, agent.transcript_files(stored.native_id), stored.manifest
    old_names = moved(local, manifest, stored.native_id)
    for name in {*local, *manifest} - set(old_names.values()):
        path = path_in(agent.home, old_names.get(name, name))
        if not name.endswith(".jsonl") or (name in manifest and is_equal(path, manifest[name])):
            continue
        if name not in manifest:
            ahead |= Ahead.STOCK
        elif not path.exists():
            ahead |= Ahead.TURNPIKE
        else:
            with tempfile.TemporaryDirectory() as folder:
                copy = await stored.download(name, Path(folder))
                ahead |= await in_thread(_compare_lines, path, copy, agent)
    return ahead


def moved(local: list[str], manifest: Manifest, native_id: str) -> dict[str, str]:
    """The local name of each stored file that one side has moved to another folder, as entering a worktree does."""

    def by_ending(names: set[str]) -> dict[str, str]:
        return {name.partition(native_id)[2]: name for name in names if native_id in name}

    here, stored = by_ending(set(local) - manifest.keys()), by_ending(manifest.keys() - set(local))
    return {stored[ending]: here[ending] for ending in here.keys() & stored.keys()}


def is_equal(path: Path, stored: StoredFile) -> bool:
    return begins_with(path, stored) and path.stat().st_size == stored.size


def directory_of(agent: Driver, native_id: str) -> str:
    """The directory in which the conversation began, or nothing."""
    for name in agent.transcript_files(native_id)[:1]:
        for line in filter(None, map(parse_object, _whole_lines(agent.home / name))):
            if cwd := agent.entry.contract.history_cwd(line):
                return cwd
    return ""


def _compare_lines(stock: Path, turnpike: Path, agent: Driver) -> Ahead:
    """Only messages count, since a CLI adds other lines even after a turn has ended, and a driver may edit them."""
    message_types = agent.entry.contract.history_message_types

    def messages(path: Path) -> Iterator[bytes]:
        return (line for line in _whole_lines(path) if (parse_object(line) or {}).get("type") in message_types)

    for theirs, ours in zip_longest(messages(stock), messages(turnpike)):
        if not (theirs and ours and agent.is_same_message(theirs, ours)):
            return Ahead.BOTH if theirs and ours else Ahead.STOCK if theirs else Ahead.TURNPIKE
    return Ahead.NEITHER


def _whole_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))
