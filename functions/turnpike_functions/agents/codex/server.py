"""One turn on a `codex app-server`, from the handshake until the server exits, or is idle and may stay."""

import signal
from functools import partial

from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AgentCrashed, AgentStartFailed, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.codex import failures, gate, steering
from turnpike_functions.agents.codex.asks import Asks
from turnpike_functions.agents.codex.exec_lines import ExecLines
from turnpike_functions.agents.codex.launch import Launch
from turnpike_functions.agents.codex.protocol import EXIT_SECONDS, CodexProtocol
from turnpike_functions.agents.codex.rpc import INITIALIZE, OnResult, Rpc, ignore
from turnpike_functions.agents.protocol import (
    Actions,
    AskGate,
    Emit,
    Ending,
    Exit,
    Finished,
    Later,
    Ready,
    Send,
    SendAndClose,
    SetTimer,
    Signal,
    Verdict,
)
from turnpike_functions.turn.prompts import Steer
from turnpike_functions.turn.resolve import ResolvedTurn

_EARLY_NOTICES = 100
_COUNTS = "thread/tokenUsage/updated"
_OUTLASTING = ("thread/goal/updated", "mcpServer/startupStatus/updated")  # As do subagents, these go on after a turn.
_WARNINGS = ("warning", "configWarning", "deprecationNotice")
_QUIET_SECONDS = 0.25  # Codex tells of a call's end a moment before it has the call's result.
_FINISH_SECONDS = 30  # By then Codex has handed a command back to the model, so it may be a server that never ends.
_PROFILE_SECONDS = 3
_NO_HOOK = "codex does not offer the approval gate's hook, so it may not run a gated turn; see its requirements.toml"
_LET_THROUGH = "the approval gate's hook failed, so codex was killed; the call that it was asked about may have begun"


