"""What oversteps a limit on requests or queues gets an error that names the limit."""

import pytest

from tests.harness.faults import Site
from tests.harness.sessions import refused
from tests.harness.watched import failure


@pytest.fixture
def site(fleet):
    pools = {"empty": {}, "impatient": {"queue_seconds": 0.5}}
    fleet.add_services(config={"pools": pools}, max_request_bytes="100KiB", max_queued=2, max_waiting=1)
    return Site(fleet)


def test_a_request_over_a_lowered_limit_is_refused(site):
    for function, field in (("codex::run", "prompt"), ("claude::start", "prompt"), ("claude::task", "task")):
        with refused("request_too_large", "max_request_bytes is 102400"):
            site.caller.call(function, {field: "x" * 102_400})


def test_a_full_queue_refuses_turns_by_name_until_there_is_room(site):
    first, second, third = (site.session(agent, pool="empty") for agent in ("claude", "codex", "claude"))
    first.begin()
    second.begin()
    with refused("queue_full", '"empty"', "max_queued"):
        third.begin()
    assert third.record is None
    first.begin(on_busy="enqueue")
    with refused("queue_full", first.id, "max_waiting"):
        first.begin(on_busy="enqueue")
    site.session().succeed()  # in another pool
    second.call("stop")
    third.begin()


@pytest.mark.usefixtures("steady_relay")
def test_a_turn_that_no_handler_takes_in_time_ends_by_name(site):
    session = site.session(pool="impatient")
    assert "queue_seconds" in failure(session.play(), "no_handler")
    session.assert_whole_feed(turns=1)
