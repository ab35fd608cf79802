"""A Claude Code process until it may be prompted. No I/O."""

from turnpike_core.errors import AgentStartFailed, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.claude.deferral import Deferral
from turnpike_functions.agents.claude.messages import TITLE, control_request
from turnpike_functions.agents.claude.progress import cause, lost_transcript
from turnpike_functions.agents.protocol import Actions, Exit, Ready, SetTimer

_SETTINGS_REQUEST = "late-settings"
_CLAIM_REQUEST = "claim"
_STEP_SECONDS = 60


class Start:
    """The SDK connects, the CLI takes any late settings, and then it shows whether it takes a deferred call up.

    A spare has one more step, when its session comes.
    """

    def __init__(
        self, agent: str | None = None, late_settings: JsonObject | None = None, deferral: Deferral | None = None
    ) -> None:
        self.lines: list[tuple[JsonObject, int]] = []
        """The lines that belong to the first turn, with their times: those of start-up hooks and of a deferred call."""
        self.taken_up: Deferral | None = None
        """The call that the CLI goes on from, so that it needs no prompt."""
        self._agent, self._late_settings, self._deferral = agent, late_settings, deferral
        self._connected = self._claiming = False

    def claim(self, request: JsonObject) -> Actions:
        self._claiming = True
        yield control_request(_CLAIM_REQUEST, request)

    def receive(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case {"type": "sdk", "event": "failed"}:
                raise AgentStartFailed(f"{TITLE} did not start: {line['error']}")
            case {"type": "sdk", "event": "connected"}:
                self._connected = True
                self._check_agent(as_object(line["info"]))
                if self._late_settings:
                    request = {"subtype": "apply_flag_settings", "settings": self._late_settings}
                    yield control_request(_SETTINGS_REQUEST, request)
                if self._late_settings or self._deferral:
                    yield SetTimer(_STEP_SECONDS)
            case {"type": "control_response"}:
                if (response := as_object(line.get("response"))).get("request_id") == _SETTINGS_REQUEST:
                    self._check_settings(response)
                elif response.get("request_id") == _CLAIM_REQUEST:
                    self._check_claim(response)
            case {"type": "result", "terminal_reason": "tool_deferred_unavailable"}:
                self._deferral = None
                self.lines = [(early, at) for early, at in self.lines if early.get("type") == "system"]
            case _:
                self.lines.append((line, at_ms))
                # A call that has become invalid fails without a hook, and the next round begins at once.
                if self._deferral and (line.get("type") == "sdk" or line.get("subtype") == "init"):
                    self.taken_up, self._deferral = self._deferral, None
        if self._connected and not (self._late_settings or self._deferral or self._claiming):
            yield Ready()

    def timer_expired(self) -> Actions:
        if self._late_settings:
            self._check_settings({})
        self._deferral = None  # A CLI that passes the call over can still be prompted.
        return [Ready()]

    def failure(self, exit: Exit) -> TurnFailed:
        for line, _ in self.lines:
            if line.get("type") == "result":
                return lost_transcript(line) or AgentStartFailed(f"{TITLE} did not start: {cause(line)}")
        said = {"result": exit.stderr.decode(errors="replace").strip()}
        return lost_transcript(said) or exit.failure(TITLE, AgentStartFailed)

    def _check_agent(self, info: JsonObject) -> None:
        """The CLI would run the turn without an agent that it does not know, and say nothing."""
        wanted, known = self._agent, [as_text(agent.get("name")) for agent in as_objects(info.get("agents"))]
        # A plugin's agent may be named without its plugin.
        if wanted is not None and known and not any(name == wanted or name.endswith(f":{wanted}") for name in known):
            raise AgentStartFailed(f"options.agent is {quoted(wanted)}, and {TITLE} has only {', '.join(known)}")

    def _check_claim(self, response: JsonObject) -> None:
        if response.get("subtype") != "success":
            raise AgentStartFailed(f"a spare {TITLE} refused its session: {as_text(response.get('error'))[:4000]}")
        self._claiming = False

    def _check_settings(self, response: JsonObject) -> None:
        if response.get("subtype") != "success":
            reason = str(response.get("error", "it gave no answer"))[:4000]
            raise AgentStartFailed(f"{TITLE} did not take allowed_tools and disallowed_tools: {reason}")
        self._late_settings = None
