"""Inputs as callers meet them: listing and answering."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from turnpike_core.contract.inputs import Answer, Decision, Input
from turnpike_core.errors import InputExpired, UnknownInput, WrongAnswer
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import each_readable, new_attempt_id
from turnpike_core.store.keys import SessionKey, TurnKey, digest, session_key
from turnpike_core.store.scripts import LuaList, script, stored_as
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted

_INPUT_ID = re.compile(r"([0-9a-f]{32})-[0-9a-f]{16}")


@dataclass(frozen=True)
class OpenInput:
    input: Input
    session_id: str
    turn_id: str
    since_ms: int
    expires_at_ms: int


@dataclass(frozen=True)
class Response:
    turn_id: str
    accepted: bool
    decision: Decision
    """That of the answer that stands."""
    effects: Effects


@dataclass(frozen=True, kw_only=True)
class _ListReply:
    rows: LuaList[JsonObject]
    calls: Annotated[list[bytes], stored_as("attached")]
    next_after: str | None = None


@dataclass(frozen=True)
class _RespondReply:
    answer: Literal["allow", "deny", "timeout", "withdrawn", "unknown", "wrong_answer"]
    effects: Effects
    accepted: bool = False
    is_question: bool = False
    turn_id: str = ""


@script("list_inputs.lua")
def _list(*, agent: str, session: SessionKey | None, after: str, count: int, max_bytes: int) -> _ListReply: ...


@script("respond.lua", reads="the input")
def _respond(
    answer: bytes, /, *, turn: TurnKey, input: str, decision: Decision, shape: str, attempt_id: str
) -> _RespondReply: ...


def new_input_id(turn: TurnKey) -> str:
    """An input is stored with its turn, so its id begins with the turn's."""
    return f"{turn.rpartition('-')[2]}-{os.urandom(8).hex()}"


def shape_of(questions: Iterable[str]) -> str:
    """An answer fits an input if the questions that it covers have the same shape as the input's."""
    texts = sorted(set(questions))
    return digest(jsonio.dumps(texts).decode()) if texts else ""


class Inputs:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def list(
        self, agent: str, session_id: str | None, *, after: str, count: int, max_bytes: int
    ) -> tuple[list[OpenInput], str | None]:
        """A page of open inputs, and the position after which the next page begins, if there is one."""
        session = None if session_id is None else session_key(agent, session_id)
        page = await self._db.run(_list(agent=agent, session=session, after=after, count=count, max_bytes=max_bytes))
        return each_readable("an input", zip(page.rows, page.calls, strict=True), _open_input), page.next_after

    async def count(self) -> int:
        """The open inputs of all agents."""
        return await self._db.command(lambda redis: redis.zcard(self._db.key("input_deadlines")))

    async def respond(self, agent: str, input_id: str, answer: Answer) -> Response:
        unknown = UnknownInput(f"there is no input {quoted(input_id)}; {agent}::inputs::list has those that wait")
        if not (match := _INPUT_ID.fullmatch(input_id)):
            raise unknown
        call = _respond(
            jsonio.dumps({name: value for name, value in answer if value is not None}),
            turn=TurnKey(f"{agent}-{match[1]}"),
            input=input_id,
            decision=answer.decision,
            shape=shape_of(answer.answers or ()),
            attempt_id=new_attempt_id(),
        )
        reply = await self._db.run(call, replicated=True)
        match reply.answer:
            case "allow" | "deny":
                return Response(reply.turn_id, reply.accepted, reply.answer, reply.effects)
            case "timeout":
                raise InputExpired(f"input {input_id} was denied, as nobody answered within input_timeout_ms")
            case "withdrawn":
                raise InputExpired(f"input {input_id} was withdrawn, as its turn ended or went on without the call")
            case "wrong_answer" if reply.is_question:
                raise WrongAnswer(f"input {input_id} is a question; `answers` must have its `questions`, and no others")
            case "wrong_answer":
                raise WrongAnswer(f"input {input_id} is not a question, so it takes no `answers`")
            case "unknown":
                raise unknown


def _open_input(stored: tuple[JsonObject, bytes]) -> OpenInput:
    row, call = stored
    asked = Input.model_validate(jsonio.loads(call))
    return OpenInput(asked, row["session_id"], row["turn_id"], int(row["input_since"]), int(row["input_until"]))
