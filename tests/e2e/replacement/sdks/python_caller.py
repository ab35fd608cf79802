"""Run by the Python of an old iii SDK: binds a feed, runs a turn, makes a bad call, and prints what it saw."""

import json
import queue
import sys

from iii import InitOptions, register_worker

url, agent, session_id = sys.argv[1:]
frames = queue.Queue()
iii = register_worker(url, InitOptions(otel={"enabled": False}, enable_metrics_reporting=False))
iii.register_function(f"test::{session_id}", frames.put)
iii.register_trigger(
    {"type": f"{agent}::agent-event", "function_id": f"test::{session_id}", "config": {"session_id": session_id}}
)


def call(verb, **fields):
    payload = {"session_id": session_id, **fields}
    return iii.trigger({"function_id": f"{agent}::{verb}", "payload": payload, "timeout_ms": 600_000})


seen = {"reply": call("run", prompt="Grüße 🛣"), "status": call("status"), "frames": [frames.get() for _ in range(3)]}
try:
    call("run", prompt=7)
except Exception as error:
    seen["error"] = str(error)
print(json.dumps(seen))
iii.shutdown()
