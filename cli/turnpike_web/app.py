"""Every address of the page, and what becomes of a request that fails."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from turnpike_core import errors
from turnpike_core.errors import InvalidRequest, TurnpikeError
from turnpike_core.runtime.boundaries import report
from turnpike_core.store import Store
from turnpike_web.access import Guard
from turnpike_web.pages import files, fleet, inbox, prompts, session, sessions, spend
from turnpike_web.rendering import failure
from turnpike_web.site import Site

Page = Callable[[Site, Request], Awaitable[Response]]

_VIEWS: dict[str, Page] = {
    "/": sessions.show,
    "/new": prompts.show_new,
    "/sessions/{session}": session.show,
    "/sessions/{session}/turns/{position:int}": session.whole_turn,
    "/sessions/{session}/events/{seq:int}": session.whole_event,
    "/sessions/{session}/files": files.show_tree,
    "/sessions/{session}/file": files.download_file,
    "/sessions/{session}/changes": files.show_changes,
    "/sessions/{session}/patch": files.download_patch,
    "/inbox": inbox.show,
    "/fleet": fleet.show,
    "/spend": spend.show,
    "/spend.csv": spend.export,
}
_ACTIONS: dict[str, Page] = {
    "/new": prompts.start,
    "/sessions/{session}/prompt": prompts.follow_up,
    "/sessions/{session}/stop": session.stop,
    "/sessions/{session}/remove": session.remove,
    "/sessions/{session}/fork": session.fork,
    "/sessions/{session}/rewind": session.rewind,
    "/sessions/{session}/delete": session.delete,
    "/inbox/{agent}/{input}": inbox.answer,
    "/fleet/pools/{pool}/pause": fleet.pause,
    "/fleet/pools/{pool}/resume": fleet.resume,
    "/fleet/drain": fleet.drain,
}

_ANSWER_SECONDS = 120  # Reading a large workspace may begin with fetching all of it.
_REDIS_SECONDS = 5
_NOT_THERE = errors.UnknownSession, errors.UnknownTurn, errors.UnknownPath, errors.UnknownInput, errors.SessionExpired
_MAY_PASS = errors.StoreUnavailable, errors.BlobsUnavailable, errors.ArchiveUnavailable, errors.Overloaded


def application(site: Site, token: str) -> ASGIApp:
    routes = [
        *(Route(path, _endpoint(site, page), methods=["GET"]) for path, page in _VIEWS.items()),
        *(Route(path, _endpoint(site, page), methods=["POST"]) for path, page in _ACTIONS.items()),
        Route("/favicon.ico", RedirectResponse("/static/icon.svg")),  # A page of plain text can name no icon.
        Mount("/static", StaticFiles(packages=[("turnpike_web", "static")])),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _not_understood})
    app.router.redirect_slashes = False
    settings = site.settings
    return Guard(app, token, [settings.web_host, *settings.web_names])


def _endpoint(site: Site, page: Page) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                if request.method != "POST":
                    request.state.waiting = await _waiting_inputs(site.store)
                return await page(site, request)
        except TurnpikeError as error:
            return failure(request, error, _status(error))
        except (TimeoutError, ClientDisconnect):
            late = TurnpikeError(f"there was no answer in {_ANSWER_SECONDS} s; `turnpike doctor` may say why")
            return failure(request, late, HTTPStatus.GATEWAY_TIMEOUT)
        except HTTPException:
            raise
        except Exception as error:
            report(f"answering with {page.__module__}.{page.__name__}", error)
            unforeseen = TurnpikeError("this page met a fault; the log of `turnpike web` has the details")
            return failure(request, unforeseen, HTTPStatus.INTERNAL_SERVER_ERROR)

    return answer


async def _waiting_inputs(store: Store) -> int:
    """Every view begins with this, so it is also where a Redis that hangs is soon named."""
    try:
        async with asyncio.timeout(_REDIS_SECONDS):
            return await store.inputs.count()
    except TimeoutError:
        raise errors.StoreUnavailable(f"Redis at {store.database.address} does not answer") from None


def _status(error: TurnpikeError) -> HTTPStatus:
    if isinstance(error, _NOT_THERE):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, _MAY_PASS):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.BAD_REQUEST if isinstance(error, InvalidRequest) else HTTPStatus.CONFLICT


async def _not_understood(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    why = "there is no page at this address" if status == HTTPStatus.NOT_FOUND else error.detail
    return failure(request, InvalidRequest(why), status)
