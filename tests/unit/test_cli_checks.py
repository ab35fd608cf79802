"""What `turnpike doctor` makes of states that are slow or costly to bring about, and how figures are written."""

import pytest

from turnpike_cli.checks import engine, gate, redis
from turnpike_cli.checks.nats import judge_replicas
from turnpike_cli.commands import top
from turnpike_cli.terminal import out
from turnpike_core.config.settings import Settings
from turnpike_core.contract.gate import CHECK_PERMISSIONS, EVALUATE
from turnpike_core.queries import diagnosis
from turnpike_core.store.fleet import Overview, PoolLoad, Presence
from turnpike_core.values.amounts import dollars, duration
from turnpike_core.values.units import MiB
from turnpike_functions.hosts.cautions import cautions

SOUND_REDIS = {
    "redis_version": "7.0.15",
    "role": "master",
    "maxmemory_policy": "noeviction",
    "aof_enabled": 1,
    "aof_last_write_status": "ok",
    "maxmemory": 100 * MiB,
    "used_memory": MiB,
    "connected_slaves": 1,
}


def handler(name="h", **fields):
    return Presence(**{"id": name, "name": name, "pool": "default", "slots": 4, "agents": ["claude"]} | fields)


def troubles(findings):
    return [(found.status, f"{found.message} → {found.remedy}") for found in findings if found.status != "ok"]


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        ({"redis_version": "6.2.14"}, "fault", "upgrade to 7.0"),
        ({"maxmemory_policy": "allkeys-lfu"}, "fault", "allkeys-lfu, so a full Redis forgets sessions"),
        ({"maxmemory_policy": None}, "warning", "does not show its eviction policy"),
        ({"aof_enabled": 0}, "warning", "only while a replica does → keep failover on"),
        ({"aof_enabled": 0, "connected_slaves": 0}, "fault", "a restart loses turns and sessions → add a replica"),
        ({"aof_enabled": None}, "warning", "does not show whether"),
        ({"role": "slave"}, "fault", "it is a replica"),
        ({"aof_last_write_status": "err"}, "fault", "cannot write"),
        ({"used_memory": 95 * MiB}, "warning", "95 of 100 MiB"),
    ],
)
def test_a_redis_that_would_break_a_promise_is_found(info, status, words):
    shown = {name: value for name, value in (SOUND_REDIS | info).items() if value is not None}
    ((found, text),) = troubles(redis.judge(shown))
    assert found == status
    assert words in text


@pytest.mark.parametrize("info", [{"cluster_enabled": 1}, {"maxmemory_policy": "volatile-lru"}])
def test_the_defaults_of_a_managed_redis_are_no_trouble(info):
    assert not troubles(redis.judge(SOUND_REDIS | info))


@pytest.mark.parametrize(
    ("state", "status", "words"),
    [
        ({"pools": [PoolLoad(name="gpu", queued=2, oldest_queued_ms=9000)]}, "warning", "handler --pool gpu"),
        ({"pools": [PoolLoad(name="gpu", queued=2, oldest_queued_ms=90_000)]}, "fault", "2 turns queued"),
        ({"pools": [PoolLoad(name="default", max_running=0)]}, "warning", "turnpike resume default"),
        ({"handlers": [handler(problems={"codex": "no login; log in"})]}, "warning", "on h: no login → log in"),
        (
            {"handlers": [handler(name, agents=[], problems={"claude": "full; free it"}) for name in "abcde"]},
            "fault",
            "on a, b, c and 2 more: full → free it",
        ),
        ({"handlers": [handler("a", version="1"), handler("b", version="2")]}, "warning", "versions 1, 2"),
        ({"handlers": [handler("a", format=1), handler("b")]}, "warning", "a cannot run format 2"),
        ({"delivery_lag_ms": 300_000}, "warning", "waited 5m"),
    ],
)
def test_trouble_in_the_fleet_is_found(state, status, words):
    sound = {"now_ms": 0, "relay": "r", "pools": [], "handlers": [handler()], "turns": [], "delivery_lag_ms": 0}
    ((found, text),) = troubles(diagnosis.judge(Overview(**sound | state)))
    assert found == status
    assert words in text


