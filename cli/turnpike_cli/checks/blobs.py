"""The blob store."""

import asyncio

from nats.aio.client import Client

from turnpike_core.blobs import open_blobs
from turnpike_core.config.settings import Settings
from turnpike_core.errors import TurnpikeError
from turnpike_core.queries.findings import ANSWER_SECONDS, Finding, fault, ok


async def check(settings: Settings) -> list[Finding]:
    """Check S3 with a small object, if it is configured. Otherwise the blobs are in NATS, which has its own check."""
    if not settings.blob_url:
        return []
    try:
        problems = await asyncio.wait_for(open_blobs(settings, Client()).probe(), ANSWER_SECONDS)
    except TurnpikeError as error:
        return [fault("blobs", str(error))]
    except TimeoutError:
        return [fault("blobs", f"{settings.blob_url} gave no answer in {ANSWER_SECONDS} s", "check s3_endpoint")]
    return [fault("blobs", problem.text) for problem in problems] or [ok("blobs", settings.blob_url)]
