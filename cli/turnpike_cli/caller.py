"""Calling Turnpike over the bus, through the public functions alone."""

import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from turnpike_core.config.settings import Settings
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.errors import Overloaded, RelayDraining, StoreUnavailable, TurnpikeError
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.retries import Backoff
from turnpike_core.values.jsonio import JsonObject

NOT_FOUND = "function_not_found"
OUTAGES = (NOT_FOUND, "invocation_stopped", RelayDraining.code, StoreUnavailable.code)
CALL_SECONDS = 30
START_DEV = "start `turnpike dev`, or set III_URL"


class CallFailed(TurnpikeError):
    code = "call_failed"


def not_served(agent: str) -> CallFailed:
    return CallFailed(f"the engine has no {agent}::run of Turnpike's; start `turnpike relay`, or see `turnpike doctor`")


@asynccontextmanager
async def open_bus(settings: Settings, advice: str = "check III_URL") -> AsyncIterator[Link]:
    async with AsyncExitStack() as stack:
        try:
            link = await stack.enter_async_context(Link.open(settings, f"turnpike-cli-{uuid.uuid4().hex[:8]}"))
        except Disconnected as error:
            address = without_credentials(settings.engine_url)
            raise Disconnected(f"cannot join the engine at {address} ({error}); {advice}") from None
        yield link


async def ask(link: Link, function_id: str, payload: JsonObject, *, repeat_on: Collection[str] = ()) -> Any:
    """The function's result. A call that is refused as `overloaded` changed nothing, and is repeated for a while.

    So is one that fails with a code in `repeat_on`.
    """
    backoff = Backoff(0.1, 2, CALL_SECONDS)
    while True:
        try:
            return await link.call(function_id, payload, seconds=CALL_SECONDS, namespace=link.namespace)
        except TimeoutError:
            raise CallFailed(
                f"{function_id} gave no answer in {CALL_SECONDS} s; `turnpike doctor` may say why"
            ) from None
        except EngineError as error:
            if error.code not in (Overloaded.code, *repeat_on) or not await backoff.pause():
                raise
