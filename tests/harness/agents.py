"""Runs an agent's real CLI as a handler would, in a temporary home, against the scripted model."""

import os
import shutil
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from tests.harness.tools import AGENT_VARIABLES, prepare_opencode
from tests.harness.waiting import until
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import TurnSpec
from turnpike_dev.environment import agent_environment
from turnpike_functions.agents import Drivers
from turnpike_functions.agents.protocol import Allow, Deny
from turnpike_functions.hosts.base import Job
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.running_agent import RunningAgent
from turnpike_functions.turn.meter import Meter
from turnpike_functions.turn.resolve import ResolvedTurn

# A handler starts each Codex CLI once to get its empty databases, and here every test and machine has a new driver.
_BLANK_STATES = {}


class Listener:
    """Takes a turn's events, and answers for the gate by `policy`, which gives a denial's reason or None."""

    def __init__(self, policy=lambda function_id, args: None):
        self.lines, self.frames, self.asked, self.policy = [], [], [], policy
        self.has_heard = False

    def emit(self, line, frames):
        self.has_heard = True
        self.lines += [] if line is None else [line]
        self.frames += frames

    async def gate(self, asked):
        self.asked.append(asked.function_id)
        denial = self.policy(asked.function_id, asked.args)
        return Allow() if denial is None else Deny(denial)


class Process(RunningAgent):
    @property
    def pid(self):
        return self._pid

    @property
    def native_id(self):
        return self.protocol.native_id

    @property
    def prompt_mark(self):
        return self.protocol.prompt_mark

    async def run(self, turn, listener=None):
        """The outcome has the meter's cost, as on a handler. `reported` is the reading before the outcome."""
        listener = listener or Listener()
        self.meter = Meter(self.contract.counting, self.contract.prices(turn.spec.live))
        ending = await super().run(turn, listener.emit, listener.gate, self.meter.reported)
        self.reported = self.meter.reading()
        self.meter.conclude(ending.outcome, ending.model)
        return replace(ending, outcome=ending.outcome.replace(cost_usd=self.meter.reading().cost_usd))


def files_holding(home, text):
    """The files that have the text in their names or their bytes. A handler may be deleting some meanwhile."""
    found = []
    for path in (Path(folder, name) for folder, _, names in os.walk(home) for name in names):
        with suppress(FileNotFoundError):
            if path.is_file() and not path.is_symlink() and text in os.fsencode(path.name) + path.read_bytes():
                found.append(path)
    return found


class AgentRig:
    """One machine at a time, whose environment is this process's. `job` and `scratch` are those of `latest`."""

    def __init__(self, name, root, model, host, stack):
        self.name, self.root, self.model, self.host, self._stack = name, root, model, host, stack
        self.cwd = root / "work"
        self.cwd.mkdir()
        self.use_machine("a")

    @classmethod
    @asynccontextmanager
    async def open(cls, name, root, model):
        with mock.patch.dict(os.environ):
            async with LocalHost.open() as host, AsyncExitStack() as stack:
                yield cls(name, root, model, host, stack)

    def use_machine(self, name, **settings):
        os.environ.clear()
        os.environ.update(agent_environment(self.root / name, self.model.url), **AGENT_VARIABLES)
        if self.name == "opencode":
            os.environ.update(prepare_opencode(self.root / name))
        self.configure(**settings)

    def configure(self, **settings):
        """As after a handler's restart with these settings."""
        self.driver = Drivers(Settings(**settings))[self.name]
        if self.name == "codex":
            self.driver._probes.blank_state._answers = _BLANK_STATES

    def move(self, native_id):
        """Carry a conversation's files to a machine that has nothing else."""
        old, files = self.driver.home, self.driver.transcript_files(native_id)
        self.use_machine(uuid.uuid4().hex)
        for file in files:
            (self.driver.home / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(old / file, self.driver.home / file)
        shutil.rmtree(old)

    def resolve(self, prompt="hi", *, request=None, config=None, live=None, iii_context=None, **fields):
        """A turn as a driver is given it. `fields` are those of `ResolvedTurn`."""
        spec = TurnSpec(
            prompt=prompt,
            request=AGENTS[self.name].contract.request_model.parse(request or {}).model_dump(mode="json"),
            config=config or {},
            live=LiveSettings.parse(live),
            iii_context=iii_context,
            engine_url="ws://127.0.0.1:9",
        )
        contract = AGENTS[self.name].contract
        is_gated = contract.is_gated(contract.config_model.parse(spec.config), spec.live)
        return ResolvedTurn(spec, **{"cwd": self.cwd, "is_gated": is_gated} | fields)

    async def problem(self, configured="", *, live=None, **config):
        """`configured` names the CLI, in the agent's configuration if that has a key for it. `config` is the rest."""
        entry = AGENTS[self.name]
        if entry.executable_setting in entry.contract.config_model.model_fields:
            config[entry.executable_setting] = configured
        elif configured:
            self.configure(**{entry.executable_setting: configured})
        async with Job(self.host) as job:
            return await self.driver.problem(entry.contract.config_model.parse(config), LiveSettings.parse(live), job)

    async def start(self, turn):
        self.job = Job(self.host)
        return self._keep(await Process.start(self.driver, turn, self.job))

    async def start_spare(self, like):
        """A spare for turns like this one. It has yet to be assigned."""
        self.job = Job(self.host)
        return self._keep(await Process.start_spare(self.driver, self.driver.spare_kind(like), self.job))

    def _keep(self, process):
        process.contract = AGENTS[self.name].contract
        self._stack.push_async_callback(process.end)
        self.latest, self.scratch = process, self.job.scratch
        return process

    async def run(self, turn, listener=None):
        """A whole turn in a process of its own."""
        process = await self.start(turn)
        ending = await process.run(turn, listener)
        await self.finish(process, ending)
        return process, ending

    async def keeps(self, process, turn):
        """Whether a handler would run the turn on this used process, which is then ready for it."""
        is_suited = not await process.commands() and process.suits(turn)
        if program := is_suited and await process.prepare_again(self.driver, turn):
            await process.renew(program)
        return bool(program)

    async def finish(self, process, ending):
        """End an agent once its transcript has the turn's last message."""
        if ending.last_mark:
            await until(lambda: ending.last_mark in self.transcript(process))
        await process.end()

    def transcript(self, process):
        files = self.driver.transcript_files(process.native_id) if process.native_id else []
        return (self.driver.home / files[0]).read_bytes() if files else b""

    def cli(self):
        """The latest agent's process."""
        return psutil.Process(self.latest.pid)
