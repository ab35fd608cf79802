"""Accounts: whose money a session spends, and the limits on each."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from turnpike_core.contract.base import Section
from turnpike_core.values.text import quoted
from turnpike_core.values.units import Count

NO_ACCOUNT = ""
UNLISTED = "*"
_RESERVED = {UNLISTED: "the accounts that are not listed", "(other)": "the accounts that the ledger has no room for"}

Period = Literal["day", "week", "month"]


def _printable(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("an account's name has only printable characters, and no space at either end")
    return name


def _not_reserved(name: str) -> str:
    if name in _RESERVED:
        raise ValueError(f"{quoted(name)} stands for {_RESERVED[name]}; choose another name")
    return name


_Entry = Annotated[str, Field(max_length=100), AfterValidator(_printable)]
Account = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable), AfterValidator(_not_reserved)]


class AccountLimits(Section):
    budget_usd: float | None = Field(None, ge=0, le=10**9)
    """What the account may spend in each period; 0 refuses all its turns."""
    per: Period = "month"
    """The budget's period, in UTC: a `day`, a `week` from Monday, or a calendar `month`."""
    max_running: Count | None = None
    """Turns that run at once, across pools and agents; 0 holds them all."""


Accounts = Annotated[dict[_Entry, AccountLimits], Field(max_length=1000)]


class SpentBudget(BaseModel, frozen=True):
    """The budget of an account that has spent it."""

    account: str
    budget_usd: float
    per: Period
    spent_usd: float

    @property
    def message(self) -> str:
        return (
            f"{named(self.account)} has spent ${self.spent_usd:.10g} of its ${self.budget_usd:.10g} for this "
            f"{self.per} (UTC); wait for the next {self.per}, or raise its budget_usd in the live setting `accounts`"
        )


def is_limited(accounts: Mapping[str, AccountLimits], account: str) -> bool:
    limits = accounts.get(account) or accounts.get(UNLISTED)
    return limits is not None and (limits.budget_usd is not None or limits.max_running is not None)


def named(account: str) -> str:
    """The account as the subject of a message."""
    return f"account {quoted(account)}" if account else 'account "" (the sessions that name none)'
