"""What OpenCode is given in a sandbox, and where the handler's keys go."""

import json

import pytest

from tests.unit.operators import Operator, routes
from turnpike_core.errors import AgentStartFailed

CONFIG, LOGINS = ".config/opencode/opencode.jsonc", ".local/share/opencode/auth.json"


@pytest.fixture
def operator(tmp_path):
    return Operator("opencode", tmp_path)


async def test_each_providers_key_and_address_go_to_the_proxy_alone(operator):
    providers = {
        "gate": {"options": {"baseURL": "{env:URL}", "apiKey": "{file:./key}", "headers": {"A": "SECRET-1"}}},
        "local": {"options": {"baseURL": "http://127.0.0.1:9/v1"}, "models": {"a": {"headers": {"B": "SECRET"}}}},
        "amazon-bedrock": {"npm": "@ai-sdk/amazon-bedrock", "options": {"secretAccessKey": "SECRET"}},
    }
    catalogue = {
        "anthropic": {"npm": "@ai-sdk/anthropic", "env": ["ANTHROPIC_API_KEY"]},
        "openai": {"npm": "@ai-sdk/openai", "env": ["OPENAI_API_KEY"]},
        "listed": {"npm": "@ai-sdk/openai-compatible", "env": ["LISTED_KEY"], "api": "https://listed.example"},
        "off": {"env": ["LISTED_KEY"], "api": "https://off.example"},
    }
    operator.write(
        {
            CONFIG: f'// SECRET\n{{"provider": {json.dumps(providers)}, /* a */ "disabled_providers": ["off",],}}',
            ".config/opencode/key": "SECRET-2\n",
            ".cache/opencode/models.json": json.dumps(catalogue),
            LOGINS: '{"anthropic": {"type": "api", "key": "SECRET-3"}}',
        }
    )
    driver = await operator.inside({"URL": "https://gate.example", "ANTHROPIC_API_KEY": "a", "LISTED_KEY": "SECRET-4"})
    assert routes(driver) == {
        "gate": ("https://gate.example", "SECRET-2", {"A": "SECRET-1"}),
        "local": ("http://127.0.0.1:9/v1", "the-proxy-adds-the-key", {}),
        "anthropic": ("https://api.anthropic.com/v1", "SECRET-3", {}),
        "listed": ("https://listed.example", "SECRET-4", {}),
    }
    assert [api.name for api in driver.granted.apis if api.header == "x-api-key"] == ["anthropic"]
    assert "SECRET" not in operator.visible(driver)
    assert '"amazon-bedrock" cannot be used' in await driver.caveat(None, None, None)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({LOGINS: '{"openai": {"type": "oauth", "refresh": "SECRET"}}'}, '"openai" is no API key'),
        ({CONFIG: '{"model": "a/b", "provider": {"a": {"npm": "@ai-sdk/google"}}}'}, '"a" cannot be used .* `npm`'),
    ],
)
async def test_a_login_that_cannot_work_is_refused_unless_projects_bring_their_own(operator, files, said):
    operator.write(files)
    with pytest.raises(AgentStartFailed, match=said):
        await operator.inside()
    assert "SECRET" not in operator.visible(await operator.inside(require_login=False))


@pytest.mark.parametrize(
    ("variables", "config", "said"),
    [({"OPENAI_API_KEY_FILE": "/no/such/key"}, "", "OPENAI_API_KEY_FILE"), ({}, '{"a": {env:A}}', "opencode.jsonc")],
)
async def test_a_file_that_cannot_be_read_is_the_handlers_problem(operator, variables, config, said):
    operator.write({CONFIG: config})
    with pytest.raises(AgentStartFailed, match=said):
        await operator.inside(variables)


async def test_a_home_has_the_operators_configuration_and_none_that_an_earlier_turn_wrote(operator):
    server = {"environment": {"A": "SECRET"}, "headers": {"B": "Bearer {env:B}"}}
    config = {"mcp": {"a": server}, "agent": {"build": {"prompt": "{file:~/prompt}"}}}
    shown = {".config/opencode/AGENTS.md": "ONE", ".config/opencode/agents/a.md": "TWO", ".agents/skills/a/b": "THREE"}
    operator.write(
        shown | {CONFIG: json.dumps(config), "prompt": "FOUR", ".opencode/opencode.json": '{"model": "a/b"}'}
    )
    planted = (".opencode/opencode.json", ".config/opencode/plugins/a.js", LOGINS, ".cache/opencode/models.json")
    operator.write(dict.fromkeys(planted, "PLANTED") | {".config/git/config": "KEPT"}, under=operator.session)

    driver = await operator.inside({"OPENCODE_PERMISSION": '{"bash": "deny"}', "OPENCODE_SERVER_PASSWORD": "SECRET"})
    assert {name: (operator.session / name).read_text() for name in shown} == shown
    seen = operator.visible(driver)
    assert all(word in seen for word in ("FOUR", "KEPT", "Bearer {env:B}", '{"bash": "deny"}'))
    assert not any(word in seen for word in ("SECRET", "PLANTED"))
    assert json.loads(driver.environment["OPENCODE_CONFIG_CONTENT"]) == {"model": "a/b"}  # This outranks a project.
