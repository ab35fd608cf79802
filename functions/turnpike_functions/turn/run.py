"""The life of a turn on a handler."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from turnpike_core.store.effects import Effects
from turnpike_functions.agents.driver import Driver
from turnpike_functions.cache import Cache
from turnpike_functions.health import Health
from turnpike_functions.turn.agent import ready_agent
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.blame import examine_handler
from turnpike_functions.turn.checking import check
from turnpike_functions.turn.conversing import converse, mark_prompted
from turnpike_functions.turn.directory import working_directory
from turnpike_functions.turn.ending import decide
from turnpike_functions.turn.finish import finish
from turnpike_functions.turn.limits import drop_oversized_workspace, limiting_disk, limiting_duration
from turnpike_functions.turn.metering import metering
from turnpike_functions.turn.program_limits import limiting_programs
from turnpike_functions.turn.recording import recording
from turnpike_functions.turn.resolve import resolve
from turnpike_functions.turn.sandboxing import driver_on_host, mark_spoilt_home
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces


@dataclass(frozen=True)
class Machine:
    """What the turns on one handler share. `run_turn` gives each step the part that it uses."""

    cache: Cache
    workspaces: Workspaces
    warm: WarmPool
    health: Health


async def run_turn(attempt: Attempt, driver: Driver, machine: Machine) -> Effects:
    """Take a claimed turn to its end, or as far as this handler can.

    No step ends the turn. The steps note what happened in `attempt.report`, and `decide` alone turns that into an
    ending. Stops, hand-overs and exceeded limits arrive through `attempt.inbox`. If the lease is lost or the handler
    exits, nothing more is written, and the relay's sweeper requeues or settles the turn.
    """
    claim, report = attempt.claim, attempt.report
    async with attempt.inbox.while_leased(), AsyncExitStack() as until_examined:
        with report.catching():  # Whatever a step raises is noted, and the steps after it are skipped.
            turn = resolve(claim, driver.entry.contract, attempt.settings)  # This checks the session's cost cap.
            await until_examined.enter_async_context(limiting_duration(attempt, turn))
            async with AsyncExitStack() as held:
                hold = held.enter_async_context
                cached = await hold(machine.cache.using(claim.session, claim.incarnation))
                await hold(metering(attempt, turn))
                await hold(limiting_disk(attempt, machine.workspaces))
                await hold(limiting_programs(attempt))
                async with attempt.starting():  # Before the prompt, a message in the inbox cancels the step under way.
                    driver = await driver_on_host(attempt, driver)  # In a sandbox, the session has a home of its own.
                    directory = await hold(working_directory(attempt, turn, machine.workspaces, machine.warm))
                    turn = turn.working_in(directory.path, directory.workspace.path if directory.workspace else None)
                    if not claim.success:
                        conversation = await hold(ready_agent(attempt, turn, driver, cached, machine.warm))
                if not claim.success:  # If the agent has succeeded on another handler, only the check is left.
                    await mark_prompted(attempt, turn)  # From here on, the turn may be continued but never begun again.
                    async with recording(attempt, turn, conversation, directory.workspace, machine.warm) as recorder:
                        await converse(attempt, turn, conversation.agent, recorder, machine.health)
                await check(attempt, turn)  # By now the agent is paused or ended, and the turn is saved.
        await drop_oversized_workspace(attempt, machine.cache, machine.workspaces)
        await mark_spoilt_home(attempt)
        await examine_handler(attempt, machine.health)  # This notes whether another handler could do better.
    return await finish(attempt, decide(report))
