"""A turn from its prompt until its agent is idle."""

import asyncio
import time
from functools import partial
from typing import NoReturn

from turnpike_core.broker.gate import ask_gate
from turnpike_core.contract.gate import Question
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AgentIdle
from turnpike_core.runtime.tasks import race
from turnpike_functions.agents.protocol import Allow, AskGate, Deny, Ending, Verdict
from turnpike_functions.health import Health
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.events import EventWriter
from turnpike_functions.turn.inbox import CutShort, Fail, Inbox, Stop, interrupts
from turnpike_functions.turn.report import as_turn_failure
from turnpike_functions.turn.resolve import ResolvedTurn

_SILENCE_POLL_SECONDS = 1
_INTERRUPT_SECONDS = 3  # An interrupted agent has this long to say what it has spent, before it is killed.


async def mark_prompted(attempt: Attempt, turn: ResolvedTurn) -> None:
    """Tell the store that the prompt is about to be sent. Raises `CutShort` if the store has a stop for the turn."""
    attempt.report.prompted = True
    if not await attempt.store.leases.prompted(
        attempt.lease,
        model=turn.sticky_model,
        cwd=turn.sticky_cwd,
        subdir=turn.subdir,
        new_conversation=turn.new_conversation,
    ):
        raise CutShort(Stop())


async def converse(
    attempt: Attempt, turn: ResolvedTurn, agent: RunningAgent, events: EventWriter, health: Health
) -> None:
    """Prompt the agent, pass it what the inbox says, and note in the report how it ended."""
    attempt.report.uses_handlers_login = turn.uses_handlers_login and not agent.protocol.may_bring_login
    if attempt.report.uses_handlers_login:  # A tool call shows that the login works, long before the turn ends.
        events.on_first_call = partial(health.login_accepted, attempt.agent)
    try:
        attempt.report.ending = await race(
            agent.run(turn, events.emit, partial(_ask_gate, attempt)),
            _follow_inbox(attempt.inbox, agent),
            _limit_silence(attempt, agent, events),
        )
    except Exception as error:  # Whatever went wrong, the work so far is still to be saved.
        attempt.report.ending = Ending(Outcome().failed(as_turn_failure(error)))
    attempt.report.cut = attempt.inbox.cut


async def _follow_inbox(inbox: Inbox, agent: RunningAgent) -> Ending:
    """Returns only if the agent does not react to an interrupt."""
    while not inbox.cut:
        if not interrupts(await inbox.get()):
            agent.hand_over()
    agent.interrupt()
    await asyncio.sleep(_INTERRUPT_SECONDS)
    return Ending(Outcome().aborted())


async def _limit_silence(attempt: Attempt, agent: RunningAgent, events: EventWriter) -> NoReturn:
    """An agent that the guard has paused is not idle, and nor is one whose command is still running."""
    limit, tree = attempt.settings.idle_seconds, agent.job.tree
    busy_at = looked_at = time.monotonic()
    while True:
        await asyncio.sleep(min(_SILENCE_POLL_SECONDS, limit / 10))
        now, busy = time.monotonic(), tree.overdue
        may_run_commands = events.in_call or agent.protocol.acts_unseen
        if not busy and may_run_commands and now - max(events.heard_at, looked_at) > limit / 10:
            looked_at, busy = now, bool(await agent.commands())  # This reads the process table, so it is done seldom.
        if busy:
            busy_at = now
        elif now - max(busy_at, events.heard_at) > limit:
            message = f"the agent was silent for {limit:g} s (idle_seconds) with no command running"
            attempt.inbox.put(Fail(AgentIdle(message)))


async def _ask_gate(attempt: Attempt, asked: AskGate) -> Verdict:
    session_id, trace = attempt.claim.record.session_id, attempt.span.trace.fields()
    question = Question(session_id=session_id, function_id=asked.function_id, args=asked.args, trace=trace)
    denial = await ask_gate(attempt.store, attempt.broker, question)
    return Allow() if denial is None else Deny(denial)
