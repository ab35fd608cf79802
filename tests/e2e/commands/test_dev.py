"""`turnpike dev --scripted`, and the commands that find it by themselves."""

import os
import re
import shutil
import signal
import sysconfig
import venv
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import psutil
import pytest

from tests.harness import eventually, scaled, script
from tests.harness.faults import answers_of
from tests.harness.fleet import fetch
from turnpike_cli.commands.dev import free_local_port
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_dev import launch
from turnpike_dev.environment import SYSTEM_PATH, agent_environment
from turnpike_dev.processes import StartFailed, reserved_port

READY = "Ctrl-C stops all of it."


def page_of(dev):
    """The web page's address and token, from the banner's link."""
    return re.search(r"^Open (\S+)/\?token=(\S+)$", dev.out, re.MULTILINE).groups()


def test_two_runs_of_dev_on_a_stand_in_and_then_on_an_engine(fleet, new_shell):
    patience = {"lease_seconds": scaled(10), "drain_seconds": scaled(30)}
    shell, caller = new_shell({"engine_url": fleet.engine.url, "agents": ["claude"], **patience}), fleet.caller()
    config = shell.cwd / "config.yaml"

    # Scripted, it keeps away from the engine, and from a CLI that the configuration names.
    config.write_text("claude: {defaults: {permission_mode: bypassPermissions}, claude_executable: /not/this/one}")
    dev = shell.start("dev", "--scripted", "--stand-in", "0.26")
    dev.wait_for(READY)
    assert "a stand-in for iii 0.26" in dev.out
    assert "scripted" in dev.out
    assert not caller.has_function("claude::run")
    assert f"already running, as process {dev.process.pid}" in shell.run("dev", "--scripted", status=1).err

    # `run` finds it, though III_URL names the engine and the directory's config.yaml is some other program's.
    config.write_text("another: program's")
    run = shell.start("run", "-s", "s", script({"text": "here", "shell": "touch first; sleep 600"}))
    eventually((shell.cwd / "first").exists, timeout=60)
    run.wait_for("● Bash")
    assert "The model is scripted" in run.err
    config.unlink()

    # The link's token outlives the page's process.
    (web,) = (process for process, cwd in answers_of(shell.leftovers(), "cwd").items() if Path(cwd).name == "web")
    web.kill()
    dev.wait_for("starting it again")
    eventually(lambda: dev.out.count("serving the page") == 1, timeout=60)
    assert "touch first" in fetch(*page_of(dev))[1]

    dev.process.send_signal(signal.SIGINT)
    assert "Stopped 1 live turn" in dev.finish().out
    assert "■ stopped" in run.finish(1).err
    eventually(lambda: not shell.leftovers())

    # Asked to, it joins the engine, and waits for the worker that is there to leave.
    stock = caller.serve("claude::run", lambda payload: {})
    port, token = fleet.local.reserve_port(), "a-token-of-the-users-own"
    own = {"TURNPIKE_WEB_TOKEN": token, "TURNPIKE_WEB_NAMES": "turnpike.test"}
    dev = shell.start("dev", "--scripted", "--join", "--web-port", port, env=own)
    dev.wait_for(f"waiting for claude::run: owned by {caller.name}")
    assert READY not in dev.out
    stock.unregister()
    dev.wait_for(READY)
    assert f"{fleet.engine.url} (your iii engine)" in dev.out
    assert shell.json("status", "s")["record"]["status"] == "done"

    assert page_of(dev) == (f"http://127.0.0.1:{port}", token)
    assert fetch(*page_of(dev), Host="turnpike.test")[0] == 200
    given = {Path(child.cwd()).name: str(child.environ()) for child in psutil.Process(dev.process.pid).children()}
    assert [name for name, variables in given.items() if "TURNPIKE_WEB" in variables or token in variables] == ["web"]

    (nats,) = (process for process, cwd in answers_of(shell.leftovers(), "cwd").items() if Path(cwd).name == "nats")
    nats.kill()
    dev.wait_for("starting it again")
    prompt = script({"shell": "touch second; sleep 600"})
    caller.call("claude::start", {"session_id": "s", "prompt": prompt, "permission_mode": "bypassPermissions"})
    eventually((shell.cwd / "second").exists, timeout=60)

    dev.process.kill()
    eventually(lambda: not shell.leftovers())


