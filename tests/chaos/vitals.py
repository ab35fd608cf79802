"""What becomes of the relays and handlers: each exit, their memory, and the errors that they log."""

import contextlib
import json
import re
import threading
import time
from datetime import datetime
from pathlib import Path

import psutil

from tests.chaos.history import Exit, Logged


class Vitals:
    def __init__(self, fleet, history):
        self._services, self._history = [*fleet.relays, *fleet.handlers.values()], history
        self._relays = fleet.relays
        self._noted = set()
        self._lock = threading.RLock()

    def look(self):
        with self._lock:
            for service in self._services:
                if not service.running and service not in self._noted:
                    self._noted.add(service)
                    self._history.exits.append(Exit(service=service.name, time=time.time(), status=service.wait()))
            for relay in (relay for relay in self._relays if relay.running):
                self._history.relay_peak_bytes = max(self._history.relay_peak_bytes, _peak_bytes(relay.pid))

    def restart(self, process):
        """The only way that a process is started again, so that no exit goes unnoted."""
        with self._lock:
            self.look()
            self._noted.discard(process)
            process.start(wait=False)
        process.wait_ready()

    def read_logs(self):
        for service in self._services:
            for line in service.log.splitlines():
                if line.startswith("Traceback"):
                    self._history.incidents.append(f"{service.name} printed a traceback")
                elif line.startswith("{") and '"error"' in line and (record := json.loads(line))["level"] == "error":
                    when = datetime.fromisoformat(record["time"]).timestamp()
                    text = f"{record['message']} {record.get('exception', '')[-300:]}"
                    self._history.errors.append(Logged(service=service.name, time=when, text=text))


def _peak_bytes(pid):
    """Linux keeps the peak. Elsewhere this is the memory in use now."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0
