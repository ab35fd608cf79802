"""The relay's half of the approval gate: only an explicit `allow` from the policy lets a tool run."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from turnpike_core.broker import Broker
from turnpike_core.broker.gate import decode_question, encode_answer, spill_name
from turnpike_core.contract.gate import POLICY_SECONDS, UNREACHABLE, Question
from turnpike_core.engine import Disconnected, EngineError, FrameTooLarge, Link
from turnpike_core.engine.budget import parsed_bytes
from turnpike_core.engine.room import Room
from turnpike_core.errors import StoreUnavailable
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import forever
from turnpike_core.store import Store
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values.units import MiB

_QUESTIONS_BYTES = 32 * MiB
_SPILL_BYTES = _QUESTIONS_BYTES // 2  # A spill's size is not known until it is read.


async def serve_gate(link: Link, store: Store, broker: Broker) -> NoReturn:
    room = Room(_QUESTIONS_BYTES)

    async def answer(data: bytes) -> bytes:
        denial: str | None = UNREACHABLE
        # Arguments too large for the bus are denied, never cut down: the policy must see what will run.
        with (
            boundary("answering a question to the approval gate"),
            suppress(EngineError, TimeoutError, Disconnected, FrameTooLarge, StoreUnavailable),
        ):
            spill = spill_name(data)
            async with asyncio.timeout(POLICY_SECONDS):
                share = await room.take(parsed_bytes(data) if spill is None else _SPILL_BYTES)
            with share:
                if whole := data if spill is None else await store.spills.take(spill):
                    share.resize(parsed_bytes(whole))
                    denial = await _ask_policy(link, decode_question(whole))
        return encode_answer(denial)

    stop = await broker.answer_gate(answer)
    try:
        await forever()
    finally:
        await stop()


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
