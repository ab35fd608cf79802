"""Every error that Turnpike names, with its stable code.

    TurnpikeError
    ├── ConfigError                 a setting or a configuration file is wrong
    ├── Refused                     a call was not accepted and nothing changed; callers get a bus error
    │   ├── InvalidRequest
    │   │   └── RequestTooLarge
    │   ├── UnknownPool, UnknownTurn, UnknownSession, UnknownCursor
    │   ├── TurnConflict, AccountConflict, SessionBusy, SessionExpired, SessionExists, NotRestorable, QueueFull
    │   ├── CannotSteer, UnknownInput, InputExpired, WrongAnswer
    │   ├── UnknownHandler, AmbiguousHandler, CannotDrain
    │   ├── UnknownPath, OutsideWorkspace, NotAFile, NotADirectory
    │   ├── ArchiveUnavailable, ArchiveLost
    │   └── RelayDraining, Overloaded, OverBudget
    ├── StoreUnavailable            Redis does not answer
    ├── LeaseLost                   this handler may no longer write for the turn
    └── TurnFailed                  ends an admitted turn; callers get a reply with `error_code`
        ├── NoHandler, HandlerLost, StoreFull, StoredDataDamaged, DiskFull, DiskLimitExceeded
        ├── CwdNotFound, FilesRefused, AgentStartFailed, AgentCrashed, AgentIdle, LineTooLong, OutputTooLarge
        ├── TranscriptLost, TranscriptNotSaved, TranscriptTooLarge
        ├── WorkspaceFailed
        │   └── WorkspaceLost, WorkspaceTooLarge, WorkspaceSetupFailed, BlobsUnavailable
        ├── MemoryLimitExceeded, ProcessLimitExceeded
        ├── DurationExceeded, CostExceeded, BudgetExceeded, ModelNotPriced, RateLimited, AuthFailed
        └── RequestRefused, ContextTooLong, ModelNotFound, QuotaExceeded, ModelUnavailable

A message says what happened, to which thing, and what to do.
"""

from typing import ClassVar


class TurnpikeError(Exception):
    code: ClassVar[str] = "internal_error"


class ConfigError(TurnpikeError):
    code = "invalid_configuration"


class Refused(TurnpikeError):
    code = "refused"


class InvalidRequest(Refused):
    # The code that the stock workers' SDK gives to a request that fails validation.
    code = "invocation_failed"


class RequestTooLarge(InvalidRequest):
    code = "request_too_large"


class UnknownPool(Refused):
    code = "unknown_pool"


class UnknownTurn(Refused):
    code = "unknown_turn"


class UnknownSession(Refused):
    code = "unknown_session"


class UnknownCursor(Refused):
    code = "unknown_cursor"


class TurnConflict(Refused):
    code = "turn_conflict"


class AccountConflict(Refused):
    code = "account_conflict"


class SessionBusy(Refused):
    code = "session_busy"


class SessionExpired(Refused):
    code = "session_expired"


class SessionExists(Refused):
    code = "session_exists"


class NotRestorable(Refused):
    code = "not_restorable"


class QueueFull(Refused):
    code = "queue_full"


class OverBudget(Refused):
    code = "budget_exceeded"


class CannotSteer(Refused):
    code = "cannot_steer"


class UnknownInput(Refused):
    code = "unknown_input"


class InputExpired(Refused):
    code = "input_expired"


class WrongAnswer(Refused):
    code = "wrong_answer"


class UnknownHandler(Refused):
    code = "unknown_handler"


class AmbiguousHandler(Refused):
    code = "ambiguous_handler"


class CannotDrain(Refused):
    code = "cannot_drain"


class UnknownPath(Refused):
    code = "unknown_path"


class OutsideWorkspace(Refused):
    code = "outside_workspace"


class NotAFile(Refused):
    code = "not_a_file"


class NotADirectory(Refused):
    code = "not_a_directory"


class ArchiveUnavailable(Refused):
    code = "archive_unavailable"


class ArchiveLost(Refused):
    code = "archive_lost"


class RelayDraining(Refused):
    code = "relay_draining"


class Overloaded(Refused):
    code = "overloaded"


class StoreUnavailable(TurnpikeError):
    code = "store_unavailable"


class LeaseLost(TurnpikeError):
    code = "lease_lost"


class TurnFailed(TurnpikeError):
    pass


class NoHandler(TurnFailed):
    code = "no_handler"


class HandlerLost(TurnFailed):
    code = "handler_lost"


class StoreFull(TurnFailed):
    code = "store_full"


class StoredDataDamaged(TurnFailed):
    code = "stored_data_damaged"


class DiskFull(TurnFailed):
    code = "disk_full"


class DiskLimitExceeded(TurnFailed):
    code = "max_session_disk_exceeded"


class MemoryLimitExceeded(TurnFailed):
    code = "max_turn_memory_exceeded"


class ProcessLimitExceeded(TurnFailed):
    code = "max_turn_processes_exceeded"


class CwdNotFound(TurnFailed):
    code = "cwd_not_found"


class FilesRefused(TurnFailed):
    """A request's `files` cannot be written, for a reason that only the handler could see."""

    code = "files_refused"


class AgentStartFailed(TurnFailed):
    code = "agent_start_failed"


class AgentCrashed(TurnFailed):
    code = "agent_crashed"


class AgentIdle(TurnFailed):
    code = "agent_idle"


class LineTooLong(TurnFailed):
    code = "line_too_long"


class OutputTooLarge(TurnFailed):
    code = "output_too_large"


class TranscriptLost(TurnFailed):
    code = "transcript_lost"


class TranscriptNotSaved(TurnFailed):
    code = "transcript_not_saved"


class TranscriptTooLarge(TurnFailed):
    code = "transcript_too_large"


class WorkspaceFailed(TurnFailed):
    code = "workspace_failed"


class WorkspaceLost(WorkspaceFailed):
    code = "workspace_lost"


class WorkspaceTooLarge(WorkspaceFailed):
    code = "workspace_too_large"


class WorkspaceSetupFailed(WorkspaceFailed):
    code = "workspace_setup_failed"


class BlobsUnavailable(WorkspaceFailed):
    code = "blobs_unavailable"


class DurationExceeded(TurnFailed):
    code = "max_duration_exceeded"


class CostExceeded(TurnFailed):
    code = "max_session_cost_exceeded"


class BudgetExceeded(TurnFailed):
    code = OverBudget.code


class RateLimited(TurnFailed):
    code = "rate_limited"


class AuthFailed(TurnFailed):
    code = "auth_failed"


class RequestRefused(TurnFailed):
    """The model's API refused what it was sent, such as an image or a document."""

    code = "request_refused"


class ContextTooLong(TurnFailed):
    code = "context_too_long"


class ModelNotFound(TurnFailed):
    code = "model_not_found"


class ModelNotPriced(TurnFailed):
    """The session's cost is capped, and its model has no price."""

    code = "model_not_priced"


class QuotaExceeded(TurnFailed):
    """The account has no credit or allowance left, so waiting a moment will not help."""

    code = "quota_exceeded"


class ModelUnavailable(TurnFailed):
    """The model's API failed, or could not be reached."""

    code = "model_unavailable"
