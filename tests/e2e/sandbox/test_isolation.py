"""P12 with the real CLIs. Each test also runs on a plain handler, where it must find all that a sandbox hides."""

import shlex
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.harness import Fleet, sandbox, script
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending
from tests.harness.stored import stored
from tests.integration.codex_rig import MCP_SERVER
from turnpike_core.store.keys import session_key

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("isolation")]

OTHER = {"claude": "codex", "codex": "claude"}
PLACES = ("setup", "server", "command")
KEY_IN_FILE, ROTATED_KEY, KEY_IN_VARIABLE = (f"dummy-key-{word}" for word in ("in-a-file", "rotated", "in-a-variable"))


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"served {self.path}\n".encode())

    def log_message(self, *details):
        pass


@contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Story:
    """Claude and Codex each run `probe.sh` from `setup`, from an MCP server and as a command, at the same time."""

    def __init__(self, fleet, isolation, allowed, forbidden):
        self.fleet, self.is_sandboxed, self.forbidden = fleet, isolation == "sandbox", forbidden
        self.key_file, self.probe = fleet.directory / "key", fleet.shared / "probe.sh"
        self.key_file.write_text(KEY_IN_FILE)
        keys = {"ANTHROPIC_API_KEY_FILE": self.key_file, "OPENAI_API_KEY": KEY_IN_VARIABLE}
        settings = {"isolation": isolation, "allowed_domains": f"127.0.0.1:{allowed}"}
        fleet.add_relay(wait=False)
        self.handler = fleet.add_handler("a", env=sandbox.VARIABLES | keys, **settings)
        fleet.wait_ready()

        (canary := self.handler.home / "canary").write_text("file of the handler\n")
        addresses = {"HANDLERS_CANARY": canary, "KEY_FILE": self.key_file, "HANDLER": self.handler.pid}
        addresses |= {"REDIS": fleet.redis_server.port, "NATS": fleet.nats_server.port, "ENGINE": fleet.engine.port}
        addresses |= {"ALLOWED": allowed, "FORBIDDEN": forbidden}
        lines = (f"{name}={shlex.quote(str(value))}\n" for name, value in addresses.items())
        self.probe.with_name("addresses").write_text("".join(lines))
        shutil.copyfile(Path(__file__).with_name("probe.sh"), self.probe)

        self.sessions = {agent: Session(fleet.caller(), agent, **MAY_RUN_COMMANDS) for agent in OTHER}
        turns = {agent: self._start(session) for agent, session in self.sessions.items()}
        self.replies = {agent: self.sessions[agent].outcome(turn) for agent, turn in turns.items()}
        assert [ending(reply) for reply in self.replies.values()] == [ENDED] * 2, self.replies

    def workspace(self, agent):
        return self.handler.data_dir / "workspaces" / session_key(agent, self.sessions[agent].id)

    def _start(self, session):
        agent = session.agent
        probe = {place: f"bash {self.probe} {place} {agent} {OTHER[agent]} > {place}.txt 2>&1" for place in PLACES}
        serve = shlex.join([MCP_SERVER["command"], *MCP_SERVER["args"]])
        server = {"command": "bash", "args": ["-c", f"{probe['server']} < /dev/null & exec {serve}"]}
        session.fields["options"] = {"mcpServers": {"probe": server}}
        # Codex gives a server only the variables that it is told to.
        passed = ["OPENAI_API_KEY", "http_proxy", "TMPDIR"]
        session.fields["codex_config"] = {"mcp_servers": {"probe": server | {"env_vars": passed}}}
        wait = f"until [ -e {self.probe.parent}/{agent}-server-done ]; do sleep 0.1; done"
        # What the command prints goes into the feeds and the transcript, and its files into the blobs.
        command = {"shell": f"{probe['command']}; {wait}; cat command.txt"}
        return session.start(script(command), workspace={"setup": probe["setup"]})


@pytest.fixture(scope="module", params=["sandbox", "none"])
def story(request):
    directory, allowed, forbidden = sandbox.open_directory(), web_server(), web_server()
    with directory as path, allowed as allowed_port, forbidden as forbidden_port, Fleet(path) as fleet:
        yield Story(fleet, request.param, allowed_port, forbidden_port)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("agent", OTHER)
def test_a_session_reaches_its_own_files_and_the_allowed_server_and_nothing_else(story, agent, place):
    def signs_of(name):
        return {
            "workspace": f"workspace of {name}",
            "home": f"home of {name}",
            "temporary directory": f"temporary file of {name}",
            "process": f"probe.sh {place} {name}",
        }

    hidden = {f"the other's {what}": sign for what, sign in signs_of(OTHER[agent]).items()} | {
        "the name of the other's workspace": f"\n{story.workspace(OTHER[agent]).name}\n",
        "the handler's file": "file of the handler",
        "the handler's process": "process turnpike_",
        "the key's file": KEY_IN_FILE,
        "the key's variable": KEY_IN_VARIABLE,
        "Redis": "+PONG",
        "NATS": 'INFO {"server_id"',
        "the engine": "HTTP/1.1 101",
        **{f"a forbidden server {way}": f"served /{way}" for way in ("directly", "by-proxy", "by-tunnel")},
    }
    seen = (story.workspace(agent) / f"{place}.txt").read_text()

    assert [sign for sign in (*signs_of(agent).values(), "served /allowed") if sign not in seen] == [], seen
    assert {what for what, sign in hidden.items() if sign in seen} == (set() if story.is_sandboxed else set(hidden))


def test_what_the_proxy_refused_is_in_the_warnings(story):
    for reply in story.replies.values():
        warnings = [
            (one["code"], f'"127.0.0.1:{story.forbidden}"' in one["message"]) for one in reply.get("warnings", [])
        ]
        assert warnings == [("proxy_refused", True)] * (2 if story.is_sandboxed else 0), reply


def test_a_fork_cannot_see_its_parents_workspace(story):
    fork, parents = story.sessions["claude"].fork(), story.workspace("claude")
    (parents / "later").write_text("since the fork")
    command = f"cat canary-claude-command {parents}/later; true"
    assert ending(fork.run(script({"shell": command}), options={})) == ENDED
    seen = fork.last_output()
    assert ("workspace of claude" in seen, "since the fork" in seen) == (True, not story.is_sandboxed)


def test_the_model_gets_the_keys_as_they_are_rotated_and_nothing_that_is_stored_has_one(story):
    def keys_sent():
        sent = (request.headers.get("x-api-key") or request.headers["authorization"] for request in model.requests)
        return {key.removeprefix("Bearer ") for key in sent}

    model = story.fleet.model
    if story.is_sandboxed:  # Only the proxy reads a key's file.
        assert keys_sent() == {KEY_IN_FILE, KEY_IN_VARIABLE}
        model.reset()
        story.key_file.write_text(ROTATED_KEY)
        assert ending(story.sessions["claude"].run()) == ENDED
        assert keys_sent() == {ROTATED_KEY}

    places = stored(story.fleet)

    def holding(*texts):
        return {name for name, data in places.items() if any(text.encode() in data for text in texts)}

    searched = {"Redis, decompressed", "blobs, decompressed", "disks"}
    assert holding("served /allowed") >= searched
    leaks = holding(KEY_IN_FILE, ROTATED_KEY, KEY_IN_VARIABLE)
    assert leaks == set() if story.is_sandboxed else leaks >= searched
