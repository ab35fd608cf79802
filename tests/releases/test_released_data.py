"""Today's relay and handlers start on what a release stored, and find all of it. `story` says what that is."""

from base64 import urlsafe_b64encode
from dataclasses import dataclass

import pytest

from tests.harness import Fleet, eventually, script
from tests.harness.disks import paths_in
from tests.harness.engine import III_BIN
from tests.harness.git_server import git_server
from tests.harness.pages import Pages, address_of
from tests.harness.sessions import AGENTS, ENDED, Session, ending, refused, unique
from tests.releases import PREFIXES, RELEASES, archive, archive_path, story
from turnpike_core.store.keys import session_key

each_agent = pytest.mark.parametrize("agent", AGENTS)

LOOK_AROUND = "cat notes link; sh -c ./tool; ls -d empty; od -An -tx1 naïve*; git log --format=%s; git stash show -p"
AS_LEFT = ["one", "two", "three"] * 2 + ["it runs", "empty", " 00 ff", "Add notes", "Change files"]


@dataclass
class Upgraded:
    fleet: Fleet
    released: dict
    """The release's `requests`, its `calls` with their replies, and its `counters`."""
    at_first: dict
    """What today's relay made of the same `calls` and `counters`, before any turn ran."""
    caller = None

    def session(self, agent, name):
        return story.session(self.caller, agent, name)

    def released_reply(self, function_id, **payload):
        (reply,) = (reply for *call, reply in self.released["calls"] if call == [function_id, payload])
        return reply


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((commit, prefix), id=f"{commit}-{prefix}", marks=pytest.mark.xdist_group(f"{commit}-{prefix}"))
        for commit in RELEASES
        for prefix in PREFIXES
    ],
)
def deployment(request, tmp_path_factory):
    """The handler "handler" has the release's disk, and "newcomer", in the pool "elsewhere", has an empty one."""
    commit, prefix = request.param
    with Fleet(tmp_path_factory.mktemp("data")) as fleet, git_server(fleet.directory / "origin") as origin:
        released = archive.load(archive_path(commit, prefix), fleet)
        fleet.settings |= story.SETTINGS | {"prefix": prefix}
        caller = fleet.caller()
        # The engine's value is of no use, so the relay has only the live settings that the release saved in Redis.
        unusable = {"id": prefix, "name": "", "description": "", "schema": {}, "initial_value": "unusable"}
        caller.call("configuration::register", unusable)
        relay = fleet.add_relay()
        caller.wait_for_function("turnpike::fleet")
        calls = [caller.call(function_id, payload) for function_id, payload, _ in released["calls"]]
        at_first = {"calls": calls, "counters": story.counters(relay)}

        fleet.add_handler("handler", wait=False, env=story.git_env(origin))
        fleet.add_handler("newcomer", wait=False, pool="elsewhere")
        fleet.wait_ready()
        for agent in AGENTS:  # their turns would reach the model in the middle of some test
            story.session(caller, agent, "busy").settled("busy-3")
        yield Upgraded(fleet, released, at_first)


@pytest.fixture
def upgraded(request, deployment):
    with deployment.fleet.lent_to(request) as fleet:
        deployment.caller = fleet.caller()
        yield deployment


def without_additions(reply, released):
    """A reply may have gained fields since the release, at any depth, but nothing else."""
    if isinstance(reply, dict) and isinstance(released, dict):
        return {key: without_additions(reply[key], released[key]) for key in released if key in reply}
    if isinstance(reply, list) and isinstance(released, list) and len(reply) == len(released):
        return list(map(without_additions, reply, released))
    if III_BIN and isinstance(reply, float):  # The real engine can change a float's last digit.
        return pytest.approx(reply, rel=1e-15, abs=0)
    return reply


def blobs_of(fleet, session):
    token = urlsafe_b64encode(session_key(session.agent, session.id).encode()).decode()
    return {subject for subject in archive.subjects(fleet) if f".C._{token}." in subject}


def assert_remembers(upgraded, agent, name, turns):
    """The model was last sent each earlier prompt and answer of the session, once and in order."""
    heard, at = upgraded.fleet.model.requests[-1].text, 0
    for number in range(1, turns + 1):
        prompt, answer = f"Prompt of {name}-{number}.", f'"Answer of {name}-{number}."'
        assert heard.count(prompt) == 1, f"{agent} does not have {prompt!r} once"
        at = heard.index(answer, heard.index(prompt, at))


