"""`turnpike batch`, run again and again, with whatever may happen in between."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.e2e.commands.terminal import HOSTILE
from tests.harness import eventually, scaled, script
from tests.harness.git_server import git
from tests.harness.sessions import CLAUDE_REQUEST_USD, Session, unique
from turnpike_cli.batch.bus import Bus
from turnpike_core.engine import EngineError
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.values.tables import as_csv
from turnpike_dev.bus import BusOptions

WRITE = script({"shell": "echo 42 > answer"}, {"text": "written"})
TURN_USD = 2 * CLAUDE_REQUEST_USD


def held(name):
    return script({"shell": f"echo {name} > answer", "hold": name}, {"text": "written"})


class Batch:
    """A file of rows, and the command on it. Its round is its own, since tests share a fleet."""

    def __init__(self, fleet, shell):
        self.fleet, self.shell, self.out = fleet, shell, shell.cwd / "rows.csv.out"
        self.arguments = "batch", "rows.csv", "--round", unique()

    def write(self, *rows):
        (self.shell.cwd / "rows.csv").write_bytes(as_csv(rows))

    def hold(self, *names):
        self.write(("name", "prompt"), *((name, held(name)) for name in names))

    def run(self, *flags, status=0):
        self.last = self.shell._inline(*self.arguments, *flags, "--json", status=status)
        self.report = json.loads(self.last.stdout)
        return {row["name"]: row for row in self.report["rows"]}

    def outcomes(self, *flags, status=0):
        return {name: (row["outcome"], row["attempts"]) for name, row in self.run(*flags, status=status).items()}

    def start(self, *flags, until=(), **options):
        command = self.shell.start(*self.arguments, *flags, **options)
        eventually(lambda: all(map(self.fleet.model.held, until)))
        return command

    def release(self, *names):
        for name in names:
            self.fleet.model.release(name)

    @property
    def sessions_prompted(self):
        return len({request.turn.cwd for request in self.fleet.model.requests})

    @property
    def files(self):
        return sorted(str(path.relative_to(self.out)) for path in self.out.glob("[!.]*/*"))

    @property
    def table(self):
        with (self.out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def batch(pooled, new_shell):
    return Batch(pooled, new_shell(pooled.settings))


@pytest.fixture
def tamper(monkeypatch):
    """Has `change` make the replies of one function, from the true ones."""
    call = Bus.call

    def replace(changed, change):
        async def tampered(self, verb, **payload):
            reply = await call(self, verb, **payload)
            return change(reply) if verb == changed else reply

        monkeypatch.setattr(Bus, "call", tampered)

    return replace


def test_a_second_run_repeats_only_what_failed_from_a_fresh_clone(batch, repos):
    api, web = repos.create("api", {"ready": ""}), repos.create("web", {"other": ""})
    batch.write(["repo"], [api], [web])
    flags = (
        "--prompt",
        script({"shell": "echo 42 >> answer"}, {"text": "=1+1"}),
        "--check",
        "echo looking; test -f ready",
    )

    first = batch.run(*flags, status=1)
    assert [(row["outcome"], row["check_exit_code"]) for row in first.values()] == [("succeeded", 0), ("failed", 1)]
    assert batch.files == ["failed/web.check.txt", "failed/web.patch", "patches/api.patch"]
    assert (batch.out / "failed/web.check.txt").read_text() == "looking\n"

    repos.commit("web", {"ready": ""})
    batch.write(["repo"], [web], [api])
    assert batch.outcomes(*flags, "--set", "max_session_cost_usd=5") == {
        "web": ("succeeded", 2),
        "api": ("succeeded", 1),
    }
    assert batch.report["total_cost_usd"] == pytest.approx(3 * TURN_USD)
    assert [(row["line"], row["patch"], float(row["cost_usd"]), row["result"]) for row in batch.table] == [
        ("2", "patches/web.patch", pytest.approx(2 * TURN_USD), "'=1+1"),
        ("3", "patches/api.patch", pytest.approx(TURN_USD), "'=1+1"),
    ]
    assert batch.files == ["patches/api.patch", "patches/web.patch"]
    git(web, "apply", batch.out / "patches/web.patch")
    assert Path(web, "answer").read_text() == "42\n"


def test_the_limit_holds_and_a_killed_run_is_taken_up_without_its_directory(batch):
    batch.hold("a", "b", "c")
    killed = batch.start("-j", 2, until="ab")
    batch.shell.refuses(*batch.arguments, saying="another `turnpike batch` is writing to")
    killed.process.kill()
    killed.finish(-signal.SIGKILL)
    shutil.rmtree(batch.out)
    assert batch.outcomes("--dry-run") == {"a": ("running", 1), "b": ("running", 1), "c": ("pending", 0)}
    assert not batch.out.exists()

    again = batch.start("-j", 1)
    again.wait_for("2 running, 1 pending")
    batch.release("a")
    again.wait_for("[1/3] a succeeded")
    assert batch.outcomes("--dry-run")["c"] == ("pending", 0)  # The row that it took up has its one place.
    shutil.rmtree(batch.out, ignore_errors=True)
    batch.release("b", "c")
    assert "3 rows: 3 succeeded" in again.finish().out
    assert (batch.files, batch.sessions_prompted) == ([f"patches/{name}.patch" for name in "abc"], 3)


def test_two_copies_with_different_flags_share_each_turn(batch):
    batch.hold("a", "b")
    first = batch.start("-j", 1, until="a")
    second = batch.start("-j", 2, "--out", "other", "--set", "max_session_cost_usd=5", until="b")
    batch.release("a", "b")
    assert ["2 succeeded" in copy.finish().out for copy in (first, second)] == [True, True]
    assert batch.sessions_prompted == 2


def test_ctrl_c_leaves_turns_running_and_stop_ends_them_also_for_a_row_that_has_gone(batch, caller):
    batch.hold("a", "b", "c")
    interrupted = batch.start("-j", 2, until="ab", terminal=True)
    interrupted.wait_for("0/3")
    interrupted.process.send_signal(signal.SIGINT)
    assert "Still running: 2 rows" in interrupted.finish(130).screen
    assert [row["outcome"] for row in batch.table] == ["running", "running", "pending"]
    removed = Session(caller, session_id=batch.table[1]["session_id"])

    batch.hold("a", "c")
    batch.run("--dry-run")
    assert f"Session {removed.id} still runs" in batch.last.stderr
    assert batch.outcomes("--stop") == {"a": ("stopped", 1), "c": ("pending", 0)}
    assert removed.outcome(removed.id)["stop_reason"] == "aborted"
    batch.release("a", "c")
    assert batch.outcomes() == {"a": ("succeeded", 2), "c": ("succeeded", 1)}


def test_an_edited_row_runs_anew_and_its_old_patch_comes_back_for_nothing(batch):
    batch.release("old", "new")
    for word, paid in (("old", 1), ("new", 2), ("old", 2)):
        batch.write(("name", "prompt"), ("row", held(word)))
        batch.run()
        assert (f"+{word}" in (batch.out / "patches/row.patch").read_text(), batch.sessions_prompted) == (True, paid)
    assert batch.report["former_rows_cost_usd"] == pytest.approx(TURN_USD)


def test_the_directory_outlives_a_session_and_a_session_a_damaged_directory(batch, caller):
    batch.hold("a", "b", "c")
    batch.release("a", "b", "c")
    a, b, c = (row["session_id"] for row in batch.run().values())
    for session_id in (a, c):
        Session(caller, session_id=session_id).call("sessions::delete")
    Session(caller, session_id=b).run(script({"shell": "echo later > answer"}))
    (batch.out / f".state/{b}.json").write_text('{"key": ')
    (batch.out / f".state/{c}.patch").unlink()
    shutil.rmtree(batch.out / "patches")

    assert batch.outcomes() == {"a": ("succeeded", 1), "b": ("succeeded", 1), "c": ("succeeded", 2)}
    assert [(batch.out / name).read_text().splitlines()[-1] for name in batch.files] == ["+a", "+b", "+c"]


def test_a_row_whose_session_has_expired_runs_again_only_if_the_directory_lacks_its_patch(batch, caller):
    batch.hold("kept", "patchless", "forgotten")
    batch.release("kept", "patchless", "forgotten")
    _, patchless, forgotten = ids = [row["session_id"] for row in batch.run().values()]
    batch.fleet.redis.zadd(batch.fleet.key("expiry"), {session_key("claude", each): 1 for each in ids})
    eventually(lambda: all(Session(caller, session_id=each).status().get("expired") for each in ids))
    (batch.out / f".state/{patchless}.patch").unlink()
    (batch.out / f".state/{forgotten}.json").unlink()
    batch.fleet.redis.zadd(batch.fleet.key("lifetimes"), {f"turn:{turn_key('claude', forgotten)}": 1}, xx=True)
    eventually(lambda: not batch.fleet.redis.exists(batch.fleet.key("turn", turn_key("claude", forgotten))))

    assert [row["session_id"][-2:] for row in batch.run().values()] == ["-1", "-2", "-2"]
    assert (len(batch.files), batch.sessions_prompted) == (3, 5)


def test_a_row_that_waits_for_a_person_says_how_to_answer(batch, caller):
    batch.write(("name", "prompt"), ("ask", WRITE))
    waiting = batch.start("--on-input", "wait", "--set", "check=true")
    waiting.wait_for("`.\n")
    session = Session(caller, session_id=waiting.err.partition("`turnpike inputs ")[2].partition("`")[0])
    session.respond(session.open_input())
    waiting.finish()
    assert batch.files == ["patches/ask.patch"]


def test_a_spent_budget_refuses_its_own_rows_and_uses_no_attempt(batch, caller, live):
    def budget(usd):
        live(accounts={poor: {"budget_usd": usd}})
        eventually(
            lambda: (
                [usd]
                == [each["budget_usd"] for each in caller.call("turnpike::fleet")["accounts"] if each["name"] == poor]
            )
        )

    poor = unique()
    budget(0)
    batch.write(("name", "prompt", "account"), ("poor", "one", poor), ("rich", "two", ""))
    assert batch.outcomes(status=1) == {"poor": ("not_admitted", 0), "rich": ("succeeded", 1)}
    assert batch.table[0]["error_code"] == "budget_exceeded"
    budget(5)
    assert batch.outcomes() == {"poor": ("succeeded", 1), "rich": ("succeeded", 1)}


def test_a_full_queue_is_waited_for_but_not_for_ever(batch, live, claude, monkeypatch):
    live(pools={"default": {"max_queued": 1, "max_running": 0}})
    claude.start()
    batch.write(["prompt"], ["one"], ["two"])
    monkeypatch.setattr("turnpike_cli.batch.runner._FULL_QUEUE_SECONDS", 0.1)
    assert batch.outcomes("-j", 1, status=1) == {"one": ("not_admitted", 0), "two": ("pending", 0)}
    waiting = batch.start()
    waiting.wait_for("Waiting for room")
    live()
    assert "2 succeeded" in waiting.finish().out


def test_a_relay_that_ignores_the_check_gives_no_success_and_is_sent_no_more(batch, tamper):
    tamper("result", lambda turn: turn | {"outcome": turn["outcome"] and turn["outcome"] | {"check": None}})
    batch.write(["prompt"], ["one"], ["two"])
    assert batch.outcomes("-j", 1, "--check", "true", status=1) == {"one": ("unchecked", 1), "two": ("pending", 0)}


def test_a_patch_that_is_cut_or_cannot_be_fetched_is_no_success_and_is_not_paid_for_again(batch, tamper):
    def unavailable(_):
        raise EngineError("blobs_unavailable", "the blob store is down")

    batch.write(("name", "prompt"), ("big", WRITE))
    tamper("workspace::diff", unavailable)
    assert batch.outcomes(status=1) == {"big": ("incomplete", 1)}
    assert (batch.table[0]["detail"], batch.files) == ("the blob store is down", [])
    tamper("workspace::diff", lambda diff: diff | {"truncated": True})
    assert batch.outcomes(status=1) == {"big": ("incomplete", 1)}
    assert ("workspace export" in batch.table[0]["detail"], batch.files) == (True, ["failed/big.patch"])


def test_hostile_words_stay_text(batch):
    batch.write(("name", "prompt", HOSTILE), (f"../{HOSTILE}", script({"shell": "touch a"}, {"text": HOSTILE}), "x"))
    batch.shell.run(*batch.arguments, "--check", f"echo '{HOSTILE}'; false", terminal=True, status=1)
    assert [name.partition("/")[0] for name in batch.files] == ["failed", "failed"]
    for name in ("results.csv", batch.files[0]):
        assert r"\x1b[2J" in (text := (batch.out / name).read_text())
        assert "\x1b" not in text


def test_bad_input_starts_nothing(batch):
    batch.write(("prompt", "pool"), ("fine", ""), ("bad", "no pool!"))
    batch.shell.refuses(*batch.arguments, saying="rows.csv, line 3: pool", status=2)
    batch.write(["prompt"], ["fine"])
    batch.shell.refuses(*batch.arguments, "--check", "", saying="--check is empty", status=2)
    batch.shell.refuses(*batch.arguments, "--set", "cwd=/srv", saying="each row has a workspace", status=2)
    batch.shell.refuses(*batch.arguments, "--encoding", "hex", saying="not an encoding", status=2)
    batch.shell.refuses(*batch.arguments, "--out", "rows.csv", saying="cannot write to rows.csv", status=2)
    (batch.shell.cwd / "patches").mkdir()
    batch.shell.refuses(*batch.arguments, "--out", ".", saying="patches is no batch's", status=2)
    assert (batch.out.exists(), batch.sessions_prompted) == (False, 0)


@pytest.mark.fleet(bus=BusOptions().like("0.25"))  # Only a stand-in can be replaced.
def test_a_batch_outlasts_its_relay_and_its_engine(fleet, new_shell):
    batch = Batch(fleet, new_shell(fleet.settings))
    batch.hold("a", "b")
    batch.shell.refuses(*batch.arguments, saying="start `turnpike relay`")
    fleet.add_services(agents="claude")
    running = batch.start("-j", 1, until="a")
    fleet.relays[0].stop()
    running.wait_for("No answer from Turnpike")
    fleet.replace_engine(BusOptions())
    batch.release("a", "b")
    fleet.relays[0].start()
    assert ("2 succeeded" in running.finish().out, batch.sessions_prompted) == (True, 2)


def test_it_gives_up_on_a_long_outage_and_later_finds_the_outcome_past_its_retention(
    fleet, new_shell, monkeypatch, tamper
):
    fleet.add_services(agents="claude", turn_retention_seconds=scaled(0.2))
    batch, relay = Batch(fleet, new_shell(fleet.settings)), fleet.relays[0]
    batch.hold("a")
    monkeypatch.setattr("turnpike_cli.batch.bus._OUTAGE_SECONDS", 0.2)
    tamper("start", lambda _: relay.stop())
    left = batch.run("--check", "test -f answer", status=1)["a"]
    assert (left["outcome"], "gave up after 0.2 s" in batch.last.stderr) == ("running", True)

    relay.start()
    fleet.caller().wait_for_function("run::start_and_wait")
    batch.release("a")
    eventually(lambda: not fleet.redis.keys(fleet.key("turn:*")))
    again = batch.run("--check", "test -f answer")["a"]
    assert (again["attempts"], again["check_exit_code"], again["cost_usd"]) == (1, 0, pytest.approx(TURN_USD))
    assert batch.files == ["patches/a.patch"]
