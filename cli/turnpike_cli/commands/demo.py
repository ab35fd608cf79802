"""`turnpike demo`. Each of its four parts checks what happened before it prints a claim."""

import asyncio
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import click
from rich.text import Text

from turnpike_cli import frames
from turnpike_cli.caller import ask, open_bus
from turnpike_cli.display import Display
from turnpike_cli.terminal import out, working
from turnpike_cli.turn_call import InputWatcher, TurnCall
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.replies import ListedInput
from turnpike_core.engine import Link
from turnpike_core.errors import TurnpikeError
from turnpike_core.queries.describing import result_text
from turnpike_core.runtime.tasks import forever, race
from turnpike_core.values.jsonio import JsonObject
from turnpike_dev import launch
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.model import ScriptedModel, script
from turnpike_dev.processes import Process
from turnpike_dev.services import ScriptedHandler, Service

_MARGIN = "   "
_WRITE = 'echo "plum, noted on $HANDLER" | tee note.txt'
_READ = "cat note.txt"
_STEPS = [f'echo "step {step} on $HANDLER" | tee -a steps.txt' for step in (1, 2)]
_RELEASE = 'echo "released on $HANDLER" | tee -a releases.txt'
_ASKS_FIRST = {"allowed_tools": [], "permission_mode": "default", "on_input": "wait"}
_REQUEST = {"allowed_tools": ["Bash"], "iii_context": False, "max_session_cost_usd": 2, "max_duration_ms": 300_000}


class DemoFailed(TurnpikeError):
    code = "demo_failed"


@click.command()
@click.option("--live", is_flag=True, help="Use the real model and your own Claude login. Its cost is capped at $2.")
def demo(live: bool) -> None:
    """Watch a session and a running turn move between handlers, and a turn wait for approval on none.

    It starts all of Turnpike on loopback in a temporary directory, and leaves nothing behind. The model is scripted, so
    it needs no key. It never joins a real engine.
    """
    launch.interrupt_on_signals()
    launch.require_programs()
    # These settings ignore the environment, which may describe a real deployment.
    settings = Settings.model_construct(agents=("claude",))
    if live:
        launch.agent_problems(Configuration(settings))

    _paragraph("Turnpike demo", "bold")
    if live:
        _paragraph("This is the real model, on your own Claude login.", "yellow")
    else:
        _paragraph("The model is scripted, so this needs no key and spends nothing.", "yellow")
        _paragraph("The iii bus is a stand-in. Claude Code, NATS, Redis and Turnpike are real.", "dim")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turnpike-demo-")))
        model = None if live else stack.enter_context(ScriptedModel())
        fleet = LocalFleet(directory)
        stack.callback(fleet.close, grace=0)
        asyncio.run(_Demo(fleet, model, settings).run())
    out.print()
    _paragraph("Every process is stopped, and the temporary directory is gone.", "dim")
    out.print(Text.assemble("Next: ", ("turnpike dev", "cyan"), ", and beside it ", ('turnpike run "..."', "cyan")))