def assert_feeds_go_on(upgraded, session):
    for feed in ("agent", "raw"):
        before = upgraded.released_reply(f"{session.agent}::events::list", session_id=session.id, feed=feed)["events"]
        now = session.replay(feed)
        assert without_additions(now[: len(before)], before) == before
        assert len(now) > len(before)
        assert [(event["epoch"], event["seq"]) for event in now] == [(before[0]["epoch"], n) for n in range(len(now))]


def test_every_record_result_feed_and_diff_reads_as_the_release_gave_it(upgraded):
    for (*call, released), reply in zip(upgraded.released["calls"], upgraded.at_first["calls"], strict=True):
        if released.get("state") in ("queued", "waiting"):
            released = {key: value for key, value in released.items() if key != "phases_ms"}  # it is still counting
        assert without_additions(reply, released) == released, call


def test_the_web_page_lists_and_opens_the_releases_sessions(upgraded):
    pages = Pages(upgraded.fleet.add_web())
    sessions = [
        Session(upgraded.caller, agent, record["session_id"])
        for agent in AGENTS
        for record in upgraded.caller.call(f"{agent}::sessions::list")["sessions"]
    ]
    eventually(lambda: set(pages.get("/").all('href="(/sessions/.*?)"')) == set(map(address_of, sessions)))
    for session in sessions:
        said = [turn["outcome"]["result"] for turn in session.call("turns::list")["turns"] if turn["outcome"]]
        shown = pages.get(address_of(session)).text
        assert [text for text in said[-3:] if " ".join(text[:100].split()) not in shown] == []
    pages.web.stop()


def test_counters_go_on_from_where_they_stood(upgraded):
    assert any("turnpike_turns_total" in line for line in upgraded.released["counters"])
    assert set(upgraded.released["counters"]) <= set(upgraded.at_first["counters"])


@each_agent
def test_a_session_lists_its_turns_and_is_forked_from_its_present_state(upgraded, agent):
    session = upgraded.session(agent, "stays")
    turns = session.call("turns::list")["turns"]
    assert [(turn["turn_id"], turn["prompt"], turn["outcome"]["result"]) for turn in turns[:3]] == [
        (f"stays-{number}", None, f"Answer of stays-{number}.") for number in (1, 2, 3)
    ]
    with refused("not_restorable", "format 1"):
        session.call("sessions::fork", after_turn_id="stays-2")
    fork = upgraded.session(agent, session.call("sessions::fork", after_turn_id="stays-3")["session_id"])
    assert session.call("turns::list")["turns"] == fork.call("turns::list")["turns"] == turns

    assert ending(fork.run(script({"shell": LOOK_AROUND}))) == ENDED
    assert fork.last_output().splitlines()[: len(AS_LEFT)] == AS_LEFT
    assert_remembers(upgraded, agent, "stays", 3)
    assert fork.call("sessions::delete")["deleted"]


@each_agent
def test_a_session_goes_on_in_the_same_directory_with_its_ignored_files(upgraded, agent):
    session = upgraded.session(agent, "stays")
    before = session.record
    reply = session.run(script({"shell": f"pwd -P; cat *.local; {LOOK_AROUND}"}))

    assert (ending(reply), reply["handler"], reply.get("warnings")) == (ENDED, "handler", None)
    path = upgraded.fleet.handlers["handler"].data_dir / "workspaces" / session_key(agent, "stays")
    lines = session.last_output().splitlines()
    assert lines[:3] == [str(path.resolve()), "kept", "ran"]  # so `setup` did not run again
    assert (lines[3 : 3 + len(AS_LEFT)], lines[-1]) == (AS_LEFT, "+stashed")
    assert reply["num_turns"] > before["turns"]
    assert_remembers(upgraded, agent, "stays", 3)
    assert_feeds_go_on(upgraded, session)


@each_agent
def test_a_session_goes_on_from_redis_and_the_blobs_alone(upgraded, agent):
    session = upgraded.session(agent, "moves")
    assert len(blobs_of(upgraded.fleet, session)) >= 3
    reply = session.run(script({"shell": f"cat *.local; {LOOK_AROUND}; echo four >> notes"}), pool="elsewhere")

    assert (ending(reply), reply["handler"]) == (ENDED, "newcomer")
    lines = session.last_output().splitlines()
    assert (lines[0], lines[1 : 1 + len(AS_LEFT)], lines[-1]) == ("ran", AS_LEFT, "+stashed")
    assert_remembers(upgraded, agent, "moves", 3)
    assert_feeds_go_on(upgraded, session)

    # The release's copy is now one pack behind.
    assert session.run(script({"shell": "cat notes cache.local"}), pool="default")["handler"] == "handler"
    assert session.last_output().split() == ["one", "two", "three", "four", "kept"]


