"""What Codex is given in a sandbox, and where the handler's key goes."""

import json
import os
import tomllib
from types import SimpleNamespace

import pytest

from tests.unit.operators import Operator, routes
from tests.unit.test_codex_command import options
from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents.codex import rollout
from turnpike_functions.agents.codex.command import CodexOptions
from turnpike_functions.agents.codex.configured import Configured
from turnpike_functions.agents.codex.home import Home
from turnpike_functions.turn.resolve import ResolvedTurn

OPENAI = "https://api.openai.com/v1"
GATEWAY = """model_provider = "gate"
[model_providers.gate]
name = "Gateway"
base_url = "https://me:SECRET-0@gate.example/v1"
"""
KEYED = GATEWAY + 'env_key = "OPENAI_API_KEY"\n'
CHATGPT = json.dumps({"auth_mode": "chatgpt", "OPENAI_API_KEY": "made-by-the-login", "tokens": {"id_token": "a"}})


@pytest.fixture
def operator(tmp_path):
    return Operator("codex", tmp_path)


def config_of(driver):
    return tomllib.loads((driver.home / "config.toml").read_text())


@pytest.mark.parametrize(
    ("variables", "files", "key"),
    [
        ({"CODEX_API_KEY": "SECRET", "OPENAI_API_KEY": "other"}, {"auth.json": CHATGPT}, "SECRET"),
        ({"OPENAI_API_KEY": "other"}, {"auth.json": '{"OPENAI_API_KEY": "SECRET"}'}, "SECRET"),
        ({"OPENAI_API_KEY": "other"}, {".env": "OPENAI_API_KEY=SECRET"}, "SECRET"),
        ({"CODEX_API_KEY_FILE": "{home}/key"}, {"key": "SECRET\n"}, "SECRET"),
    ],
)
async def test_the_key_that_codex_would_use_goes_to_the_proxy_alone(operator, variables, files, key):
    operator.write(files, under=(home := operator.home / ".codex"))
    driver = await operator.inside({name: value.format(home=home) for name, value in variables.items()})
    assert routes(driver) == {"openai": (OPENAI, key, {})}
    assert config_of(driver)["openai_base_url"] == driver.granted.apis[0].inside_url
    assert "SECRET" not in operator.visible(driver)


async def test_a_providers_address_and_headers_stay_outside_and_its_key_never_goes_to_openai(operator):
    headers = 'http_headers = {A = "SECRET-1"}\nenv_http_headers = {B = "TEAM", C = "UNSET"}'
    operator.write({".codex/config.toml": KEYED + headers})
    driver = await operator.inside({"OPENAI_API_KEY": "SECRET-2", "TEAM": "SECRET-3"})
    assert routes(driver) == {
        "gate": ("https://me:SECRET-0@gate.example/v1", "SECRET-2", {"A": "SECRET-1", "B": "SECRET-3"})
    }
    assert config_of(driver)["model_providers"]["gate"] == {
        "name": "Gateway",
        "base_url": driver.granted.apis[0].inside_url,
    }
    assert "SECRET" not in operator.visible(driver)


async def test_the_fleets_configuration_chooses_an_address_and_no_turn_is_told_its_secrets(operator):
    table = {"name": "Live", "base_url": "https://live.example", "experimental_bearer_token": "SECRET"}
    given = {
        "config": {"base_url": "https://SECRET@own.example"},
        "live": {"codex_config": {"model_providers.a": table}},
    }
    driver = await operator.inside({"CODEX_API_KEY": "k"}, **given)
    assert routes(driver) == {
        "a": ("https://live.example", "SECRET", {}),
        "openai": (given["config"]["base_url"], "k", {}),
    }
    assert "SECRET" not in operator.visible(driver) + driver.granted.applied_to(options(**given)).profile()


@pytest.mark.parametrize(
    ("own", "url"),
    [
        ({"experimental_bearer_token": "mine"}, "https://gate.example/v1"),
        ({"http_headers": {"Api-Key": "mine"}}, "https://gate.example/v1"),
        ({"base_url": "https://mine.example", "env_key": "OPENAI_API_KEY"}, "https://mine.example"),
        ({"http_headers": {"X-Trace": "1"}, "request_max_retries": 1}, None),
    ],
)
async def test_a_request_with_its_own_key_or_address_leaves_the_proxys_route(operator, own, url):
    operator.write({".codex/config.toml": KEYED})
    driver = await operator.inside({"OPENAI_API_KEY": "SECRET"})
    settings = driver.granted.applied_to(options({"codex_config": {"model_providers.gate": own}})).settings
    assert settings["model_providers"]["gate"] == own | ({"base_url": url} if url else {})


@pytest.mark.parametrize(
    ("variables", "files", "said"),
    [
        ({}, {}, "set CODEX_API_KEY or CODEX_API_KEY_FILE"),
        ({"OPENAI_API_KEY": "another agent's"}, {"auth.json": CHATGPT}, "ChatGPT login .* set CODEX_API_KEY"),
        ({"CODEX_ACCESS_TOKEN": "a"}, {}, "CODEX_ACCESS_TOKEN cannot"),
        ({}, {"config.toml": 'cli_auth_credentials_store = "keyring"'}, "keyring.* set CODEX_API_KEY"),
        ({"CODEX_API_KEY": "a"}, {"config.toml": 'forced_login_method = "chatgpt"'}, "forced_login_method"),
        ({"CODEX_API_KEY": "a"}, {"config.toml": 'model_provider = "ollama"'}, '"ollama" .* base_url'),
        ({}, {"config.toml": KEYED}, "set OPENAI_API_KEY or OPENAI_API_KEY_FILE"),
        ({}, {"config.toml": GATEWAY + 'auth = {command = "token"}'}, "no `auth` command"),
    ],
)
async def test_a_login_that_cannot_work_is_refused_unless_requests_bring_their_own(operator, variables, files, said):
    operator.write(files, under=operator.home / ".codex")
    with pytest.raises(AgentStartFailed, match=said):
        await operator.inside(variables)
    driver = await operator.inside(variables, require_login=False)
    assert config_of(driver).get("model_provider", "openai") not in routes(driver)
    assert "SECRET" not in operator.visible(driver)


