"""One run, from a plan to its history."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.chaos import witness
from tests.chaos.deployment import deployed, gauge
from tests.chaos.history import History
from tests.chaos.nemesis import Nemesis
from tests.chaos.pace import Pace
from tests.chaos.workload import Workload
from tests.harness import eventually, scaled

LEASE = 3


def run(plan, directory, *, callers, handlers=3, cluster=False, env=None, progress=lambda history: None):
    """The history is also saved in `directory`. `env` is more variables for the relays and handlers."""
    history = History(seed=plan.seed, lease=scaled(LEASE), slack=scaled(1))
    pace = Pace(plan.size, len(plan.strikes))
    with deployed(directory, cluster=cluster, handlers=handlers, lease=history.lease, env=env or {}) as deployment:
        fleet, began = deployment.fleet, time.monotonic()
        workload = Workload(fleet, history, pace, len(plan.sessions))
        with ThreadPoolExecutor(callers + 1) as pool:
            try:
                work = [pool.submit(Nemesis(deployment, history, pace).play, plan.strikes)]
                work += [pool.submit(workload.play, session) for session in plan.sessions]
                while (waited := wait(work, timeout=0.5, return_when="FIRST_EXCEPTION")).not_done:
                    for future in waited.done:
                        future.result()
                    _note_requests(fleet.model, history)
                    progress(history)
                for future in work:
                    future.result()
                history.incidents += _slots_still_taken(fleet)
                workload.read_back()
            finally:
                workload.close()
        _note_requests(fleet.model, history)
        history.seconds = time.monotonic() - began
        history.incidents += _incidents(fleet)
    (directory / "history.json").write_text(history.model_dump_json())
    return history


def _note_requests(model, history):
    """As they come, since whole requests would fill the memory."""
    bodies = model.requests[:]
    del model.requests[: len(bodies)]
    history.requests += filter(None, map(witness.request, bodies))


def _slots_still_taken(fleet):
    """Waits for any handler that has only just woken to do what it will."""

    def busy():
        return [name for name, handler in fleet.handlers.items() if gauge(handler, "turnpike_handler_running")]

    with contextlib.suppress(AssertionError):
        eventually(lambda: not busy())
    return [f"{name} still has a turn in a slot" for name in busy()]


def _incidents(fleet):
    services = [*fleet.relays, *fleet.handlers.values()]
    found = [f"{service.name} exited by itself" for service in services if not service.running]
    for service in services:
        found += [f"{service.name} logged: {line}" for line in _errors(service.log)]
    try:
        fleet.close()
    except AssertionError as error:
        found.append(str(error))
    return found


def _errors(log):
    for line in log.splitlines():
        if line.startswith("Traceback"):
            yield line
        elif line.startswith("{") and '"error"' in line and (record := json.loads(line))["level"] == "error":
            yield f"{record['message']} {record.get('exception', '')[-300:]}"
