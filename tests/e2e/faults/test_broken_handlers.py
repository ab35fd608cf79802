"""Handlers without a CLI, a login or a disk leave the queue to others."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import eventually
from tests.harness.faults import (
    packaged_cli,
    site_fixtures,
    stay_for,
    why_not_ready,
)
from tests.harness.git_server import GitServer
from tests.harness.sessions import AGENTS
from tests.harness.watched import failure, succeeded
from turnpike_core.values.units import MiB
from turnpike_dev.environment import DUMMY_KEY

pytestmark = pytest.mark.xdist_group("broken-handlers")


def prepare(fleet):
    fleet.settings["repo_paths"] = [fleet.directory / "repositories"]
    fleet.add_relay()


module_fleet, site = site_fixtures(prepare)


def test_a_broken_handler_says_why_leaves_the_queue_alone_and_comes_back_when_mended(site, tmp_path):
    clis, mount = {agent: tmp_path / agent for agent in AGENTS}, tmp_path / "mount"
    mount.write_text("not a directory")
    sessions = [site.session(agent) for agent in AGENTS]
    for session in sessions:
        session.begin()
    a = site.add_handler(
        wait=False,
        agents=AGENTS,
        env={"ANTHROPIC_API_KEY": "", "OPENAI_API_KEY": ""},
        workspace_root=mount / "workspaces",
        **{f"{agent}_executable": path for agent, path in clis.items()},
    )

    def assert_broken(*causes):
        eventually(lambda: all(cause in why_not_ready(a) and cause in a.log for cause in causes), str(causes))
        for session in sessions:
            assert (session.turn()["state"], session.turn()["phases_ms"]["starting"]) == ("queued", 0)

    assert_broken("there is no Claude Code CLI", "is not an executable file")
    for agent, path in clis.items():
        path.symlink_to(packaged_cli(agent))
    assert_broken("Claude Code is not logged in", "has no key; set OPENAI_API_KEY")

    def log_in():
        (a.home / ".claude/.claude.json").write_text(json.dumps({"primaryApiKey": DUMMY_KEY}))
        return "claude: /" in why_not_ready(a)

    config = a.home / ".codex/config.toml"
    config.write_text(config.read_text().replace('env_key = "OPENAI_API_KEY"', ""))
    eventually(log_in)  # again and again, since the CLI that is asked about its login rewrites that file
    assert_broken("cannot be written to")
    mount.unlink()
    for session in sessions:
        assert succeeded(session.ended())["handler"] == a.name

    # It breaks while it serves, and finds that out only with a turn in its hands.
    clis["claude"].unlink()
    unnoticed = site.session()
    unnoticed.begin()
    eventually(lambda: a.log.count("there is no Claude Code CLI") == 2 and unnoticed.turn()["state"] == "queued")
    sessions[1].succeed()  # Codex is still served
    clis["claude"].symlink_to(packaged_cli("claude"))
    succeeded(unnoticed.ended())
    unnoticed.assert_whole_feed(turns=1)


def test_a_login_that_keeps_being_refused_stops_its_handler_but_a_requests_own_key_does_not(site):
    def three_refusals(**fields):
        sessions = [site.session() for _ in range(3)]
        for reply in [session.play_later({"error": 401}, **fields) for session in sessions]:
            failure(reply.result(), "auth_failed")

    site.redis.delete("turnpike:handlers")  # or the turns would wait a lease for handlers that earlier tests killed
    own_login = site.add_handler()
    three_refusals(options={"env": {"ANTHROPIC_API_KEY": "the-callers-own"}})
    assert own_login.is_ready()
    three_refusals()
    assert "keeps refusing this handler's login" in why_not_ready(own_login)
    session = site.session()
    session.begin()
    keyless = site.add_handler(require_login=False)
    assert succeeded(session.ended())["handler"] == keyless.name
    three_refusals()
    assert keyless.is_ready()


@pytest.mark.parametrize("agent", AGENTS)
def test_a_turn_that_one_handlers_key_is_refused_for_goes_on_at_another(site, agent):
    bad = site.add_handler(wait=False, agents=agent, env={"ANTHROPIC_API_KEY": "revoked", "OPENAI_API_KEY": "revoked"})
    sound = site.add_handler(wait=False, agents=agent, slots=1)
    site.model.refuse(lambda request: "revoked" in str(request.headers), 401)
    bad.freeze()
    sound.wait_ready()
    (occupier := site.session(agent)).begin({"hold": "slot"})
    eventually(lambda: site.model.held("slot"))
    bad.thaw()

    (session := site.session(agent)).begin(prompt="Remember PLUM.")
    eventually(lambda: "handed the turn over" in bad.log)
    site.model.release("slot")
    succeeded(occupier.ended())
    assert succeeded(session.ended())["handler"] == sound.name
    assert site.model.requests[-1].text.count("Remember PLUM.") == 1
    session.assert_whole_feed(turns=1)
    (named,) = (found for found in site.caller.call("turnpike::fleet")["handlers"] if found["name"] == bad.name)
    assert "refused this handler's login" in named["problems"][agent]


def with_small_disk(handler, size):
    """Restart the handler with a tmpfs that only it sees as its data directory. Returns our way into that."""
    handler.kill()
    handler.data_dir.mkdir(exist_ok=True)
    mount = f'mount -t tmpfs -o size={size} tmpfs {handler.data_dir} && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if sys.platform != "linux" or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no process mounts of its own")
    handler.command = [*private, *handler.command]
    handler.environment["IS_SANDBOX"] = "1"  # it is root in there, to whom Claude Code refuses `bypassPermissions`
    handler.start()
    return Path(f"/proc/{handler.pid}/root{handler.data_dir}")


def test_a_full_disk_fails_the_turn_that_it_cannot_save_and_stops_claims_until_there_is_room(site):
    a = site.add_handler(wait=False, min_free_bytes=4 * MiB)
    disk, session = with_small_disk(a, 16 * MiB), site.session()
    session.succeed({"shell": "echo kept > saved.txt"})
    large = a.data_dir / "large"  # moved in whole, or a checkpoint could save the part that still fits
    reply = session.play({"shell": f"head -c {13 * MiB} /dev/urandom > {large}; mv {large} ."}, {"text": "all is well"})
    assert "disk" in failure(reply, "disk_full")
    assert session.saved_files() == {"saved.txt"}
    eventually(lambda: not (disk / "workspaces" / session.key).exists(), "it to make room by dropping its cache")

    (disk / "ballast").write_bytes(bytes(13 * MiB))
    eventually(lambda: "is full" in why_not_ready(a))
    session.begin({"shell": "cp saved.txt copy.txt"})
    stay_for(1, lambda: session.turn()["phases_ms"]["starting"] == 0 and session.turn()["state"] == "queued")
    (disk / "ballast").unlink()
    succeeded(session.ended())
    assert session.saved_files() == {"saved.txt", "copy.txt"}


def test_a_repository_that_does_not_fit_fails_its_turn_and_leaves_the_handler_whole(site):
    repositories = GitServer(root := site.fleet.directory / "repositories", str(root))
    repo = repositories.create("large", {"large.txt": "x" * 20 * MiB})
    a = site.add_handler(wait=False, min_free_bytes=4 * MiB)
    with_small_disk(a, 16 * MiB)
    failure(site.session().play(workspace={"repo": repo}), "disk_full")
    assert site.session().succeed()["handler"] == a.name
