"""The proxy's rules about names, addresses, secrets and tokens. Nothing here opens a connection."""

import json

import pytest
from pydantic import ValidationError

from turnpike_core.config.settings import Settings
from turnpike_core.net.destinations import Destination, as_address, may_dial
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import proxy_for
from turnpike_functions.hosts.proxy.usage import Tally


def test_an_entry_that_is_no_host_is_refused_with_the_forms_that_are():
    for entry in ("https://a.com", "a.com/x", "a.com:0", "a.com:70000", "a*.com", "*a.com", "::1", "10.0.0.1/8", "1.2"):
        with pytest.raises(ValidationError, match=r"must look like example\.com"):
            Settings(allowed_domains=f"fine.com,{entry}")


@pytest.mark.parametrize(
    ("entry", "admitted", "refused"),
    [
        ("Example.com", ["example.com:443"], ["a.example.com:443", "example.com:80", "example.com.evil.org:443"]),
        ("*.a.com", ["b.a.com:443", "c.b.a.com:443"], ["a.com:443", "ba.com:443", "evil.org\0.a.com:443"]),
        ("a.com:8443", ["a.com:8443"], ["a.com:443"]),
        ("10.1.0.0/16", ["10.1.2.3:443", "::ffff:10.1.2.3:443"], ["10.2.0.1:443", "a.com:443", "10.1.2.3%.a.com:443"]),
        ("*", ["a.com:443", "1.2.3.4:443"], ["a.com:22", "2130706433:443", "2606:2800::1%eth0:443"]),
    ],
)
def test_what_an_entry_admits(entry, admitted, refused):
    destination = Destination.parse(entry)
    for place in admitted + refused:
        host, _, port = place.rpartition(":")
        assert destination.admits(host, int(port)) == (place in admitted), place
        assert destination.admits(host, int(port), is_plain=True) == (place in admitted and ":" in entry), place


def dials(address, *entries, host="a.com"):
    own = {as_address("10.0.0.2"), as_address("93.184.0.2")}
    return may_dial(host, as_address(address), 443, [Destination.parse(entry) for entry in (host, *entries)], own)


def test_a_private_address_must_be_listed_and_one_of_the_machines_or_its_clouds_listed_exactly():
    assert all(map(dials, ("93.184.0.1", "2606:2800::1", "64:ff9b::93.184.0.1")))
    for address in ("10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "fd00::1", "::ffff:10.0.0.1", "fec0::1"):
        assert (dials(address, "*"), dials(address, "0.0.0.0/0", "[::/0]")) == (False, True), address
    machine = ("127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::", "10.0.0.2", "93.184.0.2", "64:ff9b::127.0.0.1")
    for address in (
        *machine,
        "169.254.169.254",
        "fe80::1",
        "fd00:ec2::254",
        "168.63.129.16",
        "2002:7f00:1::",
        "224.0.0.1",
    ):
        exactly = f"[{as_address(address)}]"
        assert not dials(address, "0.0.0.0/0", "[::/0]", f"{exactly}:6379"), address
        assert dials(address, exactly), address
    assert dials("127.0.0.1", host="localhost")


def test_the_handlers_own_proxy_is_chosen_as_curl_would():
    variables = {"HTTPS_PROXY": "secure", "all_proxy": "any", "NO_PROXY": ".corp, a.com:443,10.0.0.0/8"}
    hosts = {"b.com": "secure", "ba.com": "secure", "x.corp": "", "a.com": "", "10.1.1.1": "", "127.0.0.1": ""}
    assert {host: proxy_for(host, 443, variables, secure=True) for host in hosts} == hosts
    assert proxy_for("a.com", 80, variables, secure=False) == "any"


def test_a_secret_is_masked_wherever_the_stream_is_split_and_events_are_not_held_back():
    text = b"sk-sk-secret-sk, and sk-secret\n\n"
    for cut in range(len(text)):
        mask = Mask(["sk-secret-sk", "and"])
        assert mask.piece(text[:cut]) + mask.piece(text[cut:]) == b"sk-************, and sk-secret\n\n"


def stream(*events):
    return b"".join(b"event: e\r\ndata: %s\r\n\r\n" % json.dumps(event).encode() for event in events)


def tokens(read, written, **more):
    return {"input_tokens": read, "output_tokens": written} | {f"{kind}_tokens": count for kind, count in more.items()}


CLAUDES = {"input_tokens": 5, "output_tokens": 1, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 9}
START = {"type": "message_start", "message": {"model": "m", "usage": CLAUDES}}
TEXT = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": 'a "usage": {}' + "x" * 27}}
RESPONSE = {
    "model": "m",
    "usage": tokens(100, 20)
    | {"input_tokens_details": {"cached_tokens": 60}, "output_tokens_details": {"reasoning_tokens": 8}},
}
CHUNK = {"model": "m", "usage": None, "choices": [{"delta": {"tool_calls": [{"function": {"arguments": "x" * 40}}]}}]}
CHATS = {"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 60}}
COMPACTED = tokens(5, 2) | {"iterations": [tokens(900, 30), tokens(5, 2)]}
REQUEST = b'{"model": "m", "image": "data:image/png;base64,%s"}' % (b"A" * 100_000)
ANSWERS = {
    "messages": (stream(START, TEXT, {"usage": {"output_tokens": 3}}), tokens(5, 3, cache_read=50, cache_write=9)),
    "messages, cut": (stream(START, TEXT), tokens(5, 10, cache_read=50, cache_write=9)),
    "messages, compacted": (json.dumps({"usage": COMPACTED}).encode(), tokens(905, 32)),
    "responses": (stream({"response": RESPONSE}), tokens(40, 20, cache_read=60, reasoning=8)),
    "responses, whole": (json.dumps(RESPONSE, indent=1).encode(), tokens(40, 20, cache_read=60, reasoning=8)),
    "responses, cut": (stream({"delta": "x" * 40}), tokens(1511, 10)),
    "responses, refused": (stream({"response": {"error": {"code": "rate_limit_exceeded"}}}), {}),
    "chat": (stream(CHUNK, {"choices": [], "usage": CHATS}) + b"data: [DONE]\n\n", tokens(40, 20, cache_read=60)),
    "chat, cut": (stream(CHUNK), tokens(1511, 10)),
    "junk": (stream([], {"message": "m", "usage": {"input_tokens": "9"}, "delta": 1}), {"input_tokens": 1511}),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_tokens_are_counted_in_the_common_way_or_else_estimated(name):
    answer, expected = ANSWERS[name]
    for size in (1, len(answer)):
        tally = Tally(REQUEST)
        for at in range(0, len(answer), size):
            tally.feed(answer[at : at + size])
        assert tally.total() == ("m", expected)
