"""The verdict on a tool call: the policy's, or a person's."""

import asyncio
import json
from contextlib import suppress
from typing import NoReturn

from turnpike_core.broker.gate import ask_gate
from turnpike_core.contract.gate import Question, Ruling
from turnpike_core.contract.inputs import Answer, Input, InputKind
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.runtime.tasks import race
from turnpike_core.store.inputs import new_input_id
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB
from turnpike_functions.agents.protocol import Allow, AskGate, Deny, Later, Verdict
from turnpike_functions.turn import prompts
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.recording import Recorder
from turnpike_functions.turn.resolve import ResolvedTurn

_MAX_INPUT_BYTES = MiB
_CANNOT_WAIT = Deny("this call needs a person, and the turn cannot wait for one")


class Asker:
    """A person is asked about one call at a time, and each answer is the verdict on one call."""

    def __init__(self, attempt: Attempt, turn: ResolvedTurn, recorder: Recorder) -> None:
        self._attempt, self._turn, self._recorder = attempt, turn, recorder
        self._report, self._inboxes, self._lease = attempt.report, attempt.store.inboxes, attempt.lease
        self._approval = turn.approval
        """Until its call is made."""
        self._open: tuple[str, asyncio.Future[Answer]] | None = None
        self._one_at_a_time, self._is_leaving = asyncio.Lock(), asyncio.Event()
        self._abandoned = asyncio.Queue[str]()

    async def verdict(self, asked: AskGate) -> Verdict:
        if self._report.put_off:
            return Later()
        if (approval := self._approval) and _is_same_call(approval.input, asked):
            self._approval = None
            return await self._use(approval.input.input_id, approval.answer)
        ruling = await self._ask_policy(asked) if asked.for_policy else Ruling(denial=None)
        if ruling.denial is not None and not (ruling.needs_approval and self._turn.waits_for_input):
            return Deny(ruling.denial)
        if not (ruling.needs_approval or asked.for_person):
            return Later() if self._report.put_off else Allow()
        if not self._turn.waits_for_input:
            return _CANNOT_WAIT
        async with self._one_at_a_time:
            return Later() if self._report.put_off else await self._ask_person(asked, asked.for_person or "approval")

    def hear(self, input_id: str, answer: Answer) -> None:
        if self._open and self._open[0] == input_id and not self._open[1].done():
            self._open[1].set_result(answer)

    def stop_holding(self) -> None:
        """The handler is leaving, so a call that needs a person is put off at once."""
        self._is_leaving.set()

    async def withdraw_abandoned(self) -> NoReturn:
        """Close each input that the agent has stopped waiting for."""
        while True:
            await self._close(await self._abandoned.get())

    def give_up_approval(self) -> None:
        """The turn is over, or asks about another call, so an approval that has not been used never will be."""
        approval, self._approval = self._approval, None
        if approval:
            call = approval.input
            message = f"input {call.input_id} was allowed, but the model did not repeat that {call.function_id} call"
            self._report.warnings.append(TurnWarning(code="approval_unused", message=message))

    async def _ask_policy(self, asked: AskGate) -> Ruling:
        attempt = self._attempt
        session_id, trace = attempt.claim.record.session_id, attempt.span.trace.fields()
        question = Question(session_id=session_id, function_id=asked.function_id, args=asked.args, trace=trace)
        return await ask_gate(attempt.store, attempt.broker, question)

    async def _ask_person(self, asked: AskGate, kind: InputKind) -> Verdict:
        attempt, input_id = self._attempt, new_input_id(self._lease.turn)
        call = Input(
            input_id=input_id,
            kind=kind,
            function_call_id=asked.call_id,
            function_id=asked.function_id,
            args=asked.args,
            questions=list(asked.questions),
        )
        # A call is never cut down to fit, since a person must see all that will run.
        if len(jsonio.dumps(dict(call))) > (limit := min(_MAX_INPUT_BYTES, attempt.settings.max_bus_bytes // 4)):
            return Deny(f"this call needs a person, who cannot be shown more than {limit} bytes; make smaller calls")
        self._open = input_id, (answer := asyncio.Future[Answer]())
        try:
            with attempt.held.running():
                at_rest_after = await self._bring_to_rest(asked)
                self.give_up_approval()
                effects = await self._inboxes.ask(self._lease, call, self._turn.input_timeout_ms, at_rest_after)
                await attempt.broker.announce(effects)
                with suppress(TimeoutError):
                    async with asyncio.timeout(attempt.settings.hold_seconds):
                        await race(asyncio.wait([answer]), self._is_leaving.wait())
        except asyncio.CancelledError:
            self._abandoned.put_nowait(input_id)
            raise
        finally:
            self._open = None
        if answer.done():
            return await self._use(input_id, answer.result())
        self._report.put_off = True
        return Later()

    async def _bring_to_rest(self, asked: AskGate) -> int | None:
        """Store the files and the events that the person may want to see.

        If nothing else is under way, the turn can then be continued after a crash with nothing done twice. The result
        is the last batch of events that this holds for.
        """
        events, checkpoints = self._recorder
        is_alone = not events.in_call_besides(asked.call_id)
        is_saved = await checkpoints.up_to(asked.call_id.encode(errors="replace"))
        await events.stored()
        is_at_rest = asked.call_id and is_saved and is_alone and not events.in_call_besides(asked.call_id)
        return self._lease.batches if is_at_rest else None

    async def _use(self, input_id: str, answer: Answer) -> Verdict:
        """An answer is used up before the agent hears it, so that no crash lets one approval run a call twice."""
        if not await self._close(input_id):
            return Deny("the turn has been stopped")
        if answer.decision == "deny":
            return Deny(prompts.denial(answer), by_person=True)
        return Allow(by_person=True, answers=answer.answers)

    async def _close(self, input_id: str) -> bool:
        if effects := await self._inboxes.close_input(self._lease, input_id):
            await self._attempt.broker.announce(effects)
        return effects is not None


def _is_same_call(call: Input, asked: AskGate) -> bool:
    """The arguments are compared as text, since to Python `1`, `1.0` and `true` are equal."""
    is_same_function = call.function_id == asked.function_id
    return is_same_function and json.dumps(call.args, sort_keys=True) == json.dumps(asked.args, sort_keys=True)
