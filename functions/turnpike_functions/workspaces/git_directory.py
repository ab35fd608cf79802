"""The history in one repository of a fresh clone, and exchanging its packs for ones that other sessions have too."""

from contextlib import suppress
from pathlib import Path

from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.git import GitFailed
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.repositories import TreeEntry, git_directory
from turnpike_core.snapshots.restore import write_files
from turnpike_functions.workspaces.handler_git import HandlerGit

_STAGING = "staging"


class HistoryIncomplete(GitFailed):
    pass


class GitDirectory:
    """New packs are gathered beside the clone's objects, and `exchange` puts them in their place."""

    def __init__(self, git: HandlerGit, workspace: Path, checkout: Path) -> None:
        """This blocks."""
        path = git_directory(workspace, str(checkout.relative_to(workspace) / ".git"))
        assert path, "a clone's git directories lie in its workspace"
        self.name = str(path.relative_to(workspace.resolve()))
        self.is_shallow = (path / "shallow").exists()
        self.head = ""
        self.refs: set[str] = set()
        self._git, self._checkout = git, checkout
        self._objects, self._staging = path / "objects", path / _STAGING
        self._new_packs = self._staging / "objects" / "pack"

    async def read_refs(self) -> None:
        self.head = await self._run("rev-parse", "--verify", "HEAD")
        self.refs = set((await self._run("for-each-ref", "--format=%(objectname)")).split())

    async def default_branch(self) -> str:
        """The commit of the origin's default branch, or else of HEAD."""
        with suppress(GitFailed):
            return await self._run("rev-parse", "--verify", "-q", "refs/remotes/origin/HEAD")
        return self.head

    async def tree_of(self, commit: str) -> str:
        return await self._run("rev-parse", "--verify", f"{commit}^{{tree}}")

    async def reaches(self, tips: set[str], start: set[str] | None = None) -> bool:
        """Whether all of these are in the history of `start`, which by default is all that the origin gave."""
        start = self.refs | {self.head} if start is None else start
        with suppress(GitFailed):  # The clone lacks one of them.
            beyond = _range(tips, start)
            return tips <= start or not await self._run("rev-list", "--objects", "-n1", "--stdin", stdin=beyond)
        return False

    async def gather(self, tips: set[str], beyond: set[str]) -> list[str]:
        """Pack what `tips` add to `beyond`, and return where in the workspace the pack's files are going to be."""
        if tips <= beyond:
            return []
        await in_thread(self._new_packs.mkdir, parents=True, exist_ok=True)
        options = ("--revs", "--non-empty", "--delta-base-offset", "-q")
        names = await self._run("pack-objects", *options, self._new_packs / "pack", stdin=_range(tips, beyond))
        files = await in_thread(lambda: [file for name in names.split() for file in self._new_packs.glob(f"*{name}.*")])
        return [f"{self.name}/objects/pack/{file.name}" for file in files]

    async def gather_stored(self, repo: SnapshotRepo, stored: dict[str, TreeEntry]) -> dict[str, TreeEntry]:
        """Write those of the stored files that are this repository's packs, and return their entries with stamps."""
        await in_thread(self._staging.mkdir, exist_ok=True)
        written = await write_files(repo, packs_of(self.name, stored), self._staging)
        return {f"{self.name}/{path}": entry for path, entry in written.items()}

    async def exchange(self, *, verify: bool) -> None:
        """Replace the clone's objects with the gathered packs. If these prove not to be enough, nothing changes."""
        await in_thread(self._swap)
        try:
            if verify:
                await self._run("rev-list", "--objects", "--all", "--quiet")
        except GitFailed as error:
            await in_thread(self._swap)
            raise HistoryIncomplete(f"shared packs lack some of what they are said to hold ({error})") from error

    def clean_up(self) -> None:
        """This blocks."""
        remove(self._staging)

    def _swap(self) -> None:
        gathered = self._new_packs.parent
        (gathered / "info").mkdir(parents=True, exist_ok=True)
        former = self._objects.rename(self._staging / "former")
        gathered.rename(self._objects)
        former.rename(gathered)

    async def _run(self, *arguments: str | Path, stdin: bytes = b"") -> str:
        return await self._git.local(self._checkout, *arguments, stdin=stdin)


def packs_of(name: str, stored: dict[str, TreeEntry]) -> dict[str, TreeEntry]:
    """Those of a snapshot's git files that are the packs of one git directory, by their paths inside it."""
    return {
        path.removeprefix(f"{name}/"): entry
        for path, entry in stored.items()
        if path.rpartition("/")[0] == f"{name}/objects/pack"
    }


def _range(tips: set[str], beyond: set[str]) -> bytes:
    return "".join([*(f"{tip}\n" for tip in sorted(tips)), *(f"^{tip}\n" for tip in sorted(beyond))]).encode()
