"""What Claude Code spends in one turn, by model. Nothing here does I/O.

A message's line has its input tokens, but neither its output tokens nor its cost. The CLI has those in its running
totals, which come with each result, and which it is asked for shortly after each call.
"""

from collections.abc import Iterator

from turnpike_core.contract.spending import Usage, beyond, summed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_amount, as_count, as_object, as_text
from turnpike_functions.agents.claude.messages import control_request
from turnpike_functions.agents.claude.translate import usage
from turnpike_functions.agents.protocol import Actions, Recount, Send, Spent

ASK_SECONDS = 0.5
"""The totals gain a call a moment after its last line. A turn that is over sooner needs no question."""

_SUBSCRIPTION_PAUSE_MS = 60_000  # For each answer, a CLI with a subscription also reads its limits from claude.ai.
_AT_START, _SO_FAR = "turnpike-usage-at-start", "turnpike-usage"
_REMEMBERED_MESSAGES = 1000
_MAX_MODELS = 100
_TOKENS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_tokens": "cacheReadInputTokens",
    "cache_write_tokens": "cacheCreationInputTokens",
}

_Totals = dict[str, Spent]


class Spending:
    def __init__(self, earlier: "Spending | None" = None) -> None:
        """`earlier` is that of the process's last turn."""
        self._at_last_result: _Totals | None = earlier._at_last_result if earlier else None
        """The CLI's running totals. A resumed process may begin with those of an earlier one."""
        self._in_results: _Totals = {}
        self._in_lines: Usage = {}
        self._in_totals: Usage = {}
        self._messages: dict[int, None] = {}
        self._latest_model = ""
        self._unasked_since_ms: int | None = None
        self._has_subscription: bool = earlier._has_subscription if earlier else False
        self._last_asked_about_ms: int | None = earlier._last_asked_about_ms if earlier else None

    def begin(self, *, resumed: bool) -> Actions:
        if self._at_last_result is None and resumed:
            return [_question(_AT_START)]
        self._at_last_result = self._at_last_result or {}
        return ()

    @property
    def has_question(self) -> bool:
        """Whether a call has been made since the CLI last gave its totals, or was asked for them."""
        return self._unasked_since_ms is not None

    def ask(self) -> Actions:
        self._last_asked_about_ms, self._unasked_since_ms = self._unasked_since_ms, None
        return [_question(_SO_FAR)]

    def follow(self, line: JsonObject, at_ms: int) -> Actions:
        match line:
            case {"type": "result", "model_usage_since_last_result": dict(since)}:
                self._in_results = _added(self._in_results, _totals(since))
                self._at_last_result = _totals(line.get("modelUsage")) or self._at_last_result
                self._unasked_since_ms = None
                yield self._recount(self._in_results)
            case {"type": "result"}:  # An older CLI's cost comes with the turn's outcome.
                self._at_last_result = self._unasked_since_ms = None
            case _ if self._unasked_since_ms is not None and at_ms - self._unasked_since_ms >= 1000 * ASK_SECONDS:
                yield from self.ask()
        if line.get("type") == "assistant":
            yield from self._note_call(as_object(line.get("message")), at_ms)

    def receive(self, response: JsonObject) -> Actions:
        """Take the answer to any control request. Only those to `get_usage` have totals."""
        answer = as_object(response.get("response"))
        if not isinstance(totals := as_object(answer.get("session")).get("model_usage"), dict):
            return
        self._has_subscription = answer.get("rate_limits_available") is True
        if response.get("request_id") == _AT_START:
            self._at_last_result = self._at_last_result or _totals(totals)
        elif self._at_last_result is not None:
            yield self._recount(_added(self._in_results, _gained(_totals(totals), self._at_last_result)))

    def _note_call(self, message: JsonObject, at_ms: int) -> Iterator[Spent]:
        """Each block of a message has a line of its own. The totals may have overtaken even the first."""
        tokens, key = usage(message.get("usage")), hash(as_text(message.get("id")))
        if not (tokens and any(tokens.values())):
            return
        if self._unasked_since_ms is None and self._may_ask(at_ms):
            self._unasked_since_ms = at_ms
        if key in self._messages:
            return
        self._messages[key] = None
        if len(self._messages) > _REMEMBERED_MESSAGES:
            del self._messages[next(iter(self._messages))]
        before = beyond(self._in_lines, self._in_totals)
        self._in_lines, self._latest_model = summed((self._in_lines, tokens)), as_text(message.get("model"))
        yield Spent(self._latest_model, beyond(beyond(self._in_lines, self._in_totals), before))

    def _may_ask(self, at_ms: int) -> bool:
        last_ms = self._last_asked_about_ms
        return not self._has_subscription or last_ms is None or at_ms - last_ms >= _SUBSCRIPTION_PAUSE_MS

    def _recount(self, totals: _Totals) -> Recount:
        """The totals lack a call that is under way, or that was cut."""
        self._in_totals = summed(spent.tokens for spent in totals.values())
        rest = beyond(self._in_lines, self._in_totals)
        return Recount((*totals.values(), *([Spent(self._latest_model, rest)] if any(rest.values()) else [])))


def _question(request_id: str) -> Send:
    """Without these options the CLI would read all its transcripts for the answer, and hold up later messages."""
    return control_request(request_id, {"subtype": "get_usage", "skip_behaviors": True, "detached": True})


def _totals(by_model: object) -> _Totals:
    totals: _Totals = {}
    for name, used in list(as_object(by_model).items())[:_MAX_MODELS]:
        model, counts = name.partition("[")[0], as_object(used)  # A suffix such as "[1m]" never reaches the API.
        tokens = {ours: as_count(counts.get(theirs)) for ours, theirs in _TOKENS.items()}
        totals = _added(totals, {model: Spent(model, tokens, as_amount(counts.get("costUSD")))})
    return totals


def _added(first: _Totals, second: _Totals) -> _Totals:
    totals = dict(first)
    for model, more in second.items():
        if earlier := totals.get(model):
            totals[model] = Spent(model, summed((earlier.tokens, more.tokens)), _cost(earlier) + _cost(more))
        elif len(totals) < _MAX_MODELS:
            totals[model] = more
    return totals


def _gained(now: _Totals, before: _Totals) -> _Totals:
    pairs = ((spent, before.get(model, Spent(model, {}))) for model, spent in now.items())
    return {
        new.model: Spent(new.model, beyond(new.tokens, old.tokens), max(0, _cost(new) - _cost(old)))
        for new, old in pairs
    }


def _cost(spent: Spent) -> float:
    return spent.cost_usd or 0
