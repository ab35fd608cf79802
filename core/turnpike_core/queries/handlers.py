"""Draining a handler from anywhere."""

from dataclasses import dataclass

from turnpike_core.contract.replies import DrainReply
from turnpike_core.errors import AmbiguousHandler, CannotDrain, UnknownHandler
from turnpike_core.store import Store
from turnpike_core.store.effects import Effects
from turnpike_core.store.fleet import Presence
from turnpike_core.values.text import quoted

_IDS_SHOWN = 10


@dataclass(frozen=True)
class Drained:
    reply: DrainReply
    effects: Effects


async def drain(store: Store, handler: str) -> Drained:
    """`handler` is an id or a name. The caller announces the effects.

    A name becomes an id first, so that a script that has to be sent again cannot reach the name's next owner.
    """
    found = _find((await store.fleet.overview()).handlers, handler)
    if found and not found.can_drain:
        raise CannotDrain(f"handler {quoted(found.name)} is of a release that ignores this request; send it SIGTERM")
    asked = await store.fleet.drain(found.id if found else handler)
    if not (presence := asked.handler):
        raise UnknownHandler(f"no handler has the id or name {quoted(handler)}; `turnpike top` lists them")
    reply = DrainReply(
        id=presence.id,
        name=presence.name,
        pool=presence.pool,
        draining=True,
        running=0 if asked.has_left else presence.running,
        left=asked.has_left,
    )
    return Drained(reply, asked.effects)


def _find(handlers: list[Presence], wanted: str) -> Presence | None:
    found = [each for each in handlers if each.id == wanted] or [each for each in handlers if each.name == wanted]
    if len(found) > 1:
        ids = ", ".join(each.id for each in found[:_IDS_SHOWN])
        raise AmbiguousHandler(f"{len(found)} handlers are named {quoted(wanted)}; give the id of one, such as {ids}")
    return found[0] if found else None
