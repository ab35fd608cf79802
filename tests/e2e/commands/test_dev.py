"""`turnpike dev --scripted`, and the commands that find it by themselves."""

import signal
from pathlib import Path

from tests.harness import Caller, eventually, script

READY = "Ctrl-C stops all of it."


def test_dev_works_here_keeps_its_sessions_and_leaves_no_process(new_shell, nowhere):
    shell = new_shell({"engine_url": f"ws://{nowhere}", "agents": ["claude"]})
    seeds = shell.cwd / "config.yaml"
    seeds.write_text("claude: {defaults: {permission_mode: bypassPermissions}, claude_executable: /not/when/scripted}")
    dev = shell.start("dev", "--scripted")
    dev.wait_for(READY)
    assert f"ws://{nowhere} (a stand-in for iii)" in dev.out
    assert "scripted" in dev.out
    shell.refuses("dev", "--scripted", saying=f"already running, as process {dev.process.pid}")

    # Its own settings are read. From here on the file is some other program's.
    seeds.write_text("workers: []")
    first = shell.run("run", "-s", "s", script({"shell": "touch made-here"}, {"text": "made"}))
    assert first.out == "made\n"
    assert "scripted" in first.err
    assert (shell.cwd / "made-here").exists()

    caller = Caller(f"ws://{nowhere}", shell.home)
    try:
        caller.call(
            "claude::start",
            {"session_id": "s", "prompt": script({"shell": "touch began; sleep 600"}), "cwd": str(shell.cwd)},
        )
    finally:
        caller.close()
    eventually((shell.cwd / "began").exists)
    dev.process.send_signal(signal.SIGINT)
    assert "Stopped 1 live turn" in dev.finish().out
    eventually(lambda: not shell.leftovers())

    seeds.unlink()
    dev = shell.start("dev", "--scripted")
    dev.wait_for(READY)
    status = shell.json("status", "s")
    assert (status["live"], status["record"]["status"]) == (False, "done")
    again = shell.start(
        "run", "-s", "s", "--permission-mode", "bypassPermissions", script({"shell": "touch again; sleep 600"})
    )
    eventually((shell.cwd / "again").exists)

    dev.process.kill()
    assert "The turn may go on" in again.finish(1).err
    eventually(lambda: not shell.leftovers())


def test_scripted_dev_joins_an_engine_only_when_asked(fleet, new_shell):
    shell, caller = new_shell({"engine_url": fleet.engine.url, "agents": ["claude"]}), fleet.caller()

    dev = shell.start("dev", "--scripted")
    dev.wait_for(READY)
    assert "a stand-in for iii" in dev.out
    assert not caller.has_function("claude::run")
    # III_URL still names the engine, where a turn would be paid for.
    assert shell.json("run", "hi")["result"] == "reply 1"
    dev.process.terminate()
    dev.finish()

    stock = caller.serve("claude::run", lambda payload: {})
    dev = shell.start("dev", "--scripted", "--join")
    dev.wait_for(f"waiting for claude::run: owned by {caller.name}")
    assert READY not in dev.out
    stock.unregister()
    dev.wait_for(READY)
    assert f"{fleet.engine.url} (your iii engine)" in dev.out

    (relay,) = (p for p in shell.leftovers() if Path(p.cwd()).name == "relay")
    relay.kill()
    dev.wait_for("starting it again")
    eventually(
        lambda: not relay.is_running() and caller.has_function("turnpike::fleet") and caller.has_function("claude::run")
    )
    assert len(caller.call("claude::sessions::list")["sessions"]) == 1
    dev.process.send_signal(signal.SIGHUP)
    dev.finish()
    eventually(lambda: not shell.leftovers())


def test_without_dev_or_a_deployment_commands_say_what_to_start(new_shell, nowhere):
    shell = new_shell({"engine_url": f"ws://{nowhere}", "redis_url": f"redis://:hunter2@{nowhere}"})
    shell.refuses("run", "hi", saying="start `turnpike dev`, or set III_URL")
    shell.refuses("dev", "--scripted", "--join", saying=f"cannot join the engine at ws://{nowhere}")
    shell.refuses("sessions", saying=f"Redis at redis://{nowhere} is unavailable")
