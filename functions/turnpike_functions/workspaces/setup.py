"""Running the command that rebuilds a workspace's ignored files."""

import asyncio
import os
import tempfile
from pathlib import Path

from turnpike_core.errors import WorkspaceSetupFailed
from turnpike_core.snapshots.git import kill_group
from turnpike_core.snapshots.scrub import without_credentials
from turnpike_functions.guard.client import Watch

_OUTPUT_BYTES = 4000


async def run_setup(command: str, directory: Path, watch: Watch) -> None:
    # Output goes to a file: a pipe would stay open for as long as any process that the command left behind.
    with tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", "--", command),
            cwd=directory,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"} | watch.environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            watch.adopt(process.pid)
            status = await process.wait()
        finally:
            kill_group(process.pid)
            await process.wait()
        if status != 0:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
            tail = without_credentials(output.read()).decode(errors="replace").strip()
            how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            raise WorkspaceSetupFailed(f"workspace.setup {how}, and runs again with the next turn. Its output: {tail}")
