"""Finding the submodules of a fresh checkout, and where each comes from."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots.git import GitFailed
from turnpike_functions.workspaces.handler_git import HandlerGit

_GITLINK = "160000"


@dataclass(frozen=True)
class Submodule:
    parent: Path
    """The repository that contains the submodule."""
    path: str
    commit: str
    name: str | None
    """None if `.gitmodules` does not list it."""

    @property
    def directory(self) -> Path:
        return self.parent / self.path

    async def register(self, git: HandlerGit) -> str | None:
        """Register the submodule and return its resolved URL, or None if the repository wants it left empty."""
        if self.name is None:
            raise GitFailed(".gitmodules does not list it")
        await git.local(self.parent, "submodule", "--quiet", "init", "--", f":(literal){self.path}")
        if await self._setting(git, "update") == "none":
            return None
        if not await in_thread(self._is_vacant):
            raise GitFailed("other files are in its place")
        return await self._setting(git, "url")

    async def absorb(self, git: HandlerGit) -> None:
        """Move the submodule's `.git` into its parent's, where git itself would have put it."""
        await git.local(self.parent, "submodule", "--quiet", "absorbgitdirs", "--", f":(literal){self.path}")

    async def _setting(self, git: HandlerGit, key: str) -> str:
        return await git.local(self.parent, "config", "--default=", "--get", f"submodule.{self.name}.{key}")

    def _is_vacant(self) -> bool:
        direct = self.directory.resolve() == self.parent.resolve() / self.path
        return direct and self.directory.is_dir() and not any(self.directory.iterdir())


async def submodules_of(git: HandlerGit, directory: Path) -> list[Submodule]:
    links = await in_thread(_gitlinks, await git.local(directory, "ls-files", "-z", "--stage"))
    names = await _names(git, directory) if links else {}
    return [Submodule(directory, path, commit, names.get(path)) for path, commit in links.items()]


def _gitlinks(index: str) -> dict[str, str]:
    entries = (entry.split("\t", 1) for entry in index.split("\0") if entry.startswith(_GITLINK))
    return {path: fields.split()[1] for fields, path in entries}


async def _names(git: HandlerGit, directory: Path) -> dict[str, str]:
    """The name of each submodule, by its path."""
    listed = ""
    with suppress(GitFailed):  # `.gitmodules` is missing, or cannot be parsed
        options = ("-z", "--no-includes", "--blob=HEAD:.gitmodules", "--get-regexp")
        listed = await git.local(directory, "config", *options, r"^submodule\..*\.path$")
    entries = (entry.partition("\n") for entry in listed.split("\0")[:-1])
    return {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in entries}
