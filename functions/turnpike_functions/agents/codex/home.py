"""All that Codex's home holds of one conversation. Everything here reads the disk, and belongs in a thread."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.contract.turns import Usage
from turnpike_core.runtime import trees
from turnpike_core.values import jsonio
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.codex import failures, pauses, refusals, rollout, state
from turnpike_functions.agents.codex.command import CodexOptions
from turnpike_functions.agents.codex.litter import remove_thread_files
from turnpike_functions.agents.codex.threads import THREAD_ID, Threads

_IMAGES = "generated_images"
_ROWS = "thread_rows"
_IMAGES_MOVED = "The images that you generated earlier have moved. They are now under this directory: "

FOLDERS = ("sessions", _IMAGES, _ROWS)
"""Where a home has the files of conversations."""


@dataclass(frozen=True)
class Baseline:
    """A conversation as its turn found it."""

    usage: Usage | None = None
    sizes: dict[Path, int] = field(default_factory=dict)
    """The size of each of the conversation's rollouts."""
    withdrew_input: bool = False
    """Whether input that the API refused in an earlier turn had to be taken out first."""


class Home:
    def __init__(self, path: Path, homes: str = "", *, is_sandboxed: bool = False) -> None:
        """`homes` is what the path of every sandbox's home has in it."""
        self.path, self._homes, self._is_sandboxed = path, homes, is_sandboxed
        self._threads = Threads(path)

    def rollout(self, thread_id: str | None) -> Path | None:
        return self._threads.rollout(thread_id) if thread_id else None

    def rows_file(self, thread_id: str) -> Path:
        return self.path / _ROWS / f"{thread_id}.json"

    def transcript_files(self, thread_id: str) -> list[str]:
        if not (rollouts := self._threads.needed(thread_id)):
            return []
        others = [self.rows_file(thread_id)]
        for thread in self._threads.owned(thread_id):
            with suppress(OSError):
                others += sorted((self.path / _IMAGES / thread).iterdir())
        # A name with a dot in front is a download that has not finished.
        files = filter(os.path.isfile, others)
        kept = (path for path in files if not path.is_symlink() and not path.name.startswith("."))
        return rollouts + [os.path.relpath(path, self.path) for path in kept]

    def forget(self, thread_id: str) -> None:
        if not THREAD_ID.fullmatch(thread_id):
            return
        threads = self._threads.owned(thread_id) | self._threads.copied_with(thread_id)
        for thread, rollouts in reversed(threads.items()):
            remove_thread_files(self.path, thread)
            trees.remove(self.path / _IMAGES / thread)
            for path in (self.rows_file(thread), *(self.path / name for name in rollouts)):
                path.with_suffix(".tmp").unlink(missing_ok=True)
                path.unlink(missing_ok=True)
        if not self._is_sandboxed:  # No bare CLI has had a sandbox's home, and SQLite must open nothing there.
            state.erase_threads(self.path, threads)

    def prepare(self, options: CodexOptions) -> Baseline:
        """Make the turn's thread ready to resume."""
        turn = options.turn
        if turn.native_id is None:
            return Baseline()
        # Only a UUID has a rollout. Codex would take any other id for a name, and silently start a new thread.
        if not (names := self._threads.needed(turn.native_id)):
            raise failures.lost_thread(f"no rollout found for thread id {turn.native_id}")
        path, rollouts = self.path / names[0], self._own_rollouts(turn.native_id)
        # The refused turn has removed its input already, unless it was killed or an older release ran it.
        mended = [own for own in rollouts if refusals.leave_out_refused_input(own)]
        rollout.prepare_resume(path, options.instructions, continuing=turn.continuing)
        if turn.answered:
            rollout.add_notice(path, pauses.note(rollout.newest_first(path)))
        if self._have_images_moved(turn.native_id, path):
            rollout.add_notice(path, f"{_IMAGES_MOVED}{self.path / _IMAGES}/")
        if turn.notice:
            rollout.add_notice(path, turn.notice)
        sizes = {own: own.stat().st_size for own in rollouts}
        return Baseline(rollout.total_usage(path) or turn.usage, sizes, withdrew_input=path in mended)

    def grown_since(self, baseline: Baseline, thread_id: str) -> dict[Path, int]:
        """The rollouts that a turn has added to, with the offset at which it began in each."""
        starts = {path: baseline.sizes.get(path, 0) for path in self._own_rollouts(thread_id)}
        return {path: start for path, start in starts.items() if path.stat().st_size > start}

    def _have_images_moved(self, thread_id: str, path: Path) -> bool:
        """Whether the model was last told of its images in another home, where one of the two is a sandbox's."""
        if not (self._homes and any((self.path / _IMAGES / own).is_dir() for own in self._threads.owned(thread_id))):
            return False
        said = next((line for _, line in jsonl.backwards(path) if f"/{_IMAGES}/".encode() in line), b"")
        is_here = jsonio.dumps(f"{self.path / _IMAGES}/")[1:-1] in said
        return bool(said) and not is_here and (self._is_sandboxed or self._homes.encode() in said)

    def _own_rollouts(self, thread_id: str) -> list[Path]:
        return [self.path / max(names) for names in self._threads.owned(thread_id).values() if names]
