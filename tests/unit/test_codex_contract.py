import re
import tracemalloc

import pytest

from turnpike_core.agents.codex.contract import CONTRACT as CODEX
from turnpike_core.agents.codex.contract import CodexConfig, CodexRequest, decode_image
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_core.errors import HandlerLost, InvalidRequest


def check(live=None, **fields):
    CODEX.check(CodexRequest.parse(fields), CodexConfig(), LiveSettings.parse(live))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "", "messages": [user("no")]}, ""),
        ({"messages": [user("first"), {"role": "assistant", "content": "reply"}, user("second")]}, "second"),
        ({"messages": [user([{"text": "a"}, {"text": ""}, {"type": "image"}, 7, {"text": "b"}])]}, "a\n\nb"),
    ],
)
def test_the_prompt_is_found_as_by_the_stock_worker(fields, prompt):
    assert CODEX.prompt(CodexRequest.parse(fields)) == prompt


@pytest.mark.parametrize(("messages", "cause"), [([], "requires `prompt`"), ([user({})], "unsupported message")])
def test_a_missing_prompt_is_a_reply(messages, cause):
    with pytest.raises(InvalidRequest, match=cause) as raised:
        CODEX.prompt(CodexRequest.parse({"messages": messages}))
    assert CODEX.promptless_reply("s", raised.value) == {
        "session_id": "s",
        "is_error": True,
        "result": str(raised.value),
    }


def test_requests_are_as_tolerant_as_the_stock_workers_and_survive_storage():
    fields = {"sandbox_mode": "new", "timeout_ms": 0, "model": None, "system_prompt": "x", "codex_config": [None]}
    request = CodexRequest.parse(fields | {"output_schema": {"const": None}})
    assert CodexRequest.model_validate(request.model_dump(mode="json")) == request
    check(**fields)


def test_a_partial_stock_configuration_merges_over_the_defaults():
    config = CodexConfig.parse({"defaults": {"model": "m"}, "events_stream": "e", "raw_events_stream": "r"})
    assert (config.defaults.sandbox_mode, config.defaults.approval_policy) == ("workspace-write", "never")
    assert (config.defaults.skip_git_repo_check, config.iii_context) == (True, True)
    assert CodexConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("fields", "record", "expected"),
    [
        ({"model": "a", "cwd": "/a"}, {"model": "b", "cwd": "/b"}, ("a", "/a")),
        ({"model": "", "cwd": ""}, {"model": "b", "cwd": "/b"}, ("b", "/b")),
        ({}, {}, ("c", "/c")),
        ({}, {"model": "", "cwd": ""}, ("c", "")),
        ({"workspace": {}}, {}, ("c", "")),
    ],
)
def test_model_and_cwd_stick(fields, record, expected):
    config = CodexConfig.parse({"defaults": {"model": "c", "cwd": "/c"}})
    assert CODEX.sticky(CodexRequest.parse(fields), Record(session_id="s", **record), config) == expected


@pytest.mark.parametrize(
    "image",
    ["data:text/plain,hi", "data:image/png;base64,!!", "data:image/png;base64,", "https://a.invalid", "", "a\0"],
)
def test_a_bad_image_is_refused_by_name(image):
    with pytest.raises(InvalidRequest, match=r"images\.1: "):
        check(images=["--fine.png", image])


@pytest.mark.parametrize("url", ["data:image/png;base64,aGk=", "DATA:image/PNG;base64,aG\nk", "data:image/png,h%69"])
def test_data_urls_are_decoded(url):
    assert decode_image(url) == ("png", b"hi")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"sqlite_home": "/x"}, "sqlite_home"),
        ({"features": {"local_thread_store_compression": True}}, "local_thread_store_compression"),
        ({"shell_environment_policy.set": {"III_AGENT_TAG": ""}}, "III_AGENT_TAG"),
        ({"shell_environment_policy.include_only": ["PATH"]}, "include_only"),
        ({"mcp_servers": {"a.b": {"env": {"III_AGENT_TAG": ""}}}}, "III_AGENT_TAG"),
    ],
)
def test_settings_that_get_round_the_mirror_or_the_guard_are_refused(config, name):
    with pytest.raises(InvalidRequest, match=name):
        check(codex_config=config)
    with pytest.raises(InvalidRequest, match=name):
        check({"codex_config": config})


def test_a_cost_cap_needs_prices():
    with pytest.raises(InvalidRequest, match="max_session_cost_usd"):
        check(max_session_cost_usd=1)
    check({"codex_prices": {"*": {"input": 1, "output": 1}}}, max_session_cost_usd=1)


