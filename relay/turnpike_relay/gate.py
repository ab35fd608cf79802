"""The relay's half of the approval gate: only an explicit `allow` from the policy lets a tool run."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from turnpike_core.broker import Broker
from turnpike_core.broker.gate import decode_question, encode_answer, spill_name
from turnpike_core.config.settings import Settings
from turnpike_core.contract.gate import (
    CHECK_PERMISSIONS,
    EVALUATE,
    NO_RULING,
    POLICY_SECONDS,
    SAVED_AS,
    Question,
    Ruling,
    has_had_policy,
)
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.engine.budget import parsed_bytes
from turnpike_core.errors import StoreFull, StoreUnavailable, TurnpikeError
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.room import Room
from turnpike_core.runtime.tasks import restarting
from turnpike_core.store import Store
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import printable
from turnpike_core.values.units import MiB

_QUESTIONS_BYTES = 32 * MiB
_SPILL_BYTES = _QUESTIONS_BYTES // 2  # A spill's size is not known until it is read.
# These leave time to ask the policy even if the engine's list, or Redis, does not answer.
_LIST_SECONDS, _REDIS_SECONDS = 3, 1
_RECORD_SECONDS = 10
_REMEDY = (
    "the tool call is denied. Its worker must run, and III_TOKEN must be allowed to call it. "
    f"If the deployment has no {CHECK_PERMISSIONS}, set gate_function to {EVALUATE}"
)


class Policy:
    """Which function is asked. It outlasts a connection to the engine.

    A policy worker that restarts is not registered for a while, and `approval::evaluate` may allow what it would deny.
    So once a deployment is known to have `policy::check_permissions`, only the operator can choose the other.

    An error proves nothing either way: behind RBAC or middleware, a missing function fails like one that is there.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._chosen = store, settings.gate_function
        self._has_policy = self._recorded = False

    async def ruling(self, link: Link, question: Question) -> Ruling:
        function_id = EVALUATE if self._chosen == EVALUATE else CHECK_PERMISSIONS
        try:
            async with asyncio.timeout(POLICY_SECONDS):
                if self._chosen == "auto":
                    with suppress(_NoPolicy):
                        return await self._ask_policy(link, question)
                    function_id = EVALUATE
                return await (_evaluate if function_id == EVALUATE else _check_permissions)(link, question)
        except (EngineError, TimeoutError) as error:
            code = printable(getattr(error, "code", "no answer"))  # The error's message may quote the arguments.
            report(f"asking {function_id} ({code})", TurnpikeError(_REMEDY))
            return NO_RULING

    async def keep_record(self) -> NoReturn:
        """Redis may lose the record in a failover, and this relay may be gone before the next question."""
        while True:
            await asyncio.sleep(_RECORD_SECONDS)
            if self._chosen == "auto":
                with suppress(StoreUnavailable, StoreFull):
                    await self._compare_with_record()

    async def _ask_policy(self, link: Link, question: Question) -> Ruling:
        # The list is read first, since a policy that hangs or crashes may be gone by the time that its call fails.
        listed = self._has_policy or await _is_listed(link)
        if listed:
            await self._record()
        try:
            ruling = await _check_permissions(link, question)
        except EngineError as error:
            if error.code != "function_not_found" or listed is not False:
                raise
            await self._compare_with_record()
            if self._has_policy:
                raise
            raise _NoPolicy from None
        if not listed:
            await self._record()
        return ruling

    async def _record(self) -> None:
        """No call is allowed until the next relay would know of the policy too. From then on, Redis may be away."""
        self._has_policy = True
        if not self._recorded:
            await self._compare_with_record()
            return
        with suppress(StoreUnavailable, StoreFull, TimeoutError):
            async with asyncio.timeout(_REDIS_SECONDS):
                await self._compare_with_record()

    async def _compare_with_record(self) -> None:
        """Whichever of this relay and Redis knows of the policy tells the other."""
        if has_had_policy(await self._store.fleet.saved_configs()):
            self._has_policy = self._recorded = True
        elif self._has_policy:
            self._recorded = False
            await self._store.fleet.save_config(SAVED_AS, {"function": CHECK_PERMISSIONS})
            self._recorded = True


class _NoPolicy(Exception):
    """The deployment has no `policy::check_permissions`, and is not known ever to have had one."""


async def _is_listed(link: Link) -> bool | None:
    """Whether the engine lists the policy, or None if it does not say."""
    query = {"prefix": CHECK_PERMISSIONS, "include_internal": True}
    try:
        listing = await link.call("engine::functions::list", query, seconds=_LIST_SECONDS)
        found = [(function["function_id"], function.get("namespace", "default")) for function in listing["functions"]]
    except (EngineError, TimeoutError, TypeError, KeyError) as error:
        cause = getattr(error, "code", type(error).__name__)
        unknown = f"{cause}, so {EVALUATE} is not asked; let III_TOKEN call it, or set gate_function"
        report("calling engine::functions::list for the approval gate", TurnpikeError(unknown))
        return None
    return (CHECK_PERMISSIONS, link.namespace or "default") in found


async def serve_gate(link: Link, store: Store, broker: Broker, policy: Policy) -> NoReturn:
    room = Room(_QUESTIONS_BYTES)

    async def answer(data: bytes) -> bytes:
        ruling = NO_RULING
        # Arguments too large for the bus are denied, never cut down: the policy must see what will run.
        with boundary("answering a question to the approval gate"), suppress(TimeoutError, Disconnected):
            spill = spill_name(data)
            async with asyncio.timeout(POLICY_SECONDS):
                share = await room.take(parsed_bytes(data) if spill is None else _SPILL_BYTES)
            with share:
                if whole := data if spill is None else await store.spills.take(spill):
                    share.resize(parsed_bytes(whole))
                    ruling = await policy.ruling(link, decode_question(whole))
        return encode_answer(ruling)

    stop = await broker.answer_gate(answer)
    try:
        await restarting(policy.keep_record)
    finally:
        await stop()


async def _call(link: Link, function_id: str, question: Question, **data: object) -> JsonObject:
    data["function_id"] = question.function_id
    trace = Trace.within(question.trace)
    reply = await link.call(function_id, data, seconds=None, namespace=link.namespace, trace=trace)
    return reply if isinstance(reply, dict) else {}


async def _check_permissions(link: Link, question: Question) -> Ruling:
    reply = await _call(link, CHECK_PERMISSIONS, question, session_id=question.session_id, args=question.args)
    return _ruling(reply.get("decision") or reply.get("behavior"))


async def _evaluate(link: Link, question: Question) -> Ruling:
    session_id = approval_session_id(question.session_id)
    reply = await _call(link, EVALUATE, question, session_id=session_id, arguments=question.args)
    return _ruling(reply.get("verdict"), reply.get("reason"))


def approval_session_id(session_id: str) -> str:
    """The approval worker takes no id that is empty or has a slash. Two sessions must not share an id's grants."""
    return session_id.replace("%", "%25").replace("/", "%2F") or "%"


def _ruling(verdict: object, reason: object = None) -> Ruling:
    if verdict == "allow":
        return Ruling(denial=None)
    if needs_approval := verdict == "needs_approval":
        reason = "this call needs a person's approval, and the turn cannot wait for one"
    why = f": {str(reason)[:500]}" if reason else ""
    return Ruling(
        denial=f"denied by approval gate ({str(verdict or 'deny')[:200]}){why}", needs_approval=needs_approval
    )
