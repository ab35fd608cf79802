"""A sandbox's way to allowed domains and to the engine."""

import asyncio

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.harness.proxy import certified, http_server, proxied, replying, run
from tests.harness.waiting import until
from turnpike_functions.hosts.proxy import domains


async def curl(inside, *arguments):
    return await run("curl", "-sS", "--proxy", inside.url, *arguments)


async def test_https_reaches_only_an_allowed_name_and_port(tmp_path):
    tls, authority = certified(tmp_path, "localhost")
    async with http_server(tls) as site, http_server() as other:
        site.respond = replying(b"hello")
        async with proxied(allowed_domains=f"localhost:{site.port}") as inside:
            assert await curl(inside, "--cacert", authority, f"https://localhost:{site.port}") == (0, "hello")
            for place in (f"localhost:{other.port}", f"127.0.0.1:{site.port}"):
                assert "403" in (await curl(inside, f"https://{place}"))[1]
                said = f'a connection to {place} was refused; the operator can add "{place}" to allowed_domains'
                assert inside.refusals.pop() == said
    assert (site.connections, other.connections) == (1, 0)


async def test_plain_http_is_carried_to_a_listed_port():
    async with (
        http_server() as site,
        http_server() as other,
        proxied(allowed_domains=f"127.0.0.1:{site.port}") as inside,
    ):
        site.respond = replying(b"hello")
        sending = ("-d", "data", "-H", "Host: another", "-H", "Transfer-Encoding: chunked", "-U", "a:b")
        assert await curl(inside, *sending, f"http://127.0.0.1:{site.port}/p?q") == (0, "hello")
        assert "403" in (await curl(inside, "-I", f"http://me:secret@127.0.0.1:{other.port}/?secret"))[1]
    [request], [refusal] = site.requests, inside.refusals
    assert (request.head.target, request.body, request.headers["host"]) == (b"/p?q", b"data", f"127.0.0.1:{site.port}")
    assert ("proxy-authorization" in request.headers, "secret" in refusal, other.connections) == (False, False, 0)


@pytest.mark.parametrize("is_listed", [False, True])
async def test_a_name_that_leads_to_this_machine_needs_its_address_listed_and_is_looked_up_once(monkeypatch, is_listed):
    lookups = []

    def to_loopback(host, port, **_):
        lookups.append(host)
        return [(0, 0, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(domains.socket, "getaddrinfo", to_loopback)
    async with http_server() as site:
        address = f"127.0.0.1:{site.port}"
        async with proxied(allowed_domains=[f"*.invalid:{site.port}", *[address] * is_listed]) as inside:
            await (await inside.begin(f"CONNECT other.test:{site.port}")).response()
            answer = await (await inside.begin(f"CONNECT Site.invalid.:{site.port}")).response()
    assert (answer.status_code, lookups) == (200 if is_listed else 403, [b"site.invalid"])
    assert is_listed or (f'add "{address}"' in inside.refusals[1] and site.connections == 0)


async def test_a_tunnel_waits_for_a_late_lease_and_ends_with_the_turn():
    async with http_server() as site, proxied(allowed_domains=f"127.0.0.1:{site.port}") as inside:
        await (client := await inside.begin(f"CONNECT 127.0.0.1:{site.port}")).response()
        inside.is_late = True
        await client.write(b"GET / HTTP/1.1\r\nHost: site\r\n\r\n")
        await inside.ask("GET /a-round-trip")
        assert not site.requests
        inside.is_late = False
        await client.reader.readuntil(b"0\r\n\r\n")
        inside.end_turn()
        await until(lambda: client.reader.at_eof() and not site.open)


async def test_the_engine_is_reached_only_if_allowed_and_only_during_the_turn(tmp_path):
    async def echo(connection):
        await connection.send(f"{connection.request.headers['Host']}{connection.request.path}")
        async for message in connection:
            await connection.send(message)

    tls, authority = certified(tmp_path, "localhost")
    async with serve(echo, "127.0.0.1", 0, ssl=tls) as engine:
        place = f"localhost:{engine.sockets[0].getsockname()[1]}/iii"
        async with proxied() as inside:
            inside.grant.engine_url = f"wss://{place}"
            with pytest.raises(InvalidStatus, match="403"):
                await connect(f"ws://127.0.0.1:{inside.engine_port}", proxy=None)
            assert "allow_engine" in inside.refusals[0]
        async with proxied({"SSL_CERT_FILE": authority}, allow_engine=True) as inside:
            inside.grant.engine_url = f"wss://{place}"
            with pytest.raises(InvalidStatus, match="403"):
                await connect(f"ws://127.0.0.1:{inside.engine_port}/../admin", proxy=None)
            async with connect(f"ws://127.0.0.1:{inside.engine_port}", proxy=None) as client:
                await client.send("ping")
                assert [await client.recv(), await client.recv()] == [place, "ping"]
                inside.end_turn()
                with pytest.raises(ConnectionClosed):
                    await asyncio.wait_for(client.recv(), 30)
