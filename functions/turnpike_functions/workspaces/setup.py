"""Running the command that rebuilds a workspace's ignored files."""

from pathlib import Path

from turnpike_core.errors import WorkspaceSetupFailed
from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.hosts.base import Command, Job, how_it_ended

_OUTPUT_BYTES = 4000


async def run_setup(script: str, directory: Path, job: Job, seconds: float) -> None:
    """A build may be silent for long, so `idle_seconds` does not apply to the command."""
    command = Command(("/bin/sh", "-c", "--", script), directory, {"GIT_TERMINAL_PROMPT": "0"}, merge_stderr=True)
    try:
        status, output = await job.run(command, seconds)
    except TimeoutError:
        raise WorkspaceSetupFailed(
            f"workspace.setup was still running after {seconds:g} s (setup_seconds); send a command that ends by itself"
        ) from None
    if status != 0:
        tail = scrub_credentials(output)[-_OUTPUT_BYTES:].decode(errors="replace").strip()
        raise WorkspaceSetupFailed(
            f"workspace.setup {how_it_ended(status)}, and runs again with the next turn. Its output: {tail}"
        )
