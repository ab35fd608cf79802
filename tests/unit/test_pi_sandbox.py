"""What of the operator's pi goes into a sandbox, and what goes to its proxy."""

import json

import pytest

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents.pi import install
from turnpike_functions.agents.pi.driver import PiDriver
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, Grant

SECRET = "the-operators-secret"
KEY = {"ANTHROPIC_API_KEY": SECRET}
PACKAGE = "@earendil-works/pi-coding-agent"
OWN = {"baseUrl": "https://own.example/v1", "api": "openai-completions"}


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    path.chmod(0o755)
    return path


@pytest.fixture
def inside(tmp_path):
    async def inside(environment, files=(), defaults=(), **settings):
        for name, content in dict(files).items():
            write(tmp_path / "operator/.pi/agent" / name, content)
        settings = Settings(pi_executable=str(write(tmp_path / "bin/pi")), **settings)
        outside = PiDriver(AGENTS["pi"], settings, {"HOME": str(tmp_path / "operator"), **environment})
        config = AGENTS["pi"].contract.config_model.parse({"defaults": dict(defaults)})
        driver = await outside.granting(Grant(), tmp_path / "home", config, LiveSettings())
        driver.reset_home()
        assert SECRET not in repr((driver.environment, driver.granted.files))
        return driver

    return inside


def providers(driver):
    return json.loads((driver.home / "models.json").read_text())["providers"]


@pytest.mark.parametrize(
    ("environment", "files", "header", "placeholder"),
    [
        (KEY, {}, "x-api-key", PLACEHOLDER_KEY),
        ({"ANTHROPIC_AUTH_TOKEN": SECRET, "ANTHROPIC_API_KEY": "outranked"}, {}, "authorization", PLACEHOLDER_KEY),
        ({"ANTHROPIC_OAUTH_TOKEN": f"sk-ant-oat-{SECRET}"}, {}, "authorization", f"sk-ant-oat-{PLACEHOLDER_KEY}"),
        (
            {"ANTHROPIC_API_KEY": "outranked"},
            {"auth.json": {"anthropic": {"type": "api_key", "key": SECRET}}},
            "x-api-key",
            PLACEHOLDER_KEY,
        ),
    ],
)
async def test_a_built_in_providers_key_goes_to_the_proxy(inside, environment, files, header, placeholder):
    driver = await inside(environment, files)
    (api,) = driver.granted.apis
    assert (api.base_url, api.header, api.key.read().endswith(SECRET)) == ("https://api.anthropic.com", header, True)
    assert providers(driver) == {"anthropic": {"baseUrl": api.inside_url, "apiKey": placeholder}}


async def test_each_address_in_models_json_gets_a_route_with_its_key_and_headers(inside, tmp_path):
    other = {"id": "b", "api": "anthropic-messages", "baseUrl": "https://b.example", "headers": {"X-B": SECRET}}
    own = OWN | {"apiKey": "$OWN", "headers": {"X-A": "$$${TEAM}"}, "models": [{"id": "a"}, other]}
    text = f'{{ // a comment\n"providers": {{"My own": {json.dumps(own)}, }} }}'
    environment = {"OWN_FILE": str(key := write(tmp_path / "key", SECRET)), "TEAM": SECRET}
    driver = await inside(environment, defaults={"agent_dir": str(write(tmp_path / "dir/models.json", text).parent)})

    first, second = driver.granted.apis
    assert [(api.dialect, api.base_url, api.key.file, api.header, api.headers) for api in (first, second)] == [
        ("openai", OWN["baseUrl"], key, "authorization", {"X-A": f"${SECRET}"}),
        ("anthropic", "https://b.example", key, "x-api-key", {"X-A": f"${SECRET}", "X-B": SECRET}),
    ]
    urls = [model["baseUrl"] for model in providers(driver)["My own"]["models"]]
    assert urls == [first.inside_url, second.inside_url]
    assert first.name != second.name


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"auth.json": {"own": {"type": "oauth", "access": SECRET}}}, "login to an account"),
        ({"auth.json": {"own": {"type": "api_key", "key": SECRET}}}, "needs a `baseUrl` and an `api`"),
        ({"models.json": {"providers": {"own": OWN | {"apiKey": f"!echo {SECRET}"}}}}, "runs a command"),
        ({"models.json": {"providers": {"own": OWN | {"apiKey": "$UNSET"}}}}, "needs the variable UNSET"),
        ({"models.json": {"providers": {"own": OWN | {"apiKey": SECRET, "api": "other"}}}}, "openai-responses"),
    ],
)
async def test_a_provider_that_the_proxy_cannot_serve_is_left_out_and_named_if_it_is_needed(inside, files, remedy):
    assert list(providers(driver := await inside(KEY, files))) == ["anthropic"]
    assert remedy in driver.granted.caveat("pi")
    assert providers(await inside({}, require_login=False)) == {}
    for environment, model in (({}, ""), (KEY, "own/model")):
        with pytest.raises(AgentStartFailed, match=f'"own" .*{remedy}'):
            await inside(environment, defaults={"model": model})


async def test_no_key_is_sent_by_a_models_json_that_is_broken(inside):
    with pytest.raises(AgentStartFailed, match=r"models\.json does not hold a JSON object"):
        await inside(KEY, {"models.json": "{"})


async def test_the_home_has_the_operators_configuration_and_nothing_of_an_earlier_turns(inside, tmp_path):
    for name in ("extensions/rogue.js", "trust.json", "SYSTEM.md", "sessions/turnpike/own.jsonl"):
        write(tmp_path / "home/.pi/agent" / name)
    write(tmp_path / "home/.agents/skills/rogue/SKILL.md")
    files = {
        "extensions/ours.js": "",
        "AGENTS.md": "",
        "sessions/other.jsonl": "",
        "settings.json": {"theme": "dark", "httpProxy": f"http://{SECRET}"},
        "mcp.json": {"mcpServers": {"s": {"url": "https://s.example", "headers": {"Authorization": SECRET}}}},
    }
    driver = await inside(KEY, files)

    names = {"AGENTS.md", "extensions", "mcp.json", "models.json", "sessions", "settings.json"}
    assert {path.name for path in driver.home.iterdir()} == names
    kept = [path.name for folder in ("extensions", "sessions") for path in (driver.home / folder).iterdir()]
    assert (kept, (tmp_path / "home/.agents").exists()) == (["ours.js", "turnpike"], False)
    assert "mcpServers.s.headers.Authorization" in driver.granted.caveat("pi")
    assert {path.name for path in driver.granted.programs} == {"pi", "AGENTS.md", "extensions"}


@pytest.mark.parametrize(
    ("package", "mounted"),
    [
        (f"lib/node_modules/{PACKAGE}", f"lib/node_modules/{PACKAGE}"),
        (f"app/node_modules/{PACKAGE}", "app/node_modules"),
        (f"app/node_modules/.pnpm/pi/node_modules/{PACKAGE}", "app/node_modules"),
    ],
)
def test_only_pi_its_dependencies_and_its_node_are_mounted(tmp_path, package, mounted):
    write(tmp_path / package / "package.json", {"name": PACKAGE})
    node, library = write(tmp_path / "bin/node"), write(tmp_path / "lib/libnode.so.127")
    (pi := tmp_path / "bin/pi").symlink_to(write(tmp_path / package / "dist/cli.js"))
    assert install.files_of([str(node), str(pi)]) == [tmp_path / mounted, pi, node, library]
