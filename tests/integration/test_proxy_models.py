"""A sandbox's calls to a model's API, and the bounds on its connections."""

import asyncio
import json
import socket
from dataclasses import replace

import h11
import pytest

from tests.harness.proxy import answer_to, certified, http_server, proxied, replying
from tests.harness.waiting import scaled, until
from turnpike_functions.hosts.grant import ModelApi, Needs
from turnpike_functions.hosts.keys import Key
from turnpike_functions.hosts.proxy import clients, models
from turnpike_functions.hosts.proxy.peer import PIECE_BYTES

KEY = "dummy-key/of-the-handler-0123456789"
MESSAGES = "POST /model/a/v1/messages"
START = b'data: {"type":"message_start","message":{"model":"m","usage":{"input_tokens":7,"output_tokens":1}}}\n\n'
END = b'data: {"type":"message_delta","delta":{},"usage":{"output_tokens":9}}\n\n'


def grant_apis(inside, url, key=None):
    key = key or Key("KEY", KEY)
    anthropic = ModelApi("a", "anthropic", f"{url}/base/", key, "x-api-key", {"X-Gateway": "Bearer gateway-secret"})
    inside.grant.needs = Needs(apis=[anthropic, ModelApi("o", "openai", f"{url}/v1?v=2", key, "authorization")])


@pytest.fixture
async def api():
    async with http_server() as server:
        yield server


@pytest.fixture
async def inside(api):
    async with proxied() as inside:
        grant_apis(inside, f"http://127.0.0.1:{api.port}")
        yield inside


async def test_a_call_gets_the_handlers_key_in_place_of_its_own_and_is_metered(inside, api):
    api.respond = replying(START, END, headers={"request-id": "r", "set-cookie": "login"})
    own = {"authorization": "Bearer own", "x-api-key": "own", "cookie": "own", "helicone-target-url": "http://own"}
    answer = await inside.ask(f"{MESSAGES}?beta=true", b"{}", own | {"anthropic-beta": "b", "accept-encoding": "br"})
    assert (answer.body, answer.headers) == (START + END, {"request-id": "r", "transfer-encoding": "chunked"})
    await inside.ask("GET /model/o/models?x=1")
    first, second = api.requests
    assert (first.head.target, second.head.target) == (b"/base/v1/messages?beta=true", b"/v1/models?v=2&x=1")
    assert first.headers == {
        "host": f"127.0.0.1:{api.port}",
        "x-api-key": KEY,
        "x-gateway": "Bearer gateway-secret",
        "anthropic-beta": "b",
        "accept-encoding": "identity",
        "content-length": "2",
    }
    assert second.headers["authorization"] == f"Bearer {KEY}"
    assert (inside.calls, api.connections) == ([("m", {"input_tokens": 7, "output_tokens": 9})], 1)


async def test_only_named_routes_are_served_and_a_refusal_names_no_query(inside, api):
    paths = ["files", "messages/batches", "messages/../files", "messages%2f..%2ffiles", "/messages", "responses"]
    lines = [*(f"POST /model/a/v1/{path}" for path in paths), "POST /model/b/v1/messages", "DELETE /model/o/models/m"]
    for line in [*lines, "GET /model/o/models/..", "GET /model/o/models/m/../../files", "GET /model/o/responses"]:
        answer = await inside.ask(f"{line}?token=secret", b"{}")
        said = json.loads(answer.body)["error"]["message"]
        assert (answer.status, said) == (400, f"{line} is not a model call, and no setting allows it")
        assert inside.refusals.pop() == said
    websocket = await inside.ask("GET /model/o/responses", b"", {"connection": "upgrade", "upgrade": "websocket"})
    assert (websocket.status, inside.refusals, api.requests) == (426, [], [])


async def test_no_option_hides_a_call_from_the_meter(inside, api):
    await inside.ask("POST /model/o/chat/completions", b'{"stream":true,"stream_options":{"include_usage":false}}')
    assert json.loads(api.requests.pop().body)["stream_options"] == {"include_usage": True}
    await inside.ask("POST /model/o/responses", b'{"background":true,"background":false}')
    assert api.requests.pop().body == b'{"background":false}'
    for body, headers in [(rb'{"b\u0061ckground":true}', {}), (b"[]", {}), (b"{}", {"content-encoding": "zstd"})]:
        assert (await inside.ask("POST /model/o/responses", body, headers)).status == 400
    assert not api.requests


