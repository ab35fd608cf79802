"""A sandboxed session's git, with a password that only its handler has."""

import base64

import pytest

from tests.harness import sandbox
from tests.harness.fleet import Fleet
from tests.harness.git_server import CREDENTIALS_ENV, PASSWORD, USER, git, git_server
from turnpike_dev.model import script

pytestmark = pytest.mark.tools

# Each is a call of its own, since the model is shown only the start of a long output.
LOOKING = (
    "git config --list",
    "cat /proc/*/environ | tr '\\0' '\\n' | sort -u",
    "git config remote.origin.url | sed s/^/url=/ | git credential fill",
)


def test_a_session_clones_commits_and_pushes_and_never_sees_the_password(tmp_path):
    with git_server(tmp_path) as server, sandbox.open_directory() as directory, Fleet(directory) as fleet:
        repo = server.create("app", {"README": "first"})
        fleet.add_relay(repo_transports="http", wait=False)
        settings = {"isolation": "sandbox", "agents": "claude", "repo_transports": "http", "allow_git_push": True}
        fleet.add_handler(
            "a", env=CREDENTIALS_ENV, allowed_domains=server.address.removeprefix("http://"), wait=False, **settings
        )
        fleet.wait_ready()
        caller = fleet.caller()

        def run(*commands, **more):
            prompt = script(*({"shell": f"({command}) 2>&1; true"} for command in commands), {"text": "done"})
            request = {"session_id": "s", "prompt": prompt, "permission_mode": "bypassPermissions"}
            return caller.call("claude::run", request | more)

        first = run(*LOOKING, workspace={"repo": repo, "setup": f"git clone -q {repo} /tmp/by-setup"})
        assert (first["result"], first.get("warnings")) == ("done", None)
        server.commit("app", {"README": "second"})
        work = "git pull -q; cp README copy; git add copy; git commit -qm Copy"
        traced_push = "GIT_TRACE_CURL=1 GIT_TRACE_CURL_NO_DATA=1 GIT_TRACE_REDACT=0 git push"
        second = run(f"{work}; {traced_push}; curl -si {repo}/HEAD; git ls-remote https://elsewhere.invalid/app")

        assert git(tmp_path / "app", "show", "HEAD:copy") == "second"
        [warning] = second["warnings"]
        assert (warning["code"], 'add "elsewhere.invalid"' in warning["message"]) == ("proxy_refused", True)
        seen = fleet.model.requests[-1].text
        assert f"remote.origin.url={repo}" in seen
        assert "ANTHROPIC_BASE_URL=" in seen
        assert "Send header: POST" in seen
        assert "401 Unauthorized" in seen  # The allowed port is reached, but without the password.
        for secret in (PASSWORD, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
            assert secret not in seen + str(fleet.logs())
