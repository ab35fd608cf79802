"""Messages that no part of Turnpike would send, on each NATS subject that a part listens to."""

import asyncio
import contextlib

import nats

_BODIES = (
    b"",
    b"not JSON",
    b"\xff\xfe\x00",
    b"null",
    b"[]",
    b'{"turn": 7}',
    b'{"turn": "unknown"}',
    b'[[["x"]], [[]]]',
)
_QUEUES = ("turns.default.claude", "turns.default.codex")
_OTHERS = ("news", "removed", "leadership", "gate")


async def send(url, handler_ids):
    """The number of messages sent, and the places in the work queue of those that went there."""
    subjects = [*_OTHERS, *(f"handlers.{handler}.{verb}" for handler in handler_ids for verb in ("stop", "offer"))]
    async with await nats.connect(url) as client:
        places = []
        for body in _BODIES:
            for subject in subjects:
                await client.publish(f"turnpike.{subject}", body, reply=client.new_inbox())
            for subject in _QUEUES:
                places.append(await _enqueue(client, f"turnpike.{subject}", body))
    return len(_BODIES) * len(subjects) + len(places), places


async def _enqueue(client, subject, body):
    """The queue may be missing for a moment, after NATS has lost its data or its leader."""
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(nats.errors.Error):
                return (await client.jetstream().publish(subject, body)).seq
            await asyncio.sleep(0.1)


async def still_queued(url, places):
    async with await nats.connect(url) as client:
        found = []
        for place in places:
            with contextlib.suppress(nats.js.errors.NotFoundError):
                found.append((await client.jetstream().get_msg("turnpike-turns", place)).data or b"")
        return found