async def test_a_keys_file_that_cannot_be_read_is_the_handlers_problem(operator):
    with pytest.raises(AgentStartFailed, match=r"CODEX_API_KEY_FILE: .* cannot be read"):
        await operator.inside({"CODEX_API_KEY_FILE": str(operator.home / "none")}, require_login=False)


async def test_a_home_has_the_operators_configuration_and_of_an_earlier_turn_only_its_conversation(operator):
    config = f"""model_instructions_file = "base.md"
mcp_servers.a = {{command = "a", env = {{TOKEN = "SECRET"}}}}
hooks.state."{operator.home}/.codex/hooks.json:stop:0:0".trusted_hash = "abc"
"""
    shown = {".codex/AGENTS.md": "ONE", ".codex/skills/a/SKILL.md": "TWO", ".agents/skills/b/SKILL.md": "THREE"}
    private = {".codex/history.jsonl": "SECRET", ".codex/sessions/a.jsonl": "SECRET"}
    operator.write(shown | private | {".codex/config.toml": config, ".codex/base.md": "FOUR"})
    planted = (".codex/rules/a.rules", ".codex/.env", ".codex/config.toml/a", ".codex/skills/c/SKILL.md", ".agents/a")
    operator.write(dict.fromkeys(planted, "PLANTED") | {".codex/sessions/a.jsonl": "KEPT"}, under=operator.session)
    os.mkfifo(operator.session / ".codex/thread_rows")

    driver = await operator.inside({"CODEX_API_KEY": "SECRET"})
    assert {name: (operator.session / name).read_text() for name in shown} == shown
    seen = operator.visible(driver)
    assert [word in seen for word in ("FOUR", "KEPT", "SECRET", "PLANTED")] == [True, True, False, False]
    assert not (driver.home / "thread_rows").exists()
    assert config_of(driver)["hooks"]["state"][f"{driver.home}/hooks.json:stop:0:0"] == {"trusted_hash": "abc"}
    assert config_of(driver)["features"]["plugins"] is False
    assert "mcp_servers.a.env" in await driver.caveat(None, None, None)
    assert driver._probes is driver.outside._probes


def test_under_the_gate_a_project_is_untrusted_though_a_link_hides_its_settings_from_the_handler(tmp_path):
    (cwd := tmp_path / "workspace" / "sub").mkdir(parents=True)
    for name in (cwd / ".git/a", tmp_path / ".codex/config.toml"):
        name.parent.mkdir()
        name.write_text('model = "outside"')

    def shown(path):
        if not path.is_relative_to(cwd.parent):
            raise PermissionError
        return path

    def read(*, is_gated):
        turn = ResolvedTurn(options().turn.spec, cwd, is_gated=is_gated)
        job = SimpleNamespace(shown=shown, host=SimpleNamespace(isolates=True))
        return Configured.read(CodexOptions.of(turn), tmp_path / "home", job)

    assert not read(is_gated=True).untrusted
    (cwd.parent / ".codex").symlink_to("/proc/self/cwd/settings")
    assert str(cwd.parent) in read(is_gated=True).untrusted


@pytest.mark.parametrize(
    ("old", "is_sandboxed", "owner", "is_told"),
    [
        ("/data/homes/p/parent/.codex", True, None, True),
        ("/data/homes/p/parent/.codex", True, "another-thread", False),
        ("/data/homes/p/own/.codex", False, None, True),
        ("/a/.codex", False, None, False),
    ],
)
def test_the_model_is_told_once_that_its_images_are_in_another_home(tmp_path, old, is_sandboxed, owner, is_told):
    thread = "01a2ce9b-93ec-7e13-b227-34b000e27cf4"
    lines = [{"type": "session_meta"}, {"type": "response_item", "payload": f"saved to {old}/generated_images/a.png"}]
    for folder in (f"generated_images/{owner or thread}", "sessions"):
        (tmp_path / folder).mkdir(parents=True)
    (path := tmp_path / f"sessions/rollout-{thread}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    resuming = options(native_id=thread)
    for _ in range(2):
        Home(tmp_path, "/homes/p/", is_sandboxed=is_sandboxed).prepare(resuming)
    assert sum(f"{tmp_path}/generated_images/" in str(entry.payload) for entry in rollout.entries(path)) == is_told


@pytest.mark.parametrize("linked", [None, ".codex", ".codex/tmp/arg0/one"])
async def test_a_warm_process_is_given_up_if_its_home_or_its_aliases_lie_behind_a_link(operator, tmp_path, linked):
    driver, cli = await operator.inside({"CODEX_API_KEY": "key"}), SimpleNamespace(executable=tmp_path / "codex")
    (aliases := driver.home / "tmp/arg0/one").mkdir(parents=True)
    for name in ("apply_patch", "applypatch", "codex-linux-sandbox"):
        (aliases / name).symlink_to(cli.executable.resolve())
    (canary := driver.home / "canary").touch()
    if linked:
        (place := driver.home.parent / linked).symlink_to(place.rename(tmp_path / "elsewhere"))
    is_kept = driver.granted.rewrite_home(driver.home.parent, driver.home, cli)
    assert (is_kept, canary.exists()) == (not linked, bool(linked))
