"""NATS and Redis restart, lose data, fail over and fill up, under running and queued turns."""

import asyncio
import shutil
from contextlib import closing, suppress

import nats
import psutil
import pytest
import redis
from nats.aio.client import DEFAULT_MAX_RECONNECT_ATTEMPTS

from tests.harness import eventually, scaled, script
from tests.harness.clock import RedisClock
from tests.harness.faults import (
    LEASE,
    Gate,
    Proxy,
    agent_processes,
    are_paused,
    stay_for,
    transcript_files,
    why_not_ready,
)
from tests.harness.nats_servers import add_cluster
from tests.harness.sessions import ABORTED, Session, ending, failed, refused
from tests.harness.watched import WatchedSession, failure, succeeded
from turnpike_core.values.units import MiB
from turnpike_dev.servers import Server, find_program


@pytest.fixture
def fleet(fleet):
    fleet.settings.update(agents="claude", slots=1)
    return fleet


class Load:
    """A running turn with a saved file, and a turn that is queued for the handler's one slot."""

    def __init__(self, fleet):
        self.fleet, self.caller, self.command = fleet, fleet.caller(), Gate(fleet.shared)
        self.running, self.queued = WatchedSession(self.caller), WatchedSession(self.caller)
        first, last = {"shell": f"touch before; {self.command.command}"}, {"shell": "touch after"}
        self.reply = self.running.play_later(first, last, {"text": "done"}, prompt="PLUM")
        eventually(lambda: self.command.entries and self.running.saved_files(), "a checkpoint")
        self.queued.begin(prompt="QUEUED")

    def assert_nothing_was_lost(self):
        self.command.open()
        assert succeeded(self.reply.result())["result"] == "done"
        succeeded(self.queued.ended())
        assert self.running.saved_files() == {"before", "after"}
        assert self.command.entries == 1
        assert sum("QUEUED" in request.text for request in self.fleet.model.requests) == 1
        self.running.assert_whole_feed(turns=1)
        self.queued.assert_whole_feed(turns=1)


def test_nats_being_down_for_longer_than_its_client_would_wait_loses_no_turn(fleet):
    with Proxy(fleet.nats_server.port) as counter:
        relay = fleet.add_relay(wait=False)
        handler = fleet.add_handler("a", nats_url=f"nats://127.0.0.1:{counter.port}")
        relay.wait_ready()
        load = Load(fleet)
        fleet.nats_server.kill()
        for service in (relay, handler):
            eventually(lambda service=service: "waiting for NATS" in why_not_ready(service))
        meanwhile = WatchedSession(load.caller)
        meanwhile.begin()
        load.command.open()
        eventually(lambda: counter.refused > DEFAULT_MAX_RECONNECT_ATTEMPTS + 2, timeout=60)
        assert not load.reply.done()  # its files are not saved yet
        fleet.nats_server.start()
        load.assert_nothing_was_lost()
        succeeded(meanwhile.ended())
        fleet.wait_ready()


def test_nats_losing_its_data_loses_no_turn(fleet):
    fleet.add_services()
    load = Load(fleet)
    fleet.nats_server.destroy_disk()
    fleet.nats_server.start()
    load.assert_nothing_was_lost()


def stream_replicas(url, stream):
    async def ask():
        client = await nats.connect(url)
        try:
            return (await client.jetstream(timeout=scaled(10)).stream_info(stream)).cluster
        finally:
            await client.close()

    return asyncio.run(ask())


def test_losing_the_leader_of_three_nats_nodes_loses_no_turn(fleet):
    nodes = add_cluster(fleet.local)
    fleet.add_services(nats_url=[node.url for node in nodes.values()], nats_replicas=3)
    eventually(lambda: any("Self is new JetStream cluster metadata leader" in node.log for node in nodes.values()))
    load = Load(fleet)
    url = nodes["nats-1"].url
    queue = stream_replicas(url, "turnpike-turns")
    assert len(queue.replicas) == len(stream_replicas(url, "OBJ_turnpike-blobs").replicas) == 2
    nodes[queue.leader].kill()
    meanwhile = WatchedSession(load.caller)
    meanwhile.begin()
    load.assert_nothing_was_lost()
    succeeded(meanwhile.ended())


