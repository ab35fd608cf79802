"""`inputs::list` and `respond`."""

from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import InputsQuery, RespondRequest
from turnpike_core.contract.replies import InputsReply, RespondReply
from turnpike_core.engine import Call
from turnpike_core.engine.budget import LIST_BYTES
from turnpike_core.queries import inputs
from turnpike_core.store import Store
from turnpike_relay.admission import parse


class InputFunctions:
    def __init__(self, settings: Settings, store: Store, broker: Broker, agent: str) -> None:
        self._settings, self._store, self._broker, self._agent = settings, store, broker, agent

    async def list(self, call: Call) -> InputsReply:
        query = parse(InputsQuery, call, self._settings)
        await call.ticket.need(LIST_BYTES)
        return await inputs.list_inputs(self._store, self._agent, query, self._settings.max_bus_bytes)

    async def respond(self, call: Call) -> RespondReply:
        request = parse(RespondRequest, call, self._settings)
        response = await inputs.respond(self._store, self._agent, request)
        await self._broker.announce(response.effects)
        return RespondReply(
            input_id=request.input_id, turn_id=response.turn_id, accepted=response.accepted, decision=response.decision
        )
