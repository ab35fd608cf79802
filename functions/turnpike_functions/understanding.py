"""Whether this release understands all that a stored turn holds. If not, running it could drop something that its
caller relies on, so it is left for a handler that does. Nothing here does I/O."""

from typing import Any

from pydantic import ValidationError

from turnpike_core.contract.agent import Contract
from turnpike_core.contract.base import problems
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import InvalidRequest
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.keys import FORMAT
from turnpike_core.store.leases import Preview

# What a newer release's data looks like to this one's models: a field or a value that they do not have.
_UNKNOWN = ("extra_forbidden", "literal_error")


def not_understood(contract: Contract[Any, Any], turn: Preview) -> str | None:
    """What a newer release has put in the turn, if anything. Plain damage is not that: it fails the turn by name."""
    if turn.format > FORMAT:
        return f"it has the newer format {turn.format}"
    for name, model, stored in (("workspace", WorkspaceSource, turn.workspace), ("snapshot", Snapshot, turn.snapshot)):
        try:
            if stored:
                model.model_validate_json(stored, extra="forbid")
        except ValidationError as error:
            if any(fault["type"] in _UNKNOWN for fault in error.errors()):
                return next(problems(error, name))
    return _in_request(contract, turn.spec) if isinstance(turn.spec, dict) and "request" in turn.spec else None


def _in_request(contract: Contract[Any, Any], stored: object) -> str | None:
    """The relay stores only what it has checked, so whatever fails the same checks here is from another release."""
    try:
        spec = TurnSpec.model_validate(stored, extra="forbid")
        request = contract.request_model.model_validate(spec.request, extra="forbid")
        contract.check(request, contract.config_model.model_validate(spec.config), spec.live)
    except ValidationError as error:
        return next(problems(error))
    except InvalidRequest as error:
        return str(error)
    return None
