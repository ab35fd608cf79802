"""A turn's inbox as its handler meets it: the steering messages that it reads, and the inputs that it asks for."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import BaseModel

from turnpike_core.contract.inputs import Answer, Input
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.runtime.retries import FOREVER
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import each_readable, new_attempt_id
from turnpike_core.store.inputs import shape_of
from turnpike_core.store.keys import TurnKey, digest
from turnpike_core.store.leases import Lease, Leases, WriteReply
from turnpike_core.store.scripts import script, stored_as
from turnpike_core.values import jsonio

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Message:
    key: TurnKey
    turn_id: str
    id: str
    """A UUID that is this message's on every handler, and no other's."""
    spec: TurnSpec | None
    """None if it is damaged. It then becomes the next turn, which says so."""
    at_end: bool


@dataclass(frozen=True)
class Mail:
    message: Message | None
    input_id: str
    answer: Answer | None
    """The answer to that input, until the agent has used it."""


@dataclass(frozen=True, kw_only=True)
class _InboxReply:
    message: TurnKey | None = None
    turn_id: str = ""
    at_end: str | None = None
    admitted_at: str = ""
    input_id: str = ""
    stored: Annotated[tuple[bytes, bytes], stored_as("attached")]


@script("read_inbox.lua")
def _read_inbox(*, turn: TurnKey, token: str, sent: list[TurnKey]) -> _InboxReply: ...


@script("ask.lua")
def _ask(
    call: bytes,
    /,
    *,
    turn: TurnKey,
    token: str,
    input: str,
    shape: str,
    timeout_ms: int,
    at_rest_after: int | None,
    attempt_id: str,
) -> WriteReply: ...


@script("close_input.lua")
def _close_input(*, turn: TurnKey, token: str, input: str, attempt_id: str) -> WriteReply: ...


class Inboxes:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._db, self._leases = database, leases

    async def read(self, lease: Lease, sent: Collection[TurnKey]) -> Mail:
        """One message at a time is read, since each may have megabytes."""
        reply = await self._db.run(_read_inbox(turn=lease.turn, token=lease.token, sent=list(sent)), patience=FOREVER)
        spec, answer = reply.stored
        message = None
        if reply.message:
            # A turn id may be used again once its retention has ended, in a transcript that still has the first use.
            message_id = str(uuid.UUID(digest(reply.message + reply.admitted_at), version=4))
            parsed = _parsed("a message", TurnSpec, spec)
            message = Message(reply.message, reply.turn_id, message_id, parsed, reply.at_end is not None)
        return Mail(message, reply.input_id, _parsed("an answer", Answer, answer))

    async def ask(self, lease: Lease, asked: Input, timeout_ms: int, at_rest_after: int | None) -> Effects:
        """Open an input, unless the turn is stopped. `at_rest_after` is a number of batches; see `ask.lua`."""
        call = _ask(
            jsonio.dumps(dict(asked)),
            turn=lease.turn,
            token=lease.token,
            input=asked.input_id,
            shape=shape_of(asked.questions),
            timeout_ms=timeout_ms,
            at_rest_after=at_rest_after,
            attempt_id=new_attempt_id(),
        )
        return (await self._leases.write(lease, call, replicated=True)).effects

    async def close_input(self, lease: Lease, input_id: str) -> Effects | None:
        """Use up the input's answer, or withdraw it if it has none. None if the turn is stopped."""
        call = _close_input(turn=lease.turn, token=lease.token, input=input_id, attempt_id=new_attempt_id())
        reply = await self._leases.write(lease, call, replicated=True)
        return reply.effects if reply.answer == "ok" else None


def _parsed(what: str, model: type[M], data: bytes) -> M | None:
    found = each_readable(what, [data] if data else [], lambda stored: model.model_validate(jsonio.loads(stored)))
    return found[0] if found else None
