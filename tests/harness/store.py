"""A deployment's store as a test drives it, with no service in between."""

import uuid

from pydantic_core import to_jsonable_python

from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.store.effects import Effects
from turnpike_core.store.turns import NewTurn


def new_prefix():
    return f"t{uuid.uuid4().hex[:12]}"


def new_turn(turn_id, session_id=None, prompt="hi", *, agent="claude", live=None, **fields):
    stored = to_jsonable_python(fields)
    spec = TurnSpec(prompt=prompt, request=stored, live=live or LiveSettings())
    return NewTurn(agent, session_id or turn_id, turn_id, "asked", RunRequest(**fields), spec)


async def claim(store, lease, offer=None):
    """Preview and claim, as a handler does."""
    if (preview := await store.leases.preview(lease.turn)) is None:
        return "gone", Effects()
    return await store.leases.claim(lease, preview, "handler", "handler", offer)
