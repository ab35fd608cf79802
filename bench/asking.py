"""An agent that asks a person about one call. The call adds its arguments to `LOG`, as a line of JSON."""

import json

from turnpike_core.contract.turns import Outcome
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    Allow,
    AskGate,
    Ending,
    Exit,
    Finished,
    Later,
    Verdict,
)
from turnpike_functions.turn.resolve import ResolvedTurn

LOG = "calls.jsonl"
MARK = b"prompt"


class AskingProtocol(AgentProtocol):
    native_id, prompt_mark = "", MARK

    def __init__(self, native_id: str, args: JsonObject) -> None:
        self.native_id, self._args = native_id, args

    def prompt(self, turn: ResolvedTurn) -> Actions:
        self._log = turn.cwd / LOG
        yield AskGate("request", "claude::Bash", self._args, for_policy=False, for_person="approval")

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        if isinstance(verdict, Allow):
            with self._log.open("a") as log:
                print(json.dumps(asked.args), file=log)
        yield Finished(Ending(Outcome(result="done"), unfinished=isinstance(verdict, Later)))

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        return ()

    def interrupt(self) -> Actions:
        return ()

    def hand_over(self) -> Actions:
        return ()

    def exited(self, exit: Exit) -> Actions:
        raise exit.failure("The asking agent")
