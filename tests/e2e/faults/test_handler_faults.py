"""Handlers that are killed, frozen, cut off or drained, and agents that hang or die."""

import asyncio
import json
import sys
import time
from pathlib import Path

import nats
import pytest

from tests.harness import eventually, sandbox, scaled
from tests.harness.faults import (
    LEASE,
    Proxy,
    agent_processes,
    are_gone,
    are_paused,
    drain,
    redis_contents,
    site_fixtures,
    stay_for,
    why_not_ready,
    wrapped_cli,
)
from tests.harness.sessions import AGENTS, CLAUDE_REQUEST_USD
from tests.harness.watched import failure, succeeded
from turnpike_core.broker.queue import ACK_SECONDS
from turnpike_core.store.keys import turn_key

pytestmark = pytest.mark.xdist_group("handler-faults")


def one_relay(fleet):
    fleet.settings["lease_seconds"] = LEASE
    fleet.add_relay()


module_fleet, site = site_fixtures(one_relay)


def test_a_killed_handler_takes_its_agents_with_it_and_its_sessions_go_on_elsewhere(site):
    a = site.add_handler(agents=AGENTS)
    sessions, unprompted = [site.session(agent) for agent in AGENTS], site.session()
    command, setup = site.gate(), site.gate()
    for session in sessions:
        session.succeed(prompt="Remember PLUM.")
    replies = [session.play_later({"shell": f"touch begun; {command.command}"}) for session in sessions]
    unnoticed = unprompted.play_later(prompt="ONCE", workspace={"setup": setup.command})
    command.wait_entered(2)
    setup.wait_entered()
    eventually(lambda: all(session.saved_files() for session in sessions), "the open tool calls to be stored")
    claude, spent = AGENTS.index("claude"), pytest.approx(2 * CLAUDE_REQUEST_USD)
    eventually(lambda: sessions[claude].record["total_cost_usd"] == spent, "the running turn's cost to be stored")
    b = site.add_handler(agents=AGENTS)

    processes, killed_at = agent_processes(site.fleet, a), time.time()
    assert len(processes) >= 5
    a.kill()
    eventually(lambda: are_gone(processes) and not agent_processes(site.fleet, a), timeout=2)

    for session, reply in zip(sessions, replies, strict=True):
        assert a.name in failure(reply.result(), "handler_lost")
        status = session.status()
        assert (status["live"], status["record"]["status"]) == (False, "error")
        assert status["record"]["updated_at_ms"] / 1000 - killed_at <= LEASE + scaled(2)
    assert replies[claude].result()["total_cost_usd"] == spent
    # The model refuses a history in which a tool call has no result, as the real ones do.
    for session in sessions:
        assert session.succeed(prompt="hi")["handler"] == b.name
        assert "PLUM" in site.model.requests[-1].text
        session.assert_whole_feed(turns=3)
    assert command.entries == 2

    setup.open()
    assert succeeded(unnoticed.result())["handler"] == b.name
    assert sum(request.text.count("ONCE") for request in site.model.requests) == 1
    unprompted.assert_whole_feed(turns=1)


@pytest.mark.parametrize("fault", ["frozen", "cut off from Redis"])
def test_a_handler_that_outstays_its_lease_pauses_its_agent_and_writes_nothing_more(site, fault):
    with Proxy(site.fleet.redis_server.port) as proxy:
        a = site.add_handler(redis_url=f"redis://127.0.0.1:{proxy.port}")
        begin, end = (a.freeze, a.thaw) if fault == "frozen" else (proxy.cut, proxy.mend)
        session, command = site.session(), site.gate()
        reply = session.play_later(command.step, {"shell": "touch too-late"}, {"text": "too late"})
        command.wait_entered()
        begin()
        b = site.add_handler(wait=False)

        failure(reply.result(), "handler_lost")
        eventually(lambda: are_paused(agent_processes(site.fleet, a)), timeout=1)
        ticks = command.ticks
        assert session.succeed({"shell": "touch from-b"}, prompt="hi")["handler"] == b.name
        session.assert_whole_feed(turns=2)
        command.open()

        def stored():
            kinds = ("session", "manifest", "transcript")
            found = [redis_contents(site.redis, f"turnpike:{kind}:{session.key}*") for kind in kinds]
            return found, session.replay("agent"), session.replay("raw")

        before, requests = stored(), len(site.model.requests)
        end()
        eventually(lambda: "the lease was revoked" in a.log and not agent_processes(site.fleet, a))
        assert (stored(), command.ticks, len(site.model.requests)) == (before, ticks, requests)
        assert session.saved_files() == {"from-b"}

        b.kill()
        assert session.succeed({"shell": "ls"}, prompt="again")["handler"] == a.name
        assert session.collected.wait_for("agent_end", count=3)["messages"][1]["content"][0]["text"] == "from-b"


