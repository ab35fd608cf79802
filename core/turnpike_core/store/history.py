"""A session's history: listing its turns, and going back to the restore points that they left."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import zstandard
from pydantic import BeforeValidator, TypeAdapter

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Closing, Phases, TurnState, Usage
from turnpike_core.errors import InvalidRequest, NotRestorable, SessionBusy, SessionExists, UnknownTurn
from turnpike_core.store.database import Database
from turnpike_core.store.encoding import damaged, each_readable, milliseconds, new_attempt_id, parse_closing
from turnpike_core.store.keys import SessionKey, TurnKey, session_key, turn_key
from turnpike_core.store.missing import missing_session
from turnpike_core.store.scripts import LuaList, script, stored_as
from turnpike_core.store.turns import TurnProgress
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_core.values.units import GiB


@dataclass(frozen=True)
class PastTurn:
    position: int
    """Its place in the session's list, from 1."""
    turn_id: str
    state: TurnState
    prompt: str | None
    """None for a turn that the first release admitted."""
    closing: Closing | None
    handler: str | None
    admitted_at_ms: int
    phases_ms: Phases
    cost_usd: float
    usage: Usage | None
    restorable: bool
    rewound: bool
    is_message: bool
    """Whether it waits to join the live turn. To stop it is to stop that turn."""
    first_seq: int | None
    """Where its frames begin in the agent feed of the session that ran it. None if it never had the session's lock."""
    next_seq: int | None
    """Where they end, once it has settled."""


class TurnsPage(NamedTuple):
    turns: list[PastTurn]
    last: int
    """The position of the page's last turn."""
    total: int
    begun: int
    """The position of the live turn, or else of the last. Turns behind it may yet change their places."""


class TurnSnapshots(NamedTuple):
    before: str | None
    """None for a workspace that the turn began, and also if `knows_before` is false."""
    after: str | None
    cwd: str | None
    knows_before: bool = True
    """False for the last turn that ran in format 1."""


@dataclass(frozen=True, kw_only=True)
class _Answer:
    answer: Literal[
        "ok",
        "unknown_session",
        "unknown_turn",
        "no_turn_yet",
        "not_settled",
        "not_kept",
        "being_overwritten",
        "busy",
        "taken",
        "damaged",
    ]
    expired_at: int | None = None


@dataclass(frozen=True, kw_only=True)
class _Restored(_Answer):
    files: bool = False


@dataclass(frozen=True, kw_only=True)
class _PointReply(_Answer):
    before: str | None = None
    snapshot: str | None = None
    cwd: str | None = None


@dataclass(frozen=True, kw_only=True)
class _ListReply(_Answer):
    rows: LuaList[JsonObject] = field(default_factory=list)
    total: int = 0
    begun: int = 0
    texts: Annotated[list[bytes], stored_as("attached")] = field(default_factory=list)
    """Each row's prompt and closing, in turn."""


@dataclass(frozen=True, kw_only=True)
class _Row(TurnProgress):
    tokens: Annotated[Usage | None, BeforeValidator(jsonio.loads)] = None
    restorable: bool
    rewound: bool
    is_message: bool = False


_ROW = TypeAdapter(_Row)


@script("list_turns.lua", reads="the session's list of turns")
def _list_turns(*, session: SessionKey, after: int, count: int, max_bytes: int) -> _ListReply: ...


@script("read_point.lua", reads="the restore point")
def _read_point(*, session: SessionKey, turn: TurnKey) -> _PointReply: ...


@script("fork.lua")
def _fork(
    *,
    parent: SessionKey,
    turn: TurnKey | None,
    session: SessionKey,
    session_id: str,
    agent: str,
    keep_session: int,
    keep_feed: int,
    attempt_id: str,
    relay: str | None,
) -> _Restored: ...


@script("rewind.lua")
def _rewind(
    *, session: SessionKey, turn: TurnKey, keep_session: int, keep_feed: int, attempt_id: str, relay: str | None
) -> _Restored: ...


