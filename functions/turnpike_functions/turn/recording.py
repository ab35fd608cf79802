"""Storing a turn: its events and checkpoints while the agent works, and what is left when it has ended."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from turnpike_core.errors import LeaseLost
from turnpike_core.runtime.tasks import Background
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.checkpoints import Checkpoints, despite_blob_outage
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.errands import or_cut
from turnpike_functions.turn.events import EventWriter
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.warm import Conversation, WarmPool
from turnpike_functions.workspaces import Workspace


class Recorder(NamedTuple):
    events: EventWriter
    checkpoints: Checkpoints


@asynccontextmanager
async def recording(
    attempt: Attempt, turn: ResolvedTurn, conversation: Conversation, workspace: Workspace | None, warm: WarmPool
) -> AsyncIterator[Recorder]:
    """On exit the agent is paused or ended, the turn is saved, and a paused agent is put in the warm pool.

    Raises if some of the turn cannot be stored.
    """
    agent, report, errands = conversation.agent, attempt.report, Background()
    events = EventWriter(attempt)

    def may_have_acted() -> bool:
        return events.any_call or agent.protocol.acts_unseen

    leases, mirror, answered = attempt.store.leases, conversation.mirror, attempt.claim.answered
    checkpoints = Checkpoints(leases, attempt.lease, agent.protocol, mirror, workspace, may_have_acted, answered)
    attempt.save_again = checkpoints.save_whole
    writing = errands.start("storing events", or_cut(events.write(), attempt.inbox))
    saving = errands.start("saving checkpoints", or_cut(checkpoints.run(), attempt.inbox))
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(errands.cancel)
        on_failure.push_async_callback(agent.end)  # This runs first, since an errand may take long to end.
        yield Recorder(events, checkpoints)
        checkpoints.stop()
        events.close()
        try:
            report.ended_commands = await agent.commands() if may_have_acted() else []
            may_keep = warm.capacity > 0 and not turn.check  # A check is undone by a restore of the agent's directory.
            keep = await _save_the_end(attempt, agent, checkpoints, saving, may_keep=may_keep)
        except LeaseLost:
            raise
        except Exception:
            await agent.end()
            await errands.finished()  # The events are worth storing even without the checkpoint.
            raise
        if unwritten := await writing:
            raise unwritten
        on_failure.pop_all()
    if keep:
        warm.park(attempt.claim.session, attempt.lease.token, conversation)


async def _save_the_end(
    attempt: Attempt, agent: RunningAgent, checkpoints: Checkpoints, saving: Awaitable[object], *, may_keep: bool
) -> bool:
    """The agent is brought to rest before its files are read. Returns whether it was only paused, to be kept warm."""
    report, ending, keep = attempt.report, ending_so_far(attempt.report), False
    if not ending.outcome.is_success:
        await agent.end()
        await saving
        growth = await checkpoints.growth()
    else:
        await saving
        growth = await checkpoints.growth_up_to(ending.last_mark)  # The agent writes it a moment after printing it.
        undisturbed = not (ending.unfinished or report.ended_commands or attempt.inbox.cut)
        if keep := may_keep and undisturbed and agent.reusable:
            attempt.pause(agent.job)
        else:
            await agent.end()
    await despite_blob_outage(lambda: checkpoints.save(growth))
    report.saved = True
    return keep
