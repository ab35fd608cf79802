"""Handlers with `isolation: sandbox`. Those refuse root, so a test that runs as root starts them as `nobody`."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.harness.tools import TOOLS
from turnpike_core.runtime.trees import remove

BWRAP = TOOLS / "env" / "bin" / "bwrap"
NOBODY = 65534
SETTINGS = {"bwrap_executable": BWRAP, "sandbox_variables": ("LOCAL_FLEET_ID", "BUN_JSC_useDFGJIT")}
VARIABLES = {"TEST_UNPRIVILEGED": "1"}
"""A handler of either kind that has these runs without privileges."""


@contextlib.contextmanager
def open_directory():
    """A temporary directory that `nobody` can enter, which pytest's own are not."""
    (path := Path(tempfile.mkdtemp(prefix="sb-"))).chmod(0o755)
    try:
        yield path
    finally:
        remove(path)


def give_away(path):
    """Make a tree the handler's own."""
    if os.geteuid() == 0:
        subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", path], check=True)


def launching(launch):
    def launch_as_needed(command, *, cwd, env, **options):
        if os.geteuid() == 0 and VARIABLES.items() <= env.items():
            give_away(cwd)
            options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        return launch(command, cwd=cwd, env=env, **options)

    return launch_as_needed
