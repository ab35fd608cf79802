"""Measuring what files take on disk."""

import os
import shutil
import subprocess
from pathlib import Path


def disk_usage(*paths: Path) -> int:
    """The bytes that these paths take on disk. A hard-linked file counts once, and an unreadable one not at all.

    This blocks. `du` copes with any depth and with files that come and go, and needs neither our memory nor the GIL.
    """
    if not (present := [str(path.absolute()) for path in paths if os.path.lexists(path)]):
        return 0
    command = [shutil.which("du", path=os.defpath) or "du", "-skc", *present]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if done.returncode < 0 or not done.stdout:
        raise OSError(f'du ended with status {done.returncode} while it measured "{present[0]}"')
    return int(done.stdout.splitlines()[-1].split()[0]) * 1024
