"""One `codex exec`, from its prompt to its outcome."""

import asyncio
import signal
import time
from contextlib import suppress
from pathlib import Path

from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import LineTooLong
from turnpike_functions.agents.base import CARRY_ON, Ending, Launch, Listener
from turnpike_functions.agents.codex import failures, rollout
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.agents.codex.litter import Litter
from turnpike_functions.agents.codex.pipes import Pipes
from turnpike_functions.agents.codex.threads import Threads
from turnpike_functions.agents.codex.translate import Translator, Usage, cost_of, tokens_between

_EXIT_SECONDS = 1.5
_POLL_SECONDS = 0.002


class CodexProcess:
    reusable = False
    acts_unseen = True  # it prints nothing of a subagent's commands, or of one that its sandbox cut short

    def __init__(self, launch: Launch, pipes: Pipes, threads: Threads, litter: Litter, usage: Usage | None) -> None:
        self._resumed = launch.native_id
        self._prompt = CARRY_ON if launch.continuing else clean(launch.spec.prompt)
        self._pipes = pipes
        self._threads = threads
        self._litter = litter
        self._usage_before = usage
        self._turn = Translator(launch.model)
        self._hand_over = asyncio.Event()
        self._prompted = self._interrupted = self._left_off = False
        self._kill_timer: asyncio.TimerHandle | None = None

    @property
    def native_id(self) -> str | None:
        return self._resumed or self._turn.thread_id

    @property
    def prompt_mark(self) -> bytes:
        return rollout.prompt_mark(self._prompt)

    def suits(self, launch: Launch) -> bool:
        return False

    async def run(self, launch: Launch, listener: Listener) -> Ending:
        if not self._interrupted:
            self._prompted = True
            self._pipes.give(self._prompt.encode())
        cutter = asyncio.create_task(self._leave_off_between_calls())
        try:
            await self._report_lines(listener)
        finally:
            cutter.cancel()
        return self._ending(await asyncio.to_thread(self._spending, launch))

    async def interrupt(self) -> None:
        if not (self._interrupted or self._turn.finished):
            self._interrupted = True
            # On SIGINT, Codex ends its commands and records that the turn was aborted.
            self._pipes.send(signal.SIGINT if self._prompted else signal.SIGKILL)
            self._kill_if_it_lingers()

    def hand_over(self) -> None:
        self._hand_over.set()

    async def close(self) -> None:
        if self._kill_timer:
            self._kill_timer.cancel()
        try:
            await self._pipes.close()
        finally:
            self._litter.remove(self.native_id)
            # Only if a command may have been killed: in a shared directory they could be another session's.
            if self._turn.open_calls or (self._turn.began and not (self._turn.finished or self._left_off)):
                self._litter.remove_mount_points()

    async def _report_lines(self, listener: Listener) -> None:
        while (data := await self._pipes.lines.get()) is not None:
            if (line := rollout.parse_line(data)) is None:
                continue
            listener.emit(line, self._turn.frames(line, time.time_ns() // 1_000_000))
            if self._strayed:
                self._pipes.send(signal.SIGKILL)
            elif self._turn.finished:
                self._kill_if_it_lingers()

    @property
    def _strayed(self) -> bool:
        return self._turn.thread_id not in (None, self.native_id)

    def _kill_if_it_lingers(self) -> None:
        if self._kill_timer is None:
            self._kill_timer = asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._pipes.send, signal.SIGKILL)

    async def _leave_off_between_calls(self) -> None:
        """Kill Codex while it waits for the model. SIGINT would tell the model that the user aborted the turn."""
        await self._hand_over.wait()
        path, examined = None, 0
        while not (self._turn.finished or self._interrupted or self._pipes.exited.is_set()):
            if path is None:
                path = await asyncio.to_thread(self._rollout)
            elif self._turn.began and not self._turn.open_calls:
                with suppress(OSError):  # without its rollout the turn cannot move, and runs on here
                    size = path.stat().st_size
                    # Nothing is awaited between the look and the kill, and a rollout that grew meanwhile is read again.
                    if size != examined and rollout.is_between_calls(path) and path.stat().st_size == size:
                        self._left_off = True
                        self._pipes.send(signal.SIGKILL)
                        return
                    examined = size
            await asyncio.sleep(_POLL_SECONDS if path else 10 * _POLL_SECONDS)

    def _rollout(self) -> Path | None:
        return self._threads.rollout(self.native_id) if self.native_id else None

    def _spending(self, launch: Launch) -> Outcome:
        usage, model, prices = self._turn.usage, launch.model, launch.spec.live.codex_prices
        with suppress(OSError):
            # Only a completed turn prints its usage, and none prints its model.
            if (usage is None or (prices and not model)) and (path := self._rollout()):
                usage, model = usage or rollout.total_usage(path), model or rollout.last_model(path)
        tokens = tokens_between(self._usage_before, usage)
        cost = cost_of(tokens, prices.get(model) or prices.get("*"))
        return Outcome(num_turns=0 if launch.turns_used else 1, usage=usage, tokens=tokens, cost_usd=cost)

    def _ending(self, spent: Outcome) -> Ending:
        turn, pipes = self._turn, self._pipes
        # Codex goes on when its sandbox cannot start, and the model may well leave that out of its answer.
        if complaint := turn.sandbox_failure or failures.sandbox_complaint(pipes.stderr):
            spent = spent.model_copy(update={"extra": {"sandbox_error": complaint}})
        if self._strayed:
            return Ending(spent.failed(failures.lost_thread(f"it began a new thread in place of {self._resumed}")))
        if turn.completed and turn.failure is None:
            outcome = spent.model_copy(update={"result": turn.result, "ended_commands": turn.running_commands})
            return Ending(outcome, last_mark=rollout.TURN_END_MARK)
        if self._interrupted:
            return Ending(spent.aborted())
        if turn.failure is not None:
            failed = {"result": turn.failure, "stop_reason": "error", "is_error": True}
            return Ending(spent.model_copy(update={**failed, "error_code": failures.api_error_code(turn.failure)}))
        if self._left_off:
            return Ending(spent, unfinished=True)
        if pipes.overflowed:
            message = f"codex printed a line of more than {pipes.max_line_bytes:,} bytes; raise max_line_bytes"
            return Ending(spent.failed(LineTooLong(message)))
        return Ending(spent.failed(failures.exit_error(pipes.status, pipes.stderr, turn.notice, began=turn.began)))
