import subprocess
import sys

from tests.harness.waiting import scaled

# One process does it all, since each step may import whatever the one before it did.
STEPS = """
import sys
import click
from turnpike_cli.main import main

def assert_spared(what, *modules):
    assert not (found := sys.modules.keys() & modules), f"{what} imports {found}"

main(["--help"], standalone_mode=False)
assert [item.value for item in main.shell_complete(click.Context(main), "stat")] == ["status"]
assert_spared("listing the commands", "asyncio", "pydantic", "rich")

for name in ("status", "sessions", "result", "turns", "inputs", "spend", "tail", "top"):
    assert main.get_command(click.Context(main), name).name == name
    assert_spared(name, "nats", "websockets", "opentelemetry.sdk", "turnpike_core.snapshots", "turnpike_functions")

from turnpike_core.contract import descriptions
assert not descriptions._docstrings.cache_info().currsize, "a module's source was parsed"

main(["handler", "--help"], standalone_mode=False)
import turnpike_functions.service, turnpike_functions.agents.claude.driver, turnpike_functions.agents.codex.driver
assert_spared("a handler", "mcp", "jsonschema", "boto3", "websockets", "turnpike_functions.hosts.sandbox.host")

import opentelemetry.sdk.metrics  # It was hidden only from Redis's client.
"""


def test_a_command_does_not_import_the_large_libraries_that_it_does_not_use(tmp_path):
    command = [sys.executable, "-c", STEPS]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env={}, timeout=scaled(60))
    assert done.returncode == 0, done.stderr
