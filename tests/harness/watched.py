"""A session that a test follows through faults: it runs scripts, and a consumer collects its frames from the start."""

from tests.harness import eventually, script
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending, failed, unique
from turnpike_core.store.keys import session_key


class WatchedSession(Session):
    def __init__(self, caller, agent="claude", session_id=None, **fields):
        super().__init__(caller, agent, session_id, **{"iii_context": False, **MAY_RUN_COMMANDS, **fields})
        self.key = session_key(agent, self.id)
        self.collected = self.bind()
        self.turn_id = None
        """Its latest turn's."""

    def begin(self, *steps, **fields):
        self.start(**self._request(steps, fields))

    def play(self, *steps, **fields):
        return self.run(**self._request(steps, fields))

    def play_later(self, *steps, **fields):
        return self.run_later(**self._request(steps, fields))

    def succeed(self, *steps, **fields):
        return succeeded(self.play(*steps, **fields))

    def turn(self):
        return self.result(self.turn_id)

    def ended(self):
        return self.outcome(self.turn_id)

    def saved_files(self):
        return {file["path"] for file in self.call("workspace::diff")["files"]}

    def assert_whole_feed(self, turns):
        """The consumer has all that is stored, from `seq` 0, with one pair of closing frames for each turn."""
        self.collected.wait_for("agent_end", count=turns)
        stored = self.replay()
        eventually(lambda: len(self.collected.payloads) >= len(stored))
        assert [payload["seq"] for payload in stored] == list(range(len(stored)))
        assert [{name: payload[name] for name in stored[0]} for payload in self.collected.payloads] == stored
        assert (self.collected.types.count("turn_end"), self.collected.types.count("agent_end")) == (turns, turns)

    def _request(self, steps, fields):
        self.turn_id, prompt = unique("turn"), fields.get("prompt", "Go.")
        return fields | {"prompt": f"{prompt} {script(*steps)}" if steps else prompt, "turn_id": self.turn_id}


def succeeded(reply):
    __tracebackhide__ = True
    assert ending(reply) == ENDED, reply
    return reply


def failure(reply, code):
    """The message of a reply that must have failed with this code."""
    __tracebackhide__ = True
    assert ending(reply) == failed(code), reply
    return reply["result"]