def overview(*handlers, **pool):
    pools = [PoolLoad(name="default", **pool)]
    return Overview(now_ms=0, relay="r", pools=pools, handlers=list(handlers), turns=[], delivery_lag_ms=0)


@pytest.mark.parametrize(
    ("agents", "status", "takes"), [(["claude"], "warning", "claude (failing)"), ([], "fault", "not claude")]
)
def test_doctor_and_top_name_the_one_handler_whose_key_is_refused(agents, status, takes):
    refused = handler("z", agents=agents, problems={"claude": "the API refuses its key; renew it"})
    state = overview(*(handler(f"h{n}") for n in range(40)), refused)
    assert troubles(diagnosis.judge(state)) == [(status, "claude on z: the API refuses its key → renew it")]

    screen = out.render_lines(top._screen(state, height=24), out.options.update_width(80))
    rows = ["".join(segment.text for segment in row).rstrip() for row in screen]
    assert len(rows) <= 24
    assert next(row for row in rows if row.startswith("z ")).endswith(f"0  {takes}")
    assert "claude on z: the API refuses its key; renew it" in rows


def test_a_problem_of_both_agents_names_its_handler_once():
    full = handler(agents=[], problems=dict.fromkeys(("claude", "codex"), "full"))
    assert diagnosis.problems([full]) == ["claude and codex on h: full"]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (overview(handler(), max_running=0), "turnpike resume default"),
        (overview(handler(pool="gpu"), handler(draining=True)), "has no handler"),
        (overview(handler(agents=["codex"])), "no handler takes claude turns"),
        (overview(handler(agents=[], problems={"codex": "no CLI", "claude": "no login"})), "claude on h: no login"),
        (overview(handler(), max_running=2, running=2), "max_running, 2"),
        (overview(handler(running=4), handler("other", agents=["codex"])), "every slot is taken"),
        (overview(handler(running=1, problems={"claude": "refused"})), "claude on h: refused"),
    ],
)
def test_a_queued_turn_is_told_what_holds_it_up(state, words):
    assert words in diagnosis.why_queued(state, "default", "claude")


def test_no_reason_is_made_up_for_a_turn_that_is_about_to_start():
    assert diagnosis.why_queued(overview(handler(problems={"codex": "no CLI"})), "default", "claude") is None


@pytest.mark.parametrize(
    ("on", "functions", "expected"),
    [
        (True, ["claude::run", "codex::run", "policy::check_permissions"], ["codex is not gated"]),
        (True, ["claude::run", "policy::check_permissions"], []),
        (True, ["claude::run"], ["it is on, and nobody serves policy::check_permissions"]),
        (False, ["claude::run", "codex::run"], []),
    ],
)
def test_a_gate_that_does_not_cover_everything_is_a_warning(on, functions, expected):
    found = troubles(gate.judge({"claude": {"approval_gate": on}, "codex": {}}, functions))
    assert len(found) == len(expected)
    assert all(status == "warning" and words in text for (status, text), words in zip(found, expected, strict=True))


def test_the_gates_check_knows_the_live_setting_and_offers_it_where_it_would_work():
    functions = ["claude::run", "codex::run", "opencode::run", CHECK_PERMISSIONS]
    asked, claude, opencode = gate.judge({"live": {"gate": ["codex"]}}, functions)
    assert asked.message == f"{CHECK_PERMISSIONS} is asked about each codex tool call"
    assert claude.remedy.startswith("add claude to the live setting `gate`")
    assert opencode.remedy.startswith("leave opencode out")