class _Demo:
    def __init__(self, fleet: LocalFleet, model: ScriptedModel | None, settings: Settings) -> None:
        self._fleet, self._model, self._settings = fleet, model, settings
        self._conversations: set[str] = set()
        self._unneeded: set[Process] = set()
        self._newest: Service
        fleet.settings |= {"agents": settings.agents}

    async def run(self) -> None:
        first = await self._set_up()
        await self._first_turn()
        second = await self._session_moves(first)
        third = await self._turn_moves(second)
        await self._turn_waits(third)

    async def _set_up(self) -> Service:
        fleet = self._fleet
        with working("Starting Redis, NATS, a stand-in iii bus, a relay and handler A"):
            fleet.add_redis(), fleet.add_nats()
            self._settings = self._settings.model_copy(update={"engine_url": fleet.add_bus().url})
            relay, handler = fleet.add_relay(), self._add_handler("A")
            fleet.wait_ready()
            give_up = time.monotonic() + relay.timeout
            while not await launch.is_serving(relay, self._settings):
                if time.monotonic() > give_up:
                    raise relay.failure(f"did not serve after {relay.timeout:g} s")
                await asyncio.sleep(0.05)
        return handler

    async def _first_turn(self) -> None:
        _heading(1, "A caller on the bus starts a session")
        await self._turn(
            "Note the word plum in a file.",
            [{"shell": _WRITE}, {"text": "It is in note.txt."}],
            live=f"Run exactly: {_WRITE}",
            handler="A",
        )

    async def _session_moves(self, lost: Service) -> Service:
        _heading(2, "Handler A is killed and its disk erased. The session goes on")
        self._destroy(lost)
        successor = self._add_handler("B")
        outputs = await self._turn(
            "What did you note?",
            [{"shell": _READ}, {"text": "The word was plum."}],
            live=f"Run exactly: {_READ}",
            handler="B",
        )
        remembered = self._model is None or "It is in note.txt." in self._model.requests[-1].text
        _check("plum, noted on A" in outputs, "B did not find the file that A wrote")
        _check(remembered and len(self._conversations) == 1, "B did not continue the conversation that A began")
        _paragraph("B had the conversation, and the file that A wrote.", "cyan", margin=True)
        return successor

    async def _turn_moves(self, leaving: Service) -> Service:
        _heading(3, "Handler B is shut down in the middle of a turn. The turn goes on")

        def shut_down() -> None:
            _paragraph("↪ B is told to shut down, and C starts", "magenta", margin=True)
            self._shut_down(leaving)
            self._add_handler("C")

        async def answer_once_it_has_left() -> NoReturn:
            await _exit_of(leaving)
            if self._model:
                self._model.release("moved")
            await forever()

        turn = self._turn(
            "Do a job of two steps.",
            [{"shell": _STEPS[0]}, {"shell": _STEPS[1], "hold": "moved"}, {"text": "Both steps are done."}],
            live=f"Run exactly: {_STEPS[0]}\nWhen you have seen its output, and not before, run exactly: {_STEPS[1]}",
            handler="C",
            after_first_tool=shut_down,
        )
        outputs: list[str] = await race(turn, answer_once_it_has_left())
        if self._model:  # A real model may be quicker than the signal, or run other commands first.
            _check(outputs == ["step 1 on B", "step 2 on C"], f"the steps that ran were {outputs}")
            _paragraph("One call and one reply, and each step ran once.", "cyan", margin=True)
        return self._newest

    async def _turn_waits(self, leaving: Service) -> None:
        _heading(4, "A turn waits for approval with no handler running. The answer wakes it")

        async def approve_once_none_is_left(link: Link, inputs: asyncio.Queue[ListedInput]) -> NoReturn:
            asked = await inputs.get()
            frames.show_input(asked, to=out, margin=_MARGIN)
            self._shut_down(leaving)
            await _exit_of(leaving)
            self._destroy(leaving)
            turn = (await ask(link, "claude::status", {"session_id": "demo"})).get("turn", {})
            _check((turn.get("state"), turn.get("handler")) == ("needs_input", None), "the turn is not parked")
            roles = [getattr(process, "role", None) for process in self._fleet.processes.values() if process.running]
            _check("handler" not in roles, "a handler is left")
            _paragraph("↪ C is shut down and its disk erased. No handler is left", "magenta", margin=True)
            _paragraph("↪ The approval comes, and D starts", "magenta", margin=True)
            await ask(link, "claude::respond", {"input_id": asked["input_id"], "decision": "allow"})
            self._add_handler("D")
            while (await inputs.get()) == asked:
                pass
            raise DemoFailed("the demo failed: the turn asked about a second call")

        inputs = asyncio.Queue[ListedInput]()
        async with open_bus(self._settings) as link:
            turn = self._turn(
                "Release it.",
                [{"shell": _RELEASE}, {"text": "It is released."}],
                live=f"Run exactly this, and nothing else: {_RELEASE}",
                handler="D",
                fields=_ASKS_FIRST,
                on_input=lambda found: inputs.put_nowait(found) if found else None,
            )
            outputs: list[str] = await race(turn, approve_once_none_is_left(link, inputs))
        releases = [output for output in outputs if output.startswith("released on")]
        _check(releases == ["released on D"], f"the calls gave {outputs}")
        _paragraph("The approved command ran once, and the caller got one reply.", "cyan", margin=True)

    async def _turn(
        self,
        prompt: str,
        steps: list[JsonObject],
        *,
        live: str,
        handler: str,
        after_first_tool: Callable[[], None] = lambda: None,
        fields: JsonObject | None = None,
        on_input: InputWatcher = lambda _: None,
    ) -> list[str]:
        """Run a turn, and return what its tools printed. A scripted model is given `steps`, and a real one `live`."""
        _paragraph(f"> {prompt}", "italic", margin=True)
        request = _REQUEST | (fields or {}) | {"prompt": f"{prompt}\n{script(*steps) if self._model else live}"}
        async with open_bus(self._settings) as link:
            turn = TurnCall(link, "claude", "demo")
            await turn.prepare()
            with _RecordingDisplay(after_first_tool) as display:
                reply = await race(turn.run(request, display, on_input), self._watch_processes())
        # A scripted turn's time and cost would mean nothing.
        display.end(reply, turn.cost_before, figures=self._model is None)
        _check(reply["stop_reason"] == "end" and not reply["is_error"], "the turn did not succeed")
        _check(reply["handler"] == handler or not self._model, f"the turn did not end on handler {handler}")
        self._conversations.add(reply["claude_session_id"])
        return display.outputs

    async def _watch_processes(self) -> NoReturn:
        """Raise when a process that the demo still needs has exited, since the turn would wait for it in vain."""
        while True:
            await asyncio.sleep(0.1)
            for process in self._fleet.processes.values():
                if not process.running and process not in self._unneeded:
                    raise process.failure("has exited")

    def _add_handler(self, name: str) -> Service:
        if self._model:
            self._newest = self._fleet.add_scripted_handler(name, self._model.url, env={"HANDLER": name})
        else:
            self._newest = self._fleet.add_handler(name, launch.own_environment() | {"HANDLER": name})
        return self._newest

    def _shut_down(self, handler: Service) -> None:
        self._unneeded.add(handler)
        handler.signal(signal.SIGTERM)
        handler.signal(signal.SIGINT)  # A second signal makes it hand over at once.

    def _destroy(self, handler: Service) -> None:
        self._unneeded.add(handler)
        handler.kill()
        if isinstance(handler, ScriptedHandler):
            handler.destroy_disk()
        shutil.rmtree(handler.data_dir, ignore_errors=True)


class _RecordingDisplay(Display):
    def __init__(self, after_first_tool: Callable[[], None]) -> None:
        super().__init__("claude", margin=_MARGIN, together=True)
        self.outputs: list[str] = []
        self._after_first_tool = after_first_tool

    def frame(self, frame: JsonObject) -> None:
        super().frame(frame)
        if frame["type"] == "function_execution_end":
            self.outputs.append(result_text(frame).strip())
            if len(self.outputs) == 1:
                self._after_first_tool()


async def _exit_of(handler: Service) -> None:
    give_up = time.monotonic() + handler.timeout
    while handler.running:
        if time.monotonic() > give_up:
            raise handler.failure(f"did not exit in {handler.timeout:g} s")
        await asyncio.sleep(0.02)


def _heading(number: int, title: str) -> None:
    out.print()
    out.print(Text.assemble((f"{number}  ", "bold cyan"), (title, "bold")))


def _paragraph(text: str, style: str, *, margin: bool = False) -> None:
    out.print(Text(_MARGIN * margin + text, style))


def _check(condition: bool, fault: str) -> None:
    if not condition:
        raise DemoFailed(f"the demo failed: {fault}")
