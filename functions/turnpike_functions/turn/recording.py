"""Storing a turn: its events and checkpoints while the agent works, and what is left when it has ended."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from turnpike_core.errors import LeaseLost, TurnFailed
from turnpike_core.runtime.tasks import Background
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.checkpoints import Checkpoints, despite_blob_outage
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.events import EventWriter
from turnpike_functions.turn.inbox import Fail, Inbox, LeaseRevoked
from turnpike_functions.turn.report import as_turn_failure
from turnpike_functions.warm import Conversation
from turnpike_functions.workspaces import Workspace


@asynccontextmanager
async def recording(
    attempt: Attempt, conversation: Conversation, workspace: Workspace | None
) -> AsyncIterator[EventWriter]:
    """On exit the agent is paused or ended, and the turn is saved. Raises if some of it cannot be stored."""
    agent, errands, agent_done = conversation.agent, Background(), asyncio.Event()
    events = EventWriter(attempt)

    def may_have_acted() -> bool:
        return events.any_call or agent.protocol.acts_unseen

    leases, mirror = attempt.store.leases, conversation.mirror
    checkpoints = Checkpoints(leases, attempt.lease, agent.protocol, mirror, workspace, may_have_acted)
    attempt.save_again = checkpoints.save_whole
    writing = errands.start("storing events", _or_cut(events.write(), attempt.inbox))
    saving = errands.start("saving checkpoints", _or_cut(checkpoints.run(agent_done), attempt.inbox))
    try:
        yield events
        agent_done.set()
        events.close()
        if may_have_acted():
            attempt.report.ended_commands = await agent.job.tree.commands()
        await _save_the_end(attempt, agent, checkpoints, saving)
        if unwritten := await writing:
            raise unwritten
    except BaseException as error:
        try:
            await agent.end()  # This comes first, since an errand may take long to end.
            if isinstance(error, Exception) and not isinstance(error, LeaseLost) and agent_done.is_set():
                await errands.finished()
        finally:
            await errands.cancel()
        raise


async def _save_the_end(
    attempt: Attempt, agent: RunningAgent, checkpoints: Checkpoints, saving: Awaitable[object]
) -> None:
    ending = ending_so_far(attempt.report)
    if ending.outcome.is_error or ending.outcome.stop_reason == "aborted":
        await agent.end()
        await saving
        growth = await checkpoints.growth()
    else:
        await saving
        growth = await checkpoints.growth_up_to(ending.last_mark)  # The agent writes it a moment after printing it.
        if _is_worth_keeping(attempt, agent):
            attempt.jobs.remove(agent.job)  # No renewal of the lease may resume it.
            agent.job.tree.park()
        else:
            await agent.end()
    await despite_blob_outage(lambda: checkpoints.save(growth))
    attempt.report.saved = True


def _is_worth_keeping(attempt: Attempt, agent: RunningAgent) -> bool:
    disturbed = attempt.report.ending.unfinished or attempt.report.ended_commands or attempt.inbox.cut
    return agent.reusable and not disturbed


async def _or_cut(errand: Awaitable[None], inbox: Inbox) -> TurnFailed | None:
    """An errand's failure ends the turn."""
    try:
        await errand
    except LeaseLost:
        inbox.put(LeaseRevoked())
    except Exception as error:
        inbox.put(Fail(failure := as_turn_failure(error)))
        return failure
    return None
