"""A handler's check of its login, beside what a turn of the real CLI then sends to a recorder on loopback."""

import base64
import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import pytest
import tomlkit

from tests.harness.agents import AgentRig
from tests.harness.waiting import scaled, until
from turnpike_cli.checks import machine
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import TurnFailed
from turnpike_core.runtime.tasks import race
from turnpike_dev.environment import DUMMY_KEY
from turnpike_dev.processes import reserved_port
from turnpike_functions.agents.pi.driver import PiDriver
from turnpike_functions.agents.pi.install import PI_VERSION
from turnpike_functions.health import Health
from turnpike_functions.hosts.base import Job

KEY, OTHER = "the-dummy-key-of-this-case", "a-dummy-key-that-must-not-be-sent"


class Recorder(BaseHTTPRequestHandler):
    """Stands for every API, and notes the headers of each request for an answer. As the proxy, it passes nothing on."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.sent.append(str(self.headers))
        self.reply(400, {"error": {"type": "invalid_request_error", "message": "recorded"}})

    def do_GET(self):
        if self.path == "/credentials":
            expiry = {"Token": "t", "Expiration": "2999-01-01T00:00:00Z"}
            self.reply(200, {"AccessKeyId": KEY, "SecretAccessKey": "dummy"} | expiry)
        else:  # At this status, Codex gives up its WebSocket at once.
            self.reply(426, {})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):  # The CLI was ended.
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server, reserved_port() as closed:
        server.sent, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.closed_url = f"http://127.0.0.1:{closed}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_version_check(monkeypatch):
    """pi's version has nothing to do with logins, and would cost a third of each case."""
    monkeypatch.setattr(PiDriver, "version", AsyncMock(return_value=PI_VERSION))


@dataclass
class Case:
    """A machine with no login but what is given here. In any value, $URL, $CLOSED and $HOME stand for its own."""

    agent: str
    name: str
    remedy: str | None = None
    """Words of the check's message, or None if the machine is fit."""
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    """By their paths in the agent's home. Keys for `config.toml` are added to those that keep Codex on loopback."""
    config: dict = field(default_factory=dict)
    live: dict = field(default_factory=dict)

    def install(self, rig, recorder):
        """Returns the configuration and the live settings."""
        home, text = rig.driver.home, json.dumps([self.env, self.files, self.config, self.live])
        for name, value in (("$URL", recorder.url), ("$CLOSED", recorder.closed_url), ("$HOME", str(home))):
            text = text.replace(name, value)
        env, files, config, live = json.loads(text)
        for name in [name for name, value in os.environ.items() if value == DUMMY_KEY]:
            del os.environ[name]
        os.environ.update(env, HTTPS_PROXY=recorder.url, HTTP_PROXY=recorder.url, NO_PROXY="127.0.0.1")
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        if self.agent == "codex":  # Its default provider takes the place of the scripted one.
            scripted = tomlkit.loads((home / "config.toml").read_text()).unwrap()
            del scripted["model_provider"]
            urls = {"openai_base_url": f"{recorder.url}/v1", "chatgpt_base_url": recorder.url}
            files["config.toml"] = tomlkit.dumps(scripted | urls | files.get("config.toml", {}))
        for name, content in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return config, live


def options(**given):
    return {"options": given}


def provider(**table):
    return {"model_provider": "own", "model_providers": {"own": {"name": "own", "base_url": "$URL/v1", **table}}}


def default_model(name):
    return {"defaults": {"model": name}}


def token(claims):
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in [claims] * 3)


