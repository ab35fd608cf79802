"""A fleet that has run many turns holds no more than one that has run a few."""

import asyncio
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import nats
import psutil
import pytest

from tests.chaos.deployment import gauge
from tests.harness import eventually, scaled, script
from tests.harness.disks import paths_in
from tests.harness.examples import examples
from tests.harness.faults import answers_of
from tests.harness.keys import keys_never_removed, keys_with_expiry
from tests.harness.sessions import ABORTED, ENDED, MAY_RUN_COMMANDS, Session, ending, failed

pytestmark = pytest.mark.timeout(scaled(600))

WARM = 3
REDIS_CONNECTIONS = 34  # each service's pool grows with demand, up to this
# Claude Code rewrites its settings in these on a timer of its own, whatever the turns do.
CLAUDES_OWN = ("home/.claude/backups", "home/.claude/plugins")
# Its lock on them, which outlives a process that is ended while holding it, until the next one takes it over.
CLAUDES_LOCK = ".claude.json.lock"


def converse(fleet, caller, agent, turns):
    """A session whose turns end in each way that leaves something to clear up, and mostly in the ordinary one."""
    session, hold = Session(caller, agent, iii_context=False, **MAY_RUN_COMMANDS), uuid.uuid4().hex
    events = session.bind()
    assert ending(session.run(script({"shell": "date > note; (sleep 600 > /dev/null 2>&1 &)"}))) == ENDED
    stopped = session.start(script({"hold": hold}))
    eventually(lambda: fleet.model.held(hold))
    session.call("stop")
    assert ending(session.outcome(stopped)) == ABORTED
    assert ending(session.run(script({"error": 429}))) == failed("rate_limited")
    for number in range(3, turns):
        assert ending(session.run("hi" if number % 20 else script({"shell": "date >> note"}))) == ENDED
        fleet.model.requests.clear()
    events.wait_for("agent_end", count=turns)
    events.unbind()
    return session


def converse_all(fleet, caller, plan):
    with ThreadPoolExecutor(WARM) as pool:
        return list(pool.map(lambda planned: converse(fleet, caller, *planned), plan))


def holdings(fleet):
    """All that the services have, counted by kind."""
    found = Counter(f"process {name}" for name in answers_of(fleet.local.strays(), "name").values())
    keys = (key.decode() for key in fleet.redis.scan_iter(count=1000))
    found.update(f"key {key}" for key in keys if key.split(":")[1] not in ("ledger", "spent"))  # Each day has these.
    found.update(asyncio.run(nats_messages(fleet.nats_server.url)))
    for service in (*fleet.relays, *fleet.handlers.values()):
        process = psutil.Process(service.pid)
        to_redis = sum(c.raddr[1:] == (fleet.redis_server.port,) for c in process.net_connections("tcp"))
        found[f"{service.name} descriptors"] = process.num_fds() - min(to_redis, REDIS_CONNECTIONS)
        found[f"{service.name} tasks"] = gauge(service, "turnpike_asyncio_tasks")
        found.update(f"{service.name} files in {folder}" for folder in folders(service.directory))
    return found


def folders(directory):
    """For each file or directory, the first levels of where it is."""
    paths = (path for path in paths_in(directory) if path.name != CLAUDES_LOCK)
    found = ("/".join(path.relative_to(directory).parts[:-1][:3]) for path in paths)
    return [folder for folder in found if folder not in CLAUDES_OWN]


async def nats_messages(url):
    client = await nats.connect(url)
    try:
        streams = await client.jetstream().streams_info()
        return {f"messages in {stream.config.name}": stream.state.messages for stream in streams}
    finally:
        await client.close()


def delete(fleet, sessions):
    for session in sessions:
        assert session.call("sessions::delete")["deleted"]
    eventually(lambda: len(fleet.local.strays()) == len(fleet.handlers), "only the guards to be left")


def test_many_turns_leak_no_process_file_descriptor_task_or_key(fleet):
    _, handler = fleet.add_services(warm_processes=WARM, slots=WARM)
    caller = fleet.caller()
    delete(fleet, converse_all(fleet, caller, [("claude", 5), ("codex", 5)]))
    before = holdings(fleet)

    plan = [*[("codex", examples(10, least=4))] * 2, *[("claude", examples(80, least=21))] * examples(6, least=WARM)]
    sessions = converse_all(fleet, caller, plan)
    assert keys_never_removed(fleet.redis) == keys_with_expiry(fleet.redis) == []
    assert gauge(handler, "turnpike_handler_running") == 0
    eventually(lambda: len(fleet.local.strays()) == 1 + WARM, "only the guard and the warm agents to be left")

    def nothing_has_grown():
        grown = holdings(fleet) - before
        assert not grown, dict(grown)
        return True

    delete(fleet, sessions)
    eventually(nothing_has_grown)
