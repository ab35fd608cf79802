"""Whether this release understands all that a stored turn holds. If not, running it could drop something that its
caller relies on, so it is left for a handler that does. Nothing here does I/O."""

import re

from pydantic import ValidationError

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.base import problems
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import InvalidRequest
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.claims import Preview
from turnpike_core.store.keys import FORMAT
from turnpike_core.version import VERSION

# These errors mean a field or a value that this release's models lack, as in a newer release's data.
_UNKNOWN = ("extra_forbidden", "literal_error")


def not_understood(contract: AnyContract, turn: Preview) -> str | None:
    """What a newer release has put in the turn, if anything. Damaged data does not count, and fails the turn."""
    if turn.format > FORMAT:
        return f"it has the newer format {turn.format}"
    for name, model, stored in (("workspace", WorkspaceSource, turn.workspace), ("snapshot", Snapshot, turn.snapshot)):
        try:
            if stored:
                model.model_validate_json(stored, extra="forbid")
        except ValidationError as error:
            if unknown := _unknown_in(error, name):
                return unknown
    if not (isinstance(turn.spec, dict) and "request" in turn.spec):
        return None
    return _in_request(contract, turn.spec, is_from_earlier=_numbers(turn.release) < _numbers(VERSION))


def _in_request(contract: AnyContract, stored: object, *, is_from_earlier: bool) -> str | None:
    """A relay stores only what it has checked, so whatever fails the same checks here is from another release.

    An earlier release may have had fewer checks. No other handler would do better with its turn, so that is taken.
    """
    try:
        spec = TurnSpec.model_validate(stored, extra="forbid")
        request = contract.request_model.model_validate(spec.request, extra="forbid")
        contract.check(request, contract.config_model.model_validate(spec.config), spec.live)
    except ValidationError as error:
        return _unknown_in(error) if is_from_earlier else next(problems(error))
    except InvalidRequest as error:
        return None if is_from_earlier else str(error)
    return None


def _unknown_in(error: ValidationError, within: str = "") -> str | None:
    return next(problems(error, within)) if any(fault["type"] in _UNKNOWN for fault in error.errors()) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)[:3]]
