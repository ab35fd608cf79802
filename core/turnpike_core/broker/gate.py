"""The approval gate's messages: a handler asks about a tool call, and the active relay answers.

A question that is too large for NATS is spilled to Redis, and its message holds only the spill's name.
"""

from contextlib import suppress

from pydantic import TypeAdapter

from turnpike_core.broker.broker import Broker
from turnpike_core.contract.gate import NO_RULING, POLICY_SECONDS, Question, Ruling
from turnpike_core.errors import StoreFull, StoreUnavailable
from turnpike_core.store import Store
from turnpike_core.values import jsonio

_SPILL_FIELD = "parcel"
_SPILL_NAME = TypeAdapter[str | None](str | None)


async def ask_gate(store: Store, broker: Broker, question: Question) -> Ruling:
    """The gate fails closed: no answer is a denial."""
    with suppress(StoreUnavailable, StoreFull):
        if len(message := _encode_question(question)) > broker.room:
            message = _encode_question(Question(), await store.spills.put(message))
        if answer := await broker.request_verdict(message, POLICY_SECONDS + 1):
            return Ruling(**jsonio.loads(answer))
    return NO_RULING


def spill_name(message: bytes) -> str | None:
    """The name under which Redis has the question, or None if the message holds the question itself."""
    return _SPILL_NAME.validate_python(jsonio.loads(message).get(_SPILL_FIELD))


def decode_question(message: bytes) -> Question:
    return Question(**jsonio.loads(message))


def encode_answer(ruling: Ruling) -> bytes:
    return jsonio.dumps(dict(ruling))


def _encode_question(question: Question, spill: str | None = None) -> bytes:
    return jsonio.dumps(dict(question) | {_SPILL_FIELD: spill})
