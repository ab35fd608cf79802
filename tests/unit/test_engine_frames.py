"""Whatever an agent prints or a caller sends, the frame that carries it is one that the engine reads."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from turnpike_core.engine.frames import MAX_DEPTH, FrameTooLarge, encode, head
from turnpike_core.values import jsonio

seeded = settings(derandomize=True, deadline=None, max_examples=examples(150))
LIMIT = 16 * 1024


def objects(text, numbers):
    leaves = st.none() | st.booleans() | numbers | text
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=12)
    return st.dictionaries(text, values, max_size=4)


ordinary = objects(st.text(), st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False))
odd_text = st.text(st.characters(categories=["Cs", "Cc", "L"]))
anything = objects(odd_text, st.integers(-(2**2000), 2**2000) | st.floats())


def nested(value, levels):
    for _ in range(levels):
        value = {"inner": value}
    return value


def read_strictly(data):
    """As the engine does: UTF-8 with no lone surrogate, no NaN, no huge integer, and fewer than 128 levels."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    def integer(digits):
        assert -(2**63) <= int(digits) < 2**64
        return int(digits)

    frame = json.loads(data.decode(), parse_constant=refuse, parse_int=integer)
    json.dumps(frame, ensure_ascii=False).encode()
    assert not jsonio.nests_deeper_than(frame, 127)
    return frame


@seeded
@given(ordinary)
def test_an_ordinary_frame_is_sent_as_it_is(event):
    frame = {"type": "invokefunction", "data": event}
    assert read_strictly(encode(frame, 2**24, ["data"])) == frame


@seeded
@given(anything, st.sampled_from([0, MAX_DEPTH - 2, MAX_DEPTH, 300]), st.sampled_from([0, LIMIT - 100, LIMIT * 3]))
@example({"\ud800": "\udfff", "big": 2**64, "nan": float("nan")}, 0, 0)
def test_any_event_makes_a_frame_that_is_read_fits_and_keeps_its_envelope(value, levels, padding):
    event = {"type": "assistant", "value": nested(value, levels), "padding": "é" * padding}
    frame = {"type": "invokefunction", "data": {"seq": 7, "event": event}}
    before = repr(frame)

    data = encode(frame, LIMIT, ["data", "event"])

    sent = read_strictly(data)
    assert len(data) <= LIMIT
    assert (sent["type"], sent["data"]["seq"], sent["data"]["event"]["type"]) == ("invokefunction", 7, "assistant")
    if padding or levels >= MAX_DEPTH:
        assert sent["data"]["event"]["truncated"] is True
    assert repr(frame) == before  # other sinks get the same event


@pytest.mark.parametrize("event", [{"items": [0] * 100_000}, {f"key-{n}": n for n in range(20_000)}, {"k" * 99_999: 1}])
def test_an_event_that_is_large_without_long_text_is_cut_down_too(event):
    sent = read_strictly(encode({"data": event}, LIMIT, ["data"]))["data"]
    assert (sent["truncated"], sent["original_bytes"]) == (True, len(jsonio.dumps(event)))


def test_a_frame_with_nothing_that_may_be_cut_is_refused_by_name():
    with pytest.raises(FrameTooLarge, match="max_bus_bytes"):
        encode({"data": "x" * LIMIT}, LIMIT)


@seeded
@given(objects(odd_text, st.integers(-(10**30), 10**30)))
@example(10**30)
@example([-(2**63) - 1])
def test_what_is_stored_comes_back_as_the_same_json(value):
    assert json.dumps(jsonio.loads(jsonio.dumps(value))) == json.dumps(value)


@pytest.mark.parametrize(
    ("frame", "leading"),
    [
        (b'{"type":"a","id":null,"data":{"type":"b","x":1}}', {"type": "a", "id": None}),
        (b' { "type" : "a\\",\\\\" , "last": "b"}', {"type": 'a",\\'}),
        (b'{"type":"a","data":"' + b'\\"x' * 5000 + b'","id":"b",}', {"type": "a"}),
        (b'{"data":[],"type":"a"}', {}),
    ],
    ids=["nested", "escapes and spaces", "long", "none"],
)
def test_a_frames_head_is_its_leading_strings(frame, leading):
    assert head(frame) == leading
