"""Creating a JetStream stream, and waiting until it is safe to query.

nats-server 2.9 lists a stream before the stream has its store, and crashes on a call that needs the store. That moment
comes whenever several processes meet an empty server. A stream listens on its subjects only once it is whole.
"""

import re
from contextlib import suppress

from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js.api import Header, StreamConfig

from turnpike_core.runtime.retries import Backoff

_CREATION_SECONDS = 1


async def ensure_stream(client: Client, config: StreamConfig, seconds: float) -> None:
    """Create the stream if NATS does not have it, or no longer does. Raises the client's errors."""
    if await _listens(client, config, seconds):
        return
    await client.jetstream(timeout=seconds).add_stream(config)
    backoff = Backoff(0.02, 0.1, _CREATION_SECONDS)
    while not await _listens(client, config, seconds):  # NATS does not wait for a creation that another process began.
        if not await backoff.pause():
            raise NoRespondersError


async def _listens(client: Client, config: StreamConfig, seconds: float) -> bool:
    """Probe the stream with a message that names another stream: it answers with a refusal, and stores nothing."""
    assert config.subjects
    subject = re.sub(r"[*>]", "-", config.subjects[0])
    with suppress(NoRespondersError):
        await client.request(subject, b"", seconds, headers={Header.EXPECTED_STREAM.value: "another"})
        return True
    return False
