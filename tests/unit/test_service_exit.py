import subprocess
import sys

from tests.harness import scaled

SERVICE = """
import os, signal, types
from turnpike_cli.commands.services import run_service
from turnpike_core.config.settings import Settings

async def serve(configuration, shutdown):
    os.kill(os.getpid(), signal.SIGTERM)
    await shutdown.asked.wait()

run_service(serve, types.SimpleNamespace(settings=Settings()))
os.kill(os.getpid(), signal.SIGTERM)
os.kill(os.getpid(), signal.SIGINT)
"""


def test_a_second_signal_that_comes_as_a_drained_service_exits_leaves_its_status_0():
    assert subprocess.run([sys.executable, "-c", SERVICE], check=False, timeout=scaled(60)).returncode == 0
