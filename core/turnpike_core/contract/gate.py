"""What a handler asks the relay about a tool call, and what it is told."""

from collections.abc import Mapping

from pydantic import BaseModel

from turnpike_core.values.jsonio import JsonObject

POLICY_SECONDS = 5.0
UNREACHABLE = "approval gate unreachable (fail-closed)"
CHECK_PERMISSIONS, EVALUATE = "policy::check_permissions", "approval::evaluate"
SAVED_AS = "gate"
"""Among the saved configurations, this one records that the deployment has had `CHECK_PERMISSIONS`."""


def has_had_policy(saved_configs: Mapping[str, JsonObject]) -> bool:
    return SAVED_AS in saved_configs


class Question(BaseModel, frozen=True):
    session_id: str = ""
    function_id: str = ""
    args: JsonObject = {}
    trace: dict[str, str] = {}


class Ruling(BaseModel, frozen=True):
    denial: str | None
    """None if the call is allowed."""
    needs_approval: bool = False
    """A person may allow the call. The denial is then for a turn that cannot wait for one."""


NO_RULING = Ruling(denial=UNREACHABLE)
