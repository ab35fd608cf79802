import re
from pathlib import Path

import pytest

from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import load
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import ConfigError

EXAMPLE = Path(__file__).parents[2] / "config.example.yaml"
CLEAN = """\
slots: 7
claude:
  approval_gate: true
  defaults:
    append_system_prompt: |
      Grüße
      zwei
codex:
  defaults:
    sandbox_mode: read-only
pools:
  batch:
    max_running: 2
"""
STOCK_CLAUDE = """\
engine_url: ws://127.0.0.1:50001
defaults: {model: "", permission_mode: plan, max_turns: 9, cwd: "", allowed_tools: [Read]}
approval_gate: true
events_stream: team::events
raw_events_stream: claude::events
claude_executable: /opt/claude
terminal: {executable: claude, args: [], auto_install: true}
external_sessions: false
"""
STOCK_CODEX = """\
defaults: {model: gpt-5.5, sandbox_mode: read-only, approval_policy: never, reasoning_effort: "", cwd: ""}
events_stream: agent::events
raw_events_stream: team::codex
codex_executable: ""
base_url: ""
"""


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, **flags):
    Path("config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(None, flags)


def values(configuration):
    agents = [configuration.agent(name).model_dump() for name in ("claude", "codex")]
    return dict(configuration.settings), configuration.live.model_dump(), agents


def test_without_a_file_the_stock_workers_defaults_hold():
    configuration = load()
    claude, codex = configuration.agent("claude"), configuration.agent("codex")
    assert configuration.settings.engine_url == "ws://127.0.0.1:49134"
    assert (claude.defaults.permission_mode, claude.defaults.max_turns) == ("acceptEdits", 50)
    assert (claude.approval_gate, claude.iii_context) == (False, True)
    assert (claude.events_stream, claude.raw_events_stream) == ("agent::events", "claude::events")
    assert (codex.defaults.sandbox_mode, codex.defaults.approval_policy) == ("workspace-write", "never")
    assert (codex.defaults.skip_git_repo_check, codex.iii_context) == (True, True)


def test_a_partial_file_merges_over_the_defaults():
    configuration = read(CLEAN)
    claude, codex = configuration.agent("claude").defaults, configuration.agent("codex").defaults
    assert (claude.append_system_prompt, claude.max_turns) == ("Grüße\nzwei\n", 50)
    assert (codex.sandbox_mode, codex.approval_policy) == ("read-only", "never")
    assert (configuration.settings.slots, configuration.live.pools["batch"].max_running) == (7, 2)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="UTF-16, as PowerShell writes"),
        pytest.param(("\ufeff" + CLEAN).encode("utf-16-be"), id="UTF-16, big-endian"),
        pytest.param("# ours\n---\n" + CLEAN.replace("7\n", "7  # per machine\n\n") + "# end", id="comments"),
        pytest.param(CLEAN + "routes:\nname:\n", id="keys without values"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert values(read(saved)) == values(read(CLEAN))


@pytest.mark.parametrize("nothing", ["", "\ufeff", "\r\n  \r\n", "# all defaults\n", "---\n", "claude:\ncodex:\n"])
def test_a_file_with_nothing_in_it_reads_like_none(nothing):
    assert values(load()) == values(read(nothing))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("slots: 2\ndefaults:\n  permission_mode: yolo\n", "line 3: defaults.permission_mode: Input should be"),
        ("claude:\r\n  defaults:\r\n    max_turns: 0\r\n", "line 3: claude.defaults.max_turns: Input should be"),
        ("claude:\n  approval_gate: maybe\n", "line 2: claude.approval_gate: Input should be a valid boolean"),
        ("pool: a\nslots: many\n", "line 2: slots: Input should be a valid integer"),
        ("slots: 2\nengine_url: http://127.0.0.1\n", "line 2: engine_url: must look like ws:"),
        ("routes:\n  - {cwd_prefix: /a, pool: a}\n  - cwd_prefix: /b\n", "line 3: routes.1: a route needs a pool"),
        ("options:\n  effort: low\n  resume: x\n", "line 3: options.resume: default options.resume is refused"),
        ("codex_config:\n  ephemeral: true\n", "line 2: codex_config.ephemeral: codex_config.ephemeral is refused"),
        ("slots: 2\nagents: [claude, gemini]\n", "line 2: agents: there is no agent 'gemini'"),
        ("slots: 2\npool: a\nslots: 3\n", "line 1: slots: set again on line 3"),
        ("slots: 2\ncodex: [unclosed\n", "line 3: not valid YAML"),
        ("claude:\n\tapproval_gate: true\n", "line 2: not valid YAML"),
        ("slots: 2\nname: Grüße\n".encode("latin-1"), "line 2: this is not UTF-8"),
        (
            "slots:\xa02\npool: a\n",
            "line 2: not valid YAML: mapping values are not allowed here; line 1 has a no-break",
        ),
        ("- slots\n", "line 1: expected `key: value` lines"),
    ],
)
def test_a_broken_file_is_refused_with_its_key_and_line(content, said):
    with pytest.raises(ConfigError, match=re.escape(f"config.yaml, {said}")):
        read(content)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("slots: 2\nname: ä\x1b\n", "character 17 is the control character U+001B"),
        ("slots: 2\n".encode("utf-16-le"), "U+0000; remove it, or save the file as UTF-8"),
        ("slots: 2\n".encode("utf-16")[:-1], "this is not UTF-16"),
        pytest.param("slots: " + "[" * 1000, "recursion", marks=pytest.mark.no_cover),
    ],
    ids=["escape", "UTF-16 without a byte-order mark", "cut short", "endless nesting"],
)
def test_a_file_that_cannot_be_parsed_at_all_is_refused_with_the_cause(content, said):
    with pytest.raises(ConfigError, match=f"^config.yaml.*{re.escape(said)}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "where", "nearest"),
    [
        ("pool: a\nslotz: 2\n", "line 2: slotz", "slots"),
        ("Redis-URL: redis://127.0.0.1\n", "line 1: Redis-URL", "redis_url"),
        ("claude-code:\n  approval_gate: true\n", "line 1: claude-code", "claude"),
        ("aproval_gate: true\n", "line 1: aproval_gate", "approval_gate"),
        ("claude:\n  aproval_gate: true\n", "line 2: claude.aproval_gate", "approval_gate"),
        ("codex:\n  defaults:\n    sandbox: read-only\n", "line 3: codex.defaults.sandbox", "sandbox_mode"),
        ("pools:\n  batch:\n    max_runing: 1\n", "line 3: pools.batch.max_runing", "max_running"),
        ("options:\n  maxTurn: 1\n", "line 2: options.maxTurn", "maxTurns"),
    ],
)
def test_a_misspelt_key_is_refused_with_the_nearest_right_one(content, where, nearest):
    with pytest.raises(ConfigError, match=f"{where}: .*did you mean {nearest}\\?"):
        read(content)


