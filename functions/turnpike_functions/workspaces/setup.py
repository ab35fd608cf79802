"""Running the command that rebuilds a workspace's ignored files."""

import asyncio
import os
import subprocess
from pathlib import Path

from turnpike_core.errors import WorkspaceSetupFailed
from turnpike_core.runtime.children import Child, read_tails, run_child
from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.guard.client import ProcessTree

_OUTPUT_BYTES = 4000


async def run_setup(command: str, directory: Path, tree: ProcessTree, seconds: float) -> None:
    """A build may be silent for long, so `idle_seconds` does not apply to the command."""

    def follow(child: Child) -> bytes:
        tree.adopt_from_thread(child.pid)
        return read_tails(child)[0]

    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"} | tree.environment()
    shell = ("/bin/sh", "-c", "--", command)
    try:
        async with asyncio.timeout(seconds):
            status, output = await run_child(shell, follow, cwd=directory, env=env, stderr=subprocess.STDOUT)
    except TimeoutError:
        raise WorkspaceSetupFailed(
            f"workspace.setup was still running after {seconds:g} s (setup_seconds); send a command that ends by itself"
        ) from None
    if status != 0:
        tail = scrub_credentials(output)[-_OUTPUT_BYTES:].decode(errors="replace").strip()
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise WorkspaceSetupFailed(f"workspace.setup {how}, and runs again with the next turn. Its output: {tail}")
