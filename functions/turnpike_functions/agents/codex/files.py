"""The files of one Codex process. Its rollout tells what its lines do not: spending, denials and kinds of error."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from turnpike_core.contract.spending import summed
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.runtime.boundaries import boundary
from turnpike_functions.agents.codex import failures, refusals, rollout, state, warnings
from turnpike_functions.agents.codex.command import CodexOptions
from turnpike_functions.agents.codex.denials import denials
from turnpike_functions.agents.codex.home import Baseline, Home
from turnpike_functions.agents.codex.litter import Litter, is_locked
from turnpike_functions.agents.codex.protocol import CodexProtocol
from turnpike_functions.agents.codex.threads import THREAD_ID
from turnpike_functions.agents.codex.translate import tokens_between
from turnpike_functions.agents.databases import Copies
from turnpike_functions.agents.driver import ProcessFiles
from turnpike_functions.agents.protocol import Ending, input_withdrawn

_MAX_DENIALS = 20


@dataclass
class CodexFiles(ProcessFiles):
    options: CodexOptions
    protocol: CodexProtocol
    home: Home
    baseline: Baseline
    databases: Path
    litter: Litter
    copies: Copies | None = None
    _rollout: Path | None = None
    _examined_size: int = 0
    _has_left_a_script: bool = False
    _inode: int | None = None
    """That of the rollout which an idle process has open."""

    def save_state(self) -> None:
        """A turn that loses its handler goes on from a checkpoint, which should have the thread's goal too."""
        with suppress(OSError):  # The review reports a failure that lasts.
            self._save_rows()

    def is_between_calls(self) -> bool:
        seen = self.protocol.seen
        if not seen.began or seen.open_calls or seen.finished or self.protocol.interrupted:
            return False
        with suppress(OSError):  # Without its rollout the turn cannot move, and runs on here.
            self._rollout = path = self._rollout or self.home.rollout(self.protocol.native_id)
            if path and (size := path.stat().st_size) != self._examined_size:
                is_between, self._examined_size = rollout.is_between_calls(path), size
                return is_between and path.stat().st_size == size  # A rollout that grew meanwhile is read again.
        return False

    def review(self, ending: Ending) -> Ending:
        try:
            self._save_rows()
        except OSError:
            self.protocol.notices.note_lost_rows()
            self.protocol.may_stay = False
        path = self.home.rollout(self.protocol.native_id)
        if self.protocol.reusable:
            self.protocol.may_stay = False
            with suppress(OSError):
                self.protocol.may_stay = path is not None and self._make_ready_to_pause(path)
        outcome = self._with_warnings(self._with_spending(ending.outcome, path), path)
        if path and outcome.is_error and outcome.result == self.protocol.seen.failure:
            outcome = self._with_api_error(outcome, path)
        return replace(ending, outcome=outcome, model=self._model(path))

    def has_open(self, path: Path) -> bool:
        """A handler that shares the home may have replaced the rollout, even if it never came to its prompt."""
        return path.stat().st_ino == self._inode

    def clean_up(self, pid: int | None) -> None:
        seen, exit = self.protocol.seen, self.protocol.exit
        self.litter.remove(self.protocol.native_id if pid else None)
        # Mount points are removed only if a command may have been killed: they could be another session's.
        was_cut = seen.began and not (seen.finished or (exit and exit.between_calls))
        if seen.open_calls or was_cut or self._has_left_a_script:
            self.litter.remove_mount_points()

    def _make_ready_to_pause(self, path: Path) -> bool:
        self._has_left_a_script = rollout.has_left_a_script(path, self.baseline.sizes.get(path, 0))
        if self._has_left_a_script or is_locked(self.home.path):
            return False
        self.litter.unlock(self.protocol.native_id or "")
        self._inode = path.stat().st_ino
        return True

    def _save_rows(self) -> None:
        thread_id = self.protocol.native_id
        if self.protocol.seen.began and thread_id and THREAD_ID.fullmatch(thread_id):
            state.save_rows(self.databases, self.home.rows_file(thread_id), self.copies)

    def _with_spending(self, outcome: Outcome, path: Path | None) -> Outcome:
        turn = self.options.turn
        usage, uncounted = self.protocol.seen.usage, None
        with suppress(OSError):
            if path and usage is None:  # Only a completed turn prints its usage.
                uncounted = rollout.uncounted_usage(path, self.baseline.sizes.get(path, 0))
                usage = rollout.total_usage(path)
        counted = tokens_between(self.baseline.usage, usage)
        tokens = summed((counted, uncounted or {}, self.protocol.spending.of_subagents))
        return outcome.replace(num_turns=0 if turn.turns_used else 1, usage=usage, tokens=tokens)

    def _model(self, path: Path | None) -> str:
        """`codex exec` does not print its model."""
        model = self.protocol.spending.model or self.options.turn.model
        with suppress(OSError):
            model = model or (rollout.last_model(path) if path else "")
        return model

    def _with_warnings(self, outcome: Outcome, path: Path | None) -> Outcome:
        protocol = self.protocol
        outcome = outcome.warned([*warnings.of_options(self.options), *protocol.notices])
        if self.baseline.withdrew_input:
            outcome = outcome.warned([input_withdrawn("an earlier turn's input")])
        # Codex goes on when its sandbox cannot start, and the model may well leave that out of its answer.
        stderr = protocol.exit.stderr if protocol.exit else b""
        if complaint := protocol.seen.sandbox_failure or failures.sandbox_complaint(stderr):
            outcome = outcome.replace(extra={"sandbox_error": complaint})
            outcome = outcome.warned([warnings.sandbox_unavailable(complaint)])
        if protocol.native_id and path:
            with boundary(f"looking for warnings in Codex's thread {protocol.native_id}"):
                outcome = outcome.warned(self._warnings_in_rollouts(protocol.native_id, path))
        return outcome

    def _warnings_in_rollouts(self, thread_id: str, main: Path) -> Iterator[TurnWarning]:
        options = self.options
        for path, start in self.home.grown_since(self.baseline, thread_id).items():
            found = denials(rollout.entries(path, start), options.turn.cwd, has_people=options.turn.waits_for_input)
            yield from islice(found, _MAX_DENIALS)
            if path != main:
                yield from warnings.of_subagents(options, self.protocol.spending.models)
            elif options.images or self.protocol.was_steered:
                yield from warnings.of_images(rollout.entries(path, start), list(options.images))

    def _with_api_error(self, outcome: Outcome, path: Path) -> Outcome:
        """Refused input is left out before the failed turn is stored, so that any release can run the next turn."""
        with suppress(OSError):  # The next turn tries again.
            code = failures.api_error_code(outcome.result, rollout.error_kind(path, outcome.result))
            outcome = outcome.replace(error_code=code)
            if refusals.leave_out_refused_input(path):
                outcome = outcome.warned([input_withdrawn("some input")])
        return outcome
