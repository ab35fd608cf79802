"""The benchmark's simulation, on days that are small enough to work out by hand."""

from bench.day import levels
from bench.day.fleet import Platform, simulate
from bench.day.workload import Call, Turn, open_span
from turnpike_core.config.settings import Settings

PLATFORM = Platform(polling_seconds=1, cooldown_seconds=100, sync_seconds=10, pod_seconds=20, files_seconds=5)


def test_a_handler_is_paid_for_from_its_start_until_the_cooldown_is_over():
    session = (Turn(0.5, (Call(30),)), Turn(40, (Call(10),)))
    tally = simulate([session], Settings(), PLATFORM)
    # It starts at 1 and is ready at 21. The turns end at 56 and 106, so load is last seen at 101.
    assert (tally.handler_seconds, tally.slot_seconds, tally.waits) == (210, 45, [20.5, 0])
    assert tally.counts == {"first": 1, "warm": 1}
    assert open_span(session) == (0.5, 80.5)


def test_a_turn_that_waits_long_for_a_person_is_parked_and_needs_no_handler():
    def simulated(approval_seconds):
        return simulate([(Turn(0.5, (Call(10, approval_seconds=approval_seconds),)),)], Settings(), PLATFORM)

    assert simulated(29).counts["parked"] == 0
    hour, day = simulated(3600), simulated(86_400)
    assert (hour.counts["parked"], hour.slot_seconds, hour.handler_seconds) == (1, 50, day.handler_seconds)


def test_the_pool_follows_the_load_and_a_stopped_handler_hands_its_long_turn_over():
    short, long = (Turn(0.5, (Call(60),)),), (Turn(0.5, (Call(10),) * 100),)
    tally = simulate([short, long], Settings(slots=1), PLATFORM)
    assert (tally.most_handlers, tally.waits, tally.counts["handed over"]) == (2, [20.5, 30.5], 1)


def test_levels_are_running_totals_with_their_durations():
    assert list(levels([(5, -1), (0, 1), (2, 1), (9, -1)])) == [(1, 2), (2, 3), (1, 4)]
