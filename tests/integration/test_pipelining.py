"""Scripts that share a write to a real Redis."""

import asyncio
import socket
import sys
import uuid

import pytest
from redis import exceptions
from redis.asyncio import Redis

from tests.harness.waiting import until
from turnpike_core.store.pipelining import Pipelining


@pytest.fixture
async def client(redis_url):
    async with Redis.from_url(redis_url, socket_timeout=None) as client:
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


async def test_a_shared_write_keeps_no_reply_that_its_caller_has_taken(client):
    async def holders():
        reply = await pipelining.execute(client, "ECHO", "large", alone=False)
        return sys.getrefcount(reply)

    pipelining = Pipelining()
    by_itself, *shared = await asyncio.gather(holders(), holders(), holders())
    assert shared == [by_itself] * 2


async def test_the_reply_to_a_caller_that_has_left_goes_to_no_other(client):
    commands = ("PING",), ("PING",), ("BLPOP", key := uuid.uuid4().hex, 0), ("ECHO", "kept")
    *answered, left, kept = send_together(Pipelining(), client, *commands)
    await asyncio.gather(*answered)
    left.cancel()
    await client.rpush(key, "late")
    assert await kept == b"kept"


async def test_a_connection_is_given_up_once_all_its_callers_have_left(client):
    pipelining, commands = Pipelining(), (("PING",), ("PING",), ("BLPOP", uuid.uuid4().hex, 0))
    *answered, left = send_together(pipelining, client, *commands)
    await asyncio.gather(*answered)
    left.cancel()
    await until(lambda: not client.connection_pool._in_use_connections)
    assert await pipelining.execute(client, "ECHO", "next", alone=True) == b"next"


async def test_a_lost_connection_fails_only_the_commands_that_have_no_reply(client):
    tasks = send_together(Pipelining(), client, ("PING",), ("ECHO", "before"), ("QUIT",), ("ECHO", "after"))
    _, before, _, after = await asyncio.gather(*tasks, return_exceptions=True)
    assert (before, type(after)) == (b"before", exceptions.ConnectionError)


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