@each_agent
def test_a_queued_turn_and_the_one_behind_it_run_once_and_in_order(upgraded, agent):
    session = upgraded.session(agent, "busy")
    for turn_id in ("busy-2", "busy-3"):
        outcome = session.outcome(turn_id)
        assert (ending(outcome), outcome["result"]) == (ENDED, f"Answer of {turn_id}.")
    assert session.last_output().split() == ["one", "two", "three"]
    assert_feeds_go_on(upgraded, session)


@each_agent
def test_a_retry_gets_the_stored_outcome_and_runs_nothing(upgraded, agent):
    for turn_id in ("stays-1", "moves-3", "busy-1"):
        request = upgraded.released["requests"][agent][turn_id]
        outcome = upgraded.released_reply(f"{agent}::result", turn_id=turn_id)["outcome"]
        assert without_additions(upgraded.caller.call(f"{agent}::run", request), outcome) == outcome
        with refused("turn_conflict"):
            upgraded.caller.call(f"{agent}::run", request | {"prompt": "something else"})
    assert not upgraded.fleet.model.requests


@each_agent
def test_an_expired_session_says_so_and_can_begin_again(upgraded, agent):
    session = upgraded.session(agent, "expired")
    with refused("session_expired"):
        session.run()
    assert session.run(new_conversation=True)["result"] == "reply 1"


def test_saved_settings_hold_and_a_new_session_starts_from_the_cached_clone(upgraded):
    assert story.pool_limits(upgraded.caller)["batch"] == 3
    session, data_dir = upgraded.session("claude", unique()), upgraded.fleet.handlers["handler"].data_dir
    (clone,) = data_dir.glob("clones/**/*.git")
    (clone / "canary").touch()
    assert ending(session.run(script({"shell": "cat README"}), cwd=story.ROUTED_CWD)) == ENDED
    assert session.last_output() == "as cloned"
    assert [(path / "canary").exists() for path in data_dir.glob("clones/**/*.git")] == [True]


@each_agent
def test_deleting_a_session_removes_all_that_the_release_kept_of_it(upgraded, agent):
    fleet, session, key = upgraded.fleet, upgraded.session(agent, "ended"), session_key(agent, "ended")
    native_id = session.record["claude_session_id" if agent == "claude" else "codex_thread_id"]

    def places_that_have_it():
        paths = [str(path) for path in paths_in(fleet.handlers["handler"].directory)]
        places = {
            "Redis": fleet.redis.keys(f"*{key}*"),
            "blobs": blobs_of(fleet, session),
            "workspace": any(key in path for path in paths),
            "home": any(native_id in path for path in paths),
        }
        return [place for place, found in places.items() if found]

    assert places_that_have_it() == ["Redis", "blobs", "workspace", "home"]
    assert session.call("sessions::delete")["deleted"]
    eventually(lambda: not places_that_have_it())
    for turn_id in ("ended-1", "ended-2", "ended-3"):
        with refused("unknown_turn"):
            session.result(turn_id)


@pytest.mark.parametrize("commit", RELEASES)
def test_idle_sessions_of_a_release_are_archived_and_then_read_as_it_gave_them(fleet, commit):
    released = archive.load(archive_path(commit, "turnpike"), fleet)
    fleet.redis.delete("turnpike:handlers")  # The release's handler is long gone.
    relay, caller = fleet.add_relay(archive_after_seconds=0.1, **story.SETTINGS), fleet.caller()
    caller.wait_for_function("turnpike::fleet")
    idle = [
        story.session(caller, agent, record["session_id"])
        for agent in AGENTS
        for record in caller.call(f"{agent}::sessions::list", {"status": "done"})["sessions"]
    ]
    eventually(lambda: idle and all(session.status().get("archived") for session in idle))
    for function_id, payload, reply in released["calls"]:
        if reply.get("state") not in ("queued", "waiting"):
            assert without_additions(caller.call(function_id, payload), reply) == reply, (function_id, payload)
    assert "failed" not in relay.log
