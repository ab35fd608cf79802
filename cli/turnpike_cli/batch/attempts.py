"""The tries at a job, and what they add up to."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import BaseModel

from turnpike_cli.batch.jobs import Job
from turnpike_core.contract.replies import DiffReply, WarningFields
from turnpike_core.values.jsonio import JsonObject

Verdict = Literal["running", "succeeded", "failed", "stopped", "unchecked", "lost"]
Outcome = Verdict | Literal["incomplete", "not_admitted", "unknown", "pending"]


class Attempt(BaseModel):
    """A session with one turn. Both have the same id, so whoever sends this attempt again joins that turn."""

    key: str
    number: int
    verdict: Verdict = "running"
    cause: str = ""
    error_code: str | None = None
    cost_usd: float | None = None
    seconds: float | None = None
    result: str = ""
    warnings: list[WarningFields] = []
    check_exit_code: int | None = None
    check_output: str = ""
    files_changed: int | None = None
    """None until the patch has been fetched."""
    truncated: bool = False

    @property
    def id(self) -> str:
        return f"{self.key}-{self.number}"

    @classmethod
    def named(cls, session_id: str) -> Self | None:
        key, _, number = session_id.rpartition("-")
        is_number = number.isascii() and number.isdigit() and len(number) < 10 and not number.startswith("0")
        return cls(key=key, number=int(number)) if is_number else None

    def settle(self, turn: JsonObject, *, checked: bool) -> None:
        """Judge the turn, which is as `result` or `turns::list` gives it."""
        reply, phases = turn["outcome"], turn["phases_ms"]
        self.cost_usd = turn.get("cost_usd", reply.get("total_cost_usd"))  # An older relay gives only the session's.
        self.seconds = (phases.get("starting", 0) + phases.get("running", 0)) / 1000
        self.result, self.warnings = reply["result"], reply.get("warnings", [])
        if check := reply.get("check"):
            self.check_exit_code, self.check_output = check["exit_code"], check["output"]
        if reply["is_error"]:
            self.verdict, self.cause, self.error_code = "failed", reply["result"], reply.get("error_code")
        elif reply["stop_reason"] == "aborted":
            self.verdict, self.cause = "stopped", "the turn was stopped"
        elif checked and not check:
            self.verdict, self.cause = "unchecked", "the check did not run; upgrade the relays and the handlers"
        elif checked and self.check_exit_code != 0:
            self.verdict, self.cause = "failed", f"the check exited with {self.check_exit_code}"
        elif not checked and reply["stop_reason"] != "end":  # The model may have been cut off in mid-sentence.
            self.verdict, self.cause = "failed", f"the agent did not finish ({reply['stop_reason']})"
        else:
            self.verdict = "succeeded"

    def take_diff(self, diff: DiffReply, permission_field: str) -> None:
        self.files_changed, self.truncated = len(diff["files"]), diff["truncated"]
        # An agent that may not edit says so politely, and its turn ends well. Only a check can vouch for such a turn.
        if self.verdict == "succeeded" and self.check_exit_code is None and self.was_denied and not self.has_patch:
            self.verdict = "failed"
            self.cause = f"a tool was denied, and no file changed; allow more with --set {permission_field}=..."

    def lose(self, cause: str) -> None:
        self.verdict, self.cause = "lost", cause

    @property
    def was_denied(self) -> bool:
        return any(warning["code"] == "tool_denied" for warning in self.warnings)

    @property
    def has_patch(self) -> bool:
        return bool(self.files_changed) or self.truncated


@dataclass
class Standing:
    """How far a job has come, over all runs."""

    job: Job
    attempts: dict[int, Attempt] = field(default_factory=dict)
    obstacle: tuple[Literal["not_admitted", "unknown"], str, str] | None = None
    """The outcome, code and message of a call that failed in this run."""
    activity: str = ""
    """What its turn is doing, while this run follows it."""

    @property
    def last(self) -> Attempt | None:
        return self.attempts[max(self.attempts)] if self.attempts else None

    @property
    def outcome(self) -> Outcome:
        last = self.last
        if last and last.verdict == "succeeded":
            return "incomplete" if last.truncated or last.files_changed is None else "succeeded"
        if self.obstacle:
            return self.obstacle[0]
        return last.verdict if last else "pending"

    @property
    def is_due(self) -> bool:
        """Whether another attempt is called for, and is known not to pay for the same work twice."""
        return self.outcome in ("pending", "failed", "stopped", "unchecked", "lost")

    @property
    def cost_usd(self) -> float | None:
        return total([attempt.cost_usd for attempt in list(self.attempts.values())])  # The bar reads it in a thread.

    @property
    def detail(self) -> str:
        last = self.last
        if self.obstacle:
            return self.obstacle[2]
        if not last or last.verdict != "succeeded":
            return last.cause if last else ""
        if last.truncated:
            return f"the patch leaves files out; `turnpike workspace export {last.id} DIR` gives them all"
        if last.files_changed == 0:
            return "a tool was denied, and no file changed" if last.was_denied else "no file changed"
        return "" if last.files_changed else "the next run fetches its patch"


def total(costs: list[float | None]) -> float | None:
    """None if no cost is known, as for a model that has no price."""
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 9) if known else None
