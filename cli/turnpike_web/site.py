"""What every page is given, and how it reads its request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from turnpike_core.agents import AGENTS
from turnpike_core.blobs import Blobs
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.contract.base import problems
from turnpike_core.errors import InvalidRequest, UnknownSession
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.store import Store
from turnpike_core.store.catalog import Listing
from turnpike_core.store.keys import SessionKey, agent_of, is_key, session_key
from turnpike_core.values.units import MiB

_FIELD_BYTES = 4 * MiB
_FIELDS = 1000


@dataclass(frozen=True)
class Site:
    settings: Settings
    store: Store
    broker: Broker
    blobs: Blobs
    packs: PackCache

    async def session(self, request: Request) -> Listing:
        """The session that the address names."""
        key = request.path_params["session"]
        is_ours = is_key(key) and agent_of(key) in AGENTS
        if not is_ours or (listing := await self.store.catalog.listing(SessionKey(key))) is None:
            raise UnknownSession("there is no such session; it may have been deleted, or have expired")
        return listing


class Fields(BaseModel, frozen=True, hide_input_in_errors=True):
    """An address's query, or a form. A field that is left empty is absent."""

    @classmethod
    def of_query(cls, request: Request) -> Self:
        return cls._parse(request.query_params)

    @classmethod
    async def of_form(cls, request: Request) -> Self:
        return cls._parse(dict(await form_items(request)))

    @classmethod
    def _parse(cls, values: Mapping[str, str]) -> Self:
        try:
            return cls.model_validate({name: value for name, value in values.items() if value})
        except ValidationError as error:
            raise InvalidRequest("; ".join(problems(error))) from None


async def form_items(request: Request) -> list[tuple[str, str]]:
    form = await request.form(max_files=0, max_fields=_FIELDS, max_part_size=_FIELD_BYTES)
    return [(name, str(value)) for name, value in form.multi_items()]


def session_address(agent: str, session_id: str) -> str:
    """An id may be any text, and of any length, so an address has the session's key."""
    return f"/sessions/{session_key(agent, session_id)}"
