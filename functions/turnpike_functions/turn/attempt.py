"""One handler's hold on a turn. A turn that is handed over has an attempt on each of its handlers."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from turnpike_core.agents import AGENTS
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import BudgetExceeded, CostExceeded
from turnpike_core.store import Store
from turnpike_core.store.claims import Claim
from turnpike_core.store.keys import agent_of
from turnpike_core.store.leases import Lease
from turnpike_core.telemetry.tracing import Span
from turnpike_functions.hosts.base import Host, Job
from turnpike_functions.hosts.grant import Grant
from turnpike_functions.turn.inbox import CutShort, Fail, Inbox
from turnpike_functions.turn.meter import Meter
from turnpike_functions.turn.report import Report

_WARNINGS_OF_A_KIND = 20


class Stopwatch:
    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    @property
    def is_running(self) -> bool:
        return self._since is not None

    @property
    def seconds(self) -> float:
        return self._total + (0 if self._since is None else time.monotonic() - self._since)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        finally:
            self._total, self._since = self.seconds, None


class Attempt:
    def __init__(
        self, claim: Claim, lease: Lease, settings: Settings, store: Store, broker: Broker, host: Host
    ) -> None:
        self.claim, self.lease = claim, lease
        self.settings, self.store, self.broker = settings, store, broker
        self.agent = agent_of(claim.session)
        self.inbox = Inbox()
        if claim.has_mail:
            self.inbox.has_mail.set()
        self.held = Stopwatch()
        """Runs while the turn waits here for a person."""
        self.report = Report(settings.process_name, warnings=[*claim.spec.warnings, *claim.warnings])
        if claim.success:
            self.report.note_success(claim.success)
        contract = AGENTS[self.agent].contract
        self.meter = Meter(contract.counting, contract.prices(claim.spec.live))
        self.jobs: set[Job] = set()
        """Their programs run only for as long as the lease is known to hold."""
        self.save_again: Callable[[], Awaitable[None]] | None = None
        """Stores the whole transcript anew. It is set when the agent is prompted."""
        self.began, self.over = time.monotonic(), asyncio.Event()
        self.span = Span(
            "turn",
            claim.trace,
            agent=self.agent,
            session_id=claim.record.session_id,
            turn_id=claim.turn_id,
            handler=settings.process_name,
        )
        self.host = host
        self.grant = Grant(
            engine_url=claim.spec.engine_url,
            holds=self._holds_lease,
            is_late=self._is_late,
            on_refusal=self._note_refusal,
            on_model_call=self.meter.proxied,
        )
        self.was_warm = self.took_spare = False

    def new_job(self) -> Job:
        return self.cover(Job(self.host))

    def cover(self, job: Job) -> Job:
        """Let the job's programs run under this turn's lease and grant."""
        job.grant = self.grant
        self.jobs.add(job)
        job.tree.allow_until(self.lease.deadline)
        return job

    def pause(self, job: Job) -> None:
        """Pause the job of an agent that is to be kept warm. No renewal of the lease resumes it."""
        self.jobs.remove(job)
        job.grant = Grant()
        self.grant.withdrawn()
        job.tree.park()

    def warn(self, warning: TurnWarning) -> None:
        """Note something that an agent can cause any number of times."""
        warnings = self.report.warnings
        if warning not in warnings and sum(other.code == warning.code for other in warnings) < _WARNINGS_OF_A_KIND:
            warnings.append(warning)

    def lease_renewed(self) -> None:
        for job in self.jobs:
            job.tree.allow_until(self.lease.deadline)

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """The steps before the prompt. Raises `CutShort` if the turn is cut during them."""
        with Span("start agent", self.span.trace) as span:
            try:
                async with self.inbox.unless_cut():
                    yield
            except CutShort:
                span.end()  # A cut is no failure of the start.
                raise
            span.note(warm=self.was_warm, spare=self.took_spare)

    def _holds_lease(self) -> bool:
        return time.monotonic() < self.lease.deadline and not self._is_shut_in

    def _is_late(self) -> bool:
        return time.monotonic() >= self.lease.deadline and not self._is_shut_in

    @property
    def _is_shut_in(self) -> bool:
        """An agent that is out of money gets a few seconds to end, in which its commands must not go on spending."""
        return self.over.is_set() or self._out_of_money is not None

    @property
    def _out_of_money(self) -> BudgetExceeded | CostExceeded | None:
        cut = self.inbox.cut
        return cut.error if isinstance(cut, Fail) and isinstance(cut.error, BudgetExceeded | CostExceeded) else None

    def _note_refusal(self, message: str) -> None:
        if self._out_of_money:
            message = f"the proxy was shut: {self._out_of_money}"
        self.warn(TurnWarning(code="proxy_refused", message=message))