ANTHROPIC = {"ANTHROPIC_API_KEY": KEY}
HELPER = {"apiKeyHelper": f"echo {KEY}"}
USER = options(settingSources=["user"])
BEDROCK = {
    "CLAUDE_CODE_USE_BEDROCK": "1",
    "AWS_REGION": "us-east-1",
    "ANTHROPIC_BEDROCK_BASE_URL": "$URL",
    "AWS_ENDPOINT_URL": "$URL",
}
AWS_KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": "dummy"}
POD_IDENTITY = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_API_KEY": KEY}
STORED_KEY = {"auth.json": {"OPENAI_API_KEY": KEY}}
PI_EXTENSION = f"""module.exports = (pi) => pi.registerProvider("own", {{
  baseUrl: "$URL", apiKey: "{KEY}", api: "anthropic-messages",
  models: [{{ id: "m", name: "m", input: ["text"], contextWindow: 99999, maxTokens: 999,
              cost: {{ input: 0, output: 0, cacheRead: 0, cacheWrite: 0 }} }}] }});"""

CASES = [
    Case("claude", "nothing", "set ANTHROPIC_API_KEY"),
    Case("claude", "a key", env=ANTHROPIC),
    Case("claude", "a bearer token", env={"ANTHROPIC_AUTH_TOKEN": KEY}),
    Case("claude", "an OAuth token", env={"CLAUDE_CODE_OAUTH_TOKEN": KEY}),
    Case(
        "claude",
        "an OAuth token in bare mode",
        "set ANTHROPIC_API_KEY",
        env={"CLAUDE_CODE_OAUTH_TOKEN": KEY},
        live=options(extraArgs={"bare": None}),
    ),
    Case("claude", "a helper that turns do not load", "settingSources", files={"settings.json": HELPER}),
    Case("claude", "a helper that turns load", files={"settings.json": HELPER}, live=USER),
    Case("claude", "a helper that fails", "apiKeyHelper exited", live=options(settings={"apiKeyHelper": "exit 3"})),
    Case(
        "claude", "a key beside a helper that fails", env=ANTHROPIC, live=options(settings={"apiKeyHelper": "exit 3"})
    ),
    Case(
        "claude", "settings' env that turns do not load", "settingSources", files={"settings.json": {"env": ANTHROPIC}}
    ),
    Case("claude", "settings' env that turns load", files={"settings.json": {"env": ANTHROPIC}}, live=USER),
    Case("claude", "a key in options.env", live=options(env=ANTHROPIC)),
    Case(
        "claude", "a key that options remove", "logged in", env=ANTHROPIC, live=options(env={"ANTHROPIC_API_KEY": None})
    ),
    Case("claude", "a file in options.settings", files={"own.json": HELPER}, live=options(settings="$HOME/own.json")),
    Case(
        "claude", "no file for options.settings", "not a file", env=ANTHROPIC, live=options(settings="$HOME/own.json")
    ),
    Case(
        "claude",
        "the project in defaults.cwd",
        files={"app/.claude/settings.json": {"env": ANTHROPIC}},
        config={"defaults": {"cwd": "$HOME/app"}},
        live=options(settingSources=["project"]),
    ),
    Case("claude", "Bedrock switched off", "set ANTHROPIC_API_KEY", env={"CLAUDE_CODE_USE_BEDROCK": "0"}),
    Case("claude", "Bedrock with keys", env=BEDROCK | AWS_KEYS),
    Case("claude", "Bedrock with only Anthropic's key", "set AWS_BEARER", env=BEDROCK | {"ANTHROPIC_API_KEY": OTHER}),
    Case(
        "claude", "Bedrock in settings that turns load", files={"settings.json": {"env": BEDROCK | AWS_KEYS}}, live=USER
    ),
    Case("claude", "Bedrock with a pod's identity", env=BEDROCK | {POD_IDENTITY: "$URL/credentials"}),
    Case(
        "claude",
        "Bedrock with that identity cut off",
        "cloudCredentials",
        env=BEDROCK | {POD_IDENTITY: "$CLOSED", "CLAUDE_CODE_AWS_CHAIN_RESOLVE_TIMEOUT_MS": "100"},
    ),
    Case("claude", "Foundry", env=FOUNDRY | {"ANTHROPIC_FOUNDRY_BASE_URL": "$URL"}),
    Case("claude", "Foundry without an address", "set ANTHROPIC_FOUNDRY_RESOURCE", env=FOUNDRY),
    Case("codex", "nothing", "set CODEX_API_KEY"),
    Case("codex", "its own variable", env={"CODEX_API_KEY": KEY, "OPENAI_API_KEY": OTHER}),
    Case("codex", "OpenAI's variable", env={"OPENAI_API_KEY": KEY}),
    Case("codex", "a stored login beside OpenAI's variable", env={"OPENAI_API_KEY": OTHER}, files=STORED_KEY),
    Case("codex", "an empty auth.json", "codex login", files={"auth.json": ""}),
    Case(
        "codex",
        "a store that holds nothing",
        "codex login",
        files=STORED_KEY,
        live={"codex_config": {"cli_auth_credentials_store": "ephemeral"}},
    ),
    Case(
        "codex",
        "a key where only ChatGPT is allowed",
        "forced_login_method",
        env={"CODEX_API_KEY": KEY},
        files={"config.toml": {"forced_login_method": "chatgpt"}},
    ),
    Case("codex", "a provider's key in .env", files={"config.toml": provider(env_key="OWN"), ".env": f"OWN={KEY}"}),
    Case("codex", "a provider with its own header", files={"config.toml": provider(http_headers={"x-key": KEY})}),
    Case("codex", "a live provider with its key", env={"OWN": KEY}, live={"codex_config": provider(env_key="OWN")}),
    Case(
        "codex",
        "a live setting that names another variable",
        "set ANOTHER",
        env={"OWN": KEY, "CODEX_API_KEY": KEY},
        files={"config.toml": provider(env_key="OWN")},
        live={"codex_config": {"model_providers.own.env_key": "ANOTHER"}},
    ),
    Case("pi", "nothing", "such as ANTHROPIC_API_KEY"),
    Case("pi", "a key that is not for the default provider", env={"OPENAI_API_KEY": KEY}),
    Case(
        "pi", "another key than defaults.model's", "login openai", env=ANTHROPIC, config=default_model("openai/gpt-5.5")
    ),
    Case("pi", "an unknown defaults.model", "provider/model", env=ANTHROPIC, config=default_model("no/such")),
    Case("pi", "an extension's provider", files={"extensions/own.js": PI_EXTENSION}, config=default_model("own/m")),
]


