"""One session as a caller drives it, and the questions that tests ask about what it left behind."""

import uuid
from contextlib import contextmanager

import pytest

from tests.harness import InvocationError, eventually, scaled

AGENTS = ("claude", "codex")
# Each agent ignores the other's field.
MAY_RUN_COMMANDS = {"permission_mode": "bypassPermissions", "sandbox_mode": "danger-full-access"}
CLAUDE_REQUEST_USD = 0.0006  # what Claude Code makes of one answer from the scripted model


def unique(word="id"):
    return f"{word}-{uuid.uuid4().hex[:12]}"


class Session:
    def __init__(self, caller, agent="claude", session_id=None, **fields):
        """`fields` go into each of its requests."""
        self.caller, self.agent, self.fields = caller, agent, fields
        self.id = unique("session") if session_id is None else session_id

    def call(self, verb, **fields):
        return self.caller.call(f"{self.agent}::{verb}", {"session_id": self.id, **fields})

    def run(self, prompt="hi", **fields):
        return self.call("run", prompt=prompt, **self.fields | fields)

    def run_later(self, prompt="hi", **fields):
        payload = {"session_id": self.id, "prompt": prompt, **self.fields, **fields}
        return self.caller.call_later(f"{self.agent}::run", payload)

    def start(self, prompt="hi", **fields):
        """The id of the turn, which must be admitted."""
        reply = self.call("start", prompt=prompt, **self.fields | fields)
        assert reply["started"], reply
        return reply["turn_id"]

    def result(self, turn_id, **fields):
        return self.caller.call(f"{self.agent}::result", {"turn_id": turn_id, **fields})

    def settled(self, turn_id):
        result = self.result(turn_id, wait_ms=int(scaled(50) * 1000))
        assert result["state"] == "settled", result
        return result

    def outcome(self, turn_id):
        return self.settled(turn_id)["outcome"]

    def fork(self, **fields):
        return Session(self.caller, self.agent, self.call("sessions::fork", **fields)["session_id"], **self.fields)

    def open_input(self, after=None):
        """The input that the session waits for, once it has one other than `after`."""
        return eventually(lambda: [found for found in self.call("inputs::list")["inputs"] if found != after])[0]

    def parked(self):
        """The input, once its turn has left its handler."""
        eventually(lambda: {"state": "needs_input", "handler": None}.items() <= self.status().get("turn", {}).items())
        return self.open_input()

    def respond(self, asked, decision="allow", **fields):
        return self.caller.call(
            f"{self.agent}::respond", {"input_id": asked["input_id"], "decision": decision, **fields}
        )

    def frame_types(self):
        return [frame["type"] for frame in self.events()]

    def status(self):
        return self.call("status")

    @property
    def record(self):
        return self.status()["record"]

    def bind(self, feed="agent"):
        return self.caller.bind(f"{self.agent}::{feed}-event", self.id)

    def replay(self, feed="agent", **fields):
        """The stored feed, as payloads."""
        payloads, page = [], {"has_more": True, "next_seq": 0}
        while page["has_more"]:
            page = self.call("events::list", feed=feed, from_seq=page["next_seq"], **fields)
            payloads += page["events"]
        return payloads

    def events(self, feed="agent"):
        return [payload["event"] for payload in self.replay(feed)]

    def last_output(self):
        """What the latest tool call printed."""
        ends = [frame for frame in self.events() if frame["type"] == "function_execution_end"]
        return "".join(block["text"] for block in ends[-1]["result"]["content"]).strip()


@contextmanager
def refused(code, *words):
    """Expect a bus error with this code, whose message has each of the words."""
    with pytest.raises(InvocationError) as raised:
        yield
    assert raised.value.code == code, raised.value.message
    for word in words:
        assert word in raised.value.message


def ending(reply):
    return reply["stop_reason"], reply["is_error"], reply.get("error_code")


ENDED, ABORTED = ("end", False, None), ("aborted", False, None)


def failed(code=None):
    return "error", True, code


def set_live(caller, **settings):
    """Replace Turnpike's live settings as an operator does, and wait until the pools' limits hold."""
    caller.call("configuration::set", {"id": caller.prefix, "value": settings})
    caller.call("turnpike::on-config-change")

    def in_force():
        pools = {pool["name"]: pool.get("max_running") for pool in caller.call("turnpike::fleet")["pools"]}
        wanted = {name: limits.get("max_running") for name, limits in settings.get("pools", {}).items()}
        return pools == dict.fromkeys(pools) | wanted

    eventually(in_force, "the pools' limits to be in force")


def subagent(prompt, *, background):
    """A step of a script that gives a subagent this prompt."""
    task = {"description": "help", "prompt": prompt, "subagent_type": "general-purpose"}
    return {"tool": "Agent", "input": task | {"run_in_background": background}}


SUBAGENTS = {
    "claude": [subagent("PLUM's helper", background=False)],
    "codex": [{"tool": "spawn_agent", "namespace": "multi_agent_v1", "input": {"message": "PLUM's helper"}}],
    "opencode": [
        {"tool": "task", "input": {"description": "a", "prompt": "PLUM's helper", "subagent_type": "general"}}
    ],
}
"""For each agent that has subagents, the steps of a script that start one."""


def listed(session, **query):
    """A page of the ids of the agent's sessions, and the cursor to the next."""
    page = session.caller.call(f"{session.agent}::sessions::list", query)
    return [record["session_id"] for record in page["sessions"]], page["next_cursor"]
