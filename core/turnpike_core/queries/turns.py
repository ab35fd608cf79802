"""A turn's state and outcome, and the list of a session's turns."""

import re

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.queries import TurnsQuery
from turnpike_core.contract.replies import ListedTurn, ResultReply, RunReply, TurnsReply
from turnpike_core.contract.turns import Closing
from turnpike_core.errors import UnknownCursor
from turnpike_core.store import Store
from turnpike_core.store.history import PastTurn
from turnpike_core.store.turns import TurnView
from turnpike_core.values.text import quoted
from turnpike_core.values.units import MiB

_PAGE_BYTES = 4 * MiB
_TURN_BYTES = 1024  # This is more than a listed turn adds to its stored prompt and closing.


def run_reply(contract: AnyContract, turn: TurnView | PastTurn, closing: Closing) -> RunReply:
    reply = contract.reply(turn.turn_id, closing.outcome, closing.record)
    if turn.handler:
        reply["handler"] = turn.handler
    return reply


def result_reply(contract: AnyContract, view: TurnView) -> ResultReply:
    reply: ResultReply = {
        "turn_id": view.turn_id,
        "session_id": view.session_id,
        "state": view.state,
        "pool": view.pool,
        "handler": view.handler,
        "admitted_at_ms": view.admitted_at_ms,
        "phases_ms": view.phases_ms,
        "cost_usd": view.cost_usd if contract.reports_cost else view.cost_usd or None,
        "frames": {"from_seq": view.frames[0], "next_seq": view.frames[1]} if view.frames else None,
        "outcome": run_reply(contract, view, view.closing) if view.closing else None,
    }
    if view.held_by:
        reply["held_by"] = view.held_by
    return reply


async def list_turns(store: Store, contract: AnyContract, query: TurnsQuery, max_bytes: int) -> TurnsReply:
    """List turns in the order in which they ran. A cursor is a position, which a settled turn keeps for good."""
    cursor, room = query.cursor or "0", min(max_bytes // 2, _PAGE_BYTES)
    if re.fullmatch(r"[0-9]{1,14}", cursor):
        count = min(query.limit, max(1, room // _TURN_BYTES))
        page = await store.history.turns(
            contract.name, query.session_id, after=int(cursor), count=count, max_bytes=room
        )
        if page.last <= page.total:
            turns = [_listed(contract, turn) for turn in page.turns]
            return TurnsReply(turns=turns, next_cursor=str(page.last) if page.last < page.total else None)
    raise UnknownCursor(f"cursor {quoted(cursor)} is not the next_cursor of any page; omit it to start again")


def _listed(contract: AnyContract, turn: PastTurn) -> ListedTurn:
    listed = ListedTurn(
        turn_id=turn.turn_id,
        state=turn.state,
        prompt=turn.prompt,
        outcome=run_reply(contract, turn, turn.closing) if turn.closing else None,
        admitted_at_ms=turn.admitted_at_ms,
        phases_ms=turn.phases_ms,
        cost_usd=turn.cost_usd if contract.reports_cost or turn.cost_usd else None,
        usage=turn.usage,
        restorable=turn.restorable,
    )
    if turn.rewound:
        listed["rewound"] = True
    return listed