async def test_the_key_is_masked_in_an_answer_and_follows_no_redirect(inside, api):
    echo = f"bad key {KEY} or {KEY.replace('/', '%2F')} at gateway-secret, dummy".encode()
    api.respond = replying(echo[:20], echo[20:], status=401, headers={"x-echo": KEY, "content-length": str(len(echo))})
    answer = await inside.ask(MESSAGES)
    assert (answer.status, answer.body.replace(b"*", b""), answer.headers["x-echo"]) == (
        401,
        b"bad key  or  at , dummy",
        "*" * len(KEY),
    )
    for status, headers in [(307, {"location": "/elsewhere"}), (401, {"content-encoding": "gzip"})]:
        api.respond = replying(echo, status=status, headers=headers)
        answer = await inside.ask(MESSAGES)
        assert (answer.status, b"bad key" in answer.body) == (400, False)
    assert (len(api.requests), len(inside.refusals), inside.calls) == (3, 2, [])


async def test_a_key_file_is_read_for_each_call(inside, api, tmp_path):
    grant_apis(inside, f"http://127.0.0.1:{api.port}", Key("KEY_FILE", file=(file := tmp_path / "key")))
    answer = await inside.ask(MESSAGES)
    assert (answer.status, b"KEY_FILE" in answer.body) == (401, True)
    for key in ("first", "second"):
        file.write_text(f"{key}\n")
        await inside.ask(MESSAGES)
    assert [request.headers["x-api-key"] for request in api.requests] == ["first", "second"]


@pytest.mark.parametrize("cut", ["the client leaves", "the turn ends"])
async def test_a_cut_stream_is_ended_at_the_api_and_metered(inside, api, cut):
    api.respond = replying(START, then_hangs=True)
    client = await inside.begin(MESSAGES)
    await client.response()
    assert await anext(client.body()) == START
    client.abort() if cut == "the client leaves" else inside.end_turn()
    await until(lambda: inside.calls and not api.open)
    assert inside.calls == [("m", {"input_tokens": 7, "output_tokens": 1})]


async def test_a_client_that_leaves_just_as_its_call_is_cut_is_no_fault_of_the_handlers(inside, api, caplog):
    async def respond(peer, request):
        servers.append(peer)
        await replying(START, then_hangs=True)(peer, request)

    api.respond, servers = respond, []
    client = await inside.begin(MESSAGES)
    await client.response()
    assert await anext(client.body()) == START
    for peer in (client, *servers):
        peer.abort()
    await until(lambda: inside.calls)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_nothing_is_served_between_turns_and_a_connection_takes_the_next_turns_grant(inside, api):
    client, grant = await inside.connect(), inside.grant
    inside.end_turn()
    assert ((await inside.ask(MESSAGES, b"{}", client=client)).status, api.requests) == (400, [])
    inside.grant = grant
    assert (await inside.ask(MESSAGES, client=client)).status == 200


async def test_a_late_lease_holds_new_calls_back_and_fails_none(inside, api):
    async def respond_late(peer, request):
        inside.is_late = True
        await replying(START, END)(peer, request)

    api.respond = respond_late
    assert (await inside.ask(MESSAGES)).body == START + END
    await until(lambda: not inside.grant.watchers)
    waiting = await inside.begin(MESSAGES)
    await until(lambda: inside.grant.watchers)
    await inside.ask("GET /a-round-trip")
    assert len(api.requests) == 1
    inside.is_late = False
    assert (await answer_to(waiting)).body == START + END


async def test_a_client_that_does_not_read_holds_the_api_back(inside, api):
    held, size = asyncio.Event(), 64 << 20

    async def flood(peer, request):
        await peer.send(h11.Response(status_code=500, headers=[]))
        for _ in range(size >> 16):
            sending = asyncio.ensure_future(peer.send(h11.Data(bytes(1 << 16))))
            if not (await asyncio.wait([sending], timeout=0.1))[0]:
                held.set()
            await sending
        await peer.send(h11.EndOfMessage())

    api.respond = flood
    client = await inside.begin(MESSAGES)
    await until(held.is_set)
    assert len((await answer_to(client)).body) == size


async def test_an_api_that_is_down_or_silent_shows_as_a_lost_connection(api, caplog):
    api.respond = replying(status=None, then_hangs=True)
    async with proxied(idle_seconds=scaled(1)) as inside:
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            for port in (*[unheard.getsockname()[1]] * 2, api.port):
                grant_apis(inside, f"http://127.0.0.1:{port}")
                with pytest.raises(ConnectionError):
                    await inside.ask(MESSAGES, b'{"model":"asked"}')
    assert inside.calls == [("asked", {"input_tokens": 4})]  # Only the silent one may be at work.
    assert (caplog.text.count("cannot be reached"), KEY in caplog.text) == (1, False)


