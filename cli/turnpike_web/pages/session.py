"""A session: its turns as they happen, and stopping, forking, rewinding and deleting it."""

import json
import secrets
import sys

from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from turnpike_core.agents import AGENTS
from turnpike_core.contract.queries import ForkRequest, InputsQuery, RewindRequest
from turnpike_core.errors import SessionBusy, UnknownCursor, UnknownTurn
from turnpike_core.queries.diagnosis import HELD_BY_ACCOUNT, why_queued
from turnpike_core.queries.inputs import list_inputs
from turnpike_core.store import Store
from turnpike_core.store.catalog import Listing
from turnpike_core.store.keys import agent_of
from turnpike_core.store.unmirrored import Change
from turnpike_relay.admission import check_size
from turnpike_relay.terms import Terms
from turnpike_relay.trash import Trash
from turnpike_web.rendering import address, done, render
from turnpike_web.site import Fields, Site, session_address
from turnpike_web.steps import steps_of
from turnpike_web.timeline import Mark, Timeline

_LIVE_SECONDS = 0.4
_IDLE_SECONDS = 2
_FAR = 2**40


class _View(Fields, frozen=True):
    since: str | None = Field(None, pattern=r"^\w+\.[1-9][0-9]{0,11}\.\w+\.[0-9]{1,12}$")
    up_to: int | None = Field(None, ge=1, le=_FAR)
    before: int | None = Field(None, ge=0, le=_FAR)


class _OfTurn(Fields, frozen=True):
    turn: str | None = Field(None, max_length=200)


class _Fork(Fields, frozen=True):
    new_session_id: str


async def show(site: Site, request: Request) -> Response:
    listing, view = await site.session(request), _View.of_query(request)
    agent, session_id, here = agent_of(listing.key), listing.record.session_id, f"/sessions/{listing.key}"
    timeline = Timeline(site.store, listing.key, session_id)
    if view.up_to:
        part = await timeline.up_to(view.up_to, view.before)
    else:
        part = await timeline.latest(Mark.parse(view.since) if view.since else None)
    live = next((each.turn for each in part.turns if each.turn.state != "settled" and not view.up_to), None)
    inputs, pause = [], 0 if part.has_more else _LIVE_SECONDS if live else _IDLE_SECONDS
    if live and live.state == "needs_input":
        query = InputsQuery.parse({"session_id": session_id})
        inputs = (await list_inputs(site.store, agent, query, sys.maxsize))["inputs"]
    return render(
        request,
        "session.html",
        session=listing,
        part=part,
        is_past=view.up_to is not None,
        live=live,
        held_up=await _held_up(site, listing) if live and live.state == "queued" else None,
        inputs=inputs,
        contract=AGENTS[agent].contract,
        fork_id=f"{session_id[:60]}-fork-{secrets.token_hex(2)}",
        next_address=address(here, since=part.mark),
        refresh_seconds=None if view.up_to else pause,
    )


async def _held_up(site: Site, listing: Listing) -> str | None:
    if (turn := (await site.store.sessions.read(listing.key)).live) is None:
        return None
    if turn.held_by == "account":
        return HELD_BY_ACCOUNT
    return why_queued(await site.store.fleet.overview(), turn.pool, agent_of(listing.key))


async def whole_turn(site: Site, request: Request) -> Response:
    """The prompt and the result, of which the session's page shows only the start if they are long."""
    listing, position = await site.session(request), request.path_params["position"]
    timeline = Timeline(site.store, listing.key, listing.record.session_id)
    if not (0 < position < _FAR and (found := await timeline.turns(position - 1, 1))):
        raise UnknownTurn("the session has no such turn")
    turn = found[0]
    return _text(turn.prompt or "", turn.closing.outcome.result if turn.closing else "")


async def whole_event(site: Site, request: Request) -> Response:
    listing, seq = await site.session(request), min(request.path_params["seq"], _FAR)
    [page] = (await site.store.feeds.read(listing.key, {"agent": seq}, count=1, bare_closings=True)).pages
    if not page.events:
        raise UnknownCursor("the session has no such event; its events may have expired")
    return _text(*[step.text for step in steps_of(page.events[0])] or [json.dumps(page.events[0])])


def _text(*parts: str) -> Response:
    return PlainTextResponse("\n\n".join(filter(None, parts)).encode(errors="backslashreplace"))


async def stop(site: Site, request: Request) -> Response:
    """Stop the live turn and those behind it, unless it is another than the person saw."""
    listing, seen = await site.session(request), _OfTurn.of_query(request).turn
    if (live := (await site.store.sessions.read(listing.key)).live) is None:
        return done()
    if live.turn_id != seen:
        raise SessionBusy("that turn has ended and another has begun, so nothing was stopped; look at it first")
    return await _stop(site, listing, None)


async def remove(site: Site, request: Request) -> Response:
    return await _stop(site, await site.session(request), _OfTurn.of_query(request).turn or "")


async def _stop(site: Site, listing: Listing, turn_id: str | None) -> Response:
    _, effects = await site.store.turns.stop(agent_of(listing.key), listing.record.session_id, turn_id)
    await site.broker.announce(effects)
    return done()


async def fork(site: Site, request: Request) -> Response:
    listing, fork_id = await site.session(request), (await _Fork.of_form(request)).new_session_id
    agent, session_id = agent_of(listing.key), listing.record.session_id
    fields = {"session_id": session_id, "new_session_id": fork_id, "after_turn_id": _OfTurn.of_query(request).turn}
    check_size(ForkRequest, fields, site.settings)
    await (await _as_the_relay(site)).history.fork(agent, session_id, fork_id, ForkRequest.parse(fields).after_turn_id)
    await site.store.unmirrored.add(agent, Change(fork_id))
    return done(session_address(agent, fork_id))


async def rewind(site: Site, request: Request) -> Response:
    listing = await site.session(request)
    agent, session_id = agent_of(listing.key), listing.record.session_id
    asked = RewindRequest.parse({"session_id": session_id, "after_turn_id": _OfTurn.of_query(request).turn})
    await (await _as_the_relay(site)).history.rewind(agent, session_id, asked.after_turn_id)
    await site.broker.announce_removal(listing.key)  # What the handlers have kept is of an earlier incarnation.
    await site.store.unmirrored.add(agent, Change(session_id))
    return done(session_address(agent, session_id))


async def delete(site: Site, request: Request) -> Response:
    listing = await site.session(request)
    if removed := await site.store.sessions.remove(listing.key):
        await site.broker.announce_removal(listing.key)
        await site.store.unmirrored.add(agent_of(listing.key), Change(listing.record.session_id, removed.was_child))
        await site.packs.layers.forget(lambda owner: owner.session == listing.key)
        await Trash(site.store.garbage, site.blobs).empty_for_caller()
    return done("/")


async def _as_the_relay(site: Site) -> Store:
    """The store with the relay's retention and format, which this process may not have been given."""
    terms = await Terms.read(site.store)
    return Store(site.store.database, terms.applied_to(site.settings)) if terms else site.store
