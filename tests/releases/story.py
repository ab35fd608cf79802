"""What a recorded deployment was asked to do. Each agent has these sessions:

stays, moves   three turns in a clone, with a commit, a stash, an ignored file and a pack for each turn
ended          a turn that succeeded, one that failed and one that was stopped
busy           one turn done, one queued and one waiting behind it
expired        one turn, and then its retention ran out
"""

import re

from tests.harness import eventually, script
from tests.harness.git_server import CREDENTIALS_ENV
from tests.harness.sessions import ABORTED, AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending

# The clone cache is named after the URL, so that must not hold a port. `git_env` leads git to the loopback server.
REPO = "http://git.example.invalid/app"
REPO_FILES = {"README": "as cloned\n", ".gitignore": "*.local\n"}
ROUTED_CWD = "/Users/ada/app"
LIVE_SETTINGS = {
    "pools": {"batch": {"max_running": 3}, "elsewhere": {}},
    "routes": [{"cwd_prefix": ROUTED_CWD, "workspace": {"repo": REPO}}],
}
SETTINGS = {"repo_transports": "http"}

_WORK_IN_A_CLONE = (
    "echo one > notes; git add notes; git commit -qm 'Add notes'; echo kept > cache.local",
    "echo stashed >> README; git stash -q; echo two >> notes; mkdir empty; ln -s notes link",
    "echo three >> notes; printf 'echo it runs' > tool; chmod +x tool; printf '\\0\\377' > 'naïve name'",
)
_COUNTER = re.compile(r"^turnpike_(?:\w+_total|phase_seconds_\w+)\{.*", re.MULTILINE)


def git_env(origin):
    rewrite = {"GIT_CONFIG_KEY_1": f"url.{origin.address}/app.insteadOf", "GIT_CONFIG_VALUE_1": REPO}
    return CREDENTIALS_ENV | rewrite | {"GIT_CONFIG_COUNT": "2"}


def session(caller, agent, name):
    return Session(caller, agent, name, iii_context=False, **MAY_RUN_COMMANDS)


def counters(relay):
    return sorted(_COUNTER.findall(relay.get("/metrics")[1]))


def pool_limits(caller):
    return {pool["name"]: pool.get("max_running") for pool in caller.call("turnpike::fleet")["pools"]}


def let_sessions_expire(caller):
    """The relay must have a short `session_retention_seconds`."""
    for agent in AGENTS:
        expired = session(caller, agent, "expired")
        assert ending(expired.run(script({"shell": "touch gone"}))) == ENDED
        eventually(lambda expired=expired: expired.status().get("expired"))


class Story:
    def __init__(self, caller):
        self._caller = caller
        self.requests = {agent: {} for agent in AGENTS}
        """Each turn's request, by agent and turn id."""

    def run_turns(self, model):
        for agent in AGENTS:
            for name in ("stays", "moves"):
                workspace = {"repo": REPO, "setup": "echo ran >> setup.local"}
                for command in _WORK_IN_A_CLONE:
                    assert ending(self._run(agent, name, {"shell": command}, workspace=workspace)) == ENDED
            for name in ("busy", "ended"):
                assert ending(self._run(agent, name, {"shell": "echo one > notes"})) == ENDED
            assert self._run(agent, "ended", {"error": 429})["is_error"]
            stopped, ended = self._start(agent, "ended", {"hold": agent}), session(self._caller, agent, "ended")
            eventually(lambda agent=agent: model.held(agent))
            ended.call("stop")
            assert ending(ended.outcome(stopped)) == ABORTED

    def queue_turns(self):
        """No handler may be running."""
        for agent in AGENTS:
            self._start(agent, "busy", {"shell": "echo two >> notes"})
            self._start(agent, "busy", {"shell": "echo three >> notes; cat notes"}, on_busy="enqueue")

    def questions(self):
        """Calls that read all that a caller can read, as function ids and payloads."""
        for agent, requests in self.requests.items():
            yield f"{agent}::sessions::list", {}
            yield f"{agent}::status", {"session_id": "expired"}
            for name in ("stays", "moves", "ended", "busy"):
                yield f"{agent}::status", {"session_id": name}
                yield f"{agent}::workspace::diff", {"session_id": name}
                for feed in ("agent", "raw"):
                    yield f"{agent}::events::list", {"session_id": name, "feed": feed}
            for turn_id in requests:
                yield f"{agent}::result", {"turn_id": turn_id}

    def _start(self, agent, name, step, **fields):
        requests, ours = self.requests[agent], session(self._caller, agent, name)
        turn_id = f"{name}-{1 + sum(request['session_id'] == name for request in requests.values())}"
        prompt = f"Prompt of {turn_id}. {script(step, {'text': f'Answer of {turn_id}.'})}"
        requests[turn_id] = {"session_id": name, "turn_id": turn_id, "prompt": prompt, **ours.fields, **fields}
        assert ours.call("start", **requests[turn_id])["started"]
        return turn_id

    def _run(self, agent, name, step, **fields):
        return session(self._caller, agent, name).outcome(self._start(agent, name, step, **fields))
