"""A turn from its prompt until its agent is idle."""

import asyncio
import time
from functools import partial
from typing import NoReturn

from turnpike_core.contract.frames import steering_sent
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AgentIdle, LeaseLost
from turnpike_core.runtime.tasks import race
from turnpike_core.store.keys import TurnKey
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.health import Health
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.turn.asking import Asker
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.events import EventWriter
from turnpike_functions.turn.inbox import CutShort, Fail, Inbox, Stop, interrupts
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.recording import Recorder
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
    attempt: Attempt, turn: ResolvedTurn, agent: RunningAgent, recorder: Recorder, health: Health
) -> None:
    """Prompt the agent, pass it what the inbox says, and note in the report how it ended."""
    events, asker = recorder.events, Asker(attempt, turn, recorder)
    attempt.report.uses_handlers_login = turn.uses_handlers_login and not agent.protocol.may_bring_login
    if attempt.report.uses_handlers_login:  # A tool call shows that the login works, long before the turn ends.
        events.on_first_call = partial(health.login_accepted, attempt.agent)
    try:
        attempt.report.ending = await race(
            agent.run(turn, events.emit, asker.verdict, attempt.meter.reported),
            _follow_cuts(attempt.inbox, agent, asker),
            _follow_mail(attempt, agent, asker, recorder),
            asker.withdraw_abandoned(),
            _limit_silence(attempt, agent, events),
        )
    except LeaseLost:
        raise
    except Exception as error:  # Whatever went wrong, the work so far is still to be saved.
        attempt.report.ending = Ending(Outcome().failed(as_turn_failure(error)))
    attempt.meter.conclude(attempt.report.ending.outcome, attempt.report.ending.model)
    attempt.report.cut = attempt.inbox.cut
    if not ending_so_far(attempt.report).unfinished:
        asker.give_up_approval()


async def _follow_cuts(inbox: Inbox, agent: RunningAgent, asker: Asker) -> Ending:
    """Returns only if the agent does not react to an interrupt."""
    while not inbox.cut:
        if not interrupts(await inbox.get()):
            agent.hand_over()
            asker.stop_holding()
    agent.interrupt()
    await asyncio.sleep(_INTERRUPT_SECONDS)
    return Ending(Outcome().aborted())


async def _follow_mail(attempt: Attempt, agent: RunningAgent, asker: Asker, recorder: Recorder) -> NoReturn:
    """Pass on each steering message once. Redis keeps it until a checkpoint shows that the agent has it."""
    has_mail, sent = attempt.inbox.has_mail, set[TurnKey]()
    while True:
        await has_mail.wait()
        has_mail.clear()
        mail = await attempt.store.inboxes.read(attempt.lease, sent)
        if mail.answer:
            asker.hear(mail.input_id, mail.answer)
        if message := mail.message:
            sent.add(message.key)
            has_mail.set()
            if message.spec and agent.is_in_turn:
                attempt.report.warnings += message.spec.warnings
                steer = Steer(message.id, message.spec, message.at_end)
                recorder.checkpoints.look_for(message.key, agent.protocol.steer_marks(steer))
                recorder.events.emit(None, [steering_sent(message.turn_id, message.spec.prompt)])
                agent.steer(steer)


async def _limit_silence(attempt: Attempt, agent: RunningAgent, events: EventWriter) -> NoReturn:
    """An agent that the guard has paused is not idle, nor one that waits for a person or for its command."""
    limit, tree = attempt.settings.idle_seconds, agent.job.tree
    busy_at = looked_at = time.monotonic()
    while True:
        await asyncio.sleep(min(_SILENCE_POLL_SECONDS, limit / 10))
        now, busy = time.monotonic(), tree.overdue or attempt.held.is_running
        may_run_commands = events.in_call or agent.protocol.acts_unseen
        if not busy and may_run_commands and now - max(events.heard_at, looked_at) > limit / 10:
            looked_at, busy = now, bool(await agent.commands())  # This reads the process table, so it is done seldom.
        if busy:
            busy_at = now
        elif now - max(busy_at, events.heard_at) > limit:
            message = f"the agent was silent for {limit:g} s (idle_seconds) with no command running"
            attempt.inbox.put(Fail(AgentIdle(message)))
