"""`doctor` and `dev` with `isolation: sandbox`, for a user without privileges."""

import json
from types import SimpleNamespace

import pytest

from tests.e2e.commands.terminal import Shell
from tests.harness import forking, sandbox
from turnpike_core.config.settings import Settings
from turnpike_dev import launch
from turnpike_dev.environment import DUMMY_KEY
from turnpike_dev.processes import StartFailed


@pytest.mark.tools
def test_doctor_proves_the_sandbox_checks_the_cli_in_it_and_says_what_is_wrong(nowhere, monkeypatch):
    monkeypatch.setattr(forking, "launch", sandbox.launching(forking.launch))
    servers = {"engine_url": f"ws://{nowhere}", "redis_url": f"redis://{nowhere}", "nats_url": f"nats://{nowhere}"}
    login = {"ANTHROPIC_API_KEY": DUMMY_KEY, "ANTHROPIC_BASE_URL": f"http://{nowhere}"}
    with sandbox.open_directory() as directory:
        shell = Shell(directory, servers | {"isolation": "sandbox", "agents": "claude", "allow_engine": True})
        sandbox.give_away(directory)

        def findings(bubblewrap):
            doctor = shell.run(
                "doctor", "--json", "--bwrap-executable", bubblewrap, env=sandbox.VARIABLES | login, status=1
            )
            return [found for found in json.loads(doctor.out)["findings"] if found["check"] in ("sandbox", "claude")]

        try:
            working, broken = findings(sandbox.BWRAP), findings(directory / "missing")
        finally:
            shell.close()
    checks = [(found["check"], found["status"]) for found in working]
    assert checks == [("sandbox", "ok"), ("claude", "ok"), ("sandbox", "warning")]
    assert (broken[0]["status"], broken[0]["remedy"]) == ("fault", "install bubblewrap, or set bwrap_executable")


def test_dev_gives_up_only_once_a_handler_has_refused_every_agent():
    def check(*lines):
        handler = SimpleNamespace(get=lambda path: (503, "\n".join(lines)))
        launch.require_an_agent(handler, Settings(agents=("claude", "codex")))

    check("waiting for Redis: at start", "claude: no key")
    check("claude: no key", "codex: not checked yet")
    with pytest.raises(StartFailed, match=r"here:\n  no sandbox: mend it$"):
        check("claude: no sandbox: mend it", "codex: no sandbox: mend it")
