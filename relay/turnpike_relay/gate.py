"""The relay's half of the approval gate: only an explicit `allow` from the policy lets a tool run."""

from contextlib import suppress
from typing import Any

from turnpike_core import jsonio
from turnpike_core.broker import Broker
from turnpike_core.errors import StoreUnavailable
from turnpike_core.gate import POLICY_SECONDS, UNREACHABLE, Question, Verdict
from turnpike_core.store import Store
from turnpike_core.tasks import forever
from turnpike_core.tracing import Trace
from turnpike_relay.engine import Disconnected, EngineError, FrameTooLarge, Link


async def serve_gate(link: Link, store: Store, broker: Broker) -> Any:
    async def answer(data: bytes) -> bytes:
        denial: str | None = UNREACHABLE
        # Arguments too large for the bus are denied, never cut down: the policy must see what will run.
        with suppress(EngineError, TimeoutError, Disconnected, FrameTooLarge, StoreUnavailable):
            if question := await _unpack(data, store):
                denial = await _ask_policy(link, question)
        return jsonio.dumps(dict(Verdict(denial=denial)))

    stop = await broker.answer_gate(answer)
    try:
        await forever()
    finally:
        await stop()


async def _unpack(data: bytes, store: Store) -> Question | None:
    question = Question(**jsonio.loads(data))
    if question.parcel is None:
        return question
    parcel = await store.turns.collect_parcel(question.parcel)
    return Question(**jsonio.loads(parcel)) if parcel else None


async def _ask_policy(link: Link, question: Question) -> str | None:
    reply = await link.call(
        "policy::check_permissions",
        {"session_id": question.session_id, "function_id": question.function_id, "args": question.args},
        seconds=POLICY_SECONDS,
        namespace=link.namespace,
        trace=Trace.within(question.trace),
    )
    verdict = (reply.get("decision") or reply.get("behavior")) if isinstance(reply, dict) else None
    return None if verdict == "allow" else f"denied by approval gate ({str(verdict or 'deny')[:200]})"
