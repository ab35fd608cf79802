"""The faults. Each is a method that breaks something, waits, and returns when it is mended."""

import contextlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.chaos.deployment import client, gauge
from tests.chaos.history import Fault
from tests.harness import eventually, scaled
from turnpike_cli.dev.processes import StartFailed
from turnpike_functions.guard.family import TAG

_ANYWHERE = (
    "handler_killed",
    "handler_frozen",
    "handler_drained",
    "handler_hurried",
    "handler_broken",
    "agent_killed",
    "agent_hung",
    "relay_killed",
    "relay_frozen",
    "relay_drained",
    "engine_restarted",
    "redis_full",
)
KINDS = (*_ANYWHERE, "handler_cut_off", "nats_restarted", "nats_wiped", "redis_restarted")
CLUSTER_KINDS = (*_ANYWHERE, "nats_leader_killed", "redis_failed_over")


class Nemesis:
    def __init__(self, deployment, history, pace):
        self._deployment, self._fleet, self._history, self._pace = deployment, deployment.fleet, history, pace
        self._whole = set(self._fleet.handlers)
        # Faults in different parts overlap. One handler is always left whole.
        self._parts = {part: threading.Semaphore() for part in ("agent", "relay", "engine", "nats", "redis")}
        self._parts["handler"] = threading.Semaphore(len(self._whole) - 1)

    def play(self, strikes):
        with ThreadPoolExecutor(8) as pool:
            under_way = []
            for number, strike in enumerate(strikes):
                part = strike.kind.partition("_")[0]
                self._parts[part].acquire()
                self._pace.let_turns_meet(number, at_once=strike.at_once, timeout=scaled(60))
                if self._pace.abandoned:
                    break
                time.sleep(strike.delay)
                under_way.append(pool.submit(self._strike, strike, part, self._victim(part, strike.pick)))
        for future in under_way:
            future.result()

    def _strike(self, strike, part, victim):
        began = time.time()
        try:
            getattr(self, strike.kind)(victim, strike)
        except (StartFailed, subprocess.TimeoutExpired) as error:
            self._history.incidents.append(f"after {strike.kind}: {error}")
            self._pace.abandon()
        except BaseException:
            self._pace.abandon()
            raise
        finally:
            self._history.faults.append(Fault(kind=strike.kind, target=victim.name, began=began, ended=time.time()))
            if part == "handler":
                self._whole.add(victim.name)
            self._parts[part].release()

    def _victim(self, part, pick):
        """Of several, one that is at work."""
        fleet = self._fleet
        if part == "relay":
            return _soon(lambda: [r for r in fleet.relays if gauge(r, "turnpike_relay_active")], fleet.relays, pick)
        if part in ("handler", "agent"):
            whole = [fleet.handlers[name] for name in sorted(self._whole)]
            victim = _soon(lambda: [handler for handler in whole if _agents(handler)], whole, pick)
            if part == "handler":
                self._whole.remove(victim.name)
            return victim
        return fleet.engine if part == "engine" else getattr(self._deployment, part)

    def handler_killed(self, handler, strike):
        self._kill(handler)
        time.sleep(self._history.slack)  # for its guard to end its agents
        if strike.pick < 0.5:
            handler.destroy_disk()
        handler.start()

    def handler_frozen(self, service, strike):
        service.freeze()
        self._hold(strike)
        service.thaw()

    relay_frozen = handler_frozen

    def handler_cut_off(self, handler, strike):
        link = self._deployment.links[handler.name]
        link.cut()
        self._hold(strike)
        link.mend()

    def handler_drained(self, service, strike):
        service.terminate()
        if (status := service.wait()) != 0:
            self._history.incidents.append(f"{service.name} exited with status {status} when it was drained")
        service.start()

    relay_drained = handler_drained

    def handler_hurried(self, handler, strike):
        handler.terminate()
        time.sleep(0.1)  # two signals that are pending together arrive as one
        self.handler_drained(handler, strike)

    def handler_broken(self, handler, strike):
        """Its CLI is removed, and its warm processes with it, so that it has to notice."""
        self._deployment.cli(handler.name).unlink()
        for process in _agents(handler, paused=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._hold(strike)
        self._deployment.install_cli(handler.name)

    def agent_killed(self, handler, strike):
        for process in _agents(handler)[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def agent_hung(self, handler, strike):
        for process in _agents(handler)[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def relay_killed(self, process, strike):
        self._kill(process)
        self._hold(strike, 0.5)
        process.start()

    engine_restarted = nats_restarted = nats_leader_killed = redis_restarted = relay_killed

    def nats_wiped(self, server, strike):
        server.destroy_disk()
        self._hold(strike, 0.5)
        server.start()

    def redis_full(self, server, strike):
        with client(server) as connection:
            connection.config_set("maxmemory", 1)
            self._hold(strike)
            connection.config_set("maxmemory", 0)

    def redis_failed_over(self, primary, strike):
        self._kill(primary)
        eventually(lambda: self._deployment.redis is not primary, "Sentinel to choose another primary")
        successor = self._deployment.redis
        with (primary.directory / "redis.conf").open("a") as config:
            config.write(f"replicaof 127.0.0.1 {successor.port}\n")
        primary.start()
        self._deployment.wait_for_replicas(successor)

    def _kill(self, process):
        if not process.running:
            self._history.incidents.append(f"{process.name} exited by itself, with status {process.wait()}")
        process.kill()

    def _hold(self, strike, share=1):
        time.sleep(strike.leases * share * self._history.lease)


def _soon(find, fallback, pick):
    give_up = time.monotonic() + scaled(2)
    while not (found := find()) and time.monotonic() < give_up:
        time.sleep(0.02)
    candidates = found or fallback
    return candidates[int(pick * 1000) % len(candidates)]


def _agents(handler, *, paused=False):
    """The CLIs that a handler has at work, or those that it keeps warm."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(handler.pid).children():
            with contextlib.suppress(psutil.Error):
                if TAG in process.environ() and (process.status() == psutil.STATUS_STOPPED) == paused:
                    found.append(process)
    return found
