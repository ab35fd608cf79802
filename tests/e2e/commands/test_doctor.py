"""`turnpike doctor`, on deployments that are well, misconfigured and absent."""

import json

import pytest

from turnpike_dev.environment import agent_environment


def examined(shell, status, **options):
    """The findings by check and status, each as its message and its remedy."""
    command = shell.run("doctor", "--json", status=status, **options)
    report = json.loads(command.out)
    assert report["ok"] is (status == 0)
    assert "hunter2" not in command.out + command.err
    found = {}
    for finding in report["findings"]:
        assert bool(finding["remedy"]) is (finding["status"] != "ok"), finding
        key = finding["check"], finding["status"]
        found[key] = found.get(key, "") + f"{finding['message']} → {finding['remedy']}\n"
    return found


def test_a_sound_deployment_is_called_well(shared_fleet, new_shell):
    shell = new_shell(shared_fleet.settings)
    screen = shell.run("doctor", terminal=True, env=agent_environment(shell.home, shared_fleet.model.url)).screen
    for check in ("engine", "redis", "nats", "relay", "handlers", "claude", "codex"):
        assert f"✓ {check}" in screen
    assert screen.endswith("All is well.\n")
    assert not shared_fleet.model.requests


@pytest.mark.fleet(redis_config="appendonly no\nmaxmemory-policy allkeys-lru", nats_config="jetstream: disabled")
def test_each_fault_comes_with_its_remedy(fleet, new_shell):
    stock = fleet.caller()
    stock.serve("claude::run", lambda payload: {})
    shell = new_shell(fleet.settings | {"codex_executable": "/no/codex"})

    found = examined(shell, 1, env=agent_environment(shell.home, fleet.model.url) | {"ANTHROPIC_API_KEY": ""})

    assert f"claude::run belongs to {stock.name}" in found["engine", "fault"]
    assert "nobody serves codex::run → start `turnpike relay`" in found["engine", "fault"]
    assert "allkeys-lru" in found["redis", "fault"]
    assert "appendonly yes" in found["redis", "fault"]
    assert "--jetstream" in found["nats", "fault"]
    assert "turnpike relay" in found["relay", "fault"]
    assert "turnpike handler" in found["handlers", "warning"]
    assert "not logged in → set ANTHROPIC_API_KEY" in found["claude", "fault"]
    assert "/no/codex" in found["codex", "fault"]


def test_with_the_gate_on_each_agent_that_is_not_gated_is_named(fleet, new_shell):
    fleet.add_relay(config={"claude": {"approval_gate": True}})
    policy = fleet.caller()
    policy.serve("policy::check_permissions", lambda payload: {"decision": "allow"})
    for function_id in ("claude::run", "codex::run"):
        policy.wait_for_function(function_id)
    shell = new_shell(fleet.settings)

    found = examined(shell, 0, env=agent_environment(shell.home, fleet.model.url))

    assert found["gate", "warning"].startswith("codex is not gated")
    assert "each claude tool call" in found["gate", "ok"]


def test_servers_that_do_not_answer_are_faults_and_their_passwords_stay_hidden(new_shell, nowhere):
    urls = {"engine_url": f"ws://{nowhere}", "redis_url": f"redis://:hunter2@{nowhere}"}
    shell = new_shell(urls | {"nats_url": f"nats://me:hunter2@{nowhere}", "agents": ["claude"]})
    found = examined(shell, 1, env=agent_environment(shell.home, f"http://{nowhere}"))
    assert set(found) == {("engine", "fault"), ("redis", "fault"), ("nats", "fault"), ("claude", "ok")}
