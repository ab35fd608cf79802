"""A stock worker's session records: in the engine's `state`, or saved from there to a file."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.turns import Record
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.errors import InvalidRequest, TurnpikeError
from turnpike_core.net.urls import without_credentials
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject

_CALL_SECONDS = 30


class StateUnavailable(TurnpikeError):
    code = "state_unavailable"


class StateRecords:
    """The session records in the engine's `state` worker."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        try:
            async with Link.open(settings, f"turnpike-migrate-{uuid.uuid4().hex[:8]}") as link:
                yield cls(link)
        except Disconnected as error:
            address = without_credentials(settings.engine_url)
            raise StateUnavailable(
                f"the engine at {address}, which keeps the stock workers' records, is unavailable: {error}; "
                "check III_URL"
            ) from None

    async def all(self, contract: AnyContract) -> list[object]:
        found = await self._call("list", {"scope": contract.record_scope})
        return found if isinstance(found, list) else []

    async def get(self, contract: AnyContract, session_id: str) -> Record | None:
        found = await self._call("get", {"scope": contract.record_scope, "key": session_id})
        return None if found is None else contract.read_record(found)

    async def set(self, contract: AnyContract, record: Record, local_fields: JsonObject) -> None:
        entry = {"scope": contract.record_scope, "key": record.session_id}
        await self._call("set", entry | {"value": contract.record(record) | local_fields})

    async def _call(self, verb: str, data: JsonObject) -> Any:
        """Call `state::<verb>` in the link's namespace, or in the default one if it is not served there."""
        for namespace in dict.fromkeys([self._link.namespace, None]):
            try:
                return await self._link.call(f"state::{verb}", data, seconds=_CALL_SECONDS, namespace=namespace)
            except TimeoutError:
                raise StateUnavailable(f"state::{verb} gave no answer in {_CALL_SECONDS} s; run this again") from None
            except EngineError as error:
                if error.code != "function_not_found":
                    raise StateUnavailable(f"state::{verb} failed: {error}") from None
        raise StateUnavailable(
            f"the engine has no state::{verb}; start the state worker that the stock workers use, "
            "or name their namespace with III_NAMESPACE"
        )


def read_file(path: Path) -> dict[str, list[object]]:
    """Records by agent, from a saved reply of `<agent>::sessions::list` or `state::list`."""
    try:
        saved = jsonio.loads(path.read_bytes())
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidRequest(f"{path} is not JSON: {error}") from None
    records = saved.get("sessions") if isinstance(saved, dict) else saved
    if not isinstance(records, list):
        raise InvalidRequest(f"{path} holds no list of records; save the reply of <agent>::sessions::list there")
    agents = {entry.contract.native_id_field: name for name, entry in AGENTS.items()}
    by_agent: dict[str, list[object]] = {name: [] for name in AGENTS}
    for number, record in enumerate(records, 1):
        if not (isinstance(record, dict) and (fields := agents.keys() & record.keys())):
            raise InvalidRequest(f"{path}: record {number} has neither {' nor '.join(agents)}")
        by_agent[agents[min(fields)]].append(record)
    return by_agent
