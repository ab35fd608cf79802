"""Local servers and processes, and the checks with which the harness fails a test."""

import signal
import subprocess
import sys

import psutil
import pytest
from websockets.sync.client import connect

from tests.harness import Collector, InvocationError, eventually
from tests.harness.faults import is_gone
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.processes import Process, StartFailed, reserved_port
from turnpike_dev.servers import find_program
from turnpike_dev.services import ScriptedHandler, settings_environment


def test_servers_come_back_on_their_ports_with_their_data(fleet):
    caller = fleet.caller()
    caller.serve("test::double", lambda payload: payload["n"] * 2)
    fleet.redis.set("kept", 1, ex=600)
    for server in (fleet.redis_server, fleet.nats_server, fleet.engine):
        server.kill()
        server.start()
    assert fleet.redis.get("kept") == b"1"
    other = fleet.caller()
    other.wait_for_function("test::double")
    assert other.call_later("test::double", {"n": 2}).result() == 4

    fleet.redis_server.destroy_disk()
    fleet.redis_server.start()
    assert fleet.redis.get("kept") is None


def test_the_official_sdk_calls_binds_and_reads_streams(fleet):
    caller = fleet.caller(namespace="blue")
    changes = caller.bind("stream", config={"stream_name": "s"})
    item = {"stream_name": "s", "group_id": "g", "item_id": "1", "data": {"a": 1}}
    caller.call("stream::set", item, namespace="default")
    assert changes.wait_for("create")["data"] == {"a": 1}
    assert caller.stream("s", "g") == [{"a": 1}]
    with pytest.raises(InvocationError) as failure:
        caller.call("test::missing")
    assert failure.value.code == "function_not_found"


def test_a_collector_orders_events_and_waits_for_gaps_to_close():
    collector = Collector()
    collector.received += [{"seq": seq, "epoch": "e", "event": {"type": str(seq)}} for seq in (2, 0, 2)]
    with pytest.raises(AssertionError, match=r"at \[0, 2\]"):
        collector.wait_for("2", timeout=0)
    collector.received.append({"seq": 1, "epoch": "e", "event": {"type": "1"}})
    assert collector.wait_for("2") == {"type": "2"}
    assert collector.types == ["0", "1", "2"]


def test_a_key_that_nothing_will_remove_fails_the_test(fleet):
    for key in ("for-ever", "turnpike:turn:claude-0", "turnpike:{turnpike}:transcript:claude-0"):
        fleet.redis.set(key, 1)
        with pytest.raises(AssertionError, match=key):
            fleet.check()
        fleet.redis.delete(key)


def test_a_dropped_frame_fails_the_test(fleet):
    fleet.engine = fleet.local.add_bus("stand-in")
    fleet.engine.wait_ready()
    with connect(fleet.engine.url, proxy=None) as connection:
        connection.send('{"type": "invokefunction", "function_id": "f"}')
        eventually(lambda: fleet.engine.dropped)
    with pytest.raises(AssertionError, match="missing field `data`"):
        fleet.check()
    fleet.engine.log_path.write_text("")


def test_a_process_left_by_a_child_is_found_and_ended(tmp_path):
    with LocalFleet(tmp_path) as fleet:
        parent = fleet.add(Process("parent", ["/bin/sh", "-c", "/bin/sleep 600 & echo $!"], tmp_path, {}))
        assert parent.wait() == 0
        eventually(lambda: [stray.pid for stray in fleet.strays()] == [int(parent.log)])
    eventually(lambda: is_gone(int(parent.log)))


def test_children_die_with_a_killed_parent_but_not_with_the_thread_that_started_them(tmp_path):
    program = """if True:
        import pathlib, sys, threading
        from turnpike_dev.processes import Process
        child = Process("child", ["/bin/sleep", "600"], pathlib.Path.cwd(), {})
        thread = threading.Thread(target=child.start)
        thread.start(), thread.join()
        child.freeze()
        print(child.pid, flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as parent:
        child = int(parent.stdout.readline())
        eventually(lambda: psutil.Process(child).status() == psutil.STATUS_STOPPED)
        parent.kill()
    eventually(lambda: is_gone(child))


def test_a_process_that_ignores_sigterm_is_killed_after_its_grace(tmp_path):
    command = ["/bin/sh", "-c", "trap '' TERM; echo up; exec /bin/sleep 600"]
    process = Process("deaf", command, tmp_path, {}, ready_text="up")
    process.start()
    process.stop(grace=0.05)
    assert process.wait() == -signal.SIGKILL


def test_a_server_that_cannot_start_gives_its_own_reason(tmp_path):
    with LocalFleet(tmp_path / "a directory's name") as fleet:
        fleet.add_redis(config="no-such-directive 1")
        with pytest.raises(StartFailed, match=r"(?s)redis exited with status 1.*no-such-directive"):
            fleet.wait_ready()


def test_a_missing_program_is_named_with_the_line_that_installs_it():
    with pytest.raises(StartFailed, match=r"(?s)apt-get install absent-server.*brew install absent-server"):
        find_program("absent-server")


def test_a_reserved_port_is_not_given_out_again(monkeypatch):
    with reserved_port() as port:
        monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [port])
        with pytest.raises(StartFailed, match="no free loopback port"), reserved_port():
            pass


def test_settings_reach_a_service_as_given(monkeypatch):
    given = {
        "engine_url": "ws://127.0.0.1:1",
        "namespace": "blue",
        "agents": ("codex",),
        "config_ids": {"codex": "x"},
        "state_mirror": False,
        "lease_seconds": 0.5,
    }
    for name, value in settings_environment(given).items():
        monkeypatch.setenv(name, value)
    assert Settings().model_dump(include=set(given)) == given
    with pytest.raises(ConfigError, match="'slot'"):
        settings_environment({"slot": 1})


def test_a_destroyed_disk_keeps_only_the_machines_set_up(tmp_path):
    handler = ScriptedHandler(tmp_path, 1, "http://127.0.0.1:1", {}, {})
    fresh = set(tmp_path.rglob("*"))
    for directory in (handler.data_dir / "workspaces", handler.home / ".claude" / "projects"):
        directory.mkdir(parents=True)
    handler.destroy_disk()
    assert set(tmp_path.rglob("*")) == fresh
