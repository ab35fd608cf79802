"""Starting a session, and giving one a further prompt. A turn is admitted on the terms that the relay has stored."""

from contextlib import suppress
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from turnpike_core.agents import AGENTS
from turnpike_core.errors import CannotSteer, InvalidRequest, SessionExists, TurnConflict, TurnpikeError
from turnpike_core.store import Store
from turnpike_core.store.keys import agent_of, session_key, turn_key
from turnpike_core.store.unmirrored import Change
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import is_blank, quoted
from turnpike_relay.admission import AdmissionConfig, check_size
from turnpike_relay.terms import Terms
from turnpike_web.rendering import done, render
from turnpike_web.site import Fields, Site, session_address

# Only a relay can show a child session's prompt in the console.
_NOT_FURTHER = {"session_id", "turn_id", "messages", "parent_session_id"}


class NoTerms(TurnpikeError):
    code = "no_relay"


class _Prompt(Fields, frozen=True):
    attempt: str = Field(pattern=r"^[0-9a-f]{32}$")
    """The browser keeps this for as long as the form is unchanged, so that sending it again starts no second turn."""
    prompt: str = ""
    on_busy: Literal["enqueue", "steer"] = "enqueue"
    permission: str | None = None
    model: str | None = None
    check: str | None = None
    more: str = "{}"


class _NewSession(_Prompt, frozen=True):
    agent: str
    session_id: str | None = None
    repo: str | None = None
    ref: str | None = None
    cwd: str | None = None
    pool: str | None = None
    account: str | None = None


async def show_new(site: Site, request: Request) -> Response:
    terms = await Terms.read(site.store)
    served = {agent: AGENTS[agent].contract for agent in AGENTS if terms and agent in terms.agents}
    return render(request, "new.html", served=served, overview=await site.store.fleet.overview(accounts=True))


async def start(site: Site, request: Request) -> Response:
    form = await _NewSession.of_form(request)
    session_id = form.session_id or f"web-{form.attempt[:12]}"
    is_repeat = await site.store.turns.read(turn_key(form.agent, form.attempt)) is not None
    if not is_repeat and (await site.store.sessions.read(session_key(form.agent, session_id))).record:
        raise SessionExists(f"there is a session {quoted(session_id)} already; choose another id, or prompt that one")
    source = {name: value.strip() for name, value in (("repo", form.repo), ("ref", form.ref)) if value}
    place = {"workspace": source or None, "cwd": form.cwd, "pool": form.pool, "account": form.account}
    await _admit(site, form.agent, session_id, form, place)
    return done(session_address(form.agent, session_id))


async def follow_up(site: Site, request: Request) -> Response:
    listing, form = await site.session(request), await _Prompt.of_form(request)
    if form.on_busy == "steer" and (form.model or form.more != "{}" or form.permission != listing.last_permission):
        raise CannotSteer("a live turn takes only your words; use Queue for another mode, model or further fields")
    await _admit(site, agent_of(listing.key), listing.record.session_id, form, {})
    return done()


async def _admit(site: Site, agent: str, session_id: str, form: _Prompt, place: JsonObject) -> None:
    if is_blank(form.prompt):
        raise InvalidRequest("the prompt is empty")
    if (terms := await Terms.read(site.store)) is None:
        raise NoTerms("no relay has joined an engine yet, so the agents' configuration is unknown; start one")
    config = terms.config(agent, site.settings)
    fields = _request_fields(config, form, place) | {"session_id": session_id, "turn_id": form.attempt}
    check_size(config.contract.request_model, fields, config.settings)
    asked = config.contract.request_model.parse(fields)
    context = terms.iii_context if config.wants_context(asked) else None
    turn = config.new_turn(asked, session_id, form.attempt, form.prompt, context)
    config.check(turn.request)
    if turn.request.files:
        config.check_files(turn.request, await site.store.sessions.read(session_key(agent, session_id)))
    with suppress(TurnConflict):  # The same form was sent before, with its other button.
        admitted = await Store(site.store.database, config.settings).turns.admit(turn)
        await site.broker.announce(admitted.effects)
        await site.store.unmirrored.add(agent, Change(session_id))


def _request_fields(config: AdmissionConfig, form: _Prompt, place: JsonObject) -> JsonObject:
    contract = config.contract
    # As at a terminal, a call that needs a person waits for one, unless the operator has chosen.
    may_wait = config.live.on_input is None and AGENTS[contract.name].can_be_gated and config.settings.max_format > 1
    fields = {"prompt": form.prompt, "on_busy": form.on_busy, "model": form.model, "check": form.check, **place}
    given = {name: value for name, value in (fields | {contract.permission_field: form.permission}).items() if value}
    try:
        more = jsonio.loads(form.more.strip() or "{}")
    except ValueError as error:
        raise InvalidRequest(f"the further fields are not JSON: {error}") from None
    if not isinstance(more, dict):
        raise InvalidRequest('the further fields must be a JSON object, such as {"on_crash": "continue"}')
    # A request ignores fields that it does not know, and a typing error would go unnoticed.
    if unknown := more.keys() - (contract.request_model.model_fields.keys() - _NOT_FURTHER):
        raise InvalidRequest(f"the further fields cannot give {contract.name}::run a field {quoted(min(unknown))}")
    if twice := more.keys() & given.keys():
        raise InvalidRequest(f"the further fields have {quoted(min(twice))}, which the form gives already")
    return {"on_input": "wait" if may_wait else None} | given | more
