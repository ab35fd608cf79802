"""How commands call a relay that is overloaded, silent or has warnings. A worker on the bus plays the relay."""

import asyncio
import json
import uuid
from collections import defaultdict

import pytest

from tests.e2e.commands.terminal import HOSTILE, SHOWN, Shell
from tests.harness import scaled
from tests.harness.waiting import until
from turnpike_cli import caller, turn_call
from turnpike_cli.caller import OUTAGES, CallFailed, ask, open_bus
from turnpike_cli.commands import delete, run
from turnpike_cli.display import Display
from turnpike_cli.turn_call import TurnCall, Withdrawn
from turnpike_core.config.settings import Settings
from turnpike_core.engine import EngineError, Function
from turnpike_core.errors import Overloaded, RelayDraining, UnknownTurn
from turnpike_core.runtime.tasks import forever

REPLY = {"result": "done", "stop_reason": "end", "is_error": False}


class Relay:
    """Each function first does what `troubles` lists for it, one item for each call, and then answers as a relay."""

    def __init__(self, settings):
        self.settings, self.reply = settings, REPLY
        self.troubles, self.calls = defaultdict(list), defaultdict(list)
        self.admitted = False

    def function(self, verb):
        async def serve(call):
            self.calls[verb].append(call.data)
            trouble = self.troubles[verb].pop(0) if self.troubles[verb] else None
            if trouble == "overloaded":
                raise Overloaded("the relay has no room")
            if trouble == "draining":
                raise RelayDraining("the relay is leaving")
            self.admitted |= verb == "run" and trouble != "lost"
            return await forever() if trouble else self._answer(verb)

        return Function(f"claude::{verb}", "", serve)

    def _answer(self, verb):
        if verb in ("result", "stop") and not self.admitted:
            raise UnknownTurn("there is no such turn")
        result = {"state": "settled", "frames": None, "outcome": self.reply}
        status, start = {"live": False, "record": None}, {"started": True}
        return {"status": status, "run": self.reply, "start": start, "result": result}[verb]


@pytest.fixture(scope="module")
def bus(servers):
    server = servers.add_bus("bus-of-commands")
    server.wait_ready()
    return server


@pytest.fixture
async def relay(bus):
    relay = Relay(Settings(engine_url=bus.url, namespace=f"n{uuid.uuid4().hex}"))
    async with open_bus(relay.settings) as link:
        await link.register([relay.function(verb) for verb in ("status", "run", "start", "result", "stop")])
        yield relay


@pytest.fixture
async def one_turn(relay):
    async with open_bus(relay.settings) as link:
        yield TurnCall(link, "claude", "s")


async def test_overloaded_calls_are_repeated_with_the_same_turn_id(relay, one_turn, capsys):
    relay.troubles |= {"status": ["overloaded"] * 2, "run": ["overloaded"] * 2}
    await one_turn.prepare()
    assert await one_turn.run({"prompt": "hi"}, Display("claude")) == REPLY
    assert [call["turn_id"] for call in relay.calls["run"]] == [one_turn.turn_id] * 3
    assert capsys.readouterr().err.count("overloaded") == 1


async def test_a_relay_that_stays_overloaded_is_given_up_on(relay, one_turn, monkeypatch):
    monkeypatch.setattr(turn_call, "_OUTAGE_SECONDS", scaled(0.7))
    relay.troubles["run"] = ["overloaded"] * 100
    with pytest.raises(CallFailed, match=r"gave up .* the relay has no room"):
        await one_turn.run({}, Display("claude"))

    monkeypatch.setattr(caller, "CALL_SECONDS", scaled(0.5))
    relay.troubles["status"] = ["overloaded"] * 100
    with pytest.raises(CallFailed, match="the relay has no room"):
        await one_turn.prepare()


async def test_a_call_that_is_safe_to_repeat_outlasts_an_outage_but_not_for_ever(relay, monkeypatch):
    relay.troubles["run"] = ["draining"]
    async with open_bus(relay.settings) as link:
        assert await ask(link, "claude::run", {}, repeat_on=OUTAGES) == REPLY
        monkeypatch.setattr(caller, "CALL_SECONDS", scaled(0.5))
        relay.troubles["run"] = ["draining"] * 100
        with pytest.raises(EngineError, match="the relay is leaving"):
            await ask(link, "claude::run", {}, repeat_on=OUTAGES)


