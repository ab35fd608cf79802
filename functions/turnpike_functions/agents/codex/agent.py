"""Codex as a handler sees it: its home, its threads, and starting a process for a turn."""

import asyncio
import errno
import os
from pathlib import Path

from turnpike_core import jsonio
from turnpike_core.contract.codex import CODEX, decode_image
from turnpike_core.errors import AgentStartFailed, DiskFull
from turnpike_core.settings import Settings
from turnpike_functions.agents.base import Launch
from turnpike_functions.agents.codex import failures, install, rollout, state
from turnpike_functions.agents.codex.command import Files, Options
from turnpike_functions.agents.codex.litter import Litter, remove_dead_profiles, remove_thread_files
from turnpike_functions.agents.codex.pipes import Pipes
from turnpike_functions.agents.codex.process import CodexProcess
from turnpike_functions.agents.codex.threads import THREAD_ID, Threads
from turnpike_functions.agents.codex.translate import Usage
from turnpike_functions.guard import Watch


class CodexAgent:
    contract = CODEX

    def __init__(self, settings: Settings) -> None:
        self.home = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser().absolute()
        self._settings = settings
        self._threads = Threads(self.home)
        self._blank_states: dict[tuple[Path, int], dict[str, bytes]] = {}
        self._making_state = asyncio.Lock()

    async def problem(self, configured_executable: str) -> str | None:
        try:
            install.locate(self._settings.codex_executable or configured_executable)
        except AgentStartFailed as error:
            return str(error)
        return install.login_problem(self.home) if self._settings.require_login else None

    def transcript_files(self, native_id: str) -> list[str]:
        return self._threads.needed(native_id)

    def forget(self, native_id: str) -> None:
        if not THREAD_ID.fullmatch(native_id):
            return
        threads = self._threads.owned(native_id)
        for thread_id, paths in reversed(threads.items()):
            remove_thread_files(self.home, thread_id)
            for path in paths:
                (self.home / path).unlink(missing_ok=True)
        state.erase_threads(self.home, threads)

    async def start(self, launch: Launch, watch: Watch, scratch: Path) -> CodexProcess:
        options = Options.of(launch, in_workspace=launch.cwd.is_relative_to(self._settings.workspaces_dir))
        installation = install.locate(self._settings.codex_executable or options.config.executable)
        litter = Litter(self.home, [launch.cwd, *options.directories])
        try:
            blank_state = await self._blank_state(installation, scratch)
            usage = await asyncio.to_thread(self._prepare_thread, options)
            files = await asyncio.to_thread(_write_files, options, scratch, litter.profile, blank_state)
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            remove_dead_profiles(self.home)
            litter.profile_link.symlink_to(scratch / "profile.toml")
            tag = watch.environment()
            transport, pipes = await asyncio.get_running_loop().subprocess_exec(
                lambda: Pipes(self._settings.max_line_bytes),
                installation.executable,
                *options.arguments(files, tag),
                env=self._environment(launch, installation, scratch) | tag,
                cwd=launch.cwd,
                start_new_session=True,
            )
        except BaseException as error:
            litter.remove(None)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(f"the handler's disk has no room to start codex: {error}") from error
            if isinstance(error, OSError | UnicodeError):
                raise AgentStartFailed(f"failed to spawn codex: {error}") from error
            raise
        watch.adopt(transport.get_pid())
        return CodexProcess(launch, pipes, self._threads, litter, usage)

    async def _blank_state(self, installation: install.Installation, scratch: Path) -> dict[str, bytes]:
        version = installation.executable, installation.executable.stat().st_mtime_ns
        async with self._making_state:
            if version not in self._blank_states:
                self._blank_states[version] = await state.blank_state(*installation, scratch)
        return self._blank_states[version]

    def _prepare_thread(self, options: Options) -> Usage | None:
        """Make the thread ready to resume, and return the tokens that it has used so far."""
        launch = options.launch
        if launch.native_id is None:
            return None
        # Only a UUID has a rollout. Codex would take any other id for a name, and silently start a new thread.
        if not (paths := self._threads.needed(launch.native_id)):
            raise failures.lost_thread(f"no rollout found for thread id {launch.native_id}")
        path = self.home / paths[0]
        rollout.prepare_resume(path, options.instructions, continuing=launch.continuing)
        return rollout.total_usage(path) or launch.usage

    def _environment(self, launch: Launch, installation: install.Installation, scratch: Path) -> dict[str, str]:
        added = {"CODEX_HOME": str(self.home), "TMPDIR": str(scratch / "tmp"), "PATH": installation.search_path}
        if launch.spec.iii_context is not None:
            added["III_URL"] = launch.spec.engine_url
            if launch.spec.namespace:
                added["III_NAMESPACE"] = launch.spec.namespace
        return {**os.environ, **added}


def _write_files(options: Options, scratch: Path, profile: str, blank_state: dict[str, bytes]) -> Files:
    for folder in ("tmp", "state"):
        (scratch / folder).mkdir()
    for name, data in blank_state.items():
        (scratch / "state" / name).write_bytes(data)
    (scratch / "profile.toml").write_bytes(options.profile().encode())
    schema = None
    if options.request.output_schema is not None:
        schema = scratch / "schema.json"
        schema.write_bytes(jsonio.dumps(options.request.output_schema))
    images = [] if options.launch.continuing else options.request.images or []
    paths = [_image_file(image, index, options.launch.cwd, scratch) for index, image in enumerate(images)]
    return Files(profile, scratch / "state", schema, paths)


def _image_file(image: str, index: int, cwd: Path, scratch: Path) -> Path:
    if decoded := decode_image(image):
        path = scratch / f"image-{index}.{decoded[0]}"
        path.write_bytes(decoded[1])
        return path
    path = cwd / image
    if not path.is_file():  # Codex would run the turn without it
        raise AgentStartFailed(f'images.{index}: "{path}" is not a file on this handler; send the image as a data URL')
    if "," not in str(path):
        return path
    link = scratch / f"image-{index}{path.suffix.replace(',', '')}"  # `--image` splits its value at commas
    link.symlink_to(path)
    return link