def each(cases):
    def marks(case):
        return [] if AGENTS[case.agent].is_packaged else pytest.mark.tools

    return [pytest.param(case, id=f"{case.agent}: {case.name}", marks=marks(case)) for case in cases]


@pytest.mark.parametrize("case", each(CASES))
async def test_a_machine_passes_the_check_exactly_when_its_turns_have_a_login(case, recorder, tmp_path):
    async with AgentRig.open(case.agent, tmp_path, recorder) as rig:
        config, live = case.install(rig, recorder)
        problem = await rig.problem(live=live, **config)
        assert not recorder.sent, "the check asked the model"

        defaults = config.get("defaults", {})
        cwd = rig.cwd / defaults.get("cwd", "")
        with suppress(TurnFailed):
            turn = rig.resolve(config=config, live=live, model=defaults.get("model", ""), cwd=cwd)
            await race((await rig.start(turn)).run(turn), until(lambda: recorder.sent))

    assert (problem is None) == any(KEY in headers for headers in recorder.sent), problem
    assert not any(OTHER in headers for headers in recorder.sent)
    assert problem is None if case.remedy is None else case.remedy in problem


CHATGPT = {"auth.json": {"tokens": {"id_token": token({}), "access_token": "dummy", "refresh_token": "dummy"}}}
CLAUDE_AI = {
    ".credentials.json": {"claudeAiOauth": {"accessToken": "x", "expiresAt": 4e12, "scopes": ["user:inference"]}}
}
PI_ACCOUNT = {"auth.json": {"anthropic": {"type": "oauth", "access": "x", "refresh": "x", "expires": 4e12}}}
STORED_LOGINS = [
    Case("codex", "ChatGPT", "give a fleet CODEX_API_KEY", files=CHATGPT),
    Case("codex", "ChatGPT, outranked by a key", env={"CODEX_API_KEY": KEY}, files=CHATGPT),
    Case("codex", "a stored key", files=STORED_KEY),
    Case("claude", "claude.ai", "give a fleet ANTHROPIC_API_KEY", files=CLAUDE_AI),
    Case("claude", "claude.ai, outranked by a token", env={"CLAUDE_CODE_OAUTH_TOKEN": KEY}, files=CLAUDE_AI),
    Case("pi", "an account", "give a fleet a provider's key", files=PI_ACCOUNT),
    Case("pi", "a stored key", files={"auth.json": {"anthropic": {"type": "api_key", "key": KEY}}}),
]


