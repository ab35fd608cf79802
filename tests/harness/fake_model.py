"""Has a fake CLI follow the script in its prompt, as a real one does with the scripted model."""

import asyncio
import json
from collections import Counter
from dataclasses import astuple, dataclass

from tests.harness.sessions import CLAUDE_REQUEST_USD
from tests.harness.waiting import TIMEOUT, scaled
from turnpike_core.contract import frames
from turnpike_core.contract.turns import Outcome
from turnpike_dev.model.scripts import HistoryItem, locate
from turnpike_functions.agents.protocol import Allow, Ending, Later
from turnpike_functions.hosts.base import Command
from turnpike_functions.turn.resolve import ResolvedTurn


@dataclass(frozen=True)
class FakeRequest:
    turn: ResolvedTurn
    text: str
    """The turn's iii context, and the whole conversation."""


class FakeModel:
    """`play` is a `behave` for a `FakeDriver`. It knows the keys `text`, `repeat`, `chunks`, `shell` and `hold`.

    In a turn that waits for input, a command needs approval unless the gate decides, and a `tool` asks the
    `questions` of its `input`, or if it has none, asks about a plan.

    The other methods are those of `ScriptedModel`, and may be called from any thread.
    """

    def __init__(self):
        self.requests, self.messages = [], []
        """`messages` are the steering messages that any CLI has been given, whether or not the model has had them."""
        self.changes_calls = False
        """Whether the model adds a comment to each command, as one might that is asked to repeat a call."""
        self._waiting, self._released = Counter(), set()

    def held(self, name):
        return self._waiting[name]

    def release(self, name):
        self._released.add(name)

    def reset(self):
        """Whatever is held is answered, since it waits on the old set."""
        released, self._released = self._released, set()
        released.update(list(self._waiting))
        self.requests.clear()
        self.messages.clear()
        self.changes_calls = False

    async def play(self, cli):
        _remember(cli, "prompt", cli.turn.prompt)
        cli.on_message, answers = self.messages.append, 0
        while True:
            cli.take_messages()
            history = _history(cli)
            said = [cli.turn.spec.iii_context or "", *(item.value for item in history)]
            self.requests.append(FakeRequest(cli.turn, "\n".join(said)))
            step = (position := locate(history)).step
            if step.hold:
                await self._wait(step.hold)
            answers += 1
            if text := "".join(step.deltas):
                _say(cli, step.deltas)
            cost = answers * CLAUDE_REQUEST_USD * cli.contract.reports_cost
            if step.shell and self.changes_calls:
                step = step.model_copy(update={"shell": f"{step.shell} # changed"})
            if step.calls:
                if isinstance(await _call(cli, position.call_id("call"), step), Later):
                    return Ending(Outcome(num_turns=answers, cost_usd=cost), unfinished=True)
            elif not cli.take_messages(at_end=True):
                cli.emit({"type": "result", "result": text})
                return Ending(Outcome(result=text, num_turns=answers, cost_usd=cost))

    async def _wait(self, name):
        released = self._released
        self._waiting[name] += 1
        try:
            while name not in released:
                await asyncio.sleep(0.01)
        finally:
            self._waiting[name] -= 1


def _remember(cli, kind, value):
    with cli.transcript.open("a") as transcript:
        print(json.dumps(astuple(HistoryItem(kind, value))), file=transcript)


def _history(cli):
    lines = map(json.loads, cli.transcript.read_text().splitlines())
    return [HistoryItem(*line) for line in lines if isinstance(line, list)]


def _say(cli, deltas):
    _remember(cli, "text", text := "".join(deltas))
    for delta in deltas[:-1]:
        cli.emit({"type": "delta", "text": delta})
    about = {"stop_reason": "end", "usage": None, "model": "fake", "provider": "fake", "timestamp": 0}
    message = frames.AssistantMessage(role="assistant", content=[frames.Text(type="text", text=text)], **about)
    cli.emit({"type": "assistant"}, [frames.message_complete(message)])


async def _call(cli, call_id, step):
    function_id, args = f"fake::{step.tool or 'shell'}", step.input or {"command": step.shell}
    _remember(cli, "call", call_id)
    cli.emit({"type": "call"}, [frames.execution_start(call_id, function_id, args)])
    verdict, turn = Allow(), cli.turn
    if turn.is_gated or turn.waits_for_input:
        questions = [question["question"] for question in args.get("questions", [])]
        kind = "question" if questions else "plan" if step.tool else None if turn.is_gated else "approval"
        fields = {"call_id": call_id, "for_policy": turn.is_gated, "for_person": kind, "questions": questions}
        verdict = await cli.ask(function_id, args, **fields)
    match verdict:
        case Later():
            return verdict
        case Allow() if step.shell:
            command = Command(("sh", "-c", step.shell), turn.cwd, merge_stderr=True)
            status, output = await cli.job.run(command, scaled(TIMEOUT))
        case _:
            _remember(cli, "text", repr(verdict))
            status, output = int(not isinstance(verdict, Allow)), repr(verdict).encode()
    _remember(cli, "result", call_id)
    end = frames.execution_end(call_id, function_id, [output.decode()], is_error=status != 0, duration_ms=0)
    cli.emit({"type": "output"}, [end])
    return verdict
