"""The inputs that wait for a person, and answering one."""

import re

from turnpike_core.contract.inputs import Answer
from turnpike_core.contract.queries import InputsQuery, RespondRequest
from turnpike_core.contract.replies import InputsReply, ListedInput
from turnpike_core.errors import UnknownCursor, WrongAnswer
from turnpike_core.store import Store
from turnpike_core.store.inputs import OpenInput, Response
from turnpike_core.values.text import quoted
from turnpike_core.values.units import MiB

_PAGE_BYTES = 2 * MiB
_INPUT_BYTES = 2048  # This is more than a listed input adds to its stored call and session id.


async def list_inputs(store: Store, agent: str, query: InputsQuery, max_bytes: int) -> InputsReply:
    """List inputs in the order in which they were asked. A cursor is a moment, so answering skips and repeats none."""
    cursor, room = query.cursor or "0", min(max_bytes // 4, _PAGE_BYTES)
    if not re.fullmatch(r"[0-9]{1,16}", cursor):
        raise UnknownCursor(f"cursor {quoted(cursor)} is not the next_cursor of any page; omit it to start again")
    count = min(query.limit, max(1, room // _INPUT_BYTES))
    inputs, next_cursor = await store.inputs.list(agent, query.session_id, after=cursor, count=count, max_bytes=room)
    return InputsReply(inputs=list(map(_listed, inputs)), next_cursor=next_cursor)


async def respond(store: Store, agent: str, request: RespondRequest) -> Response:
    """The caller announces the response's effects."""
    if request.answers and request.decision == "deny":
        raise WrongAnswer('a denial takes no `answers`; send decision: "allow" with them, or a `reason` without')
    answer = Answer(decision=request.decision, reason=request.reason or None, answers=request.answers or None)
    return await store.inputs.respond(agent, request.input_id, answer)


def _listed(found: OpenInput) -> ListedInput:
    asked = found.input
    return ListedInput(
        input_id=asked.input_id,
        session_id=found.session_id,
        turn_id=found.turn_id,
        kind=asked.kind,
        function_id=asked.function_id,
        args=asked.args,
        questions=asked.questions,
        since_ms=found.since_ms,
        expires_at_ms=found.expires_at_ms,
    )
