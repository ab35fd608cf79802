"""A request's `check`: it judges the agent's work, and costs that work nothing whatever becomes of it."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import eventually, scaled, script
from tests.harness.fake_agent import answer
from tests.harness.sessions import ABORTED, CLAUDE_REQUEST_USD, ENDED, Session, ending, failed, refused
from tests.harness.waiting import until
from turnpike_core.agents import AGENTS
from turnpike_core.errors import StoreFull
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Leases

WORK = script({"shell": "echo work > work"}, {"text": "done"})
PASSED = {"exit_code": 0, "output": "work\n"}


class SlowCheck:
    """It prints the agent's file, spoils it, and waits."""

    def __init__(self, directory):
        self._pids, self._go = directory / "pids", directory / "go"
        self.command = (
            f"cat work; echo litter > work; echo $$ >> {self._pids}; until [ -e {self._go} ]; do sleep 0.02; done"
        )
        self._pids.touch()

    def begun(self, times=1):
        """The id of its latest process."""
        return int(eventually(lambda: self._pids.read_text().split()[times - 1 :])[0])

    def release(self):
        self._go.touch()


@pytest.fixture
def slow(tmp_path):
    yield (check := SlowCheck(tmp_path))
    check.release()


def saved(session):
    changed = {file["path"] for file in session.call("workspace::diff")["files"]}
    return changed, session.call("workspace::read", path="work")["text"]


def test_every_agents_turn_is_checked_in_its_directory_and_a_failure_is_no_error(fleet, tmp_path):
    fleet.add_services(agents=list(AGENTS))
    (cwd := tmp_path / "own").mkdir()
    for agent in AGENTS:
        for place in ({}, {"cwd": str(cwd)}):
            session = Session(fleet.caller(), agent, **place)
            reply = session.run(WORK, check="cat work; rm work; echo 'café' >&2; exit 3")
            assert (ending(reply), reply["result"]) == (ENDED, "done")
            assert reply["check"] == {"exit_code": 3, "output": "work\ncafé\n"}
            [listed] = session.call("turns::list")["turns"]
            assert listed["outcome"]["check"] == session.outcome(reply["turn_id"])["check"] == reply["check"]
            assert reply["num_turns"] == session.record["turns"] == 2
            assert "check" not in session.run()


def test_what_a_check_writes_is_in_no_patch_and_no_later_turn_unless_it_is_ignored(claude, repos):
    repo = repos.create("app", {".gitignore": "cache\n", "README": "read me\n"})
    litter = "echo litter > work; rm README; mkdir out; touch cache/a out/b; git add -A; git tag litter"
    workspace = {"repo": repo, "setup": "mkdir -p cache; echo once >> cache/set-up"}
    assert claude.run(WORK, workspace=workspace, check=litter)["check"]["exit_code"] == 0
    assert saved(claude) == ({"work"}, "work\n")

    claude.run(script({"shell": "echo * cache/* $(cat work cache/set-up) $(git tag; git status --short)"}))
    assert claude.last_output() == "README cache work cache/a cache/set-up work once ?? work"
    assert saved(claude) == ({"work"}, "work\n")


def test_the_litter_of_an_empty_workspace_goes_too(claude):
    claude.run(check="touch litter")
    assert claude.run(check="ls -A")["check"] == {"exit_code": 0, "output": ""}


@pytest.mark.parametrize(
    ("command", "exit_code", "tail"),
    [
        ("seq 100000; printf 'end\\377'", 0, "99999\n100000\nend\ufffd"),
        ("echo https://user:hunter2@host/repo; kill -TERM $$", 143, "https://host/repo\n"),
        ("cat; sleep 60 & echo left", 0, "left\n"),
        ("--version", 127, "not found\n"),
    ],
)
def test_the_reply_has_a_shells_status_and_the_end_of_the_output(claude, command, exit_code, tail):
    check = claude.run(check=command)["check"]
    assert (check["exit_code"], check["output"][-len(tail) :]) == (exit_code, tail)
    assert len(check["output"]) <= 16_384


def test_a_check_whose_directory_is_gone_fails(claude, tmp_path):
    (cwd := tmp_path / "gone").mkdir()
    reply = claude.run(script({"shell": f"rmdir {cwd}"}), cwd=str(cwd), check="true")
    assert (ending(reply), reply["check"]["exit_code"]) == (ENDED, 126)
    assert "could not be started" in reply["check"]["output"]


def test_a_turn_that_fails_is_not_checked(claude, tmp_path):
    reply = claude.run(script({"hold": "never"}), max_duration_ms=200, check=f"touch {tmp_path}/ran")
    assert ending(reply) == failed("max_duration_exceeded")
    assert ("check" in reply, (tmp_path / "ran").exists()) == (False, False)


def test_a_turn_that_waits_for_a_person_is_checked_only_at_its_end(claude, add_handlers, tmp_path):
    pool, _ = add_handlers(hold_seconds=0)
    turn_id = claude.start(WORK, pool=pool, on_input="wait", check=f"cat work | tee -a {tmp_path}/seen")
    claude.respond(claude.parked())
    assert (claude.outcome(turn_id)["check"], (tmp_path / "seen").read_text()) == (PASSED, "work\n")


def test_a_stop_ends_the_check_and_keeps_the_agents_work(claude, slow):
    turn_id = claude.start(WORK, check=slow.command)
    pid = slow.begun()
    claude.call("stop")
    reply = claude.outcome(turn_id)
    assert (ending(reply), "check" in reply, psutil.pid_exists(pid)) == (ABORTED, False, False)
    assert (saved(claude), reply["num_turns"]) == (({"work"}, "work\n"), 2)


