"""What a claimed turn is to do, from its request and the record as it is now. Nothing here does I/O."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import CostExceeded
from turnpike_core.store.leases import Claim
from turnpike_functions.agents.base import Launch

N = TypeVar("N", int, float)


@dataclass(frozen=True)
class Plan:
    claim: Claim
    sticky_model: str
    sticky_cwd: str
    model: str
    cwd: str
    """Empty for the session's workspace."""
    source: WorkspaceSource | None
    subdir: str
    new_conversation: bool
    max_duration_ms: int | None
    budget_usd: float | None
    may_bring_login: bool

    @property
    def native_id(self) -> str | None:
        return None if self.new_conversation else self.claim.record.native_id

    def launch(self, directory: Path) -> Launch:
        claim = self.claim
        return Launch(
            spec=claim.spec,
            cwd=directory,
            model=self.model,
            native_id=self.native_id,
            continuing=claim.continuing,
            turns_used=claim.turns_used,
            budget_usd=self.budget_usd,
            usage=None if self.new_conversation else claim.record.usage,
        )


def make_plan(contract: AnyContract, claim: Claim) -> Plan:
    """Raises `CostExceeded` if the session has nothing left to spend, and `InvalidRequest` past a newer limit."""
    spec, record = claim.spec, claim.record
    request: RunRequest = contract.request_model.parse(spec.request)
    if record.cwd is None and claim.workspace:  # the turn that asked for it ended before its prompt
        record = record.model_copy(update={"cwd": ""})
    model, cwd = contract.sticky(request, record, contract.config_model.parse(spec.config))
    own_model, own_cwd = contract.overrides(request, spec.live)

    cap = _lowest(request.max_session_cost_usd, spec.live.max_session_cost_usd)
    if cap is not None and record.cost_usd >= cap:
        advice = (
            "it is the operator's live setting, which no request can raise; start another session"
            if cap == spec.live.max_session_cost_usd
            else "a request's cap holds for that request alone, so send a higher one, or none, to go on"
        )
        raise CostExceeded(
            f"the session has cost ${record.cost_usd:.4f}, and max_session_cost_usd is ${cap:g}; {advice}"
        )
    return Plan(
        claim=claim,
        sticky_model=model,
        sticky_cwd=cwd,
        model=own_model or model,
        cwd=own_cwd or cwd,
        source=request.workspace if claim.snapshot else claim.workspace,
        subdir=spec.subdir if request.workspace else claim.subdir,
        new_conversation=request.new_conversation and not claim.continuing,
        max_duration_ms=_lowest(request.max_duration_ms, spec.live.max_duration_ms),
        budget_usd=None if cap is None else cap - record.cost_usd,
        may_bring_login=contract.may_bring_login(request),
    )


def _lowest(*caps: N | None) -> N | None:
    return min((cap for cap in caps if cap is not None), default=None)
