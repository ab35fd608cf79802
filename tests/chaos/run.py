"""One run, from a plan to its history."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.chaos import witness
from tests.chaos.deployment import KEPT_POINTS, deployed, gauge
from tests.chaos.history import History
from tests.chaos.nemesis import Nemesis
from tests.chaos.pace import Pace
from tests.chaos.stock import take_stock
from tests.chaos.vitals import Vitals
from tests.chaos.workload import Workload
from tests.harness import eventually, sandbox, scaled

LEASE = 3


def run(plan, directory, *, callers, handlers=3, servers="single", isolation=None, env=None, progress=lambda _: None):
    """The history is also saved in `directory`. `env` is more variables for the relays and handlers.

    `isolation` is the handlers' host, or `mixed` to sandbox every second one.
    """
    history = History(seed=plan.seed, lease=scaled(LEASE), slack=scaled(1), hold=scaled(1), kept_points=KEPT_POINTS)
    pace = Pace(plan.size, len(plan.strikes))
    steps_clock = any(strike.kind == "redis_clock_stepped" for strike in plan.strikes)
    shape = {"servers": servers, "handlers": handlers, "agents": plan.agents, "steps_clock": steps_clock}
    shape["isolation"] = isolation or sandbox.ISOLATION or "none"
    with deployed(directory, lease=history.lease, hold=history.hold, env=env or {}, **shape) as deployment:
        fleet, began = deployment.fleet, time.monotonic()
        history.sandboxed = deployment.sandboxed
        planned = sum(len(session.family) for session in plan.sessions)
        workload, vitals = Workload(deployment, history, pace, planned), Vitals(fleet, history)
        with ThreadPoolExecutor(callers + 1) as pool:
            try:
                work = [pool.submit(Nemesis(deployment, history, pace, vitals).play, plan.strikes)]
                work += [pool.submit(workload.play, session) for session in plan.sessions]
                while (waited := wait(work, timeout=0.5, return_when="FIRST_EXCEPTION")).not_done:
                    for future in waited.done:
                        future.result()
                    _note_requests(fleet.model, history)
                    vitals.look()
                    progress(history)
                for future in work:
                    future.result()
                history.incidents += _slots_still_taken(fleet)
                workload.read_back()
                history.archive_moves = _archive_moves(fleet)
                history.ready_processes = _ready_processes(fleet)
                take_stock(deployment, history, emptied=False)
                workload.delete_all()
                take_stock(deployment, history, emptied=True)
                spent = deployment.caller().call("turnpike::spend", {"group_by": ["agent"]})
                history.ledger = {row["agent"]: row["usage"] for row in spent["rows"]}
            finally:
                workload.close()
        _note_requests(fleet.model, history)
        history.seconds = time.monotonic() - began
        vitals.look()
        vitals.read_logs()
        history.incidents += _left_behind(fleet)
    (directory / "history.json").write_text(history.model_dump_json())
    return history


def _note_requests(model, history):
    """As they come, since whole requests would fill the memory."""
    bodies = model.requests[:]
    del model.requests[: len(bodies)]
    history.requests += (ours := list(filter(None, map(witness.request, bodies))))
    history.other_requests += len(bodies) - len(ours)


def _slots_still_taken(fleet):
    """Waits for any handler that has only just woken to do what it will."""

    def busy():
        return [name for name, handler in fleet.handlers.items() if gauge(handler, "turnpike_handler_running")]

    with contextlib.suppress(AssertionError):
        eventually(lambda: not busy())
    return [f"{name} still has a turn in a slot" for name in busy()]


def _archive_moves(fleet):
    """Redis has the counts, and the active relay reports them."""

    def count(direction):
        return max(gauge(relay, "turnpike_archive_moves_total", direction=direction) or 0 for relay in fleet.relays)

    return {direction: int(count(direction)) for direction in ("archived", "woken")}


def _ready_processes(fleet):
    logs = "".join(handler.log for handler in fleet.handlers.values())
    return {kind: logs.count(f"took a {kind} process") for kind in ("warm", "spare")}


def _left_behind(fleet):
    try:
        fleet.close()
    except AssertionError as error:
        return [str(error)]
    return []
