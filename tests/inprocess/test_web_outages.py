"""The web page while other parts are down."""

import socket

import pytest

from tests.harness import eventually, script
from tests.harness.pages import Pages, address_of
from tests.harness.sessions import Session, set_live
from turnpike_dev.bus import BusOptions

_STAND_IN = BusOptions().like("0.25")  # Only a stand-in can be replaced.


@pytest.mark.fleet(bus=_STAND_IN)
def test_without_the_engine_turns_run_on_the_relays_last_terms_and_the_console_catches_up(fleet):
    pages = Pages(fleet.add_web())
    assert pages.prompt("/new", agent="codex", status=409)["code"] == "no_relay"
    eventually(lambda: fleet.redis.hexists(fleet.key("config"), "context_wanted"))
    (caller := fleet.caller()).serve("directory::system-prompts::get", lambda _: {"body": "The directory's words."})
    fleet.add_relay(max_waiting=1, config={"codex": {"defaults": {"model": "configured"}}})
    fleet.add_handler("a")
    (old := Session(caller, "codex")).run(iii_context=False)
    set_live(caller, gate=["pi"], max_duration_ms=77_000)
    eventually(lambda: b"77000" in (fleet.redis.hget(fleet.key("config"), "terms") or b""))
    fleet.stop_engine()

    new = Session(None, "codex")
    pages.prompt(
        "/new", script({"hold": "on", "shell": "echo a > b"}, {"text": "ran"}), agent="codex", session_id=new.id
    )
    eventually(lambda: fleet.model.held("on"))
    spec = fleet.model.requests[-1].turn.spec
    assert (spec.live.gate, fleet.model.requests[-1].turn.model) == (["pi"], "configured")
    assert spec.iii_context.startswith("The directory's words.")
    pages.prompt(f"{address_of(new)}/prompt", script({"text": "and again"}))
    assert "max_waiting" in pages.prompt(f"{address_of(new)}/prompt", status=409)["message"]
    fleet.model.release("on")
    [action] = eventually(lambda: pages.get("/inbox").all('action="(/inbox/.*?)"'))
    pages.post(action, decision="allow")
    eventually(lambda: pages.get(address_of(new)).all('"prose">(ran|and again)</p>') == ["ran", "and again"])
    assert pages.get(f"{address_of(new)}/file", path="b").body == b"a\n"
    pages.post(f"{address_of(new)}/fork", new_session_id="fork")

    fleet.replace_engine(_STAND_IN)
    caller = fleet.caller()
    mirrored = lambda key: caller.call("state::get", {"scope": "codex_sessions", "key": key})  # noqa: E731
    eventually(lambda: mirrored("fork"))
    caller.call("state::set", {"scope": "codex_sessions", "key": old.id, "value": {"status": "done"}})
    pages.post(f"{address_of(old)}/delete")
    eventually(lambda: mirrored(old.id) is None)


def test_servers_that_never_answer_are_named(fleet, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        without_nats = Pages(fleet.add_web("without-nats", nats_url=f"nats://{address}"))
        without_redis = Pages(fleet.add_web("without-redis", wait=False, redis_url=f"redis://{address}"))
        eventually(lambda: "serving the page" in without_redis.web.log)
        for limit, status, said in (
            ("ANSWER", 504, "no answer in 0.2 s"),
            ("REDIS", 503, "does not answer"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(f"turnpike_web.app._{limit}_SECONDS", 0.2)
                assert said in without_redis.get("/", status).text
        assert f"waiting for NATS at nats://{address}" in without_nats.get("/fleet").text
    refused = without_redis.get("/inbox", 503)
    assert f"Redis at redis://{address} is unavailable" in refused.text
    assert refused.all('data-every="2000"')
