"""One `codex exec`, from its prompt to its outcome."""

import asyncio
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from turnpike_core.errors import LineTooLong
from turnpike_core.runtime.tasks import forever, race
from turnpike_core.runtime.threads import in_thread, to_the_end
from turnpike_core.values.shapes import parse_object
from turnpike_functions.agents.base import CARRY_ON, Ending, Launch, Listener
from turnpike_functions.agents.codex import failures, rollout, state
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.agents.codex.home import Home
from turnpike_functions.agents.codex.litter import Litter
from turnpike_functions.agents.codex.pipes import Pipes
from turnpike_functions.agents.codex.review import Review
from turnpike_functions.agents.codex.threads import THREAD_ID
from turnpike_functions.agents.codex.translate import Translator

_EXIT_SECONDS = 1.5
_POLL_SECONDS = 0.002
_SAVE_SECONDS = 1


class CodexProcess:
    reusable = False
    acts_unseen = True  # it prints nothing of a subagent's commands, or of one that its sandbox cut short

    def __init__(
        self, launch: Launch, pipes: Pipes, home: Home, databases: Path, litter: Litter, review: Review
    ) -> None:
        self._resumed = launch.native_id
        self._prompt = CARRY_ON if launch.continuing else clean(launch.spec.prompt)
        self._pipes = pipes
        self._home = home
        self._databases = databases
        self._litter = litter
        self._review = review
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
        await race(self._report_lines(listener), self._keep_saving_rows(), self._leave_off_when_asked())
        try:
            await in_thread(self._save_rows)
        except OSError:
            self._review.notices.note_lost_rows()
        return await in_thread(self._ending)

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
            await in_thread(self._remove_litter)

    async def _report_lines(self, listener: Listener) -> None:
        async for data in self._pipes.lines():
            if (line := parse_object(data)) is None:
                continue
            self._review.notices.read_line(line)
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

    async def _keep_saving_rows(self) -> None:
        """A turn that loses its handler goes on from a checkpoint, which should have its goal too."""
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(OSError):  # The last save reports it, if it lasts.
                await in_thread(self._save_rows)

    def _save_rows(self) -> None:
        if self._turn.began and self.native_id and THREAD_ID.fullmatch(self.native_id):
            state.save_rows(self._databases, self._home.rows_file(self.native_id))

    async def _leave_off_when_asked(self) -> None:
        await self._hand_over.wait()
        give_up = threading.Event()
        await to_the_end(lambda: self._leave_off_between_calls(give_up), hasten=give_up.set)
        await forever()

    def _leave_off_between_calls(self, give_up: threading.Event) -> None:
        """Kill Codex while it waits for the model. SIGINT would tell the model that the user aborted the turn."""
        path, examined = None, 0
        while not (give_up.is_set() or self._turn.finished or self._interrupted or self._pipes.exited.is_set()):
            with suppress(OSError):  # without its rollout the turn cannot move, and runs on here
                path = path or self._home.rollout(self.native_id)
                if path and self._turn.began and not self._turn.open_calls:
                    size = path.stat().st_size
                    # A rollout that grew during the look is read again.
                    if size != examined and rollout.is_between_calls(path) and path.stat().st_size == size:
                        self._left_off = True
                        self._pipes.send(signal.SIGKILL)
                        return
                    examined = size
            give_up.wait(_POLL_SECONDS if path else 10 * _POLL_SECONDS)

    def _remove_litter(self) -> None:
        self._litter.remove(self.native_id)
        # Only if a command may have been killed: in a shared directory they could be another session's.
        if self._turn.open_calls or (self._turn.began and not (self._turn.finished or self._left_off)):
            self._litter.remove_mount_points()

    def _ending(self) -> Ending:
        turn, pipes = self._turn, self._pipes
        spent = self._review.outcome(turn, self.native_id, pipes.stderr)
        if self._strayed:
            return Ending(spent.failed(failures.lost_thread(f"it began a new thread in place of {self._resumed}")))
        if turn.completed and turn.failure is None:
            outcome = spent.model_copy(update={"result": turn.result, "ended_commands": turn.running_commands})
            return Ending(outcome, last_mark=rollout.TURN_END_MARK)
        if self._interrupted:
            return Ending(spent.aborted())
        if turn.failure is not None:
            code = self._review.error_code(turn.failure, self.native_id)
            failed = {"result": turn.failure, "stop_reason": "error", "is_error": True, "error_code": code}
            return Ending(spent.model_copy(update=failed).warned(self._review.leave_out_refused_input(self.native_id)))
        if self._left_off:
            return Ending(spent, unfinished=True)
        if pipes.overflowed:
            message = f"codex printed a line of more than {pipes.max_line_bytes:,} bytes; raise max_line_bytes"
            return Ending(spent.failed(LineTooLong(message)))
        return Ending(spent.failed(failures.exit_error(pipes.status, pipes.stderr, turn.notice, began=turn.began)))