def test_turns_pause_while_redis_is_down_and_go_on_when_it_is_back(fleet):
    relay, handler = fleet.add_services(lease_seconds=LEASE)
    load = Load(fleet)
    fleet.redis_server.kill()
    eventually(lambda: are_paused(agent_processes(fleet, handler)))
    ticks = load.command.ticks
    stay_for(LEASE / 2, lambda: load.command.ticks == ticks)
    assert all("waiting for Redis" in why_not_ready(service) for service in (relay, handler))
    assert "turnpike_relay_ready 0" in relay.get("/metrics")[1]
    fleet.redis_server.start()
    eventually(lambda: load.command.ticks > ticks)
    load.assert_nothing_was_lost()


def test_a_redis_that_cannot_write_to_its_disk_refuses_new_turns_by_name_and_running_ones_wait(fleet):
    _, handler = fleet.add_services(lease_seconds=LEASE)
    load, obstacle = Load(fleet), fleet.redis_server.directory / "data/dump.rdb"
    obstacle.mkdir()
    fleet.redis.config_set("save", "3600 1")
    fleet.redis.bgsave()
    eventually(lambda: fleet.redis.info()["rdb_last_bgsave_status"] == "err")
    with refused("store_full", "disk"):
        WatchedSession(load.caller).play()
    eventually(lambda: are_paused(agent_processes(fleet, handler)))
    assert load.running.status()["live"]
    obstacle.rmdir()
    fleet.redis.config_set("save", "")
    load.assert_nothing_was_lost()


def test_a_redis_that_loses_everything_ends_its_turns_agents_and_calls_and_serves_new_ones(fleet):
    _, handler = fleet.add_services()
    load = Load(fleet)
    fleet.redis_server.destroy_disk()
    fleet.redis_server.start()
    with refused("unknown_turn", load.running.turn_id):
        load.reply.result()
    eventually(lambda: not agent_processes(fleet, handler))
    assert load.running.succeed({"shell": "touch new"})["result"] == "reply 2"
    assert load.running.saved_files() == {"new"}
    load.running.collected.wait_for("agent_end")
    assert len({payload["epoch"] for payload in load.running.collected.payloads}) == 2


def test_turns_survive_a_sentinel_failover(fleet):
    password = "dummy-password"
    common = f"requirepass {password}\nmasterauth {password}\nrepl-diskless-sync-delay 0\n"
    primary = fleet.local.add_redis("primary", common)
    primary.wait_ready()
    replicas = [fleet.local.add_redis(name, f"{common}replicaof 127.0.0.1 {primary.port}") for name in ("r1", "r2")]
    eventually(lambda: all("MASTER <-> REPLICA sync: Finished with success" in replica.log for replica in replicas))

    port, absent, directory = fleet.local.reserve_port(), fleet.local.reserve_port(), fleet.directory / "sentinel"
    command = [find_program("redis-server"), "./sentinel.conf", "--sentinel"]
    sentinel = Server("sentinel", command, directory, "redis", port, "+monitor")
    (directory / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
        f"sentinel auth-pass main {password}\nsentinel down-after-milliseconds main {scaled(3000):.0f}\n"
        "sentinel failover-timeout main 5000\n"
    )
    fleet.local.add(sentinel)
    url = f"redis+sentinel://:{password}@127.0.0.1:{absent},127.0.0.1:{port}/main"
    fleet.add_services(redis_url=url, redis_replicas=1, lease_seconds=LEASE)
    eventually(lambda: sentinel.log.count("+slave") == 2)

    load = Load(fleet)
    primary.kill()
    eventually(lambda: "+switch-master" in sentinel.log, timeout=60)
    load.assert_nothing_was_lost()
    load.running.succeed(prompt="again")
    assert "PLUM" in fleet.model.requests[-1].text


def test_a_turn_is_not_admitted_until_a_replica_has_it(fleet):
    fleet.add_relay(redis_replicas=1, wait=False)
    fleet.redis.config_set("repl-diskless-sync-delay", 0)
    (caller := fleet.caller()).wait_for_function("claude::start")
    session = WatchedSession(caller)
    started = session.caller.call_later("claude::start", {"session_id": session.id, "prompt": "hi"})
    eventually(lambda: fleet.redis.exists(f"turnpike:session:{session.key}"))
    stay_for(0.2, lambda: not started.done())
    replica = fleet.local.add_redis("replica", f"replicaof 127.0.0.1 {fleet.redis_server.port}")
    assert started.result()["started"]
    with closing(redis.Redis("127.0.0.1", replica.port)) as copy:
        assert copy.hexists(f"turnpike:session:{session.key}", "live")


