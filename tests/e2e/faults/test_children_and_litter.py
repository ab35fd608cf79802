"""What a handler starts ends with it, and what an agent leaves on its disk harms neither it nor another turn."""

from pathlib import Path

import pytest

from tests.harness import eventually, scaled
from tests.harness.faults import are_gone, site_fixtures
from tests.harness.git_server import CREDENTIALS_ENV, SSH_ENV, bad_link, git_server
from tests.harness.litter import AWKWARD_TREE, MANY_FILES
from tests.harness.sessions import ABORTED, AGENTS, ending, unique
from tests.harness.watched import failure, succeeded
from turnpike_core.runtime.trees import remove
from turnpike_dev import services

pytestmark = pytest.mark.xdist_group("children-and-litter")

IDENTITY = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


def prepare(fleet):
    fleet.settings |= {"repo_transports": "http,ssh"}
    fleet.add_relay()


module_fleet, site = site_fixtures(prepare)


def test_a_silent_ssh_server_ends_its_turns_by_name_and_no_git_outlives_a_killed_handler(site):
    handler = site.add_handler(pool=(pool := unique("pool")), idle_seconds=scaled(2), env=SSH_ENV)
    with bad_link() as link:
        fields = {"pool": pool, "workspace": {"repo": f"ssh://git@127.0.0.1:{link.port}/app"}}
        for reply in [site.session(**fields).play_later() for _ in range(3)]:
            assert "idle_seconds" in failure(reply.result(), "workspace_failed")

        before = link.connections
        site.session(**fields).begin()
        eventually(lambda: link.connections > before)
        children = site.fleet.local.strays()
        handler.kill()
        assert len(children) >= 3  # the guard, git and ssh
        eventually(lambda: are_gone(children), timeout=2)


def test_both_agents_and_a_setup_can_commit_on_a_new_machine_and_a_setup_that_never_ends_can_be_ended(
    site, tmp_path, monkeypatch
):
    scripted = services.agent_environment

    def anonymous(*arguments):
        return {name: value for name, value in scripted(*arguments).items() if name not in IDENTITY}

    monkeypatch.setattr(services, "agent_environment", anonymous)
    settings = {"agents": "claude,codex", "git_name": "Our Bot", "git_email": "bot@example.invalid"}
    site.add_handler(pool=(pool := unique("pool")), env=CREDENTIALS_ENV, **settings)
    commit = "git commit -q --allow-empty -m Work"
    with git_server(tmp_path) as origin:
        repo = origin.create("app", {"f": "1"})
        origin.link("app", {"lib": ("../missing", "app")})
        for agent in AGENTS:
            session = site.session(agent, pool=pool, workspace={"repo": repo, "setup": commit})
            reply = session.succeed({"shell": f"{commit}; git log -2 --format='%an %cn %ae'"})
            assert session.last_output().split("\n") == ["Our Bot Our Bot bot@example.invalid"] * 2
            assert "submodule_not_fetched" in [warning["code"] for warning in reply["warnings"]]

    session = site.session(pool=pool, workspace={"setup": (gate := site.gate()).command})
    reply = session.play_later()
    gate.wait_entered()
    session.call("stop")
    assert ending(reply.result()) == ABORTED
    failure(session.play(max_duration_ms=500), "max_duration_exceeded")


def test_litter_and_a_deleted_sessions_deep_directory_leave_the_handler_and_its_other_turns_running(site, request):
    handler = site.add_handler(pool=(pool := unique("pool")), warm_processes=0)
    request.addfinalizer(lambda: remove(handler.data_dir))  # pytest could not
    neighbour, gate = site.session(pool=pool), site.gate()
    running = neighbour.play_later(gate.step)
    gate.wait_entered()

    def littered(in_tmpdir):
        session = site.session(pool=pool)
        session.succeed({"shell": f"echo '*' > .gitignore; pwd; {AWKWARD_TREE}; cd $TMPDIR; pwd; {in_tmpdir}"})
        workspace, temporary = map(Path, session.last_output().split("\n")[:2])
        assert ((workspace / "deep").exists(), temporary.exists()) == (True, False)
        return session, workspace

    first, workspace = littered(f"{AWKWARD_TREE}; {MANY_FILES}")
    first.call("sessions::delete")
    eventually(lambda: not workspace.exists())
    gate.open()
    succeeded(running.result())

    second, workspace = littered("true")
    handler.kill()
    second.call("sessions::delete")
    (handler.data_dir / "sessions" / "turnpike" / ".DS_Store").write_bytes(b"\xff\0")
    handler.start()
    eventually(lambda: not workspace.exists())
    neighbour.succeed()
    assert handler.log.count(".DS_Store") == 1
