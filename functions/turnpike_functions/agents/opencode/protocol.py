"""One `opencode run` with the handler's plugin, from its start to the end of its turn.

The lines of `run` itself go to the raw feed. All else follows from those of plugin.js, which come sooner and tell more.
"""

from collections.abc import Mapping

from turnpike_core.contract.attachments import TEXT
from turnpike_core.errors import AgentStartFailed, CostExceeded, ModelNotPriced, RequestRefused, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_object, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.opencode.progress import Progress
from turnpike_functions.agents.opencode.survey import Survey
from turnpike_functions.agents.opencode.translate import exit_failure
from turnpike_functions.agents.protocol import (
    Actions,
    AgentProtocol,
    Emit,
    Ending,
    Exit,
    Finished,
    Ready,
    SaveState,
    Send,
    SetTimer,
)
from turnpike_functions.turn.resolve import ResolvedTurn

_REFUSAL = "Turnpike ended the turn before this request."
_LOGGED_CHARACTERS = 1000
# Together these are less than the time that the handler gives an interrupted agent to say what it has spent.
_COMMAND_SECONDS = 1.6
_ABORT_SECONDS = 0.8


class OpenCodeProtocol(AgentProtocol):
    """The plugin asks before each request to the model, and a refusal ends the turn with no step half done."""

    acts_unseen = True  # OpenCode runs whichever plugins its configuration and the project hold.

    def __init__(self, native_id: str, turn: ResolvedTurn, agent: str, undo: Mapping[str, str | None]) -> None:
        """`undo` is what the plugin is to change in the environment once OpenCode has started."""
        self.progress = Progress(native_id, turn)
        self.default_model = ""
        """What OpenCode would choose for a new session here. It is known once the CLI is ready."""
        self._native_id, self._turn, self._agent, self._undo = native_id, turn, agent, dict(undo)
        self._media = [attached for attached in turn.attachments if attached.media_type != TEXT]
        self._ready_id: object = None
        self._prompted = self._was_asked = self._handing_over = self._left_off = False
        self._interrupted = self._aborted = False
        self._limit: TurnFailed | None = None

    @property
    def native_id(self) -> str:
        return self._native_id

    @property
    def prompt_mark(self) -> bytes | None:
        return self.progress.prompt_mark

    def start(self) -> Actions:
        return ()

    def prompt(self, turn: ResolvedTurn) -> Actions:
        self._prompted = True
        files = [{"mime": one.media_type, "url": one.data_url, "filename": one.title or None} for one in self._media]
        said = {"prompt": turn.notice + turn.prompt_with_texts, "files": files, "context": turn.spec.iii_context}
        yield Send({"id": self._ready_id, **said, "environment": self._undo})

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case {"type": "turnpike.ready"} if not self._prompted:
                (survey := Survey(line)).check(self._agent, self._turn.model)
                self.may_bring_login = survey.may_bring_login(self._agent, self._turn.model)
                self.default_model = survey.default_model
                self._ready_id = line.get("id")
                yield Ready()
            case _ if not self._prompted:
                pass
            case {"type": "turnpike.message"}:
                self.progress.note_message(as_object(line.get("info")))
                yield SaveState()
            case {"type": "turnpike.part"}:
                yield from self.progress.calls(part := as_object(line.get("part")))
                yield Emit(None, list(self.progress.frames(part, at_ms)))
                yield SaveState()
            case {"type": "turnpike.request"}:
                if not self._was_asked:
                    self.progress.note_unseen(self._media, line)
                yield Emit(None, [])
                yield Send({"id": line.get("id"), "refusal": None if self._allows(line) else _REFUSAL})
            case {"type": "turnpike.done"}:
                yield Finished(self._ending())
            case {"type": "error"} if self._left_off or self._aborted:
                pass  # OpenCode takes the handler's own refusal or abort for an error.
            case {"type": str(kind), "sessionID": self.native_id}:
                if kind == "error":
                    self.progress.note_error(as_object(line.get("error")))
                yield Emit(line, [])

    def receive_stderr(self, lines: bytes) -> Actions:
        for line in lines.decode(errors="replace").splitlines():
            self.progress.logged = line.partition(" message=")[2][:_LOGGED_CHARACTERS] or self.progress.logged
        return ()

    def interrupt(self) -> Actions:
        """OpenCode learns what a request cost only once its tool calls have ended, and never after an abort.

        So a turn that is in a call has its commands ended, and its next request refused. A turn that has made no
        request yet is left to store its prompt, since only then can another handler continue it.
        """
        if not self._interrupted:
            self._interrupted, in_call = True, bool(self.progress.open_calls)
            yield Send({"stop": True, "endCommands": in_call})
            yield from self._abort() if self._was_asked and not in_call else [SetTimer(_COMMAND_SECONDS)]

    def hand_over(self) -> Actions:
        self._handing_over = True
        return ()

    def timer_expired(self) -> Actions:
        return [Finished(Ending(self.progress.spent().aborted()))] if self._aborted else self._abort()

    def exited(self, exit: Exit) -> Actions:
        if not self._prompted:
            raise exit_failure(exit, AgentStartFailed)
        spent = self.progress.spent()
        yield Finished(Ending(spent.aborted() if self._interrupted else spent.failed(exit_failure(exit))))

    def _abort(self) -> Actions:
        self._aborted = True
        return Send({"abort": self._native_id}), SetTimer(_ABORT_SECONDS)

    def _allows(self, request: JsonObject) -> bool:
        """A hand-over waits for a subagent and for a compaction, since either would have to begin again."""
        is_main, budget = request.get("sessionID") == self._native_id, self._turn.budget_usd
        if budget is not None and self.progress.cost_usd >= budget:
            said = "the session has reached max_session_cost_usd, so the turn was ended between two tool calls"
            self._limit = self._limit or CostExceeded(said)
        elif budget is not None and not any(map(as_amount, as_object(request.get("cost")).values())):
            self._limit = self._limit or ModelNotPriced(
                "max_session_cost_usd cannot be kept: OpenCode has no price for the model "
                f"{quoted(as_text(request.get('model')))}; send a model that has one, or give it a `cost` in "
                "OpenCode's configuration"
            )
        may_move = is_main and request.get("agent") != "compaction"
        refuses = bool(self._limit) or self._interrupted or (self._handing_over and may_move)
        self._was_asked, self._left_off = True, self._left_off or (refuses and is_main)
        return not refuses

    def _ending(self) -> Ending:
        progress = self.progress
        if self._interrupted and (self._aborted or not progress.is_answered):
            return Ending(progress.spent().aborted())
        if self._limit:
            return Ending(progress.spent().failed(self._limit))
        if self._left_off:
            return Ending(progress.spent(), unfinished=True, last_mark=progress.last_mark)
        if not progress.prompt_mark and any(attached.is_image for attached in self._media):
            said = "OpenCode did not take the prompt, as happens when it cannot read an image; send whole images"
            return Ending(progress.spent().failed(RequestRefused(f"{said}. {progress.outcome().result}")))
        return Ending(progress.outcome(), last_mark=progress.last_mark)
