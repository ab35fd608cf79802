"""The relay's link to the engine, when the other side says nothing."""

import pytest

from turnpike_core.config.settings import Settings
from turnpike_core.engine import Function, Link
from turnpike_core.runtime.tasks import forever
from turnpike_dev.bus import BusOptions


@pytest.fixture(scope="module")
def settings(servers):
    bus = servers.add_bus("link-bus", BusOptions())
    bus.wait_ready()
    return Settings(engine_url=bus.url)


async def test_a_call_that_is_never_answered_times_out_and_the_link_goes_on(settings):
    async with Link.open(settings, "relay") as link, Link.open(settings, "neighbour") as neighbour:
        await neighbour.register(
            [Function("mute::call", "", lambda call: forever()), Function("echo::call", "", _echo)]
        )
        with pytest.raises(TimeoutError):
            await link.call("mute::call", {}, seconds=0.05)
        assert (await link.call("echo::call", {"word": "plum"}, seconds=30))["word"] == "plum"


async def _echo(call):
    return call.data
