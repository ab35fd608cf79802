"""A session's files follow it between handlers that share no disk. Each handler is a pool, so a turn can name it."""

import shutil
import time

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.faults import Gate, home_of, site_fixtures
from tests.harness.git_server import CREDENTIALS_ENV, GIT_ENV, PASSWORD, git, git_server
from tests.harness.s3 import s3_server
from tests.harness.sessions import ABORTED, AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending, failed, refused, unique
from tests.harness.workspaces import contents
from turnpike_core.store.keys import session_key

pytestmark = pytest.mark.xdist_group("travelling-files")

GIT = {name: value for name, value in GIT_ENV.items() if name != "PATH"} | CREDENTIALS_ENV
AWKWARD_FILES = """
head -c 70000 /dev/urandom > binary; printf '#!/bin/sh\\n' > tool; chmod 755 tool; printf 'a\\r\\nb' > 'größe 日本.txt'
ln -s tool link; rm doomed; git init -q nested; echo inner > nested/file; git -C nested add file
git -C nested commit -qm inner
"""


def prepare(fleet):
    fleet.settings |= {"repo_transports": "http", "max_workspace_bytes": 1_000_000}
    fleet.add_relay(wait=False)
    fleet.add_handler("a", pool="a", env=GIT, wait=False)
    fleet.add_handler("b", pool="b", env=GIT, wait=False, isolation=fleet.preferred_isolation, allow_git_push=True)
    fleet.wait_ready()


module_fleet, site = site_fixtures(prepare)


@pytest.fixture
def origin(tmp_path):
    with git_server(tmp_path / "origin") as server:
        yield server


def new_session(caller, agent="claude"):
    return Session(caller, agent, iii_context=False, **MAY_RUN_COMMANDS)


def shell(session, pool, command, **fields):
    """What the command prints, run by the agent on that pool's handler."""
    reply = session.run(script({"shell": command}), pool=pool, **fields)
    assert ending(reply) == ENDED, reply
    return session.last_output()


def saved(session):
    return {file["path"]: file["status"] for file in session.call("workspace::diff")["files"]}


@pytest.mark.parametrize("agent", AGENTS)
def test_another_handler_agrees_in_every_byte_and_mode_after_the_first_and_its_disk_are_destroyed(
    site, agent, tmp_path
):
    session, pool = new_session(site.caller, agent), unique("pool")
    first = site.add_handler(pool=pool, agents=agent, env=GIT)
    shell(session, pool, "echo soon gone > doomed; echo PLUM > note.txt")
    written = contents(tmp_path / shell(session, pool, f"{AWKWARD_FILES}pwd"))
    assert written.keys() == {"binary", "tool", "größe 日本.txt", "link", "note.txt", "nested", "nested/file"}
    first.kill()
    first.destroy_disk()

    log, directory = shell(session, "b", "git -C nested log --format=%s; pwd").split("\n")
    assert directory.startswith(str(site.fleet.handlers["b"].data_dir))
    assert (contents(tmp_path / directory), log) == (written, "inner")


def test_a_session_clones_with_a_password_commits_on_one_handler_and_pushes_from_another(site, origin):
    session, repo = new_session(site.caller), origin.create("app", {"README": "hello\n", ".gitignore": "built\n"})
    workspace = {"repo": repo, "setup": "echo $HOME > built"}
    shell(session, "a", "echo more >> README; git commit -qam 'Say more'; echo loose > loose", workspace=workspace)
    assert saved(session) == {"README": "modified", "loose": "added"}

    built = shell(session, "b", "git push -q origin HEAD:work; cat built")
    assert built == str(home_of(site.fleet.handlers["b"], session))
    assert git(origin.root / "app", "log", "-1", "--format=%s", "work") == "Say more"
    assert not [name for name, process in site.fleet.local.processes.items() if PASSWORD in process.log]


@pytest.mark.parametrize(
    ("fields", "last_step", "expected"),
    [
        pytest.param({}, {"hold": "stop"}, ABORTED, id="stopped"),
        pytest.param({"max_duration_ms": int(scaled(6000))}, {"hold": "x"}, failed("max_duration_exceeded"), id="late"),
        pytest.param({}, {"error": 400}, failed("request_refused"), id="failed"),
    ],
)
def test_a_turn_that_ends_badly_leaves_its_files_and_its_conversation_to_the_next(site, fields, last_step, expected):
    session, word = new_session(site.caller), unique("word")
    reply = session.run_later(script({"shell": f"echo {word} > note.txt"}, last_step), pool="a", **fields)
    if expected == ABORTED:
        eventually(lambda: site.model.held("stop"))
        session.call("stop")
    assert ending(reply.result()) == expected

    site.model.reset()
    assert shell(session, "b", "cat note.txt") == word
    assert word in site.model.requests[0].text


def test_work_in_an_ignored_worktree_that_claude_entered_is_committed_on_another_handler(site, origin):
    session, repo = new_session(site.caller), origin.create("app", {".gitignore": ".claude/worktrees/\n"})
    steps = script({"tool": "EnterWorktree", "input": {"name": "w"}}, {"shell": "echo PLUM > note.txt"})
    assert ending(session.run(steps, pool="a", workspace={"repo": repo})) == ENDED
    # Another machine would not have this path, to which the CLI goes back if it can.
    shutil.rmtree(site.fleet.handlers["a"].data_dir / "workspaces" / session_key("claude", session.id))
    enter = 'cd "$(git worktree list --porcelain | sed -n "s/^worktree //p" | tail -n 1)"'
    output = shell(session, "b", f"({enter}; git add .; git commit -qm Note; git show HEAD:note.txt; pwd)")
    note, directory = output.split("\n")
    assert (note, directory.endswith("/.claude/worktrees/w")) == ("PLUM", True)
    assert directory.startswith(str(site.fleet.handlers["b"].data_dir))


