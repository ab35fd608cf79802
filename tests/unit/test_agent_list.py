"""A new agent is its own folders and one line in the list."""

import ast
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_dev.environment import scripted_seeds

ROOT = Path(__file__).parents[2]
MAY_NAME_AGENTS = {
    "functions/turnpike_functions/agents/opencode/operator_files.py",  # OpenCode reads Claude's skills.
    "core/turnpike_core/agents/__init__.py",
    "cli/turnpike_cli/commands/demo.py",
}


def has_word(text, name):
    """Whether the name is a word of a sentence, a snake_case name or a CamelCase name. `pi` is no word of `pipe`."""
    lower, upper, title = name, name.upper(), f"{name[0].upper()}(?i:{name[1:]})"
    words = rf"(?<![A-Za-z])({lower}(?![a-z])|{upper}(?![A-Za-z]))|(?!{upper}){title}(?![a-z])"
    return re.search(words, text) is not None


def python_texts(source):
    """The identifiers, imports and strings, with their lines. Docstrings count only where click shows them as help."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and any("click." in ast.unparse(d) for d in node.decorator_list):
            yield node.lineno, ast.get_docstring(node) or ""
        if node not in docstrings:
            yield from ((node.lineno, str(v)) for _, v in ast.iter_fields(node) if isinstance(v, str | bytes))


def lua_texts(source):
    return enumerate((line.partition("--")[0] for line in source.splitlines()), 1)


def mentions(texts, names):
    return sorted({line for line, text in texts if any(has_word(text, name) for name in names)})


def test_no_code_names_an_agent_outside_its_own_folders():
    found = {}
    for path in (path for package in ("core", "relay", "functions", "cli") for path in (ROOT / package).rglob("*")):
        file = path.relative_to(ROOT).as_posix()
        read = {".py": python_texts, ".lua": lua_texts}.get(path.suffix)
        if read:
            source = path.read_text()
            worth_parsing = [name for name in AGENTS if f"/agents/{name}/" not in file and has_word(source, name)]
            found[file] = worth_parsing and mentions(read(source), worth_parsing)
    assert {file: lines for file, lines in found.items() if lines and file not in MAY_NAME_AGENTS} == {}
    assert all(found[file] for file in MAY_NAME_AGENTS)


@pytest.mark.parametrize(
    "source",
    [
        "from turnpike_core.agents.pi import ENTRY",
        "import turnpike_core.agents.pi",
        "settings.pi_executable",
        "class ScriptedPiAgent: ...",
        "class OpenCodeAgent: ...",
        "def start(*, use_pi): ...",
        "start(pi=True)",
        "if agent == 'pi': ...",
        "call(f'pi::{verb}')",
        "environment['PI_OFFLINE']",
        "@click.command()\ndef run():\n    'Calls Pi.'",
    ],
)
def test_the_check_finds_a_name(source):
    assert mentions(python_texts(source), ["pi", "opencode"])


@pytest.mark.parametrize("source", ["pipe = api.pid", "PIPE, OpenAPI, Pinned", "say('on PyPI')", "'Like pi.'  # pi"])
def test_the_check_passes_over_longer_words_and_prose(source):
    assert not mentions(python_texts(source), ["pi"])


def test_no_two_agents_share_a_key_with_each_other_or_with_turnpike():
    keys = Counter(key for entry in AGENTS.values() if entry.live_keys for key in entry.live_keys.model_fields)
    keys.update([*LiveSettings.__annotations__, *Settings.model_fields, *AGENTS])
    assert [key for key, count in keys.items() if count > 1] == []


@pytest.mark.parametrize("entry", AGENTS.values(), ids=list(AGENTS))
def test_a_scripted_run_allows_keys_one_by_one(entry):
    """A whole section would let in every key that is added to it later."""

    def leaves(model, within=""):
        for key, field in model.model_fields.items():
            is_section = isinstance(field.default, BaseModel)
            yield from leaves(type(field.default), f"{within}{key}.") if is_section else [within + key]

    known = {*leaves(entry.contract.config_model), *(entry.live_keys.model_fields if entry.live_keys else ())}
    assert set(entry.scripted_keys) <= known - {entry.executable_setting, *entry.free_form_keys}


def test_a_scripted_run_leaves_out_every_key_that_no_entry_allows(monkeypatch):
    monkeypatch.setitem(AGENTS, "new", replace(AGENTS["claude"], name="new", live_keys=None, scripted_keys=()))
    safe = {"max_duration_ms": 5, "codex_prices": {"*": {"input": 1, "output": 1}}}
    seeds = safe | {
        "options": {"env": {"ANTHROPIC_BASE_URL": "elsewhere"}},
        "codex_config": {"model_provider": "openai"},
        "claude": {"claude_executable": "/mine", "defaults": {"max_turns": 3}},
        "codex": {"base_url": "elsewhere"},
        "new": {"iii_context": False, "defaults": {"agent_dir": "/with/a/login"}},
    }
    assert scripted_seeds(seeds) == safe | {"claude": {"defaults": {"max_turns": 3}}, "new": {"iii_context": False}}
