"""`turnpike stop`, `pause`, `resume`, `freeze`, `thaw` and `rotate-epochs`. They need no engine or relay."""

import asyncio
import sys

import click

from turnpike_cli import completing
from turnpike_cli.messaging import announce
from turnpike_cli.options import SERVERS, agent_option, json_option, with_settings
from turnpike_cli.servers import agent_of_session, open_store
from turnpike_cli.terminal import err, print_json, say
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.store.fleet import PoolLoad
from turnpike_core.store.keys import session_key
from turnpike_core.store.missing import unknown_pool
from turnpike_core.values.amounts import counted
from turnpike_core.values.text import quoted

_SESSIONS_AT_ONCE = 500  # Batches are small, because a Lua script blocks Redis's other clients while it runs.


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@click.option(
    "--turn",
    metavar="ID",
    shell_complete=completing.turns,
    help="Stop only this turn; those that wait behind it still run.",
)
@agent_option
@json_option
def stop(configuration: Configuration, session: str, turn: str | None, agent: str | None, as_json: bool) -> None:
    """Stop a session's live turn, and all that wait behind it.

    Exits with 1 if there was nothing to stop.
    """
    stopped = asyncio.run(_stop(configuration.settings, session, turn, agent))
    if as_json:
        print_json({"session_id": session, "stopped": bool(stopped), "turns": stopped})
    elif stopped:
        say(f"Stopped {counted(stopped, 'turn')} of session {quoted(session)}.")
    else:
        why = f"session {quoted(session)} has no live turn" if turn is None else f"turn {quoted(turn)} has settled"
        say(f"Nothing to stop: {why}.", to=err)
    sys.exit(0 if stopped else 1)


async def _stop(settings: Settings, session_id: str, turn_id: str | None, agent: str | None) -> int:
    async with open_store(settings) as store:
        agent = await agent_of_session(store, session_id, agent)
        stopped, effects = await store.turns.stop(agent, session_id, turn_id)
    if stopped:
        await announce(settings, effects, "The stop is stored; a handler sees it when it next renews its lease.")
    return stopped


@click.command()
@with_settings(SERVERS)
@click.argument("pool", default="default", shell_complete=completing.pools)
@json_option
def pause(configuration: Configuration, pool: str, as_json: bool) -> None:
    """Let a pool start no more turns. Running ones finish, and new ones queue."""
    load = asyncio.run(_set_paused(configuration, pool, True))
    if as_json:
        print_json({"pool": pool, "paused": True, "running": load.running, "queued": load.queued})
    else:
        say(f"Paused pool {pool}, with {load.running} running and {load.queued} queued.")


@click.command()
@with_settings(SERVERS)
@click.argument("pool", default="default", shell_complete=completing.pools)
@json_option
def resume(configuration: Configuration, pool: str, as_json: bool) -> None:
    """Let a paused pool start turns again.

    Exits with 1 if its configuration keeps it paused.
    """
    load = asyncio.run(_set_paused(configuration, pool, False))
    paused = load.max_running == 0
    if as_json:
        print_json({"pool": pool, "paused": paused, "running": load.running, "queued": load.queued})
    elif paused:
        say(f"Pool {pool} stays paused: pools.{pool}.max_running is 0 in the live configuration; raise it.", to=err)
    else:
        say(f"Resumed pool {pool}, with {load.queued} queued.")
    sys.exit(1 if paused else 0)


async def _set_paused(configuration: Configuration, pool: str, paused: bool) -> PoolLoad:
    """Returns the pool's new limit and its turns. They are counted while the pool is paused, so that none can start."""
    async with open_store(configuration.settings) as store:
        before = {load.name: load for load in (await store.fleet.overview()).pools}
        known = ["default", *configuration.live.pools, *before]
        if pool not in known:
            raise unknown_pool(pool, known)
        await store.fleet.set_paused(pool, paused)
        after = next((load for load in (await store.fleet.overview()).pools if load.name == pool), PoolLoad(name=pool))
        return after if paused else before.get(pool, after).model_copy(update={"max_running": after.max_running})


@click.command()
@with_settings(SERVERS)
@click.option(
    "--seconds",
    type=click.IntRange(1, 7 * 86400),
    default=6 * 3600,
    show_default=True,
    help="The longest it lasts.",
)
@json_option
def freeze(configuration: Configuration, seconds: int, as_json: bool) -> None:
    """Delete no unused blob and archive no session, so that a copy of Redis finds its blobs in a later copy of them."""
    asyncio.run(_freeze(configuration.settings, seconds))
    if as_json:
        print_json({"frozen": True, "seconds": seconds})
    else:
        say(f"Frozen for {seconds} s: no unused blob is deleted, and no session is archived.")


@click.command()
@with_settings(SERVERS)
@json_option
def thaw(configuration: Configuration, as_json: bool) -> None:
    """End a freeze.

    Exits with 1 if none was in force, in which case a backup that relied on it may lack blobs.
    """
    was_frozen = asyncio.run(_freeze(configuration.settings, 0))
    if as_json:
        print_json({"frozen": False, "was_frozen": was_frozen})
    elif was_frozen:
        say("Thawed.")
    else:
        say("No freeze was in force. If one ran out during a backup, take that again with more --seconds.", to=err)
    sys.exit(0 if was_frozen else 1)


async def _freeze(settings: Settings, seconds: int) -> bool:
    async with open_store(settings) as store:
        return await store.archives.freeze(seconds)


@click.command("rotate-epochs")
@with_settings(SERVERS)
@json_option
def rotate_epochs(configuration: Configuration, as_json: bool) -> None:
    """Give every session's feeds new epochs.

    Run it after restoring Redis from a backup, before the relays start. Feeds then use some sequence numbers a second
    time, and without a new epoch consumers would drop those events as repeats.
    """
    count = asyncio.run(_rotate_epochs(configuration.settings))
    if as_json:
        print_json({"sessions": count})
    else:
        say(f"Gave new epochs to the feeds of {counted(count, 'session')}.")


async def _rotate_epochs(settings: Settings) -> int:
    async with open_store(settings) as store:
        sessions = [
            session_key(agent, record.session_id) for agent in AGENTS async for _, record in store.sessions.scan(agent)
        ]
        for at in range(0, len(sessions), _SESSIONS_AT_ONCE):
            await store.feeds.rotate_epochs(sessions[at : at + _SESSIONS_AT_ONCE])
    return len(sessions)