@pytest.fixture
def without_codex(tmp_path):
    """The `turnpike` command as it is after `pip install .`, with no extras."""
    if shutil.which("codex", path=os.pathsep.join(SYSTEM_PATH)):
        pytest.skip("this machine has a codex of its own, which handlers would find")
    venv.create(tmp_path, symlinks=True)
    hide = f"import site, sys; site.addsitedir({sysconfig.get_path('purelib')!r}); sys.modules['codex_cli_bin'] = None"
    (next(tmp_path.glob("lib/*/site-packages")) / "ours.pth").write_text(hide)
    return tmp_path / "bin/python", "-m", "turnpike_cli"


def test_without_the_codex_extra_dev_and_run_say_what_is_missing(new_shell, nowhere, without_codex):
    shell = new_shell({"engine_url": f"ws://{nowhere}"}, program=without_codex)
    remedy = "install iii-turnpike[codex]"
    assert remedy in shell.run("dev", "--scripted", "--agents", "codex", status=1).err

    dev = shell.start("dev", "--scripted")
    dev.wait_for(READY)
    assert "a and b, running Claude Code\nNo Codex" in dev.out

    run = shell.start("run", "--agent", "codex", "-s", "s", "hi")
    run.wait_for("Waiting for a handler in pool default: codex on a, b: ")
    run.wait_for(remedy)
    assert remedy in shell.run("status", "s").out

    dev.process.kill()
    eventually(lambda: all(process.pid == run.process.pid for process in shell.leftovers()))


def test_the_stand_in_listens_where_callers_look_if_it_can(nowhere, model):
    assert f"127.0.0.1:{free_local_port(f'ws://{nowhere}')}" == nowhere
    assert free_local_port(model.url.replace("http", "ws")) is None
    assert free_local_port(f"wss://{nowhere}") is None


def test_the_page_has_its_usual_port_if_it_can_and_a_port_that_the_user_chose_must_be_free(new_shell, nowhere, model):
    taken = urlsplit(model.url).port
    with reserved_port() as free:
        pass
    with reserved_port(free) as first, reserved_port(free) as second, reserved_port(taken) as third:
        assert (first, second != free, third != taken) == (free, True, True)
    dev = new_shell({"engine_url": f"ws://{nowhere}", "agents": ["claude"], "web_port": taken})
    assert f"cannot have port {taken}" in dev.run("dev", "--scripted", status=2).err


def test_real_handlers_get_the_users_login_and_none_of_another_deployment(new_shell, nowhere):
    shell = new_shell({"redis_url": f"redis://{nowhere}", "token": "secret", "web_token": "a-token-of-the-page"})
    environment = shell.environment | agent_environment(shell.home, f"http://{nowhere}")
    configuration = Configuration(Settings())
    with mock.patch.dict(os.environ, environment | {"OPENAI_API_KEY": ""}, clear=True):
        assert set(launch.agent_problems(configuration)) == {"codex"}
        assert environment.keys() - launch.own_environment().keys() == {
            "TURNPIKE_REDIS_URL",
            "III_TOKEN",
            "TURNPIKE_WEB_TOKEN",
        }

        del os.environ["ANTHROPIC_API_KEY"]
        with pytest.raises(StartFailed, match=r"(?s)not logged in.*--scripted` needs no key"):
            launch.agent_problems(configuration)


def test_without_dev_or_a_deployment_commands_say_what_to_start(new_shell, nowhere):
    shell = new_shell({"engine_url": f"ws://{nowhere}", "redis_url": f"redis://:hunter2@{nowhere}"})
    shell.refuses("run", "hi", saying="start `turnpike dev`, or set III_URL")
    shell.refuses("sessions", saying=f"Redis at redis://{nowhere} is unavailable")
    assert f"cannot join the engine at ws://{nowhere}" in shell.run("dev", "--scripted", "--join", status=1).err

    (shell.cwd / "config.yaml").write_text("another: program's")
    shell.refuses("sessions", saying="if the file is not Turnpike's, pass --config /dev/null", status=2)
