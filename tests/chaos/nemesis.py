"""The faults. Each is a method that breaks something, waits, mends it, and returns any effects that it counted."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import redis

from tests.chaos import junk, witness
from tests.chaos.deployment import gauge
from tests.chaos.history import Fault
from tests.chaos.stock import blobs_in_use
from tests.harness import eventually, sandbox, scaled
from tests.harness.redis_cluster import client
from turnpike_dev.processes import StartFailed
from turnpike_functions.guard.members import TAG
from turnpike_functions.hosts.sandbox import launcher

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
    "neighbour_silent",
    "replies_dropped",
    "nats_junk",
    "relay_flooded",
)
KINDS = (*_ANYWHERE, "handler_cut_off", "nats_restarted", "nats_wiped", "redis_restarted", "redis_clock_stepped")
_REPLICATED = (*_ANYWHERE, "nats_leader_killed", "redis_failed_over")
KINDS_FOR = {"single": KINDS, "sentinel": _REPLICATED, "cluster": (*_REPLICATED, "redis_slot_moved")}
_NEIGHBOURS = ("directory", "session", "state", "stream")
_CLOCK_STEP_SECONDS = 60


class Nemesis:
    def __init__(self, deployment, history, pace, vitals):
        self._deployment, self._fleet, self._history, self._pace = deployment, deployment.fleet, history, pace
        self._vitals = vitals
        self._whole = set(self._fleet.handlers)
        # Faults in different parts overlap. One handler is always left whole.
        self._parts = {kind.partition("_")[0]: threading.Semaphore() for kind in KINDS}
        self._parts["handler"] = threading.Semaphore(len(self._whole) - 1)

    def play(self, strikes):
        with ThreadPoolExecutor(len(self._parts) + len(self._whole)) as pool:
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
        self._vitals.look()  # so that an exit from before this fault is not put down to it
        began, effects = time.time(), None
        try:
            effects = getattr(self, strike.kind)(victim, strike)
        except (StartFailed, subprocess.TimeoutExpired) as error:
            self._history.incidents.append(f"after {strike.kind}: {error}")
            self._pace.abandon()
        except BaseException:
            self._pace.abandon()
            raise
        finally:
            when = {"began": began, "ended": time.time()}
            self._history.faults.append(Fault(kind=strike.kind, target=victim.name, effects=effects or {}, **when))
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
        return getattr(self._deployment, part) if part in ("nats", "redis") else fleet.engine

    def handler_killed(self, handler, strike):
        self._kill(handler)
        time.sleep(self._history.slack)  # for its guard to end its agents
        if strike.pick < 0.5:
            handler.destroy_disk()
        self._vitals.restart(handler)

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
        service.wait()
        self._vitals.restart(service)

    relay_drained = handler_drained

    def handler_hurried(self, handler, strike):
        handler.terminate()
        time.sleep(0.1)  # two signals that are pending together arrive as one
        self.handler_drained(handler, strike)

    def handler_broken(self, handler, strike):
        """Its CLI is removed, and its warm and spare processes with it, so that it has to notice."""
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
        self._vitals.restart(process)

    engine_restarted = nats_restarted = nats_leader_killed = redis_restarted = relay_killed

    def nats_wiped(self, server, strike):
        server.destroy_disk()
        self._history.wiped |= blobs_in_use(self._deployment)
        self._hold(strike, 0.5)
        self._vitals.restart(server)

    def redis_full(self, server, strike):
        with client(server) as connection:
            connection.config_set("maxmemory", 1)
            self._hold(strike)
            connection.config_set("maxmemory", 0)

    def redis_failed_over(self, primary, strike):
        self._kill(primary)
        eventually(lambda: self._deployment.redis is not primary, "another primary to be chosen")
        successor = self._deployment.redis
        self._deployment.demote(primary, successor)
        self._vitals.restart(primary)
        self._deployment.wait_for_replicas(successor)

    def redis_slot_moved(self, primary, strike):
        with self._deployment.moving_slot():
            self._hold(strike, 0.5)

    def redis_clock_stepped(self, server, strike):
        for seconds in (_CLOCK_STEP_SECONDS, -_CLOCK_STEP_SECONDS):
            self._deployment.clock.step(seconds)
            self._hold(strike, 0.5)

    def neighbour_silent(self, engine, strike):
        """All of the workers that the relay calls, or one of them, take its calls and never answer."""
        silent = _NEIGHBOURS if strike.pick < 0.5 else [_NEIGHBOURS[int(strike.pick * 1000) % len(_NEIGHBOURS)]]
        return self._drop_replies(strike, lambda noun: noun in silent, workers=len(silent))

    def replies_dropped(self, engine, strike):
        """Every third of the engine's replies, counted for each worker, and several of Redis's each second."""
        links, seen = self._deployment.links.values(), {}
        before = sum(link.lost for link in links)
        for link in links:
            link.losing = True
        dropped = self._drop_replies(strike, lambda noun: next(seen.setdefault(noun, itertools.count())) % 3 == 0)
        for link in links:
            link.losing = False
        return dropped + Counter(redis=sum(link.lost for link in links) - before)

    def nats_junk(self, server, strike):
        sent, places = asyncio.run(junk.send(server.url, eventually(self._handler_ids, "the handlers' ids")))

        def left():
            return asyncio.run(junk.still_queued(server.url, places))

        with contextlib.suppress(AssertionError):
            eventually(lambda: not left())
        self._history.incidents += [f"the junk message {body!r} stays in the work queue" for body in left()]
        return {"sent": sent}

    def relay_flooded(self, relay, strike):
        large = str(1 + int(strike.leases * 20))
        command = [sys.executable, "-m", "tests.chaos.flood", self._fleet.engine.url, large]
        options = {"cwd": self._fleet.directory, "env": {"PYTHONPATH": Path(__file__).parents[2]}}
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=scaled(90), **options))

    def _drop_replies(self, strike, is_dropped, workers=1):
        """For the fault's length, and then for up to a lease until replies of this many workers have been dropped."""
        dropped, rules = Counter(), self._deployment.bus.rules

        def rule(function_id):
            if drops := is_dropped(noun := function_id.partition("::")[0]):
                dropped[noun] += 1
            return drops

        rules[strike.kind] = rule
        self._hold(strike)
        with contextlib.suppress(AssertionError):
            eventually(lambda: len(dropped) >= workers, timeout=self._history.lease / scaled(1))
        del rules[strike.kind]
        return dropped

    def _handler_ids(self):
        with contextlib.suppress(redis.RedisError), client(self._deployment.redis) as connection:
            return [handler.decode() for handler in connection.hkeys(f"{self._deployment.key_root}:handlers")]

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
    """The CLIs that a handler has at work or is starting as spares, or those that it keeps paused."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in sandbox.started_by(handler):
            with contextlib.suppress(psutil.Error):
                is_agent = TAG in process.environ() and not _may_be_a_check(process)
                if is_agent and (process.status() == psutil.STATUS_STOPPED) == paused:
                    found.append(process)
    return found


def _may_be_a_check(process):
    """A sandbox's launcher does not show which program it will become."""
    return any(word.startswith((witness.CHECKS, launcher.__file__)) for word in process.cmdline())
