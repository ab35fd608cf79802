"""What an agent is told about reaching the engine."""

import pytest

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.turn.bus import as_reachable
from turnpike_relay.iii_context import own_texts


def told(url, *, observes=False, **settings):
    return "\n".join(own_texts(Settings(engine_url=url, **settings), observes=observes))


def test_the_command_and_its_flags_fit_the_engine():
    older, newer = (told("ws://me:secret@engine:49134", observes=flag, namespace="a team") for flag in (False, True))
    assert "every `iii trigger` the flags `--address engine --port 49134 -n 'a team'`" in older
    assert "every `iii call` the flags `--engine ws://engine:49134 -n 'a team'`" in newer
    assert "use `iii trigger` with the flags `--address engine --port 49134 -n 'a team'`" in newer
    assert ("iii call" in older, "secret" in older + newer) == (False, False)


def test_an_ipv6_address_keeps_its_brackets_and_a_missing_port_is_named():
    assert "`--engine 'ws://[::1]:80'`" in told("ws://[::1]", observes=True)


@pytest.mark.parametrize("observes", [False, True])
@pytest.mark.parametrize("url", ["wss://engine.example", "ws://proxy.example/iii"])
def test_an_address_that_the_command_cannot_reach_gets_no_flags(url, observes):
    text = told(url, observes=observes)
    assert (url in text, "iii SDK" in text, "--" in text) == (True, True, False)


@pytest.mark.parametrize("url", ["ws://engine:49134", "ws://[::1]", "wss://engine.example/iii"])
def test_a_sandbox_is_told_its_own_way_to_the_engine_or_nothing(url):
    def context(url):
        return "\n\n".join(("Skills at ws://kept", *own_texts(Settings(engine_url=url), observes=True)))

    spec, inside = TurnSpec.model_construct(engine_url=url, iii_context=context(url)), "ws://127.0.0.1:24602"
    allowed = as_reachable(spec, Settings(isolation="sandbox", allow_engine=True))
    assert allowed.engine_url == inside
    assert allowed.iii_context == (context(url).replace(url, inside) if "wss" in url else context(inside))
    assert as_reachable(spec, Settings(isolation="sandbox")).iii_context is None
    assert as_reachable(spec, Settings()) is spec
