"""Any agent's process: this feeds the CLI's output to its `AgentProtocol`, and carries out the actions."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import NoReturn, assert_never

from turnpike_core.contract.frames import Frame
from turnpike_core.errors import AgentCrashed, AgentStartFailed, LineTooLong, TurnFailed
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.files import FULL_DISK
from turnpike_core.runtime.tasks import Background, race, within
from turnpike_core.runtime.threads import in_thread, to_the_end
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.agents.driver import Driver, ProcessFiles, Program
from turnpike_functions.agents.protocol import (
    Action,
    Actions,
    AskGate,
    Deny,
    Emit,
    Ending,
    Exit,
    Finished,
    KillBetweenCalls,
    Ready,
    Recount,
    SaveState,
    Send,
    SendAndClose,
    SetTimer,
    Signal,
    Spent,
    Verdict,
    WithdrawAsk,
)
from turnpike_functions.hosts.base import Child, Job
from turnpike_functions.hosts.lines import Lines
from turnpike_functions.transcripts.files import reading_transcript
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

OnEmit = Callable[[JsonObject | None, list[Frame]], None]
Gate = Callable[[AskGate], Awaitable[Verdict]]
OnSpent = Callable[[Spent | Recount], None]

_SLACK_BYTES = 4 * MiB  # Unread input, and output before a start is done, may exceed a longest line by this.
_OPEN_QUESTIONS = 10_000
_WAKE_SECONDS = 10  # A warm or spare process that has not answered by then gives way to a new one.
_SAVE_SECONDS = 1
_POLL_SECONDS = 0.002
_LOOK_AGAIN_SECONDS = 0.02
_CATCH_UP_SECONDS = 0.1


class RunningAgent:
    """An agent is started once, runs one turn at a time, and is ended. It reads the CLI only while awaited."""

    _child: Child
    _lines: Lines

    def __init__(self, driver: Driver, program: Program, job: Job) -> None:
        self.job, self.protocol = job, program.protocol
        self.on_native_id: Callable[[str | None], None] = lambda native_id: None
        self._program, self._files, self._adapter = program, program.files, program.adapter
        self._title, self._max_line_bytes = driver.entry.contract.title, driver.settings.max_line_bytes
        self._pid: int | None = None
        self._done: asyncio.Future[Ending | None] = asyncio.Future()  # This is the start, and then each turn.
        self._turn: tuple[OnEmit, Gate, OnSpent] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._errands, self._adapting = Background(), Background()
        self._asks: dict[str, asyncio.Task[None]] = {}
        self._save_now = asyncio.Event()
        self._longest_write = 0
        self._disturbed = self._killed_between_calls = False

    @classmethod
    async def start(cls, driver: Driver, turn: ResolvedTurn, job: Job) -> "RunningAgent":
        """An agent that is ready for its prompt. It owns the job, which is ended if this fails."""
        return await cls._started(driver, partial(driver.prepare, turn, job), job)

    @classmethod
    async def start_spare(cls, driver: Driver, kind: object, job: Job) -> "RunningAgent":
        """As `start`, but the agent needs `assign` before its prompt."""
        return await cls._started(driver, partial(driver.prepare_spare, kind, job), job)

    @classmethod
    async def _started(cls, driver: Driver, prepare: Callable[[], Awaitable[Program]], job: Job) -> "RunningAgent":
        title, seconds, agent = driver.entry.contract.title, driver.settings.idle_seconds, None
        try:
            async with asyncio.timeout(seconds):
                with _as_start_failure(f"{title}'s files could not be written"):
                    agent = cls(driver, program := await prepare(), job)
                with _as_start_failure(f"failed to spawn {driver.entry.name}"):
                    await agent._start(program)
        except BaseException as error:
            await (agent or job).end()
            if isinstance(error, TimeoutError):
                raise AgentStartFailed(f"{title} did not start within {seconds:g} s") from None
            raise
        return agent

    @property
    def reusable(self) -> bool:
        is_idle = self._child.is_alive and not self._lines.are_waiting
        return is_idle and not self._disturbed and self.protocol.reusable

    @property
    def is_in_turn(self) -> bool:
        return self._turn is not None and not self._done.done()

    def suits(self, turn: ResolvedTurn) -> bool:
        return self.reusable and self.protocol.suits(turn)

    async def prepare_again(self, driver: Driver, turn: ResolvedTurn) -> Program | None:
        """What `renew` takes, if this warm agent can serve a turn that it `suits`. The agent may still be paused."""
        async with asyncio.timeout(driver.settings.idle_seconds):
            with _as_start_failure(f"{self._title}'s files could not be written"):
                return await driver.prepare_again(turn, self.job, self._program)

    async def renew(self, program: Program) -> None:
        """Get a warm agent ready for its prompt. It is to be ended if that fails."""
        if program is not self._program:
            self._program, self.protocol, self._files = program, program.protocol, program.files
            self._done = asyncio.Future()
            async with asyncio.timeout(_WAKE_SECONDS):
                await self._get_ready(self.protocol.start)

    async def assign(self, turn: ResolvedTurn) -> None:
        """Get a spare ready for this turn's prompt. It is ended if that fails."""
        self._done = asyncio.Future()
        try:
            async with asyncio.timeout(_WAKE_SECONDS):
                await self._get_ready(partial(self.protocol.assign, turn))
        except BaseException as error:
            await self.end()
            if isinstance(error, TimeoutError):
                raise AgentStartFailed(f"a spare {self._title} did not answer within {_WAKE_SECONDS:g} s") from None
            raise

    async def run(self, turn: ResolvedTurn, on_emit: OnEmit, gate: Gate, on_spent: OnSpent) -> Ending:
        """Prompt the agent and follow it until it is idle. Raises `TurnFailed` if it ends without a result."""
        self._turn, self._done = (on_emit, gate, on_spent), asyncio.Future()
        try:
            if self._files:
                self._errands.start("saving an agent's state", self._keep_saving(self._files))
            self._step(partial(self.protocol.prompt, turn))
            ending = await self._until_done()
        finally:
            self._turn, self._asks = None, {}
            await self._errands.cancel()
        assert ending
        with reading_transcript():
            return await in_thread(self._files.review, ending) if self._files else ending

    async def commands(self) -> list[str]:
        look = partial(self.job.tree.commands, detaches_helpers=self.protocol.detaches_helpers)
        deadline = time.monotonic() + self.protocol.grace_seconds
        while (running := await look()) and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        return running

    def steer(self, message: Steer) -> None:
        if self.is_in_turn:
            self._step(partial(self.protocol.steer, message))

    def interrupt(self) -> None:
        self._disturbed = True
        self._step(self.protocol.interrupt)

    def hand_over(self) -> None:
        self._disturbed = True
        self._step(self.protocol.hand_over)

    async def end(self) -> None:
        """Kill the agent with all that it started, and remove its litter. This may be repeated."""
        files, self._files, self._disturbed = self._files, None, True
        async with AsyncExitStack() as steps:  # They run last to first, each whatever became of the one before.
            steps.push_async_callback(self.job.end)
            if files:
                steps.push_async_callback(in_thread, self._clean_up, files)
            steps.push_async_callback(self._adapting.cancel)
            steps.push_async_callback(self._errands.cancel)
            await self.job.kill()

    async def _start(self, program: Program) -> None:
        self._child = await self.job.spawn(
            program.command, lambda lines: self._step(partial(self.protocol.receive_stderr, lines))
        )
        self._pid, self._lines = self._child.pid, Lines(self._child, self._title, self._max_line_bytes)
        if self._adapter:
            self._adapting.start(f"talking to {self._title}", self._adapter.run(self._write, self._receive))
        await self._get_ready(self.protocol.start)
        if self._files:
            await in_thread(self._files.load_state)

    async def _get_ready(self, begin: Callable[[], Actions]) -> None:
        self._step(begin)
        await self._until_done(max_bytes=self._max_line_bytes + _SLACK_BYTES)

    async def _until_done(self, max_bytes: float = float("inf")) -> Ending | None:
        try:
            if not self._done.done():
                await race(self._done, self._read(max_bytes))
            return self._done.result()
        finally:
            self._set_timer(None)

    async def _read(self, max_bytes: float) -> None:
        while not self._done.done():
            try:
                data = await self._lines.next()
            except LineTooLong as error:
                self._abandon(error)
                break
            if data is None:
                self._exited(None)
            elif (max_bytes := max_bytes - len(data)) < 0:
                self._abandon(AgentStartFailed(f"{self._title} printed on and on without getting ready"))
            elif (line := parse_object(data)) is not None:  # Any other line is a wrapper's banner, or the like.
                self._route(line)

    def _route(self, line: JsonObject) -> None:
        if not (self._adapter and self._adapter.intercept_from_cli(line)):
            self._receive(line)

    def _receive(self, line: JsonObject) -> None:
        self._step(partial(self.protocol.receive, line, time.time_ns() // 1_000_000))

    def _abandon(self, fault: TurnFailed) -> None:
        self._disturbed = True
        self._child.send_signal(signal.SIGKILL)
        self._exited(fault)

    def _exited(self, fault: TurnFailed | None) -> None:
        if not self._done.done():
            exit = Exit(self._child.status or 0, self._child.stderr, fault, self._killed_between_calls)
            self._step(partial(self.protocol.exited, exit))
            self._finish(exit.failure(self._title))

    def _step(self, event: Callable[[], Actions]) -> None:
        """Tell the protocol of an event, and carry out what follows."""
        actions: list[Action] = []
        try:
            try:
                actions.extend(event())  # The protocol's step ends before any action can lead to another.
            finally:
                for action in actions:
                    self._perform(action)
            self.on_native_id(self.protocol.native_id)
        except Exception as error:
            self._disturbed = True
            if self._done.done():
                report(f"following {self._title}", error)
            self._finish(error)

    def _perform(self, action: Action) -> None:
        match action:
            case Emit(line, frames):
                if self._turn:
                    self._turn[0](line, frames)
            case Spent() | Recount():
                if self._turn:
                    self._turn[2](action)
            case Send(line):
                if not (self._adapter and self._adapter.intercept_from_protocol(line)):
                    self._write(line)
            case SendAndClose(data):
                self._child.write(data)
                self._child.close_input()
            case Signal(number):
                self._child.send_signal(number)
            case KillBetweenCalls():
                give_up = threading.Event()
                waiting = to_the_end(partial(self._kill_between_calls, give_up), hasten=give_up.set)
                self._errands.start("waiting to hand a turn over", waiting)
            case SaveState():
                self._save_now.set()
            case AskGate() if len(self._errands) > _OPEN_QUESTIONS:
                self._abandon(self._flooded())
            case AskGate():
                self._asks[action.request_id] = self._errands.start("asking the gate", self._ask_gate(action))
            case WithdrawAsk(request_id):
                if asking := self._asks.pop(request_id, None):
                    asking.cancel()
            case SetTimer(seconds):
                self._set_timer(seconds)
            case Ready():
                self._finish(None)
            case Finished(ending):
                self._finish(ending)
            case _:
                assert_never(action)

    def _finish(self, result: Ending | Exception | None) -> None:
        if self._done.done():
            return
        if isinstance(result, Exception):
            self._done.set_exception(result)
        else:
            self._done.set_result(result)

    def _write(self, line: JsonObject) -> None:
        self._child.write(data := jsonio.dumps(line) + b"\n")
        self._longest_write = max(self._longest_write, len(data))
        if self._child.unsent_bytes > self._longest_write + self._max_line_bytes + _SLACK_BYTES:
            self._abandon(self._flooded())

    def _flooded(self) -> AgentCrashed:
        return AgentCrashed(f"{self._title} kept making requests of Turnpike without waiting for the answers")

    async def _ask_gate(self, asked: AskGate) -> None:
        verdict: Verdict = Deny("the approval gate could not be asked")
        if self._turn:
            with boundary("asking the gate"):
                verdict = await self._turn[1](asked)
        self._asks.pop(asked.request_id, None)
        self._step(partial(self.protocol.gate_answered, asked, verdict))

    def _set_timer(self, seconds: float | None) -> None:
        """A timer is always a little late. If the handler has stalled, the CLI's waiting lines are then read first."""
        loop = asyncio.get_running_loop()

        def catch_up(grace: float) -> None:
            self._timer = loop.call_later(grace, self._step, self.protocol.timer_expired)

        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else loop.call_later(seconds, catch_up, min(seconds, _CATCH_UP_SECONDS))

    def _kill_between_calls(self, give_up: threading.Event) -> None:
        """The look and the kill share a thread, since the agent's next call may begin within milliseconds."""
        while self._files and self._child.status is None and not give_up.is_set():
            if self._files.is_between_calls():
                self._killed_between_calls = True
                self._child.send_signal(signal.SIGKILL)
                return
            give_up.wait(_POLL_SECONDS)

    async def _keep_saving(self, files: ProcessFiles) -> NoReturn:
        while True:
            await within(_SAVE_SECONDS, self._save_now)
            self._save_now.clear()
            await in_thread(files.save_state)

    def _clean_up(self, files: ProcessFiles) -> None:
        with boundary(f"cleaning up after {self._title}"):
            files.clean_up(self._pid)


@contextmanager
def _as_start_failure(what: str) -> Iterator[None]:
    """A full disk keeps its own error, since that is the handler's fault and not the turn's."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in FULL_DISK:
            raise
        raise AgentStartFailed(f"{what}: {error}") from None