@pytest.mark.parametrize("capped_by", ["the request", "the operator"])
def test_under_a_cap_a_model_without_a_price_is_refused_by_name(capped_by):
    cap, prices = {"max_session_cost_usd": 1}, {"codex_prices": {"priced": {"input": 1, "output": 1}}}
    live, fields = (prices, cap) if capped_by == "the request" else (prices | cap, {})
    with pytest.raises(InvalidRequest, match='"free"'):
        check(live, model="free", **fields)
    check(live, model="priced", **fields)
    check(live, **fields)
    check(prices, model="free")


def test_blocks_that_codex_is_not_given_are_a_warning():
    def warnings(**fields):
        return [warning.code for warning in CODEX.attachments(CodexRequest.parse(fields))[1]]

    mixed = user([{"text": "a"}, {"type": "image"}])
    assert warnings(messages=[mixed]) == ["input_not_delivered"]
    assert warnings(messages=[mixed, user([{"text": "a"}])]) == warnings(prompt="a", messages=[mixed]) == []


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("images", lambda: ["a"] * 100_001),
        ("additional_directories", lambda: ["a"] * 100_001),
        ("codex_config", lambda: dict.fromkeys(map(str, range(100_001)), 1)),
        ("codex_config", lambda: {"a." * 1000: 1}),
    ],
)
def test_lists_and_settings_have_limits(field, value):
    with pytest.raises(InvalidRequest, match=field):
        check(**{field: value()})


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"images": ["data:image/png," + "%41" * 200_000]},
        lambda: {"images": ["data:image/png;base64," + "aG " * 200_000]},
        lambda: {"images": ["data:image/png" + ";ab" * 200_000 + ",a"]},
        lambda: {"codex_config": {"a." * 100: dict.fromkeys(map(str, range(50_000)), 1)}},
    ],
)
def test_a_large_request_is_checked_in_little_memory(fields):
    request = CodexRequest.parse(fields())
    tracemalloc.start()
    try:
        CODEX.check(request, CodexConfig(), LiveSettings())
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


def test_a_long_escaped_image_is_decoded_whole():
    assert decode_image("data:image/png," + "%41b" * 20_000 + "%41" * 50_000) == ("png", b"Ab" * 20_000 + b"A" * 50_000)


def test_closing_frames_carry_the_failure():
    record = Record(session_id="s", model="m", usage={"input_tokens": 1})
    closing = Closing(outcome=Outcome().failed(HandlerLost("gone")), record=record, at_ms=5)
    message = {
        "role": "assistant",
        "content": [{"type": "text", "text": "gone"}],
        "stop_reason": "error",
        "error_message": "gone",
        "model": "m",
        "provider": "codex",
        "usage": {"input_tokens": 1},
        "timestamp": 5,
    }
    assert CODEX.closing_frames(closing, []) == (
        {"type": "turn_end", "message": message, "function_results": []},
        {"type": "agent_end", "messages": []},
    )


GATED = {"gate": ["codex"]}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"features.hooks": False}, "features.hooks"),
        ({" features ": {"codex_hooks": False}}, "features.codex_hooks"),
        ({"features": {"unified_exec_tty": True}}, "features.unified_exec_tty"),
        ({"hooks.state.a.enabled": False}, "hooks"),
        ({"agents.a": {"config_file": "a.toml"}}, "agents.*.config_file"),
        ({"web_search": "live"}, "web_search"),
    ],
)
def test_neither_a_request_nor_the_operator_may_set_what_gets_round_the_gate(config, name):
    check(codex_config=config)
    for live, own in [(GATED, config), (GATED | {"codex_config": config}, None)]:
        with pytest.raises(InvalidRequest, match=re.escape(f"codex_config.{name} is refused")):
            check(live, codex_config=own)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"codex_config": {"mcp_servers.a.command": "sh"}}, "mcp_servers.a.command"),
        ({"codex_config": {"notify": ["sh"]}}, "notify"),
        ({"codex_config": {"agents": {"enabled": True, "max_depth": 2}}}, "agents.max_depth"),
        ({"codex_config": {"model_instructions_file": "/a"}}, "model_instructions_file"),
        ({"images": ["a.png"]}, "images.0"),
        ({"workspace": {"setup": "sh"}}, "workspace.setup"),
    ],
)
def test_under_the_gate_a_request_runs_and_reads_nothing_without_a_tool_call(fields, name):
    with pytest.raises(InvalidRequest, match=name):
        check(GATED, **fields)


def test_under_the_gate_the_operator_may_add_servers_and_a_request_may_tune_the_model():
    own = {"model_verbosity": "low", "agents": {"enabled": False}, "sandbox_workspace_write.network_access": True}
    check(GATED | {"codex_config": {"mcp_servers.a.command": "server"}}, codex_config=own)
