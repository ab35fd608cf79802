"""Codex as a handler sees it: its home, its threads, and starting a process for a turn."""

import asyncio
import errno
import os
from dataclasses import replace
from pathlib import Path

from turnpike_core.agents.codex.contract import CONTRACT as CODEX
from turnpike_core.agents.codex.contract import decode_image, needs_named_price, prices, unpriced
from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed, DiskFull, ModelNotPriced
from turnpike_core.runtime.threads import in_thread
from turnpike_core.values import jsonio
from turnpike_functions.agents.base import Launch
from turnpike_functions.agents.codex import install, probes, state, warnings
from turnpike_functions.agents.codex.command import Files, Options
from turnpike_functions.agents.codex.configured import Configured
from turnpike_functions.agents.codex.home import Home
from turnpike_functions.agents.codex.install import Installation
from turnpike_functions.agents.codex.litter import Litter
from turnpike_functions.agents.codex.pipes import Pipes
from turnpike_functions.agents.codex.process import CodexProcess
from turnpike_functions.agents.codex.review import Review
from turnpike_functions.guard import ProcessTree


class CodexAgent:
    contract = CODEX

    def __init__(self, settings: Settings) -> None:
        self.home = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser().absolute()
        self._settings = settings
        self._home = Home(self.home)
        self._blank_state, self._default_model = probes.blank_state(), probes.default_model()

    async def problem(self, configured_executable: str) -> str | None:
        try:
            await in_thread(install.locate, self._settings.executable("codex") or configured_executable)
        except AgentStartFailed as error:
            return str(error)
        return await in_thread(install.login_problem, self.home) if self._settings.require_login else None

    def transcript_files(self, native_id: str) -> list[str]:
        return self._home.transcript_files(native_id)

    def forget(self, native_id: str) -> None:
        self._home.forget(native_id)

    async def start(self, launch: Launch, tree: ProcessTree, scratch: Path) -> CodexProcess:
        litter = Litter(self.home)
        try:
            return await self._start(launch, tree, scratch, litter)
        except BaseException as error:
            await in_thread(litter.remove, None)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(f"the handler's disk has no room to start codex: {error}") from error
            if isinstance(error, OSError | UnicodeError):
                raise AgentStartFailed(f"failed to spawn codex: {error}") from error
            raise

    async def _start(self, launch: Launch, tree: ProcessTree, scratch: Path, litter: Litter) -> CodexProcess:
        options, cli, configured = await in_thread(self._resolve, launch)
        if needs_named_price(options.request, launch.spec.live):
            options = _priced(options, configured.model or await self._default_model.answer(cli, tree, scratch) or "")
        blank_state = await self._blank_state.answer(cli, tree, scratch) or {}
        files, review = await in_thread(self._lay_out, options, scratch, litter, blank_state)
        tag = tree.environment()
        transport, pipes = await asyncio.get_running_loop().subprocess_exec(
            lambda: Pipes(self._settings.max_line_bytes, review.notices.read_log),
            cli.executable,
            *await in_thread(options.arguments, files, tag),
            env=self._environment(launch, cli, configured, scratch) | tag,
            cwd=launch.cwd,
            start_new_session=True,
        )
        tree.adopt(transport.get_pid())
        return CodexProcess(launch, pipes, self._home, files.state, litter, review)

    def _resolve(self, launch: Launch) -> tuple[Options, Installation, Configured]:
        options = Options.of(launch, in_workspace=launch.cwd.is_relative_to(self._settings.workspaces_dir))
        cli = install.locate(self._settings.executable("codex") or options.config.executable)
        return options, cli, Configured.read(options, self.home)

    def _lay_out(
        self, options: Options, scratch: Path, litter: Litter, blank_state: dict[str, bytes]
    ) -> tuple[Files, Review]:
        """Write all that the process will read."""
        review = Review(options, self._home, self._home.prepare(options))
        files = _write_files(options, scratch, litter.profile, blank_state)
        thread_id = options.launch.native_id
        if thread_id and not state.load_rows(self._home.rows_file(thread_id), files.state):
            review.notices.note_lost_rows()
        litter.begin(scratch / "profile.toml", [options.launch.cwd, *options.directories])
        return files, review

    def _environment(self, launch: Launch, cli: Installation, configured: Configured, scratch: Path) -> dict[str, str]:
        added = {"CODEX_HOME": str(self.home), "TMPDIR": str(scratch / "tmp"), "PATH": cli.search_path}
        if configured.has_mcp_servers:  # Commands inherit this variable, so it is set only where it is needed.
            added["RUST_LOG"] = f"{os.environ.get('RUST_LOG') or 'error'},{warnings.MCP_LOG_FILTER}"
        if launch.spec.iii_context is not None:
            added["III_URL"] = launch.spec.engine_url
            if launch.spec.namespace:
                added["III_NAMESPACE"] = launch.spec.namespace
        return {**os.environ, **added}


def _priced(options: Options, model: str) -> Options:
    """The options with the model named outright, so that the one whose price was checked is the one that runs."""
    if model not in prices(options.launch.spec.live):
        raise ModelNotPriced(unpriced(model))
    return replace(options, launch=replace(options.launch, model=model))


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
