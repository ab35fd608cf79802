"""Plays the app-server's part against Codex's protocol, with no process."""

from pathlib import Path

from tests.harness.replay import ending, resolved
from turnpike_functions.agents.codex import gate
from turnpike_functions.agents.codex.launch import Launch
from turnpike_functions.agents.codex.server import ServerProtocol
from turnpike_functions.agents.protocol import AskGate, Exit, Send

LISTED = {"data": [{"hooks": [{"command": "hook", "source": "sessionFlags", "key": "k", "currentHash": "h"}]}]}


class Server:
    """`actions` are all that the protocol has asked for."""

    def __init__(self, *, may_stay=False, **fields):
        turn = resolved(**fields)
        launch = Launch(Path("/workspace"), {"cwd": "/workspace", "config": {}}, hook="hook" if turn.is_gated else "")
        self.protocol = ServerProtocol(turn, launch, may_stay=may_stay)
        self.actions = list(self.protocol.prompt(turn))

    def begin(self):
        self.respond("initialize")
        if self.sent("hooks/list"):
            self.respond("hooks/list", LISTED)
        self.respond("thread/start", {"thread": {"id": "main"}})
        self.respond("turn/start")
        self.notify("turn/started", turn={"id": "turn"})
        return self

    def do(self, actions):
        self.actions += (new := list(actions))
        return new

    def sent(self, method):
        return [send.line for send in self.of(Send) if send.line.get("method") == method]

    def of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def respond(self, method, result=None, error=None):
        body = {"error": {"message": error}} if error else {"result": result or {}}
        return self.do(self.protocol.receive({"id": self.sent(method)[-1]["id"], **body}, 0))

    def notify(self, method, **params):
        return self.do(self.protocol.receive({"method": method, "params": {"threadId": "main"} | params}, 0))

    def request(self, request_id, method, **params):
        line = {"id": request_id, "method": method, "params": {"threadId": "main", "cwd": "/workspace"} | params}
        return self.do(self.protocol.receive(line, 0))

    def hook(self, call_id, tool="Bash", given=None, **params):
        question = {"tool_use_id": call_id, "tool_name": tool, "tool_input": given or {"command": "ls"}} | params
        return self.request(f"hook-{call_id}", gate.ASKS, **question)

    def rule(self, verdict, asked=None):
        return self.do(self.protocol.gate_answered(asked or self.of(AskGate)[-1], verdict))

    def complete(self, status="completed"):
        return self.notify("turn/completed", turn={"id": "turn", "status": status})

    def exit(self, status=0):
        return ending(self.protocol.exited(Exit(status)))