@pytest.mark.parametrize(
    ("saved", "chosen", "functions", "asked"),
    [
        ({}, "auto", [EVALUATE], EVALUATE),
        ({}, "auto", [EVALUATE, CHECK_PERMISSIONS], CHECK_PERMISSIONS),
        ({"gate": {}}, "auto", [EVALUATE], None),
        ({"gate": {}}, EVALUATE, [EVALUATE, CHECK_PERMISSIONS], EVALUATE),
        ({}, CHECK_PERMISSIONS, [EVALUATE], None),
    ],
)
def test_the_gates_check_names_the_function_that_the_relay_will_ask(saved, chosen, functions, asked):
    (found,) = gate.judge(saved | {"claude": {"approval_gate": True}}, ["claude::run", *functions], chosen)
    if asked:
        assert (found.status, found.message.split()[0]) == ("ok", asked)
    else:
        assert (found.status, f"set gate_function to {EVALUATE}" in found.remedy) == ("warning", True)


def test_from_0_26_on_a_relay_without_feeds_is_a_warning_and_namespaces_are_kept_apart():
    ours = {"function_id": "claude::run", "namespace": "team", "metadata": {"turnpike": "turnpike"}}
    stock = [{"function_id": name, "namespace": "default"} for name in ("claude::run", "claude::on-agent-event")]
    settings = Settings(namespace="team", agents="claude")
    ((status, text),) = troubles(engine.judge(settings, ["observe.v2"], [ours, *stock]))
    assert (status, "nobody hosts claude::on-agent-event" in text) == ("warning", True)
    assert not troubles(engine.judge(settings, ["observe.v1"], [ours]))
    assert not troubles(
        engine.judge(settings, ["observe.v2"], [ours, ours | {"function_id": "claude::on-agent-event"}])
    )


@pytest.mark.parametrize(("named", "expected"), [({}, "warning"), ({"agents": "claude,codex"}, "fault")])
def test_serving_one_agent_is_a_fault_only_if_both_were_asked_for(named, expected):
    ours = {"function_id": "claude::run", "metadata": {"turnpike": "turnpike"}}
    ((status, text),) = troubles(engine.judge(Settings(**named), [], [ours]))
    assert (status, text) == (expected, "nobody serves codex::run → add it to the relay's `agents`")


def test_times_and_costs_are_short_and_a_small_cost_is_not_rounded_away():
    assert [duration(ms) for ms in (-5, 1234, 119_999, 120_000, 7_200_000, 3 * 86_400_000)] == [
        *("0.0s", "1.2s", "119s", "2m", "2h", "3d")
    ]
    assert [dollars(amount) for amount in (0, 0.0006, 1234.5)] == ["$0.00", "$0.0006", "$1,234.50"]


@pytest.mark.parametrize(
    ("version", "settings", "faults"),
    [
        ("2.9.10", {"nats_replicas": 3}, 1),
        ("2.9.10", {}, 0),
        ("2.9.10", {"nats_replicas": 3, "blob_url": "s3://bucket"}, 0),
        ("2.15.3", {"nats_replicas": 3}, 0),
    ],
)
def test_blobs_are_not_to_be_replicated_on_a_nats_that_loses_them(version, settings, faults):
    assert len(troubles(judge_replicas(version, Settings(**settings)))) == faults


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"bwrap_executable": "/opt/bwrap", "max_turn_memory_bytes": "1GiB", "allow_engine": False}, []),
        ({"allowed_domains": "a.test", "max_turn_processes": 300}, ["heeds allowed_domains, max_turn_processes;"]),
        ({"isolation": "sandbox", "sandbox_mounts": "/a,/b:ro", "sandbox_variables": "MONKEY"}, []),
        ({"isolation": "sandbox", "allow_engine": True, "sandbox_mounts": "/a,/b:rw"}, ["allow_engine", "in /b;"]),
        ({"isolation": "sandbox", "sandbox_variables": "CC,NPM_TOKEN"}, ["read NPM_TOKEN;"]),
    ],
)
def test_settings_that_protect_less_than_they_seem_to_are_named(settings, named):
    assert all(words in caution for words, caution in zip(named, cautions(Settings(**settings)), strict=True))