class History:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db, self._settings = database, settings
        self._keep_session = milliseconds(settings.session_retention_seconds)
        self._keep_feed = milliseconds(settings.feed_retention_seconds)

    async def turns(self, agent: str, session_id: str, *, after: int, count: int, max_bytes: int) -> TurnsPage:
        """The turns after a position, as many as fit in `max_bytes`, and at least one. A damaged one is left out."""
        call = _list_turns(session=session_key(agent, session_id), after=after, count=count, max_bytes=max_bytes)
        reply = await self._db.run(call)
        _check(reply, session_id, None)
        positions = range(after + 1, after + 1 + len(reply.rows))
        stored = zip(positions, reply.rows, reply.texts[::2], reply.texts[1::2], strict=True)
        turns = each_readable("a listed turn", stored, lambda parts: _past_turn(*parts))
        return TurnsPage(turns, after + len(reply.rows), reply.total, reply.begun)

    async def snapshots(self, agent: str, session_id: str, turn_id: str) -> TurnSnapshots:
        reply = await self._db.run(_read_point(session=session_key(agent, session_id), turn=turn_key(agent, turn_id)))
        _check(reply, session_id, turn_id)
        return TurnSnapshots(reply.before or None, reply.snapshot, reply.cwd, knows_before=reply.before is not None)

    async def fork(self, agent: str, session_id: str, new_session_id: str, after_turn_id: str | None) -> bool:
        """Returns whether the fork has files of its own, which a session with a `cwd` has not."""
        self._need_format_2("forked")
        call = _fork(
            parent=session_key(agent, session_id),
            turn=None if after_turn_id is None else turn_key(agent, after_turn_id),
            session=session_key(agent, new_session_id),
            session_id=new_session_id,
            agent=agent,
            keep_session=self._keep_session,
            keep_feed=self._keep_feed,
            attempt_id=new_attempt_id(),
            relay=self._db.relay,
        )
        reply = await self._db.run(call, replicated=True)
        if reply.answer == "taken":
            raise SessionExists(
                f"new_session_id {quoted(new_session_id)} belongs to another session, or to one that has expired; "
                "choose another id, or delete that session"
            )
        _check(reply, session_id, after_turn_id)
        return reply.files

    async def rewind(self, agent: str, session_id: str, after_turn_id: str) -> bool:
        """Returns whether the files went back too, which those in a `cwd` do not."""
        self._need_format_2("rewound")
        call = _rewind(
            session=session_key(agent, session_id),
            turn=turn_key(agent, after_turn_id),
            keep_session=self._keep_session,
            keep_feed=self._keep_feed,
            attempt_id=new_attempt_id(),
            relay=self._db.relay,
        )
        reply = await self._db.run(call, replicated=True)
        _check(reply, session_id, after_turn_id)
        return reply.files

    def _need_format_2(self, done: str) -> None:
        if self._settings.max_format < 2:
            raise InvalidRequest(f"no session can be {done} while the relay's max_format is 1; raise it")


def _check(reply: _Answer, session_id: str, turn_id: str | None) -> None:
    """Raise the refusal that a script has answered with, if any."""
    if reply.answer == "ok":
        return
    session, turn = f"session {quoted(session_id)}", f"turn {quoted(turn_id or '')}"
    match reply.answer:
        case "unknown_session":
            raise missing_session(session_id, reply.expired_at)
        case "unknown_turn":
            raise UnknownTurn(f"{session} has no {turn}; turns::list names its turns")
        case "no_turn_yet":
            raise NotRestorable(f"{session} has no restore point yet; wait until its turn has settled")
        case "not_settled":
            raise NotRestorable(f"{turn} of {session} has no restore point yet; wait until it has settled")
        case "not_kept":
            raise NotRestorable(
                f"{turn} of {session} has no restore point: it is older than the last max_restore_points, ran in "
                "format 1, or was stopped while it waited; turns::list shows which turns are restorable"
            )
        case "being_overwritten":
            raise SessionBusy(
                f"{session} is stored in format 1, where a live turn overwrites the only checkpoint; "
                "wait until that turn has settled"
            )
        case "damaged":
            raise damaged(f"the restore point of {session}")
        case _:
            raise SessionBusy(f"{session} has a live turn; stop it, or wait until it has settled")


def _past_turn(position: int, fields: JsonObject, prompt: bytes, stored_closing: bytes) -> PastTurn:
    row = _ROW.validate_python(fields)
    closing = parse_closing(stored_closing) if row.state == "settled" else None
    cost_usd, usage = row.cost_usd, row.tokens
    if closing and cost_usd is None:  # A handler of the first release adds up no totals for a turn.
        outcome = closing.outcome
        cost_usd, usage = outcome.cost_usd, outcome.own_tokens or None
    return PastTurn(
        position=position,
        turn_id=row.turn_id,
        state=row.state,
        prompt=_prompt(prompt) if prompt else None,
        closing=closing,
        handler=row.handler_name,
        admitted_at_ms=row.admitted_at,
        phases_ms=row.phases,
        cost_usd=cost_usd or 0,
        usage=usage,
        restorable=row.restorable,
        rewound=row.rewound,
        is_message=row.is_message,
        first_seq=row.first,
        next_seq=row.next,
    )


def _prompt(stored: bytes) -> str:
    try:
        # The decompressor allocates whatever size the bytes claim to have.
        if zstandard.frame_content_size(stored) < GiB and isinstance(
            prompt := jsonio.loads(zstandard.decompress(stored)), str
        ):
            return prompt
    except zstandard.ZstdError as error:
        raise ValueError from error
    raise ValueError