@pytest.mark.parametrize("line", ['redis_url: "redis://:hunter2@host', "redis_url: [redis://:hunter2@host]"])
def test_a_refusal_repeats_no_password(line):
    with pytest.raises(ConfigError, match="line 1") as refusal:
        read(line)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("heading", [False, True])
def test_a_stock_claude_file_is_taken_as_it_is(heading):
    configuration = read("claude:\n" + re.sub("(?m)^(?=.)", "  ", STOCK_CLAUDE) if heading else STOCK_CLAUDE)
    claude = configuration.agent("claude")
    assert configuration.settings.engine_url == "ws://127.0.0.1:50001"
    assert (claude.approval_gate, claude.defaults.max_turns, claude.events_stream) == (True, 9, "team::events")
    assert (claude.claude_executable, configuration.settings.claude_executable) == ("/opt/claude", None)
    assert configuration.agent("codex").events_stream == "agent::events"


def test_a_stock_codex_file_is_taken_as_it_is():
    configuration = read(STOCK_CODEX)
    codex = configuration.agent("codex")
    assert (codex.defaults.model, codex.raw_events_stream) == ("gpt-5.5", "team::codex")
    assert configuration.agent("claude").defaults.model == ""


def test_a_stock_file_that_fits_both_agents_goes_to_the_one_that_is_served(caplog):
    assert read("iii_context: false\n", agents="codex").agent("codex").iii_context is False
    assert not caplog.text
    assert read("iii_context: false\n").agent("claude").iii_context is False
    assert "is taken for claude" in caplog.text


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    monkeypatch.setenv("TURNPIKE_SLOTS", "2")
    monkeypatch.setenv("TURNPIKE_POOL", "variable")
    monkeypatch.setenv("III_URL", "ws://127.0.0.1:2")
    settings = read("slots: 1\npool: file\nname: file\nengine_url: ws://127.0.0.1:1\n", slots="3").settings
    assert (settings.slots, settings.pool, settings.name) == (3, "variable", "file")
    assert settings.engine_url == "ws://127.0.0.1:2"


def test_a_named_file_wins_and_must_exist(monkeypatch):
    read("name: here\n")
    for variable in ("III_CONFIG", "TURNPIKE_CONFIG"):
        Path(variable).write_text(f"name: {variable}\n")
        monkeypatch.setenv(variable, variable)
        assert load().settings.name == variable
    with pytest.raises(ConfigError, match=r"cannot read the configuration file absent\.yaml"):
        load(Path("absent.yaml"))


def test_the_engines_own_file_is_not_mistaken_for_ours():
    assert values(load()) == values(read("workers:\n  - name: iii-stream\n"))
    with pytest.raises(ConfigError, match="line 1: workers: unknown key"):
        load(Path("config.yaml"))


def test_the_example_states_every_default_and_its_samples_are_valid():
    text = EXAMPLE.read_text()
    defaults, example = load(), read(text)
    assert values(example) == values(defaults)
    for agent in example.agents.values():
        assert agent.model_dump(exclude_unset=True) == agent.model_dump()
    assert read(re.sub(r"(?m)^# (\w+: )", r"\1", text)).live.model_fields_set == set(LiveSettings.model_fields)


def test_the_manual_has_every_key():
    def missing(keys, *agents):
        manual = "".join((EXAMPLE.parent / f"docs/{page}.md").read_text() for page in ("configuration", *agents))
        return [key for key in keys if f"`{key}`" not in manual]

    assert missing(LiveSettings.model_fields, *AGENTS) == []
    for name in AGENTS:
        agent = load().agent(name)
        keys = [*type(agent).model_fields, *(f"defaults.{key}" for key in type(agent.defaults).model_fields)]
        assert missing(keys, name) == []
