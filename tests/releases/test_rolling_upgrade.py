"""A release's relays and handlers are replaced by today's one at a time, and then rolled back, while turns run."""

import os
from contextlib import ExitStack, contextmanager

import pytest

from tests.harness import eventually, script
from tests.harness.faults import drain
from tests.harness.sessions import AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending
from tests.releases import PREFIXES, RELEASES, archive
from tests.releases.source import MissingCommit, Release
from turnpike_core.store.keys import session_key


@pytest.fixture
def release(tmp_path):
    try:
        return Release(RELEASES[-1], tmp_path)
    except MissingCommit as error:
        if os.environ.get("CI", "false") not in ("", "false"):
            raise
        pytest.skip(str(error))


class Work:
    """A session of each agent. Every turn has two numbered steps, and notes each in its workspace and outside it."""

    def __init__(self, fleet, name):
        self._fleet, self._name, caller = fleet, name, fleet.caller()
        self._sessions = [Session(caller, agent, iii_context=False, **MAY_RUN_COMMANDS) for agent in AGENTS]
        caller.wait_for_function("turnpike::fleet")
        self._feeds = [session.bind() for session in self._sessions]
        self._turns = []

    def run(self, *, pool, on):
        with self.running(pool=pool, ends_on=on):
            pass

    @contextmanager
    def running(self, *, pool, ends_on):
        """Both agents wait for the model between the two steps until the block ends."""
        turn_id, model = self._add_turn(pool), self._fleet.model
        calls = [session.run_later(**self._request(session, turn_id)) for session in self._sessions]
        eventually(lambda: model.held(turn_id) == len(calls) or any(call.done() for call in calls))
        yield
        model.release(turn_id)
        for session, call in zip(self._sessions, calls, strict=True):
            reply = call.result()
            assert (ending(reply), reply["result"], reply["handler"]) == (ENDED, turn_id, ends_on), session.agent

    def enqueue(self, *, pool):
        turn_id = self._add_turn(pool)
        self._fleet.model.release(turn_id)
        for session in self._sessions:
            session.start(**self._request(session, turn_id))

    def check(self):
        """Every turn so far ran once and in order, and both sessions have all of their history and their files."""
        turn_ids = [turn_id for turn_id, _ in self._turns]
        steps = [f"{turn_id}{step}" for turn_id in turn_ids for step in "ab"]
        for session, feed in zip(self._sessions, self._feeds, strict=True):
            for turn_id in turn_ids:
                retried = session.run(**self._request(session, turn_id))
                assert (ending(retried), retried["result"]) == (ENDED, turn_id)
                assert session.outcome(turn_id) == retried
            assert self._ledger(session).read_text().split() == steps
            assert session.last_output().split() == steps
            assert [file["additions"] for file in session.call("workspace::diff")["files"]] == [len(steps)]

            heard = [request for request in self._fleet.model.requests if session.id in request.text][-1].text
            assert [heard.count(f"Prompt of {turn_id}.") for turn_id in turn_ids] == [1] * len(turn_ids)

            feed.wait_for("agent_end", count=len(turn_ids))
            stored = [(payload["event_id"], payload["event"]["type"]) for payload in session.replay()]
            assert [(payload["event_id"], payload["event"]["type"]) for payload in feed.payloads] == stored
            assert [kind for _, kind in stored].count("agent_end") == len(turn_ids)

    def formats(self):
        keys = (f"{self._fleet.settings['prefix']}:session:{session_key(s.agent, s.id)}" for s in self._sessions)
        return {int(self._fleet.redis.hget(key, "format")) for key in keys}

    def check_listed(self, *, restorable):
        """Every turn is listed with its prompt, and the last few have restore points."""
        for session in self._sessions:
            turns = session.call("turns::list")["turns"]
            assert [turn["prompt"].partition(".")[0] for turn in turns] == [f"Prompt of {t}" for t, _ in self._turns]
            assert [turn["restorable"] for turn in reversed(turns)] == [n < restorable for n in range(len(turns))]

    def check_deleted(self):
        for session in self._sessions:
            assert session.call("sessions::delete")["deleted"]
        keys = [key.decode() for key in self._fleet.redis.scan_iter()]
        assert not [key for key in keys for s in self._sessions if session_key(s.agent, s.id) in key]
        assert not [key for key in keys if ":part:" in key]

    def _add_turn(self, pool):
        self._turns.append((f"{self._name}-{len(self._turns) + 1}", pool))
        return self._turns[-1][0]

    def _request(self, session, turn_id):
        note = f"tee -a steps {self._ledger(session)} > /dev/null"
        steps = script(
            {"shell": f"echo {turn_id}a | {note}"},
            {"shell": f"echo {turn_id}b | {note}; cat steps", "hold": turn_id},
            {"text": turn_id},
        )
        pool = dict(self._turns)[turn_id]
        return {"prompt": f"Prompt of {turn_id}. {steps}", "turn_id": turn_id, "pool": pool, "on_busy": "enqueue"}

    def _ledger(self, session):
        return self._fleet.directory / session.id