def test_a_message_that_comes_during_the_check_is_the_next_turn(claude, slow):
    turn_id = claude.start(WORK, check=slow.command)
    slow.begun()
    message = claude.start(script({"shell": "cat work"}), on_busy="steer")
    slow.release()
    assert (claude.outcome(turn_id)["check"], claude.outcome(message)["turn_id"]) == (PASSED, message)
    assert (claude.last_output(), "steering_sent" in claude.frame_types()) == ("work", False)


@pytest.mark.parametrize("how", ["drain", "crash"])
def test_a_turn_that_loses_its_handler_goes_on_with_its_check_alone(
    pooled, claude, add_handlers, steady_relay, slow, how
):
    pool, first = add_handlers()
    cost_usd = 2 * CLAUDE_REQUEST_USD
    turn_id = claude.start(WORK, pool=pool, check=slow.command, max_session_cost_usd=cost_usd)
    pid = slow.begun()
    if how == "drain":
        first.terminate()  # With the second signal, the hand-over begins at once.
        first.stop()
    else:
        first.kill()
        pooled.lose_lease("claude", turn_id)
    assert not psutil.pid_exists(pid)
    _, second = add_handlers(pool=pool)
    slow.begun(2)
    slow.release()

    result = claude.settled(turn_id)
    reply = result["outcome"]
    assert (ending(reply), reply["result"], reply["check"], reply["handler"]) == (ENDED, "done", PASSED, second.name)
    assert (len(pooled.model.requests), reply["num_turns"]) == (2, 2)
    assert reply["total_cost_usd"] == result["cost_usd"] == pytest.approx(cost_usd)
    assert (saved(claude), claude.frame_types().count("agent_end")) == (({"work"}, "work\n"), 1)
    assert not pooled.redis.hexists(pooled.key("turn", turn_key("claude", turn_id)), "success")


def test_a_drain_lets_a_check_finish_while_there_is_time(claude, add_handlers, slow):
    pool, handler = add_handlers(drain_seconds=600)
    turn_id = claude.start(WORK, pool=pool, check=slow.command)
    slow.begun()
    handler.terminate()
    eventually(lambda: "draining" in handler.log)
    slow.release()
    assert (claude.outcome(turn_id)["check"], handler.wait()) == (PASSED, 0)


HOLDING = f"{sys.executable} -ISc 'import time; held = b\"x\" * (40 << 20); time.sleep(60)'"


@pytest.mark.parametrize(
    ("limit", "value", "command"),
    [
        ("setup_seconds", scaled(1), "sleep 60"),
        ("max_turn_memory_bytes", 20 << 20, HOLDING),
        ("max_session_disk_bytes", 1_000_000, "head -c 2000000 /dev/urandom > large; sleep 60"),
    ],
)
async def test_a_limit_fails_the_check_and_not_the_turn(deployment, limit, value, command):
    await deployment.add_handler(**{limit: value})
    outcome = await deployment.run("turn", check=f"echo so far; {command}")
    assert (outcome.result, outcome.is_error) == ("done", False)
    assert outcome.extra["check"] == {"exit_code": 137, "output": "so far\n"}
    assert [(warning.code, limit in warning.message) for warning in outcome.warnings] == [("check_cut_short", True)]
    assert not list(deployment.directory.rglob("large"))


@pytest.mark.parametrize("cut", ["a spent budget", "a write that failed"])
async def test_an_agent_that_finishes_despite_a_cut_is_still_checked(deployment, monkeypatch, cut):
    spend = Leases.spend

    async def spent(*arguments):
        if cut == "a write that failed":
            raise StoreFull("Redis is full for a moment")
        _, effects = await spend(*arguments)
        return SimpleNamespace(message="no money"), effects

    async def behave(cli):
        cli.heeds_interrupts = False
        cli.spend("model", 1.0)
        await cli.interrupted.wait()
        return await answer(cli)

    monkeypatch.setattr(Leases, "spend", spent)
    await deployment.add_handler(behave=behave)
    assert (await deployment.run("turn", check="echo work")).extra["check"] == PASSED


async def test_a_success_is_stored_only_with_a_transcript_that_redis_still_has(deployment, monkeypatch):
    succeeded, lost = Leases.succeeded, []

    async def after_a_rollback(leases, lease, *details):
        if not lost:
            lost.append(deployment.redis.hset(deployment.key("turn", lease.turn), "checkpoints", 0))
        return await succeeded(leases, lease, *details)

    monkeypatch.setattr(Leases, "succeeded", after_a_rollback)
    handler = await deployment.add_handler()
    await deployment.admit("turn", check="sleep 60")
    await until(lambda: deployment.redis.hexists(deployment.key("turn", turn_key("claude", "turn")), "success"))
    assert "storing the whole transcript again" in handler.log


def test_a_check_is_refused_by_name_where_it_cannot_be_honoured(fleet):
    fleet.add_relay(config={"gate": ["codex"]}, max_format=1)
    claude, codex = Session(fleet.caller()), Session(fleet.caller(), "codex")
    for session, fields, code, words in (
        (codex, {}, "invocation_failed", "approval gate"),
        (claude, {}, "invocation_failed", "max_format=1"),
        (claude, {"on_busy": "steer"}, "cannot_steer", "enqueue"),
        (claude, {"check": "a\0b"}, "invocation_failed", "NUL"),
        (claude, {"check": ["make", "test"]}, "invocation_failed", "string"),
    ):
        with refused(code, "check", words):
            session.start(**{"check": "true"} | fields)
    assert claude.record is codex.record is None
