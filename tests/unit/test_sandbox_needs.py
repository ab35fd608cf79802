"""What no agent's sandbox gets of the operator's files."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.unit.operators import Operator
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents import Drivers
from turnpike_functions.hosts.base import Host, Job
from turnpike_functions.hosts.sandbox.mounts import Mount, View, of_operator

KEYS = {"ANTHROPIC_API_KEY": "a", "CODEX_API_KEY": "a"}
ARGUMENTS = ["postgres://me:SECRET@db.example/a", "https://me:${PASSWORD}@b.example", "ssh://git@c.example"]
SERVERS = {"s": {"url": "https://SECRET@s.example", "args": ARGUMENTS}}
TEXT = "See https://docs.example\nor write to help@example.com"


class Showing(Host):
    isolates = True

    def __init__(self, scratch, settings):
        scratch.mkdir(exist_ok=True)
        super().__init__(SimpleNamespace(new_tree=lambda: None), scratch)
        self._common = of_operator(settings)

    def shown(self, path, job):
        if not View([*self._common, *map(Mount, job.grant.needs.programs)]).shows(path.resolve()):
            raise PermissionError
        return path.resolve()

    async def spawn(self, command, job, on_stderr):
        raise AssertionError("no program was expected")


async def check(operator, variables=None, config=None, **settings):
    root, entry = operator.home.parent, operator.entry
    settings = Settings(data_dir=root / "var/data", **{entry.executable_setting: sys.executable}, **settings)
    driver = Drivers(settings, {"HOME": str(operator.home), **KEYS, **(variables or {})})[entry.name]
    job = Job(Showing(root / "scratch", settings))
    await driver.for_checks(entry.contract.config_model.parse(config or {}), LiveSettings(), job)


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        ("claude", ".claude.json"),
        ("claude", ".claude/settings.json"),
        ("codex", ".codex/config.toml"),
        ("codex", ".codex/auth.json"),
        ("opencode", ".config/opencode/opencode.json"),
        ("opencode", ".opencode/opencode.jsonc"),
        ("pi", ".pi/agent/models.json"),
    ],
)
async def test_a_file_that_says_where_a_key_goes_must_not_lie_in_a_mount(tmp_path, agent, name):
    operator = Operator(agent, tmp_path)
    operator.write({"file": "" if name.endswith(".toml") else "{}"}, under=(shared := tmp_path / "shared"))
    (operator.home / name).parent.mkdir(parents=True)
    (operator.home / name).symlink_to(shared / "file")
    await check(operator)
    with pytest.raises(AgentStartFailed, match=f'would see a login or its address, in "{shared}/file"'):
        await check(operator, sandbox_mounts=[f"{shared}:rw"])


async def test_a_folder_of_settings_outside_the_home_must_not_lie_in_a_mount(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with pytest.raises(AgentStartFailed, match=r"would see a login .*auth\.json"):
        await check(
            Operator("pi", tmp_path), {}, {"defaults": {"agent_dir": str(shared)}}, sandbox_mounts=[str(shared)]
        )
    with pytest.raises(AgentStartFailed, match=r"would see a login .*opencode\.json"):
        await check(Operator("opencode", tmp_path), {"OPENCODE_CONFIG_DIR": str(shared)}, sandbox_mounts=[str(shared)])


async def test_neither_a_linked_skill_nor_a_cache_mounts_other_sessions(tmp_path):
    operator = Operator("claude", tmp_path)
    for folder in (skills := operator.home / ".claude/skills", tmp_path / "var"):
        folder.mkdir(parents=True)
    (skills / "all").symlink_to(tmp_path / "var")
    with pytest.raises(AgentStartFailed, match="would see other sessions' files"):
        await check(operator)
    with pytest.raises(AgentStartFailed, match="would see other sessions' files"):
        await check(Operator("pi", tmp_path), {"NODE_COMPILE_CACHE": str(tmp_path / "scratch")})


@pytest.mark.parametrize(
    ("agent", "files"),
    [
        ("claude", {".claude.json": {"mcpServers": SERVERS}, ".claude/settings.json": {"note": TEXT}}),
        ("pi", {".pi/agent/mcp.json": {"mcpServers": SERVERS}, ".pi/agent/settings.json": {"note": TEXT}}),
        ("opencode", {".config/opencode/opencode.json": {"mcp": SERVERS, "note": TEXT}}),
        ("codex", {".codex/config.toml": {f"mcp_servers.s.{k}": v for k, v in SERVERS["s"].items()} | {"note": TEXT}}),
    ],
)
async def test_a_urls_login_is_left_out_and_named_and_other_text_stays(tmp_path, agent, files):
    def as_text(settings):
        return (
            "\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items())
            if agent == "codex"
            else json.dumps(settings)
        )

    (operator := Operator(agent, tmp_path)).write({name: as_text(settings) for name, settings in files.items()})
    driver = await operator.inside(KEYS)
    seen = operator.visible(driver)
    assert "SECRET" not in seen
    assert all(json.dumps(text) in seen for text in (TEXT, *ARGUMENTS[1:]))
    assert [path.partition(".")[2] for path in driver.granted.left_out] == ["s.url", "s.args"]


async def test_opencode_keeps_out_a_disabled_providers_credentials_and_the_variables_of_its_tools(tmp_path):
    config = {
        "disabled_providers": ["amazon-bedrock"],
        "provider": {"amazon-bedrock": {"options": {"secretAccessKey": "SECRET"}}},
        "lsp": {"a": {"env": {"LICENCE": "SECRET"}}},
        "formatter": {"a": {"environment": {"TOKEN": "SECRET"}}},
    }
    (operator := Operator("opencode", tmp_path)).write({".config/opencode/opencode.json": json.dumps(config)})
    assert "SECRET" not in operator.visible(await operator.inside(KEYS))
