"""Scripts that share a write to a real Redis."""

import asyncio
import socket

import pytest
from redis import exceptions
from redis.asyncio import Redis

from turnpike_core.store.pipelining import Pipelining


@pytest.fixture
async def client(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


def send_together(pipelining, client, *commands):
    """The first goes by itself, since nothing else is under way."""
    return [asyncio.create_task(pipelining.execute(client, *command, alone=False)) for command in commands]


async def test_commands_of_one_moment_share_a_connection_and_each_gets_its_own_reply_or_error(client):
    ids, echoes = [("CLIENT", "ID")] * 3, [("ECHO", text) for text in ("dropped", "kept")]
    *tasks, dropped, kept = send_together(Pipelining(), client, *ids, ("EVAL", "error('bad')", 0), *echoes)
    await asyncio.sleep(0)
    dropped.cancel()
    _, one, other, error = await asyncio.gather(*tasks, return_exceptions=True)
    assert (one, type(error), await kept) == (other, exceptions.ResponseError, b"kept")


@pytest.fixture
async def silent():
    """A client of a server that answers nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"redis://127.0.0.1:{server.getsockname()[1]}"
        async with Redis.from_url(url, protocol=2, driver_info=None, socket_timeout=0.05) as client:
            yield client


async def test_a_server_that_does_not_answer_fails_every_command(silent):
    errors = await asyncio.gather(*send_together(Pipelining(), silent, *[("PING",)] * 3), return_exceptions=True)
    assert [type(error) for error in errors] == [exceptions.TimeoutError] * 3


async def test_closing_fails_the_commands_that_wait(client):
    *_, last = tasks = send_together(pipelining := Pipelining(), client, *[("PING",)] * 3)
    await asyncio.sleep(0)
    await pipelining.close()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(last.exception(), ConnectionError)
