"""One run, from a plan to its history."""

import json
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.chaos import witness
from tests.chaos.deployment import deployed
from tests.chaos.history import History
from tests.chaos.nemesis import Nemesis
from tests.chaos.pace import Pace
from tests.chaos.workload import Workload
from tests.harness import scaled

LEASE = 3


def run(plan, directory, *, callers, handlers=3, env=None, progress=lambda history: None):
    """`env` is more variables for the relays and handlers."""
    history = History(lease=scaled(LEASE), slack=scaled(1))
    pace = Pace(plan.size, len(plan.strikes))
    with deployed(directory, handlers=handlers, lease=history.lease, env=env or {}) as deployment:
        fleet, began = deployment.fleet, time.monotonic()
        workload = Workload(fleet, history, pace)
        workload.bind(plan.sessions)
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
                workload.read_back(plan.sessions)
            finally:
                workload.close()
        _note_requests(fleet.model, history)
        history.seconds = time.monotonic() - began
        history.incidents += _incidents(fleet)
    return history


def _note_requests(model, history):
    """As they come, since whole requests would fill the memory."""
    bodies = model.requests[:]
    del model.requests[: len(bodies)]
    history.requests += filter(None, map(witness.request, bodies))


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
            yield record["message"]