def hand_over(handler):
    """A second signal skips the part of the drain in which turns may finish."""
    drain(handler)
    handler.terminate()
    assert handler.wait() == 0


def replace_relay(relay, *, by):
    relay.terminate()
    eventually(lambda: "turnpike_relay_serving 1" in by.get("/metrics")[1])


def active_relay(fleet):
    name = fleet.redis.hget(f"{fleet.settings['prefix']}:leader", "name").decode()
    return fleet.local.processes[name]


def paths_of_workspaces(handler):
    return sorted(path.parent for path in handler.data_dir.glob("**/steps"))


def test_no_turn_is_lost_or_repeated_in_a_rolling_upgrade_or_a_rollback(release, fleet):
    # Each handler has a pool to itself, so that a request can say where its session moves.
    fleet.settings["prefix"] = PREFIXES[-1]
    old_relays = [fleet.add_relay(wait=False, env=release.env) for _ in range(2)]
    old_a = fleet.add_handler("old-a", wait=False, env=release.env, pool="a")
    b = fleet.add_handler("b", wait=False, env=release.env, pool="b")
    fleet.wait_ready()
    assert all(map(release.runs_in, [*old_relays, old_a, b]))
    work = Work(fleet, "early")

    # A new machine takes over from an old one, in the middle of a turn and with another waiting behind that.
    with work.running(pool="a", ends_on="new-a"):
        work.enqueue(pool="a")
        new_a = fleet.add_handler("new-a", pool="a")
        assert not release.runs_in(new_a)
        hand_over(old_a)
    work.run(pool="b", on="b")
    work.check()

    # The other machine lets its turns finish, and is upgraded on its own disk.
    with work.running(pool="b", ends_on="b"):
        drain(b)
    assert b.wait() == 0
    paths = paths_of_workspaces(b)
    del b.environment["PYTHONPATH"]
    b.start()
    assert not release.runs_in(b)

    # The relays go next, the standby first, with the way back kept open. The one that was active stays to answer the
    # calls that it holds.
    with work.running(pool="b", ends_on="b"):
        standby, active = sorted(old_relays, key=lambda relay: relay is active_relay(fleet))
        new_relay = fleet.add_relay(max_format=1)
        assert not release.runs_in(new_relay)
        standby.terminate()
        assert standby.wait() == 0
        replace_relay(active, by=new_relay)
    assert active.wait() == 0
    assert (paths_of_workspaces(b), len(paths)) == (paths, len(AGENTS))
    late = Work(fleet, "late")
    late.run(pool="b", on="b")

    # The first machine comes back with the release and its stale disk, and takes over turns that today's code began.
    with work.running(pool="a", ends_on="old-a"):
        work.enqueue(pool="a")
        old_a.start()
        assert release.runs_in(old_a)
        hand_over(new_a)
    work.check()

    # The relay is rolled back too, and answers for the turns that today's admitted.
    with work.running(pool="b", ends_on="b"):
        active.start()
        assert release.runs_in(active)
        replace_relay(new_relay, by=active)
    assert new_relay.wait() == 0

    # The release finds its way on a disk that today's code has used, also with sessions that today's code began.
    b.stop()
    b.environment |= release.env
    b.start()
    assert release.runs_in(b)
    for each in (work, late):
        each.run(pool="b", on="b")
        each.check()
    for each in (work, late):
        each.check_deleted()
    assert not [subject for subject in archive.subjects(fleet) if subject.startswith("$O.")]


def test_old_and_new_handlers_share_sessions_under_todays_relay_until_the_last_old_one_has_gone(release, fleet):
    fleet.settings["prefix"] = PREFIXES[-1]
    fleet.add_relay(wait=False)
    old = fleet.add_handler("old", wait=False, env=release.env, slots=len(AGENTS))
    fleet.wait_ready()
    work, ballast = Work(fleet, "mixed"), Work(fleet, "ballast")

    # The work goes to whichever handler the ballast does not fill.
    with ballast.running(pool="default", ends_on="old"):
        fleet.add_handler("new", slots=len(AGENTS))
        work.run(pool="default", on="new")
        filler = ExitStack()
        filler.enter_context(Work(fleet, "more").running(pool="default", ends_on="new"))
    with filler:
        work.run(pool="default", on="old")
    assert work.formats() == {1}
    work.check_listed(restorable=1)

    old.stop()
    work.run(pool="default", on="new")
    assert work.formats() == {2}
    work.check_listed(restorable=2)
    work.check()
    work.check_deleted()
    [spent] = fleet.caller().call("turnpike::spend", {})["rows"]
    assert spent["usage"]["input_tokens"] == 100 * len(fleet.model.requests)