@pytest.mark.parametrize("case", each(STORED_LOGINS))
async def test_a_login_that_handlers_cannot_share_is_warned_of(case, recorder, tmp_path):
    async with AgentRig.open(case.agent, tmp_path, recorder) as rig, Job(rig.host) as job:
        case.install(rig, recorder)
        caveat = await rig.driver.caveat(AGENTS[case.agent].contract.config_model(), LiveSettings(), job)
    assert caveat is None if case.remedy is None else case.remedy in caveat


async def test_the_log_and_the_doctor_warn_of_a_chatgpt_login(recorder, deployment, tmp_path, caplog):
    async with AgentRig.open("codex", tmp_path, recorder) as rig:
        STORED_LOGINS[0].install(rig, recorder)
        configuration = Configuration(Settings(agents="codex", data_dir=tmp_path))
        health = Health(configuration, deployment.store, {"codex": rig.driver}, rig.host)
        assert [await health.check("codex") for _ in range(2)] == [None, None]
        findings = await machine.check(configuration, [rig.driver], {})
    assert caplog.text.count("ChatGPT login must not be copied to other handlers") == 1
    assert [(found.status, "CODEX_API_KEY" in (found.remedy or "")) for found in findings] == [
        ("ok", False),
        ("warning", True),
    ]


async def test_a_handler_and_the_doctor_follow_the_configuration_in_force(recorder, deployment, tmp_path, monkeypatch):
    monkeypatch.setattr("turnpike_functions.health._INTERVAL", 0.01)
    fleet, configuration = deployment.store.fleet, Configuration(Settings(agents="codex", data_dir=tmp_path))
    async with AgentRig.open("codex", tmp_path, recorder) as rig:
        health = Health(configuration, deployment.store, {"codex": rig.driver}, rig.host)

        async def change_it_and_back():
            await until(lambda: not health.problems)
            await fleet.save_config("live", {"codex_config": {"model_providers.scripted.env_key": "UNSET"}})
            await until(lambda: "set UNSET" in health.problems.get("codex", ""))
            (finding,) = await machine.check(configuration, [rig.driver], await fleet.saved_configs())
            assert (finding.status, finding.remedy) == ("fault", "set UNSET")
            await fleet.save_config("live", {})
            await until(lambda: not health.problems)

        await race(health.run(), change_it_and_back())


@pytest.mark.parametrize(
    "case",
    [
        Case("claude", "", "apiKeyHelper gave no answer", live=options(settings={"apiKeyHelper": "sleep 600"})),
        Case("codex", "", "still running"),
        Case("pi", "", "did not name its models"),
    ],
    ids=lambda case: case.agent,
)
async def test_a_login_that_gives_no_answer_is_a_problem_with_a_name(case, recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(f"turnpike_functions.agents.{case.agent}.login._ANSWER_SECONDS", scaled(0.5))
    (cli := tmp_path / "cli").write_text('#!/bin/sh\ncase "$*" in *"auth status") ;; *) sleep 600 ;; esac\n')
    cli.chmod(0o755)
    async with AgentRig.open(case.agent, tmp_path, recorder) as rig:
        _, live = case.install(rig, recorder)
        assert case.remedy in await rig.problem(str(cli), live=live)
