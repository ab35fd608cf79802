"""What has happened in a turn so far. The steps write it, and `decide` reads it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import AgentStartFailed, DiskFull, InvalidRequest, LeaseLost, TurnFailed
from turnpike_core.runtime.files import FULL_DISK
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.turn.inbox import Cut, CutShort

log = logging.getLogger(__name__)

_NOT_BEGUN = Ending(Outcome(), unfinished=True)


@dataclass
class Report:
    handler: str
    ending: Ending = _NOT_BEGUN
    """The agent's own account."""
    cut: Cut | None = None
    """Why the turn had been cut, at the moment that its agent or its start ended. A later cut changes nothing."""
    failure: TurnFailed | None = None
    """What a step raised."""
    prompted: bool = False
    put_off: bool = False
    """A call has been put off until a person answers, so the turn is not over, whatever its agent says."""
    saved: bool = False
    """Whether the store has the transcript and the files as the agent left them."""
    uses_handlers_login: bool = False
    ended_commands: list[str] = field(default_factory=list)
    warnings: list[TurnWarning] = field(default_factory=list)
    """Those that the agent does not know of: the relay's, earlier handlers' and the workspace's."""

    check_is_due: bool = False
    """The store has the agent's success, so the rest of the turn is its check, and `cut` is what cut that short."""
    check_status: int | None = None
    check_output: str = ""

    handler_is_broken: bool = False
    """The turn could not start, and this handler fails its own health check, or a cut left no time for one."""
    refused_by: tuple[str, ...] = ()
    """The handlers whose login the model's API has refused in this turn, if this one is the latest of them."""
    has_sound_peer: bool = False
    """Another handler has a login that is not in doubt."""
    requeue_refused: Literal["stopped", "not_resumable"] | None = None
    """Why the store would not take the turn back."""

    def note_success(self, stored: Outcome) -> None:
        self.ending, self.cut, self.check_is_due = Ending(stored), None, True

    @contextmanager
    def catching(self) -> Iterator[None]:
        """The error boundary of a turn: any fault but a lost lease ends the block, and costs this turn alone."""
        try:
            yield
        except LeaseLost:
            raise
        except CutShort as short:
            self.cut = short.cut
        except Exception as error:
            self.failure = as_turn_failure(error)


class Unforeseen(TurnFailed):
    """A fault that has no name of its own."""


def as_turn_failure(error: Exception) -> TurnFailed:
    if isinstance(error, TurnFailed):
        return error
    if isinstance(error, InvalidRequest):
        return AgentStartFailed(f"a relay of an earlier release admitted a request that this one refuses: {error}")
    if isinstance(error, OSError) and error.errno in FULL_DISK:
        return DiskFull(f"the handler's disk is full ({error}); free some space on it")
    log.error("the turn failed unexpectedly", exc_info=error)
    return Unforeseen(f"the handler failed with {type(error).__name__}; its log has the details")