def test_a_redis_that_comes_back_with_older_data_gives_the_feed_a_new_epoch_and_keeps_the_turn(fleet):
    _, handler = fleet.add_services()
    session, data = WatchedSession(fleet.caller()), fleet.redis_server.directory / "data"
    session.begin({"hold": "backup", "shell": "echo one > one"}, {"hold": "restore", "shell": "echo two > two"})
    eventually(lambda: fleet.model.held("backup"))
    fleet.redis_server.stop()
    backup = shutil.copytree(data, fleet.directory / "backup")
    fleet.redis_server.start()
    fleet.model.release("backup")
    session.collected.wait_for("function_execution_end")
    eventually(session.saved_files)
    (old_epoch,) = {payload["epoch"] for payload in session.collected.payloads}

    fleet.redis_server.destroy_disk()
    shutil.copytree(backup, data, dirs_exist_ok=True)
    fleet.redis_server.start()
    fleet.model.release("restore")
    succeeded(session.ended())
    stored = session.replay()
    assert stored[0]["epoch"] != old_epoch
    ids = {item["event_id"] for item in stored}
    eventually(lambda: ids <= {item["event_id"] for item in session.collected.received})
    with refused("unknown_cursor", "rolled back"):
        session.call("events::list", epoch=old_epoch)

    handler.kill()
    handler.destroy_disk()
    handler.start()
    session.succeed({"shell": "cat one two"}, prompt="again")
    assert r"one\ntwo" in fleet.model.requests[-1].text


def stop_with_nothing_to_save(fleet, handler, session):
    """An agent that waits for its model still writes to its transcript now and then; a stopped one cannot."""
    eventually(lambda: transcript_files(fleet, handler, session), "its first checkpoint")
    processes = []
    for process in agent_processes(fleet, handler):
        with suppress(psutil.NoSuchProcess):
            if session.key in process.cwd():
                process.suspend()
                processes.append(process)
    eventually(lambda: are_paused(processes))
    eventually(lambda: not any(b"\n" in rest for _, rest in transcript_files(fleet, handler, session)))
    return processes


def test_a_full_redis_refuses_new_turns_by_name_and_reports_no_unsaved_turn_as_a_success(fleet):
    _, handler = fleet.add_services(slots=3, lease_seconds=LEASE)
    caller = fleet.caller()
    unsaved, patient, stopped, new = (WatchedSession(caller) for _ in range(4))
    unsaved.succeed(prompt="PLUM")
    for name, session in (("unsaved", unsaved), ("patient", patient), ("stopped", stopped)):
        session.begin({"hold": name, "text": "all is well"})
        eventually(lambda name=name: fleet.model.held(name))
    paused = stop_with_nothing_to_save(fleet, handler, patient)
    fleet.redis.set("ballast", bytes(16 * MiB), ex=600)
    fleet.redis.config_set("maxmemory", 12 * MiB)

    with refused("store_full", "is full"):
        new.play()
    assert new.record is None
    fleet.model.release("unsaved")
    assert stopped.call("stop")["stopped"]
    failure(unsaved.ended(), "store_full")
    unsaved.assert_whole_feed(turns=2)
    assert patient.turn()["state"] == "running"  # for more than a lease by now
    assert ending(stopped.ended()) in (ABORTED, failed("store_full"))  # by whether the agent left a last word
    assert stopped.call("sessions::delete")["deleted"]

    fleet.redis.delete("ballast")
    for process in paused:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    fleet.model.release("patient")
    succeeded(patient.ended())
    unsaved.succeed(prompt="again")
    assert "PLUM" in fleet.model.requests[-1].text


def test_a_noisy_turn_ends_at_max_feed_bytes_before_it_fills_redis(fleet):
    fleet.redis.config_set("maxmemory", 100_000_000)
    fleet.add_services(agents="claude,codex", slots=2, max_feed_bytes=20_000_000)
    caller = fleet.caller()
    noisy, neighbour = Session(caller, "codex"), WatchedSession(caller)
    neighbour.begin({"hold": "neighbour"})
    reply = noisy.run(script(*[{"shell": "head -c 750000 /dev/urandom | base64"}] * 70), iii_context=False)
    assert "max_feed_bytes" in failure(reply, "output_too_large")
    assert fleet.redis.info("memory")["used_memory_peak"] < 70_000_000
    fleet.model.release("neighbour")
    succeeded(neighbour.ended())


def test_a_step_of_redis_clock_costs_no_turn(fleet):
    clock = RedisClock(fleet.redis_server)
    fleet.add_services(relays=2, lease_seconds=LEASE, queue_seconds=50)
    load = Load(fleet)
    clock.step(60)
    stay_for(2 * LEASE, lambda: load.running.turn()["state"] == "running")
    load.assert_nothing_was_lost()
