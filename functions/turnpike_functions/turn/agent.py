"""Getting an agent ready for a turn's prompt: the session's warm one, a spare, or a new one."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from turnpike_core.errors import TurnFailed
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store.transcripts import Manifest
from turnpike_functions.agents.driver import Driver
from turnpike_functions.cache import CacheEntry
from turnpike_functions.hosts.base import Job
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.spares import Spares
from turnpike_functions.transcripts import homes
from turnpike_functions.transcripts.borrowing import take_over
from turnpike_functions.transcripts.mirror import Mirror
from turnpike_functions.transcripts.restoring import StoredTranscript, restore
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.turn.sandboxing import mounted_directories
from turnpike_functions.warm import Conversation, WarmPool

log = logging.getLogger(__name__)


@asynccontextmanager
async def ready_agent(
    attempt: Attempt, turn: ResolvedTurn, driver: Driver, cached: CacheEntry, warm: WarmPool
) -> AsyncIterator[Conversation]:
    """On exit the agent is ended, unless it has been put in the warm pool."""
    conversation = await _resume(attempt, turn, driver, warm) or await _start(attempt, turn, driver, cached, warm)
    try:
        conversation.agent.on_native_id = cached.note
        cached.note(conversation.agent.protocol.native_id)  # The CLI's files exist even if it is never prompted.
        yield conversation
    finally:
        if not warm.holds(attempt.claim.session):
            with boundary("ending an agent"):
                await conversation.agent.end()


async def _resume(attempt: Attempt, turn: ResolvedTurn, driver: Driver, warm: WarmPool) -> Conversation | None:
    claim = attempt.claim
    if not (conversation := await warm.take(claim.session, claim.incarnation, claim.last_lease)):
        return None
    async with AsyncExitStack() as unless_suited:
        unless_suited.push_async_callback((agent := conversation.agent).end)
        is_in_place = conversation.directories == await mounted_directories(attempt)
        if is_in_place and agent.suits(turn) and await in_thread(conversation.mirror.begin_turn):
            agent.job.grant = attempt.grant
            with suppress(TurnFailed, OSError):  # A new process meets the same fault and reports it, or does better.
                if program := await agent.prepare_again(driver, turn):
                    attempt.cover(agent.job)  # Any sooner, a sandbox could swap links into the home as that is reset.
                    await agent.renew(program)
                    attempt.was_warm = True
        if attempt.was_warm:
            log.info("took a warm process")
            unless_suited.pop_all()
            return conversation
    return None


async def _start(
    attempt: Attempt, turn: ResolvedTurn, driver: Driver, cached: CacheEntry, warm: WarmPool
) -> Conversation:
    restoring = partial(_restore, attempt, turn, driver, cached)
    turn, mirror = await (homes.reset_and_restore(driver, restoring) if driver.is_sandboxed else restoring())
    directories = await mounted_directories(attempt)
    kind = await in_thread(driver.spare_kind, turn) if warm.spares.capacity and not turn.native_id else None
    spare = await _assign_spare(attempt, turn, kind, warm.spares)
    agent = spare or await RunningAgent.start(driver, turn, attempt.new_job())
    if kind:
        host = attempt.host
        warm.spares.expect(kind, lambda: RunningAgent.start_spare(driver, kind, Job(host)), attempt.over)
    return Conversation(agent, mirror, attempt.claim.incarnation, directories)


async def _assign_spare(attempt: Attempt, turn: ResolvedTurn, kind: object, spares: Spares) -> RunningAgent | None:
    """Whatever is wrong with a spare costs the turn only time."""
    if not (spare := spares.take(kind)):
        return None
    attempt.cover(spare.job)
    try:
        await spare.assign(turn)
    except Exception as error:
        spares.failed(kind, error)
        return None
    log.info("took a spare process")
    attempt.took_spare = True
    return spare


async def _restore(
    attempt: Attempt, turn: ResolvedTurn, driver: Driver, cached: CacheEntry
) -> tuple[ResolvedTurn, Mirror]:
    claim, manifest = attempt.claim, Manifest()
    if turn.native_id:
        is_tracked, manifest = cached.tracks(turn.native_id), claim.manifest
        cached.note(turn.native_id)
        await restore(driver, _stored(attempt, turn.native_id), is_tracked=is_tracked)
    elif claim.borrowed_id and not turn.new_conversation:
        workspace = turn.workspace or attempt.settings.workspaces_dir / claim.session
        change = await take_over(driver, _stored(attempt, claim.borrowed_id), turn.cwd, workspace, cached.note)
        await attempt.store.leases.checkpoint(attempt.lease, change, snapshot=None, has_prompt=False)
        turn, manifest = replace(turn, native_id=change.native_id), change.files
    return turn, await in_thread(Mirror, driver, turn.native_id, manifest, attempt.settings.max_transcript_bytes)


def _stored(attempt: Attempt, native_id: str) -> StoredTranscript:
    claim = attempt.claim
    return StoredTranscript(attempt.store.transcripts, claim.session, claim.incarnation, native_id, claim.manifest)
