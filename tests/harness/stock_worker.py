"""A stand-in for the stock Claude worker on the bus."""

from unittest import mock

from iii.triggers import TriggerHandler


def stock_worker(fleet):
    """A worker with some of the stock Claude worker's ids. `bindings.register_trigger` notes what it is offered."""
    worker = fleet.caller()
    for function_id in ("claude::run", "claude::status", "run::start_and_wait"):
        worker.serve(function_id, lambda data: "stock")
    worker.bindings = mock.create_autospec(TriggerHandler, instance=True)
    worker.sdk.register_trigger_type({"id": "claude::agent-event", "description": "stock"}, worker.bindings)
    worker.has_function("claude::run")  # a round trip, behind the trigger type
    return worker