async def test_a_kept_connection_that_the_api_closes_costs_no_call(inside, api):
    async def once_for_each_connection(peer, request):
        if len(api.requests) != 2:
            await replying(START, END)(peer, request)

    api.respond = once_for_each_connection
    assert [(await inside.ask(MESSAGES)).status for _ in range(2)] == [200, 200]
    assert (api.connections, len(await until(lambda: inside.calls[1:] and inside.calls))) == (2, 2)


async def test_the_handlers_own_proxy_and_authorities_are_used(tmp_path, api):
    tls, authority = certified(tmp_path, "api.invalid")

    async def be_the_api(peer, request):
        await peer.send(h11.Response(status_code=200, headers=[]))
        await peer.writer.start_tls(tls)
        peer.http = h11.Connection(h11.SERVER)
        await replying(dict((await peer.receive()).headers)[b"x-api-key"][:5])(peer, request)

    api.respond, through = be_the_api, {"HTTPS_PROXY": f"me:p%40ss@127.0.0.1:{api.port}"}
    async with proxied(through | {"NODE_EXTRA_CA_CERTS": authority}) as inside:
        grant_apis(inside, "https://api.invalid")
        assert (await inside.ask(MESSAGES)).body == b"dummy"
        grant_apis(inside, "https://impostor.invalid")
        with pytest.raises(ConnectionError):
            await inside.ask(MESSAGES)
    assert api.requests[0].headers == {"host": "api.invalid:443", "proxy-authorization": "Basic bWU6cEBzcw=="}


async def test_heads_and_bodies_are_bounded(inside, api, monkeypatch):
    with pytest.raises(ConnectionError):
        await inside.ask(MESSAGES, b"", {"x-app": "x" * 200_000})
    monkeypatch.setattr(models, "MAX_BODY_BYTES", 1000)
    api.respond = replying(START, then_hangs=True)
    await (first := await inside.begin(MESSAGES, bytes(600))).response()
    assert (await inside.ask(MESSAGES, bytes(600))).status == 400
    first.abort()
    await until(lambda: inside.calls)
    assert (await (await inside.begin(MESSAGES, bytes(600))).response()).status_code == 200


async def test_connections_past_the_limit_wait_and_silent_ones_make_way(api, monkeypatch):
    monkeypatch.setattr(clients, "_MOST", 8)
    api.respond = replying(START, then_hangs=True)
    async with proxied() as inside:
        grant_apis(inside, f"http://127.0.0.1:{api.port}")
        await (silent := await inside.connect()).write(b"POST /mod")
        busy = [await inside.begin(MESSAGES) for _ in range(10)]
        assert await silent.reader.read() == b""
        await busy[7].response()
        assert len(api.requests) == 8
        busy[0].abort()
        await busy[8].response()
        assert len(api.requests) == 9


async def test_requests_that_are_sent_ahead_do_not_pile_up_in_the_proxy(inside, api, monkeypatch):
    held, take_in = [], h11.Connection.receive_data

    def measuring(connection, data):
        take_in(connection, data)
        held.append(len(connection.trailing_data[0]))

    monkeypatch.setattr(h11.Connection, "receive_data", measuring)
    (await inside.connect()).writer.write(b"GET /model/o/models HTTP/1.1\r\nHost: proxy\r\n\r\n" * 50_000)
    await until(lambda: len(api.requests) > 20)
    assert max(held) <= 2 * PIECE_BYTES


async def test_secrets_in_a_base_url_are_masked_and_a_header_that_cannot_be_sent_is_named(inside, api):
    async def echo(peer, request):
        await replying(request.head.target, request.headers["authorization"].encode(), status=404)(peer, request)

    api.respond, url = echo, f"http://me:password@127.0.0.1:{api.port}?token=gateway-secret"
    inside.grant.needs = Needs(apis=[model := ModelApi("a", "anthropic", url, Key("KEY", KEY), "x-api-key")])
    assert (await inside.ask(MESSAGES)).body.replace(b"*", b"") == b"/v1/messages?token="
    inside.grant.needs = Needs(apis=[replace(model, headers={"x-gateway": "two\nlines"})])
    assert b"that HTTP does not allow" in (await inside.ask(MESSAGES)).body