async def test_run_offers_to_wait_if_the_live_settings_cannot_be_read_in_time(relay, monkeypatch):
    monkeypatch.setattr(run, "_CONFIGURATION_SECONDS", 0)
    async with open_bus(relay.settings) as link:
        assert await run._may_offer_to_wait(link, "claude", {}, "turnpike")
        assert not await run._may_offer_to_wait(link, "claude", {"on_input": "deny"}, "turnpike")


async def test_a_turn_that_is_stopped_while_it_is_refused_is_not_sent_again(relay, one_turn):
    relay.troubles["run"] = ["overloaded"] * 100
    running = asyncio.create_task(one_turn.run({}, Display("claude")))
    await until(lambda: relay.calls["run"])
    stopping = asyncio.create_task(one_turn.stop())
    with pytest.raises(Withdrawn):
        await asyncio.wait_for(running, scaled(10))
    stopping.cancel()


async def test_the_stored_outcome_stands_in_for_a_reply_that_never_comes(relay, one_turn, monkeypatch):
    monkeypatch.setattr(turn_call, "_REPLY_SECONDS", 0)
    relay.troubles["run"] = ["unanswered"]
    assert await one_turn.run({}, Display("claude")) == REPLY
    assert len(relay.calls["run"]) == 1


@pytest.mark.parametrize("troubles", [{"run": ["lost"]}, {"run": ["unanswered"], "result": ["unanswered"]}])
async def test_a_silent_relay_is_given_up_on(relay, one_turn, monkeypatch, troubles):
    monkeypatch.setattr(turn_call, "_OUTAGE_SECONDS", 0.8)
    relay.troubles |= troubles
    with pytest.raises(CallFailed, match=r"does not answer\. The turn may go on"):
        await one_turn.run({}, Display("claude"))


async def test_a_detached_turn_is_sent_again_under_its_id_and_silence_is_not_taken_for_a_refusal(
    relay, one_turn, monkeypatch
):
    relay.troubles["start"] = ["draining", None, "unanswered"]
    assert await one_turn.start({}) == {"started": True}
    assert [call["turn_id"] for call in relay.calls["start"]] == [one_turn.turn_id] * 2

    monkeypatch.setattr(caller, "CALL_SECONDS", 0.1)
    with pytest.raises(CallFailed, match=f"gave no answer.*`turnpike result {one_turn.turn_id}` says if"):
        await one_turn.start({})


async def test_delete_gives_up_on_a_silent_relay(relay, monkeypatch):
    monkeypatch.setattr(caller, "CALL_SECONDS", 0.1)
    relay.troubles["status"] = ["unanswered"]
    with pytest.raises(CallFailed, match="claude::status gave no answer"):
        await delete._agent_of_idle_session(relay.settings, "s", "claude")


async def test_an_engine_that_stops_answering_is_given_up_on(bus, one_turn, monkeypatch):
    for module in (caller, turn_call):
        monkeypatch.setattr(module, "CALL_SECONDS", 0.1)
    bus.freeze()
    try:
        with pytest.raises(CallFailed, match="claude::status gave no answer"):
            await one_turn.prepare()
        with pytest.raises(CallFailed, match=r"the engine gave no answer .* nothing ran"):
            await one_turn.run({}, Display("claude"))
    finally:
        bus.thaw()


@pytest.mark.parametrize(("flags", "terminal"), [([], False), ([], True), (["--json"], False)])
async def test_run_shows_warnings_as_text(relay, tmp_path, flags, terminal):
    relay.reply = REPLY | {"warnings": [{"code": "tool_denied", "message": f"{HOSTILE}\n✓ done"}]}
    shell = Shell(tmp_path, {"engine_url": relay.settings.engine_url, "namespace": relay.settings.namespace})
    run = await asyncio.to_thread(shell.run, "run", "hi", *flags, terminal=terminal)
    assert f"warning (tool_denied): {SHOWN}\\n✓ done\n" in (run.screen if terminal else run.err)
    assert not flags or json.loads(run.out) == relay.reply
