"""Running the command that rebuilds a workspace's ignored files."""

import os
import subprocess
from pathlib import Path

from turnpike_core.children import Child, read_tails, run_child
from turnpike_core.errors import WorkspaceSetupFailed
from turnpike_core.snapshots.scrub import without_credentials
from turnpike_functions.guard.client import Watch

_OUTPUT_BYTES = 4000


async def run_setup(command: str, directory: Path, watch: Watch) -> None:
    """Like an agent's command, it may be silent for any time: a stop or the turn's `max_duration_ms` ends it."""

    def follow(child: Child) -> bytes:
        watch.adopt_from_thread(child.pid)
        return read_tails(child)[0]

    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"} | watch.environment()
    shell = ("/bin/sh", "-c", "--", command)
    status, output = await run_child(shell, follow, cwd=directory, env=env, stderr=subprocess.STDOUT)
    if status != 0:
        tail = without_credentials(output)[-_OUTPUT_BYTES:].decode(errors="replace").strip()
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise WorkspaceSetupFailed(f"workspace.setup {how}, and runs again with the next turn. Its output: {tail}")
