"""A test's body in a forked process without privileges, which can enter the namespaces that a sandbox's host needs."""

import asyncio
import os
import signal
import tempfile
import traceback

from tests.harness.fork_server import drop_privileges
from tests.harness.sandbox import NOBODY, give_away, open_directory


def run(scenario):
    """Await `scenario(directory)`, and fail with its traceback if it raises. The directory is home and TMPDIR too."""
    reading, writing = os.pipe()
    with open_directory() as directory, os.fdopen(reading) as report:
        for name in ("home", "tmp"):
            (directory / name).mkdir()
        give_away(directory)
        if not (pid := os.fork()):
            try:
                _become_a_new_process(directory)
                asyncio.run(scenario(directory))
                os.write(writing, b"passed")
            except BaseException:
                os.write(writing, traceback.format_exc().encode(errors="replace"))
            finally:
                os._exit(0)
        os.close(writing)
        try:
            said = report.read()
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    assert said == "passed", said


def _become_a_new_process(directory):
    if os.geteuid() == 0:
        drop_privileges(NOBODY)
    os.environ.clear()
    os.environ.update(PATH=os.defpath, HOME=str(directory / "home"))
    tempfile.tempdir = str(directory / "tmp")
    asyncio.set_event_loop_policy(None)
