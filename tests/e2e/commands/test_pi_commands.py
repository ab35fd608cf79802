"""The commands with pi, whose CLI is the user's own."""

import json
import os

import pytest

from tests.harness import eventually, script
from tests.harness.tools import AGENT_PATH, PI
from turnpike_dev.environment import SYSTEM_PATH

pytestmark = pytest.mark.tools


def test_a_scripted_dev_runs_the_pi_on_the_users_path_in_a_home_of_its_own(new_shell, nowhere):
    shell = new_shell({"engine_url": f"ws://{nowhere}", "agents": ["pi"]})
    dev = shell.start("dev", "--scripted", env={"PATH": f"{AGENT_PATH}:{shell.environment['PATH']}"})
    dev.wait_for("Ctrl-C stops all of it.")

    run = shell.run("run", "--agent", "pi", script({"shell": "touch here"}, {"text": "All done."}))
    assert ("All done." in run.out, (shell.cwd / "here").exists(), (shell.home / ".pi").exists()) == (True, True, False)
    dev.process.kill()
    eventually(lambda: not shell.leftovers())


def test_doctor_and_the_handler_name_a_node_that_is_too_old(fleet, new_shell, tmp_path):
    (tmp_path / "pi").symlink_to(PI)
    (tmp_path / "node").write_text("#!/bin/sh\necho v20.20.2\n")
    (tmp_path / "node").chmod(0o755)
    path = {"PATH": os.pathsep.join((str(tmp_path), *SYSTEM_PATH))}
    fleet.settings["agents"] = ["pi"]
    handler = fleet.add_handler("a", wait=False, env=path)

    report = json.loads(new_shell(fleet.settings).run("doctor", "--json", status=1, env=path).out)
    (found,) = (finding for finding in report["findings"] if finding["check"] == "pi")
    assert (found["status"], "put a newer `node`" in found["remedy"]) == ("fault", True)
    assert found["message"] == f'pi needs Node.js 22.19 or later, and "{tmp_path}/node" is 20.20.2'
    eventually(lambda: "not taking pi turns: pi needs Node.js 22.19 or later" in handler.log)
