"""Measuring what files take on disk."""

import os
import shutil
import subprocess
from pathlib import Path

from turnpike_core.runtime.links import follows_no_links


def disk_usage(*paths: Path) -> int:
    """The bytes that these paths take on disk. A hard-linked file counts once.

    This blocks. `du` copes with any depth and with files that come and go, and needs neither our memory nor the GIL.
    What it cannot read is left out, unless a sandbox may have hidden it.
    """
    if not (present := [str(path.absolute()) for path in paths if os.path.lexists(path)]):
        return 0
    command = [shutil.which("du", path=os.defpath) or "du", "-skc", *present]
    done = _run(command)
    if done.returncode > 0 and (as_owner := _as_owner(Path(present[0]))):
        done = again if (again := _run([*as_owner, *command])).stdout else done
    if done.returncode < 0 or not done.stdout:
        raise OSError(f'du ended with status {done.returncode} while it measured "{present[0]}"')
    return int(done.stdout.splitlines()[-1].split()[0]) * 1024


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def _as_owner(path: Path) -> list[str]:
    """In a user namespace of its own, a program can read all of this user's files, whatever their permissions."""
    unshare = shutil.which("unshare", path=os.defpath)
    return [unshare, "--map-root-user"] if unshare and follows_no_links(path.parent) else []