class ServerProtocol(CodexProtocol):
    def __init__(self, turn: ResolvedTurn, launch: Launch, *, may_stay: bool = False) -> None:
        super().__init__(turn)
        self.may_stay = may_stay
        self._launch, self._rpc, self._lines = launch, Rpc(), ExecLines()
        self._asks = Asks(turn, self._rpc, self.notices)
        self._early: list[tuple[str, JsonObject]] = []
        """What the server said before the thread was open, since the feed begins with the thread."""
        self._opened: JsonObject = {}
        self._counts: JsonObject = {}
        """With `_opened`, what the server has said of its thread, and will not say again in a further turn."""
        self._turn_id = ""
        self._unsent: list[Steer] = []
        self._unreceived: set[str] = set()
        """The ids of the messages that Codex may be holding."""
        self._is_steer_unanswered = False
        self._is_put_off = self._is_handing_over = self._is_stopping = self._is_closed = False
        self._is_idle = False
        self._was_working, self._waited_seconds = False, 0.0
        self._failure: TurnFailed | None = None

    @property
    def reusable(self) -> bool:
        return self.may_stay and self._is_idle

    @property
    def grace_seconds(self) -> float:
        """Codex runs the shell's profile as it opens a thread, and a short turn may end first."""
        return _PROFILE_SECONDS if self._is_idle else 0

    def suits(self, turn: ResolvedTurn) -> bool:
        """The driver compares the rest, which takes files."""
        return turn.native_id == self.native_id and not turn.continuing

    def prompt(self, turn: ResolvedTurn) -> Actions:
        if refusal := self._launch.refusal or ("" if self._prompt.strip() else "No prompt provided"):
            return self._fail(AgentStartFailed(f"codex did not begin the turn: {refusal}"))
        return self._begin()

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        method, params = as_text(line.get("method")), as_object(line.get("params"))
        yield from self.spending.follow(method, params, self.native_id)
        if method == "hook/completed" and self._asks.let_through(as_object(params.get("run"))):
            if not self._is_stopping:  # A hook that still waits is ended with its turn.
                self._failure = AgentCrashed(_LET_THROUGH)
            yield Signal(signal.SIGKILL)
        elif self._is_closed:
            return
        elif not method:
            yield from self._rpc.receive(line)
        elif "id" in line:
            yield from self._asks.receive(line["id"], method, params)
        else:
            yield from self._notified(method, params, at_ms)

    def receive_stderr(self, lines: bytes) -> Actions:
        if failures.sandbox_complaint(lines):  # The server says this only as it starts.
            self.may_stay = False
        return super().receive_stderr(lines)

    def steer(self, message: Steer) -> Actions:
        self.was_steered = True
        self._unsent.append(message)
        return self._send_steers()

    def steer_marks(self, message: Steer) -> tuple[bytes, ...]:
        return (steering.mark(message).encode(),)

    def gate_answered(self, asked: AskGate, verdict: Verdict) -> Actions:
        if isinstance(verdict, Later):
            was_put_off, self._is_put_off = self._is_put_off, True
            if not (was_put_off or self._is_stopping):
                self._was_working = self._asks.is_working
                yield SetTimer(_QUIET_SECONDS)
        elif not self._is_stopping:
            yield from self._asks.answer(asked.request_id, verdict)

    def interrupt(self) -> Actions:
        self.interrupted = self.interrupted or self._is_put_off or not self.seen.finished
        return self._stop()

    def hand_over(self) -> Actions:
        self._is_handing_over = True
        return super().hand_over()

    def timer_expired(self) -> Actions:
        """A turn that is put off is interrupted once its other calls have ended. Codex then records their results."""
        if self._is_stopping:
            return super().timer_expired()
        self._waited_seconds += _QUIET_SECONDS
        was_working, self._was_working = self._was_working, self._asks.is_working
        if (was_working or self._was_working) and self._waited_seconds < _FINISH_SECONDS:
            return [SetTimer(_QUIET_SECONDS)]
        return self._stop()

    def _step(self, method: str, params: JsonObject, then: OnResult = ignore) -> Send:
        """A request that the turn cannot do without."""
        return self._rpc.request(method, params, then, self._step_failed)

    def _step_failed(self, error: str) -> Actions:
        return self._fail(failures.start_error(error))

    def _begin(self) -> Actions:
        yield self._step("initialize", INITIALIZE, self._log_in)

    def _log_in(self, _: JsonObject) -> Actions:
        yield Send({"method": "initialized"})
        if key := self._launch.api_key:
            yield self._step("account/login/start", {"type": "apiKey", "apiKey": key}, self._find_hook)
        else:
            yield from self._find_hook({})

    def _find_hook(self, _: JsonObject) -> Actions:
        if not self._launch.hook:
            return self._open_thread(self._launch.thread)
        return [self._step("hooks/list", {"cwds": [str(self._launch.cwd)]}, self._trust_hook)]

    def _trust_hook(self, listed: JsonObject) -> Actions:
        if (trust := gate.trust_setting(self._launch.hook, listed)) is None:
            return self._fail(AgentStartFailed(_NO_HOOK))
        return self._open_thread(self._launch.thread | {"config": self._launch.thread["config"] | trust})

    def _open_thread(self, params: JsonObject) -> Actions:
        if self._resumed:
            yield self._step("thread/read", {"threadId": self._resumed}, partial(self._resume_thread, params))
        else:
            yield self._step("thread/start", params | {"threadSource": "user"}, self._start_turn)

    def _resume_thread(self, params: JsonObject, read: JsonObject) -> Actions:
        """As with `exec`, naming a provider has the model and its effort come from the settings, not the rollout."""
        provider = params["config"].get("model_provider") or as_object(read.get("thread")).get("modelProvider")
        thread = {"threadId": self._resumed, "modelProvider": provider, "excludeTurns": True}
        yield self._step("thread/resume", params | thread, self._start_turn)

    def _start_turn(self, opened: JsonObject) -> Actions:
        self._opened = opened
        thread_id = self._asks.main_thread = as_text(as_object(opened.get("thread")).get("id"))
        self.spending.model = as_text(opened.get("model")) or self.seen.model
        yield self._emit({"type": "thread.started", "thread_id": thread_id}, 0)
        if self._strayed or not thread_id:
            yield Signal(signal.SIGKILL)
            return
        for method, params in self._early:
            yield from self._notified(method, params, 0)
        items = [*self._launch.images, {"type": "text", "text": self._prompt.removeprefix("\ufeff")}]
        yield self._step("turn/start", self._turn_params(items))

    def _turn_params(self, items: list[JsonObject]) -> JsonObject:
        return {"threadId": self.native_id, "input": items, "outputSchema": self._launch.output_schema}

    def _notified(self, method: str, params: JsonObject, at_ms: int) -> Actions:
        if not self.seen.thread_id:
            if len(self._early) < _EARLY_NOTICES:
                self._early.append((method, params))
            return
        is_subagents = params.get("threadId") not in (None, self.native_id)
        if is_subagents or method in _OUTLASTING:
            self.may_stay = False
        if is_subagents:
            yield Emit(None, [])  # A subagent at work shows that the agent is not idle.
        elif method == "turn/started":
            yield from self._turn_started(params, at_ms)
        elif method == "turn/completed":
            yield from self._turn_completed(params)
        else:
            item = as_object(params.get("item"))  # A background command or a subagent may end at any moment.
            if method == "item/completed" and item.get("type") in ("userMessage", "agentMessage"):
                self._is_steer_unanswered = bool(item.get("clientId"))
                self._unreceived.discard(as_text(item.get("clientId")))
            elif method == _COUNTS:
                self._counts = params
            yield from self._print(method, params, at_ms)
        if not self._is_stopping:  # An interrupt ends every open question, which needs no warning.
            yield from self._asks.follow(method, params)

    def _turn_started(self, params: JsonObject, at_ms: int) -> Actions:
        self._turn_id = as_text(as_object(params.get("turn")).get("id"))
        if not self.seen.began:
            yield from self._print("turn/started", params, at_ms)
        yield from self._send_steers()

    def _turn_completed(self, params: JsonObject) -> Actions:
        is_unanswered, self._is_steer_unanswered, self._turn_id = self._is_steer_unanswered, False, ""
        is_success = as_object(params.get("turn")).get("status") == "completed"
        if is_unanswered and is_success and not (self._is_put_off or self._is_stopping):
            # Codex records a message that comes in the last instant of a turn, and leaves it unanswered.
            return [self._rpc.request("turn/start", self._turn_params([]), otherwise=partial(self._finish, params))]
        return self._finish(params)

    def _finish(self, completed: JsonObject, _error: str = "") -> Actions:
        yield from self._print("turn/completed", completed, 0)
        is_cut = self._is_put_off or self._is_stopping
        yield from (dropped := [] if is_cut else list(self._asks.withdraw_all()))
        has_loose_ends = dropped or self.seen.open_calls or self._unreceived or not self._rpc.is_idle
        if self.may_stay and self.seen.completed and not (is_cut or has_loose_ends):
            self._is_stopping = self._is_closed = self._is_idle = True
            yield Finished(self._success())
        else:
            yield from self._close()

    def _print(self, method: str, params: JsonObject, at_ms: int) -> Actions:
        for line, call_id in self._lines.of(method, params):
            if method in _WARNINGS:  # A further turn might not repeat it.
                self.may_stay = False
            yield Emit(line, self._asks.labelled(self._emit(line, at_ms).frames, call_id))

    def _send_steers(self) -> Actions:
        """A message that Codex refuses, or still holds when it is interrupted, leaves no mark and is not acted on."""
        while self._unsent and self._turn_id and not (self._is_put_off or self._is_handing_over or self._is_stopping):
            self._unreceived.add((message := self._unsent.pop(0)).id)
            params = {"threadId": self.native_id, "expectedTurnId": self._turn_id, "clientUserMessageId": message.id}
            yield self._rpc.request("turn/steer", params | {"input": steering.items(message, self._launch.cwd)})

    def _stop(self) -> Actions:
        if self._is_stopping:
            return
        if not self._turn_id:
            yield from self._close()
            return
        self._is_stopping = True
        params = {"threadId": self.native_id, "turnId": self._turn_id}
        yield self._rpc.request("turn/interrupt", params, otherwise=self._close)
        yield SetTimer(EXIT_SECONDS)

    def _fail(self, failure: TurnFailed) -> Actions:
        self._failure = failure
        return self._close()

    def _close(self, _error: str = "") -> Actions:
        """At the end of its input the server shuts its threads down. Left alone, it would pursue their goals."""
        was_stopping, self._is_stopping, self._is_closed = self._is_stopping, True, True
        yield SendAndClose(b"")
        if not was_stopping:
            yield SetTimer(EXIT_SECONDS)

    def _ending(self, exit: Exit) -> Ending:
        if self._failure:
            return Ending(Outcome().failed(self._failure))
        if self._is_put_off and self.seen.failure is None:
            return Ending(Outcome().aborted()) if self.interrupted else Ending(Outcome(), unfinished=True)
        return super()._ending(exit)


class WarmProtocol(ServerProtocol):
    """A further turn on a server whose thread is still open."""

    def __init__(self, turn: ResolvedTurn, launch: Launch, earlier: ServerProtocol) -> None:
        super().__init__(turn, launch, may_stay=True)
        self._opened, self._counts = earlier._opened, earlier._counts
        self._is_ready = False

    @property
    def grace_seconds(self) -> float:
        return 0

    def start(self) -> Actions:
        """The request makes the server forget the skills that it has read, and its answer shows that it is alive."""
        yield from self.receive({"method": _COUNTS, "params": self._counts}, 0)  # A resume would tell of these.
        yield self._step("skills/extraRoots/set", {"extraRoots": []}, self._ready)

    def exited(self, exit: Exit) -> Actions:
        if not self._is_ready:
            raise self._failure or exit.failure("codex", AgentStartFailed)
        return super().exited(exit)

    def _ready(self, _: JsonObject) -> Actions:
        self._is_ready = True
        yield Ready()

    def _begin(self) -> Actions:
        return self._start_turn(self._opened)
