"""An agent whose CLI is a coroutine of the test's, and the host that runs it in the test's own event loop."""

import asyncio
import json
import tempfile
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.agents import AGENTS
from turnpike_core.contract.turns import Outcome
from turnpike_core.runtime.tasks import forever
from turnpike_functions.agents.borrowed import Renaming
from turnpike_functions.agents.driver import Driver, Program
from turnpike_functions.agents.protocol import AgentProtocol, AskGate, Emit, Ending, Finished, Send, Spent, WithdrawAsk
from turnpike_functions.guard import Guard
from turnpike_functions.hosts.base import Command
from turnpike_functions.hosts.local import LocalHost


async def answer(cli):
    return Ending(Outcome(result="done", num_turns=1))


class FakeCli:
    """A `Child` that runs `behave(self)` for its prompt, to get its `Ending`. If that raises, so does `read`."""

    pid = unread_bytes = unsent_bytes = 0
    status, stderr = None, b""
    is_alive = property(lambda self: self.status is None)

    def __init__(self, driver, turn, job):
        self.turn, self.job, self.scratch, self.contract = turn, job, job.scratch, driver.entry.contract
        self.native_id, self.prompt_mark = turn.native_id or str(uuid.uuid4()), uuid.uuid4().hex
        self.transcript = driver.home / f"{self.native_id}.jsonl"
        self.interrupted, self.asked_to_hand_over, self.closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.heeds_interrupts = True
        self.on_message = lambda prompt: None
        self.messages, self.verdicts = [], {}
        """The steering messages that it has yet to `take_messages`, and the verdicts that it waits for."""
        self._driver, self._output, self._work = driver, asyncio.Queue(), None

    def emit(self, line, frames=()):
        self._print(line=line, frames=list(frames))

    def spend(self, model, cost_usd=None, **tokens):
        self._print(spent={"model": model, "tokens": tokens, "cost_usd": cost_usd})

    async def ask(self, function_id, args, **fields):
        """The verdict on a call. If this is cancelled, the question is withdrawn."""
        verdict = self.verdicts[request_id := uuid.uuid4().hex] = asyncio.Future()
        self._print(ask={"request_id": request_id, "function_id": function_id, "args": args, **fields})
        try:
            return await verdict
        finally:
            self._print(withdraw=request_id)

    def take_messages(self, *, at_end=False):
        """Write the steering messages that are due into the transcript. Returns whether there were any."""
        due = [message for message in self.messages if at_end or not message.at_end]
        self.messages = [message for message in self.messages if message not in due]
        with self.transcript.open("a") as transcript:
            transcript.writelines(json.dumps(["prompt", f"{message.prompt} ({message.id})"]) + "\n" for message in due)
        return bool(due)

    def exit(self, status):
        self.status = status
        self._output.put_nowait(b"")

    async def read(self):
        if isinstance(output := await self._output.get(), Exception):
            raise output
        return output

    def write(self, data):
        match json.loads(data)["order"]:
            case "prompt":
                self._driver.prompts.append("(carried on)" if self.turn.continuing else self.turn.spec.prompt)
                self._work = asyncio.create_task(self._run())
            case "hand_over":
                self.asked_to_hand_over.set()
            case "interrupt":
                self.interrupted.set()
                if self.heeds_interrupts and self._work.cancel():
                    self._finish(Ending(Outcome().aborted()))

    def close_input(self):
        pass

    def send_signal(self, number, *, to_group=False):
        self.exit(-number)

    async def close(self):
        if self._work:
            self._work.cancel()
        self.closed.set()

    async def _run(self):
        await asyncio.sleep(0)  # As with a real agent, the prompt is not in the transcript at once.
        with self.transcript.open("a") as transcript:
            transcript.write(f'"{self.prompt_mark}"\n')
        try:
            self._finish(await self._driver.behave(self))
        except Exception as error:
            self._output.put_nowait(error)

    def _finish(self, ending):
        self._print(outcome=ending.outcome.model_dump(mode="json"), unfinished=ending.unfinished)

    def _print(self, **fields):
        self._output.put_nowait(json.dumps(fields).encode() + b"\n")


class FakeProtocol(AgentProtocol):
    acts_unseen = True
    native_id = prompt_mark = None

    def __init__(self, cli):
        self.native_id, self.prompt_mark = cli.native_id, cli.prompt_mark.encode()
        self._cli = cli

    def prompt(self, turn):
        yield Send({"order": "prompt"})

    def interrupt(self):
        yield Send({"order": "interrupt"})

    def hand_over(self):
        yield Send({"order": "hand_over"})

    def steer(self, message):
        self._cli.messages.append(message)
        self._cli.on_message(message.prompt)
        return ()

    def steer_marks(self, message):
        return (message.id.encode(),)

    def gate_answered(self, asked, verdict):
        if not (awaited := self._cli.verdicts[asked.request_id]).done():
            awaited.set_result(verdict)
        return ()

    def receive(self, line, at_ms):
        if "outcome" in line:
            yield Finished(Ending(Outcome.model_validate(line["outcome"]), line["unfinished"]))
        elif "ask" in line:
            yield AskGate(**line["ask"])
        elif "spent" in line:
            yield Spent(**line["spent"])
        elif "withdraw" in line:
            yield WithdrawAsk(line["withdraw"])
        else:
            yield Emit(line["line"], line["frames"])

    def exited(self, exit):
        raise exit.failure("The fake CLI")


@dataclass(frozen=True)
class FakeCommand(Command):
    cli: FakeCli = None


class FakeDriver(Driver):
    """It serves the named agent's contract."""

    def __init__(self, name, settings, home, behave):
        super().__init__(AGENTS[name], settings, {AGENTS[name].home_variable: str(home)})
        self.behave, self.prompts = behave, []
        home.mkdir(parents=True, exist_ok=True)

    def locate(self, named):
        return Path("fake")

    async def login_problem(self, turn, job):
        return None

    def transcript_files(self, native_id):
        return [path.name for path in self.home.glob(f"{native_id}.jsonl")]

    def forget(self, native_id):
        (self.home / f"{native_id}.jsonl").unlink(missing_ok=True)

    def renaming(self, borrowed):
        return Renaming(native_id := str(uuid.uuid4()), [(borrowed.native_id, native_id)])

    async def prepare(self, turn, job):
        await job.make_scratch()
        cli = FakeCli(self, turn, job)
        return Program(FakeCommand((), turn.cwd, cli=cli), FakeProtocol(cli))


class NoGuard(Guard):
    """A guard's process acts when its handler is frozen or gone, which a handler in the test's process never is."""

    def __init__(self):
        pass

    async def died(self):
        await forever()

    def cover_children(self):
        pass

    def tell(self, order, tag, value=None):
        pass


class FakeHost(LocalHost):
    """Other programs, such as `workspace.setup`, really run."""

    @classmethod
    @asynccontextmanager
    async def open(cls):
        with tempfile.TemporaryDirectory(prefix="tp-") as scratch:
            yield cls(NoGuard(), Path(scratch))

    async def spawn(self, command, job, on_stderr):
        return command.cli if isinstance(command, FakeCommand) else await super().spawn(command, job, on_stderr)