def test_sigterm_lets_turns_finish_and_a_second_signal_hands_them_over_at_once(site):
    a = site.add_handler()
    first, second, command = site.session(), site.session(), site.gate()
    first.begin({"hold": "first", "text": "finished"})
    eventually(lambda: site.model.held("first"))
    drain(a)
    assert "draining" in why_not_ready(a)
    second.begin({"shell": f"touch begun; {command.command}"}, {"text": "carried on"}, prompt="ONCE")
    site.model.release("first")
    assert a.wait() == 0
    assert succeeded(first.ended())["result"] == "finished"
    assert (second.turn()["state"], second.turn()["phases_ms"]["starting"]) == ("queued", 0)

    b = site.add_handler()
    command.wait_entered()
    drain(b)
    b.terminate()
    assert b.wait(scaled(10)) == 0
    assert not agent_processes(site.fleet, b)
    assert (second.turn()["state"], second.saved_files()) == ("queued", {"begun"})

    a.start()
    assert succeeded(second.ended())["result"] == "carried on"
    assert (command.entries, site.model.requests[-1].text.count("ONCE")) == (1, 1)
    second.assert_whole_feed(turns=1)


def test_a_handler_whose_guard_is_killed_ends_its_agents_and_exits(site):
    a, session, command = site.add_handler(), site.session(), site.gate()
    session.begin(command.step)
    command.wait_entered()
    (guard,) = (child for child in sandbox.started_by(a) if child not in agent_processes(site.fleet, a))
    guard.kill()
    assert (a.wait(), agent_processes(site.fleet, a)) == (1, [])
    assert "the guard process exited" in a.log
    failure(session.ended(), "handler_lost")


def test_a_handler_that_cannot_reach_redis_still_exits_within_the_drain_time(site):
    with Proxy(site.fleet.redis_server.port) as proxy:
        a = site.add_handler(redis_url=f"redis://127.0.0.1:{proxy.port}", drain_seconds=LEASE)
        session, command = site.session(), site.gate()
        session.begin(command.step)
        command.wait_entered()
        proxy.cut()
        a.terminate()
        assert (a.wait(LEASE + scaled(1)), agent_processes(site.fleet, a)) == (0, [])
    failure(session.ended(), "handler_lost")


def test_an_agent_that_falls_silent_is_ended_but_one_with_a_long_command_is_not(site):
    idle = scaled(5)
    site.add_handler(agents=AGENTS, slots=3, idle_seconds=idle)
    patient, command, silent = site.session(), site.gate(), [site.session(agent) for agent in AGENTS]
    patient.begin(command.step)
    command.wait_entered()
    for session in silent:
        session.begin({"shell": "true"}, {"hold": "for ever"})
    for session in silent:
        assert "idle_seconds" in failure(session.ended(), "agent_idle")
        assert session.turn()["phases_ms"]["running"] >= idle * 1000
    eventually(lambda: not site.model.held("for ever"))
    for session in silent:  # their slots and their locks are free
        session.begin({"hold": "both"})
    eventually(lambda: site.model.held("both") == 2)
    site.model.release("both")
    command.open()
    for session in (patient, *silent):
        succeeded(session.ended())


def test_a_cli_that_never_exits_after_its_result_still_gives_that_result(site):
    linger = {
        "claude": "| grep --line-buffered -v session_state_changed; sleep 600",
        "codex": '; [ "$1" != app-server ] || sleep 600',
    }
    folder = site.fleet.directory
    clis = {f"{agent}_executable": wrapped_cli(folder / agent, agent, linger[agent]) for agent in AGENTS}
    a = site.add_handler(agents=AGENTS, slots=1, **clis)
    sessions = [site.session(agent) for agent in AGENTS]
    for session in sessions:
        session.begin({"text": "the answer"})
    for session in sessions:
        assert succeeded(session.ended())["result"] == "the answer"
        assert not session.status()["live"]
    assert not agent_processes(site.fleet, a)


def test_one_of_four_agents_being_killed_fails_that_turn_alone(site):
    a = site.add_handler()
    victim, *others = sessions = [site.session() for _ in range(4)]
    for session in sessions:
        session.begin({"hold": "all"})
    eventually(lambda: site.model.held("all") == 4)
    agents = agent_processes(site.fleet, a)
    clis = {Path(process.cwd()).name: process for process in sandbox.started_by(a) if process in agents}
    if sys.platform == "linux":
        scores = [int(Path(f"/proc/{p.pid}/oom_score_adj").read_text()) for p in (a, *clis.values())]
        assert scores[0] < min(scores[1:]) == 1000
    clis[victim.key].kill()
    assert "SIGKILL" in failure(victim.ended(), "agent_crashed")
    site.model.release("all")
    for session in others:
        succeeded(session.ended())
    victim.succeed()


def test_a_turn_starts_once_however_long_it_runs_and_however_often_it_is_published(site):
    a = site.add_handler()
    session = site.session()
    session.begin({"hold": "long"})
    eventually(lambda: site.model.held("long"))
    stay_for(6 * ACK_SECONDS, lambda: site.model.held("long") == 1)
    site.model.release("long")
    outcome = succeeded(session.ended())

    async def publish_again():
        client = await nats.connect(site.fleet.nats_server.url)
        stream = client.jetstream()
        body = json.dumps({"turn": turn_key("claude", session.turn_id)}).encode()
        await stream.publish("turnpike.turns.default.claude", body)
        async with asyncio.timeout(scaled(30)):
            while (await stream.stream_info("turnpike-turns")).state.messages:
                await asyncio.sleep(0.02)
        await client.close()

    asyncio.run(publish_again())
    assert "turnpike_handler_running 0" in a.get("/metrics")[1]
    assert (len(site.model.requests), session.ended()) == (1, outcome)
    session.assert_whole_feed(turns=1)
