"""The published schemas of replies."""

from turnpike_core.contract.agent import AnyContract
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay.schemas import fields

_SESSION = ("string", "The session.")
_BUSY = {
    "busy": ("boolean", "Present if the session has a live turn, and this one was not admitted."),
    "reason": ("string", "Why not."),
}


def run(contract: AnyContract) -> JsonObject:
    return fields(
        session_id=("string", "Send it again to continue the conversation."),
        **{contract.native_id_field: ("string|null", f"{contract.title}'s own id for the conversation.")},
        result=("string", "The agent's last message, or the cause of the failure."),
        stop_reason=("string", "`end`, `aborted`, `error`, or the agent's own reason."),
        is_error=("boolean", "Whether the turn failed."),
        error_code=("string", "A stable name for the failure, where it has one."),
        num_turns=("integer", "The session's total."),
        total_cost_usd=("number", "The session's total, where cost is known."),
        usage=("object|null", "Tokens, as last reported."),
        turn_id=("string", "Names this turn for `result`, `stop` and safe retries."),
        handler=("string", "The handler that finished the turn."),
        ended_commands=("array", "Commands that were still running, and were ended with the turn."),
        warnings=("array", "Present if the turn ran without something: each has a `code` and a `message`."),
        **_BUSY,
    )


START = fields(
    session_id=_SESSION,
    started=("boolean", "Whether the turn was admitted."),
    turn_id=("string", "Ask `result` for it."),
    **_BUSY,
)
RESULT = fields(
    turn_id=("string", "The turn."),
    session_id=_SESSION,
    state=("string", "`waiting`, `queued`, `running` or `settled`."),
    pool=("string", "Its pool."),
    handler=("string|null", "The handler that has it, or finished it."),
    admitted_at_ms=("integer", "When it was admitted."),
    phases_ms=("object", "The time that it has spent waiting, queued, starting and running."),
    frames=("object|null", "Its `from_seq` and `next_seq` in the agent feed, once it has settled."),
    outcome=("object|null", "What `run` replies, once it has settled."),
)
STOP = fields(
    session_id=_SESSION,
    stopped=("boolean", "Whether there was a turn to stop. A running one settles shortly after."),
    reason=("string|null", "Why not."),
)
STATUS = fields(
    session_id=_SESSION,
    live=("boolean", "Whether it has a queued or running turn."),
    record=("object|null", "Its record."),
    turn=("object", "The live turn's `turn_id`, `state`, `pool`, `handler` and `since_ms`."),
    waiting=("integer", "The turns that wait behind the live one."),
    expired=("boolean", "Present if the session has expired."),
    expired_at_ms=("integer", "When it expired."),
)
SESSIONS = fields(
    sessions=("array", "Records, oldest session first."),
    next_cursor=("string|null", "The `cursor` of the next page, if there is one."),
)
DELETE = fields(session_id=_SESSION, deleted=("boolean", "Whether there was such a session."))
EVENTS = fields(
    events=("array", "The events, each as a bound function receives it."),
    epoch=("string|null", "The feed's epoch."),
    next_seq=("integer", "The `from_seq` of the next page."),
    has_more=("boolean", "Whether the feed already has more."),
    length=("integer", "The events in the feed now, which is the `seq` of its next one."),
)
DIFF = fields(
    session_id=_SESSION,
    base=("string|null", "The commit that the workspace started from; null if it started empty."),
    files=("array", "Each changed file's `path`, `status`, `additions` and `deletions`."),
    patch=("string", "For `git apply`."),
    truncated=("boolean", "Whether files were left out of the patch or the list. What is there still applies."),
)
