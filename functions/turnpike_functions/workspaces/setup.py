"""Running the command that rebuilds a workspace's ignored files."""

from pathlib import Path

from turnpike_core.errors import WorkspaceSetupFailed
from turnpike_functions.hosts.base import Job, how_it_ended
from turnpike_functions.hosts.scripts import Script

_OUTPUT_BYTES = 4000


async def run_setup(command: str, directory: Path, job: Job, seconds: float) -> None:
    script = Script(command, directory)
    try:
        status = await script.run(job, seconds)
    except TimeoutError:
        raise WorkspaceSetupFailed(
            f"workspace.setup was still running after {seconds:g} s (setup_seconds); send a command that ends by itself"
        ) from None
    if status != 0:
        tail = script.tail(_OUTPUT_BYTES).strip()
        raise WorkspaceSetupFailed(
            f"workspace.setup {how_it_ended(status)}, and runs again with the next turn. Its output: {tail}"
        )
