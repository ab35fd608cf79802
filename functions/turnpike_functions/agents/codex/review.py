"""What a process has spent and what it ran without, from its lines and from what it added to its rollouts."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from turnpike_core.agents.codex import CodexLiveKeys
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.runtime.boundaries import boundary
from turnpike_functions.agents.base import input_withdrawn
from turnpike_functions.agents.codex import failures, refusals, rollout, warnings
from turnpike_functions.agents.codex.command import Options
from turnpike_functions.agents.codex.denials import denials
from turnpike_functions.agents.codex.home import Baseline, Home
from turnpike_functions.agents.codex.translate import Translator, cost_of, tokens_between

_MAX_DENIALS = 20


class Review:
    def __init__(self, options: Options, home: Home, baseline: Baseline) -> None:
        self.notices = warnings.Notices()
        self._options, self._home, self._baseline = options, home, baseline

    def outcome(self, turn: Translator, thread_id: str | None, stderr: bytes) -> Outcome:
        """All of the outcome but how the turn ended. This reads the disk."""
        path = self._home.rollout(thread_id)
        outcome = self._spending(turn, path).warned([*warnings.of_options(self._options), *self.notices])
        if self._baseline.withdrew_input:
            outcome = outcome.warned([input_withdrawn("an earlier turn's input")])
        # Codex goes on when its sandbox cannot start, and the model may well leave that out of its answer.
        if complaint := turn.sandbox_failure or failures.sandbox_complaint(stderr):
            outcome = outcome.model_copy(update={"extra": {"sandbox_error": complaint}})
            outcome = outcome.warned([warnings.sandbox_unavailable(complaint)])
        if thread_id and path:
            with boundary(f"looking for warnings in Codex's thread {thread_id}"):
                outcome = outcome.warned(self._warnings_in_rollouts(thread_id, path))
        return outcome

    def error_code(self, failure: str, thread_id: str | None) -> str | None:
        """This reads the disk."""
        kind = ""
        with suppress(OSError):
            if path := self._home.rollout(thread_id):
                kind = rollout.error_kind(path, failure)
        return failures.api_error_code(failure, kind)

    def _spending(self, turn: Translator, path: Path | None) -> Outcome:
        launch = self._options.launch
        usage, model, prices = turn.usage, launch.model, launch.spec.live.of(CodexLiveKeys).codex_prices
        with suppress(OSError):
            # Only a completed turn prints its usage, and none prints its model.
            if path and (usage is None or (prices and not model)):
                usage, model = usage or rollout.total_usage(path), model or rollout.last_model(path)
        tokens = tokens_between(self._baseline.usage, usage)
        cost = cost_of(tokens, prices.get(model) or prices.get("*"))
        return Outcome(num_turns=0 if launch.turns_used else 1, usage=usage, tokens=tokens, cost_usd=cost)

    def _warnings_in_rollouts(self, thread_id: str, main: Path) -> Iterator[TurnWarning]:
        options = self._options
        for path, start in self._home.grown_since(self._baseline, thread_id).items():
            yield from islice(denials(rollout.entries(path, start), options.launch.cwd), _MAX_DENIALS)
            if path != main:
                yield from warnings.of_subagents(options)
            elif options.request.images:
                yield from warnings.of_images(rollout.entries(path, start))

    def leave_out_refused_input(self, thread_id: str | None) -> list[TurnWarning]:
        """This is done before the failed turn is stored, so that a handler of any release can run the next."""
        with suppress(OSError):  # The next turn tries again.
            if (path := self._home.rollout(thread_id)) and refusals.leave_out_refused_input(path):
                return [input_withdrawn("some input")]
        return []