def test_a_setup_that_failed_is_replaced_without_naming_the_repository_again(site, origin):
    session, repo = new_session(site.caller), origin.create("app", {"README": "hello"})
    assert ending(session.run(pool="a", workspace={"repo": repo, "setup": "false"})) == failed("workspace_setup_failed")
    assert shell(session, "b", "cat README built", workspace={"setup": "echo ! > built"}) == "hello!"


def test_a_file_that_a_hook_writes_is_saved_though_no_tool_ran(site):
    session = new_session(site.caller)
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    assert ending(session.run(pool="a", options={"settings": {"hooks": hooks}})) == ENDED
    assert saved(session) == {"hooked": "added"}


def test_a_file_that_a_codex_subagent_writes_is_saved_though_no_frame_tells_of_it(site):
    session = new_session(site.caller, "codex")
    helper = script({"shell": "touch delegated"}, {"hold": "delegated"})
    spawn = {"tool": "spawn_agent", "namespace": "multi_agent_v1", "input": {"message": helper}}
    reply = session.run_later(script(spawn, {"hold": "finish"}), pool="a")
    eventually(lambda: site.model.held("delegated"))
    site.model.release("finish")
    assert ending(reply.result()) == ENDED
    assert "function_execution_start" not in [frame["type"] for frame in session.events()]
    assert saved(session) == {"delegated": "added"}


def test_a_file_is_saved_within_seconds_while_its_command_still_runs(site):
    session, gate = new_session(site.caller), Gate(site.fleet.shared)
    reply = session.run_later(script({"shell": f"touch early; {gate.command}"}), pool="a")
    gate.wait_entered()
    written = time.monotonic()
    eventually(lambda: "early" in saved(session))
    assert time.monotonic() - written < scaled(6)  # twice the promise, for a machine that runs other tests too
    gate.open()
    assert ending(reply.result()) == ENDED


def test_a_workspace_over_its_limit_names_its_largest_files_and_keeps_what_was_saved(site, tmp_path):
    session = new_session(site.caller)
    shell(session, "a", "echo kept > small")
    huge = tmp_path / "huge.bin"  # moved in whole, or a checkpoint could save the part that still fits
    reply = session.run(script({"shell": f"head -c 2000000 /dev/urandom > {huge}; mv {huge} ."}))
    assert ending(reply) == failed("workspace_too_large")
    assert "huge.bin" in reply["result"]
    assert shell(session, "b", "ls; cat small") == "small\nkept"
    assert shell(session, "a", "ls; cat small; rm huge.bin") == "huge.bin\nsmall\nkept"


def test_a_turn_over_the_limit_loses_nothing_and_the_gitignore_that_it_advises_mends_the_session(site):
    session, word = new_session(site.caller), unique("word")
    command = f"mkdir node_modules; head -c 1500000 /dev/urandom > node_modules/big; echo {word} > app.js"
    reply = session.run(script({"shell": command}), pool="a")
    assert ending(reply) == failed("workspace_too_large")
    assert [(w["code"], "handler a " in w["message"]) for w in reply["warnings"]] == [("work_not_saved", True)]
    assert saved(session)["app.js"] == "added"

    site.model.reset()
    assert shell(session, "a", "echo node_modules > .gitignore; wc -c < node_modules/big") == "1500000"
    assert word in site.model.requests[0].text
    assert shell(session, "b", "ls; cat app.js") == f"app.js\n{word}"


def test_an_explicit_cwd_is_neither_copied_nor_changed(site, tmp_path):
    session = new_session(site.caller)
    shell(session, "a", "echo mine > note.txt", cwd=str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]
    assert shell(session, "b", "echo [$(ls)]", workspace={}) == "[]"
    assert saved(session) == {}


@pytest.mark.parametrize(
    ("workspace", "words"),
    [
        ({"repo": "--upload-pack=touch x"}, ["workspace.repo"]),
        ({"repo": "http://127.0.0.1/app", "ref": "--force"}, ["workspace.ref"]),
        ({"repo": "ext::sh -c true"}, ["workspace.repo"]),
        ({"repo": "/srv/app"}, ["workspace.repo", "TURNPIKE_REPO_PATHS"]),
        ({"repo": f"http://dev:{PASSWORD}@127.0.0.1/app"}, ["workspace.repo", "credential"]),
    ],
)
def test_a_source_that_is_not_allowed_is_refused_by_name_and_starts_no_session(site, workspace, words):
    session = new_session(site.caller)
    with refused("invocation_failed", *words):
        session.run(workspace=workspace)
    assert session.record is None
    assert PASSWORD not in site.fleet.relays[0].log


@pytest.mark.tools
def test_files_travel_through_s3_whose_keys_the_agent_never_sees(fleet, tmp_path):
    with s3_server(tmp_path) as settings:
        fleet.settings |= settings | {"agents": "claude"}
        variables = {"AWS_EC2_METADATA_DISABLED": "true"}
        fleet.add_relay(env=variables, wait=False)
        for name in "ab":
            fleet.add_handler(name, pool=name, env=variables, wait=False)
        fleet.wait_ready()
        session = new_session(fleet.caller())

        assert settings["s3_secret_key"] not in shell(session, "a", "echo PLUM > note.txt; env")
        assert shell(session, "b", "cat note.txt") == "PLUM"
        assert saved(session) == {"note.txt": "added"}
        assert not list(fleet.nats_server.directory.rglob("OBJ_*"))
