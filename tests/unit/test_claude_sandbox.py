"""What of the operator's Claude Code goes into a sandbox, and what goes to its proxy."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.transcripts import Stored
from turnpike_cli.migrate.transcripts import Ahead, compare
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.errors import AgentStartFailed, TranscriptLost
from turnpike_functions.agents.borrowed import Borrowed
from turnpike_functions.agents.claude import forks, moves, proxy_login, sandbox
from turnpike_functions.agents.claude.driver import ClaudeDriver
from turnpike_functions.hosts.base import Host, Job
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY
from turnpike_functions.turn.resolve import ResolvedTurn

SECRET = "the-operators-secret"
KEY, TOKEN, OAUTH = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"
URL, GATEWAY = "ANTHROPIC_BASE_URL", "https://gateway.example"
USER = {"settingSources": ["user"]}
ID = "01a2cba8-6977-7033-9c8d-c72ea7cdf8eb"
CONTRACT = AGENTS["claude"].contract


class Showing(Host):
    """A host whose programs see only the folder `inside`."""

    isolates = True

    def shown(self, path, job):
        if not (real := Path(os.path.realpath(path))).is_relative_to(self.scratch):
            raise PermissionError(f'"{path}" is outside the sandbox')
        return real

    async def spawn(self, command, job, on_stderr):
        raise AssertionError("no program was expected")


class Machine:
    def __init__(self, root):
        self.root, self.operators, self.inside = root, root / "operator" / ".claude", root / "inside"
        (self.inside / "work").mkdir(parents=True)

    def write(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    async def grant(self, environment, options=None, **settings):
        self.job = Job(Showing(SimpleNamespace(new_tree=lambda: None), self.inside))
        self.live, config = LiveSettings.parse({"options": options or {}}), CONTRACT.config_model.parse({})
        variables = {"HOME": str(self.operators.parent), **environment}
        outside = ClaudeDriver(AGENTS["claude"], Settings(**settings), variables)
        self.driver = await outside.granting(self.job.grant, self.inside / "home", config, self.live)
        self.driver.reset_home()
        return self.driver.granted

    async def start(self, **options):
        """The variables that the CLI would have, and its settings."""
        request = CONTRACT.request_model.parse({"options": options}).model_dump(mode="json")
        turn = ResolvedTurn(TurnSpec(prompt="hi", request=request, config={}, live=self.live), self.inside / "work")
        self.program = await self.driver.prepare(turn, self.job)
        variables = {**self.job.grant.environment, **self.program.command.variables}
        settings = json.loads((self.job.shared_scratch / "settings.json").read_text())
        return {name: value for name, value in variables.items() if value is not None}, settings

    def all_it_sees(self):
        tops = [self.inside, *self.driver.granted.programs[1:]]
        files = [file for top in tops for file in (top, *top.rglob("*")) if file.is_file()]
        return repr((self.job.grant.environment, self.program.command, [file.read_bytes() for file in files]))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for module in (sandbox, proxy_login):
        monkeypatch.setattr(module, "MANAGED_SETTINGS", tmp_path / "managed" / "managed-settings.json")
    return Machine(tmp_path)


@pytest.mark.parametrize(("name", "header"), [(KEY, "x-api-key"), (TOKEN, "authorization"), (OAUTH, "authorization")])
@pytest.mark.parametrize("place", ["variable", "file", "live env", "live settings", "user settings", "state"])
async def test_each_key_goes_to_the_proxy_from_wherever_it_is_given(machine, name, header, place):
    login = {name: SECRET, URL: f"{GATEWAY}/{SECRET}/", "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: a:{SECRET}\nX-B: b"}
    options = {"live env": {"env": login}, "live settings": {"settings": {"env": login}}, "user settings": USER}
    environment = login if place in ("variable", "file") else {}
    if place == "file":
        environment[f"{name}_FILE"] = machine.write(machine.root / "key", environment.pop(name) + "\n")
    if place == "user settings":
        machine.write(machine.operators / "settings.json", {"env": login})
    if place == "state":
        machine.write(machine.operators.with_name(".claude.json"), {"env": login})

    (api,) = (await machine.grant(environment, options.get(place))).apis
    variables, _ = await machine.start()

    assert (api.key.read(), api.header, api.base_url) == (SECRET, header, f"{GATEWAY}/{SECRET}")
    assert api.headers == {"X-Team": f"a:{SECRET}", "X-B": "b"}
    assert {n: v for n, v in variables.items() if n in (*login, KEY, name)} == {
        name: PLACEHOLDER_KEY,
        URL: api.inside_url,
    }
    assert SECRET not in machine.all_it_sees()


async def test_a_token_and_a_key_are_both_sent_as_the_cli_would_send_them(machine):
    (api,) = (await machine.grant({KEY: "key", TOKEN: "token", OAUTH: "unused"})).apis
    assert (api.header, api.key.read(), api.headers) == ("authorization", "token", {"x-api-key": "key"})


@pytest.mark.parametrize(
    ("environment", "options", "files", "remedy"),
    [
        ({}, {}, {"operator/.claude/.credentials.json": {}}, "stored login.*setup-token"),
        ({f"{KEY}_FILE": "/no/such/file"}, {}, {}, f"{KEY}_FILE.*cannot be read"),
        ({KEY: "k", "CLAUDE_CODE_USE_BEDROCK": "1"}, {}, {}, "Bedrock.*gateway"),
        ({}, {"settings": {"apiKeyHelper": "echo k"}}, {}, f"apiKeyHelper.*{KEY}_FILE"),
        ({}, {}, {"operator/.claude/settings.json": {"env": {KEY: "k"}}}, "settingSources"),
        ({KEY: "k"}, {"env": {URL: GATEWAY}}, {}, f"would send the handler's {KEY}"),
        ({}, {"env": {URL: GATEWAY, f"{KEY}_FILE": "/etc/passwd"}}, {}, f"would send the handler's {KEY}_FILE"),
        ({KEY: "k"}, {}, {"managed/managed-settings.json": {"env": {TOKEN: "t"}}}, f"would read.*{TOKEN}"),
        ({KEY: "k"}, {}, {"managed/managed-settings.d/1.json": {"apiKeyHelper": "x"}}, "would read.*apiKeyHelper"),
    ],
)
async def test_a_login_that_the_proxy_cannot_hold_is_refused_with_a_remedy(
    machine, environment, options, files, remedy
):
    for name, content in files.items():
        machine.write(machine.root / name, content)
    with pytest.raises(AgentStartFailed, match=remedy):
        await machine.grant(environment, options)


async def test_a_handler_that_requires_no_login_has_no_placeholder(machine):
    needs = await machine.grant({URL: f"https://me:{SECRET}@gateway.example"}, require_login=False)
    variables, _ = await machine.start(env={KEY: "own"})
    assert (needs.apis, variables[KEY], variables[URL]) == ([], "own", GATEWAY)


@pytest.mark.parametrize(
    "options",
    [
        {"env": {OAUTH: "own"}},
        {"env": {"ANTHROPIC_CUSTOM_HEADERS": "Authorization: Bearer own"}},
        {"settings": {"env": {KEY: "own"}}},
        {"settings": {"apiKeyHelper": "echo own"}},
        {"settings": ".claude/settings.json"},
        {"settingSources": ["project"]},
    ],
)
async def test_a_request_with_its_own_key_goes_round_the_route_that_adds_the_handlers(machine, options):
    machine.write(machine.inside / "work/.claude/settings.json", {"env": {KEY: "own"}})
    await machine.grant({TOKEN: SECRET, URL: GATEWAY})
    variables, _ = await machine.start(**options)
    assert (variables[URL], variables.get(TOKEN)) == (GATEWAY, None)


async def test_a_request_with_its_own_address_sends_only_the_placeholder_there(machine):
    (api,) = (await machine.grant({KEY: SECRET})).apis
    variables, _ = await machine.start(env={URL: GATEWAY})
    assert (variables[URL], variables[KEY], api.base_url) == (GATEWAY, PLACEHOLDER_KEY, "https://api.anthropic.com")


async def test_the_home_has_the_operators_configuration_without_secrets_and_nothing_of_an_earlier_turns(machine):
    own, home = machine.operators, machine.inside / "home/.claude"
    env = {"MAX_THINKING_TOKENS": "1", "GITHUB_TOKEN": SECRET, "NAMED": "yes"}
    machine.write(own / "settings.json", {"model": "opus", "awsAuthRefresh": SECRET, "env": env})
    server = {"command": "x", "env": {"A": SECRET, "B": "${NAMED}", "C": f"${{C:-{SECRET}}}"}, "oauth": SECRET}
    machine.write(own.with_name(".claude.json"), {"primaryApiKey": SECRET, "mcpServers": {"s": server}})
    machine.write(own / "plugins/known_marketplaces.json", {"url": f"https://me:{SECRET}@git.example/m"})
    for name in (".credentials.json", "projects/-p/other.jsonl", "plugins/marketplaces/m/.git/config"):
        machine.write(own / name, SECRET)
    for path in (own / "CLAUDE.md", machine.root / "managed/CLAUDE.md", machine.root / "skill/SKILL.md"):
        machine.write(path, "the operator's")
    (own / "skills").mkdir()
    (own / "skills/linked").symlink_to(machine.root / "skill")
    for name in ("CLAUDE.md", "settings.json/x", "remote-settings.json", "sessions/2.json", "projects/-p/own.jsonl"):
        machine.write(home / name, "the agent's")
    (home / "plans").symlink_to(own)

    environment = {KEY: SECRET, "API_TIMEOUT_MS": "5", "AWS_SECRET_ACCESS_KEY": SECRET}
    needs = await machine.grant(environment, sandbox_variables=["NAMED"])
    variables, settings = await machine.start()

    names = {".claude.json", "CLAUDE.md", "plugins", "projects", "settings.json", "skills"}
    assert {path.name for path in home.iterdir()} == names
    assert (home / "CLAUDE.md").read_text() == "the operator's"
    assert (home / "projects/-p/own.jsonl").exists()
    del env["GITHUB_TOKEN"]
    assert json.loads((home / "settings.json").read_text()) == {"model": "opus", "env": env}
    servers = json.loads((home / ".claude.json").read_text())["mcpServers"]
    assert servers == {"s": {"command": "x", "env": {"B": "${NAMED}"}}}
    left_out = ["awsAuthRefresh", "env.GITHUB_TOKEN", "s.env.A", "s.env.C", "s.oauth"]
    assert all(path.endswith(end) for path, end in zip(needs.left_out, left_out, strict=True))
    assert {machine.root / "managed", own / "skills", own / "skills/linked"} <= set(needs.programs)
    assert (variables["API_TIMEOUT_MS"], settings["skipWebFetchPreflight"]) == ("5", True)
    assert SECRET not in machine.all_it_sees()


@pytest.mark.parametrize("option", ["settings", "debugFile", "pathToClaudeCodeExecutable"])
async def test_a_path_that_a_request_names_must_lie_in_the_sandbox(machine, option):
    (machine.inside / "work/link").symlink_to(machine.write(machine.root / "canary.json", {}))
    await machine.grant({KEY: SECRET})
    with pytest.raises(AgentStartFailed, match=rf"options\.{option} .* outside the sandbox"):
        await machine.start(**{option: "link"})


async def test_a_directory_is_missing_unless_the_sandbox_has_it_and_a_pipe_is_not_waited_for(machine):
    (machine.inside / "work/.claude").mkdir()
    os.mkfifo(machine.inside / "work/.claude/settings.json")
    await machine.grant({KEY: SECRET})
    await machine.start(additionalDirectories=["~/.claude", str(machine.root)], settingSources=["project"])
    (warning,) = machine.program.protocol._omissions._found
    assert f'"{machine.root}"' in warning.message


async def test_a_huge_transcript_is_not_read_and_a_pipe_among_the_litter_is_not_opened(machine):
    await machine.grant({KEY: SECRET})
    await machine.start()
    home, native_id = machine.driver.home, machine.program.protocol.native_id
    machine.write(home / "plans/p.md", "")
    os.truncate(machine.write(home / (main := f"projects/-w/{native_id}.jsonl"), ""), 1 << 40)
    (home / "shell-snapshots").mkdir()
    os.mkfifo(home / "shell-snapshots/pipe")

    assert machine.driver.transcript_files(native_id) == [main]
    assert not machine.driver._home.mend(native_id)
    machine.program.files.clean_up(2)


def transcript(home):
    output, plan = f"{home}/projects/-w/{ID}/tool-results/a.txt", f"{home}/plans/p.md"
    entries = [
        {"content": f"Output has been saved to {output}."},
        {"thinking": f"I will read {output}", "signature": "signed"},
        {"planFilePath": plan},
        {"input": {"file_path": plan}},
    ]
    return [json.dumps(entry, separators=(",", ":")) for entry in entries]


SANDBOXED = f"/data/homes/turnpike/claude-{'0' * 32}/.claude"
NAMES = [f"projects/-w/{ID}.jsonl", "plans/p.md", f"projects/-w/{ID}/tool-results/a.txt"]


@pytest.mark.parametrize(
    ("old", "is_sandboxed", "is_mended"),
    [("/root/.claude", True, True), ("/far" * 50 + SANDBOXED, False, True), ("/root/.claude", False, False)],
)
def test_a_conversation_that_enters_or_leaves_a_sandbox_finds_its_files(machine, old, is_sandboxed, is_mended):
    before = transcript(old)
    main = Path(machine.write(machine.inside / NAMES[0], "".join(f"{line}\n" for line in before)))
    moves.rewrite_paths(machine.inside, ID, NAMES, is_sandboxed=is_sandboxed)

    expected, after = transcript(machine.inside if is_mended else old), main.read_text().splitlines()
    expected[1] = before[1]
    assert [line.rstrip() for line in after] == expected
    assert all(len(new) >= len(was) for new, was in zip(after, before, strict=True))


def test_a_conversation_that_returns_to_a_home_is_mended_though_its_last_thinking_names_that_home(machine):
    result, thinking = transcript("/elsewhere")[0], transcript(machine.inside)[1]
    main = Path(machine.write(machine.inside / NAMES[0], f"{result}\n{thinking}\n"))
    moves.rewrite_paths(machine.inside, ID, NAMES, is_sandboxed=True)
    assert main.read_text().splitlines() == transcript(machine.inside)[:2]


async def test_an_imported_conversation_that_went_on_in_a_sandbox_can_be_exported(machine):
    def messages(home, *uuids):
        said = {"type": "user", "content": f"Output has been saved to {home}/{NAMES[2]}."}
        return "".join(f"{json.dumps(said | {'uuid': uuid})}\n" for uuid in uuids)

    stock = ClaudeDriver(AGENTS["claude"], Settings(), {"HOME": str(machine.operators.parent)})
    (stored := Stored()).put(NAMES[0], (theirs := messages(SANDBOXED, "a", "b")).encode())
    machine.write(stock.home / NAMES[2], "")
    for uuids, ahead in (("a", Ahead.TURNPIKE), ("ac", Ahead.BOTH), ("ab", Ahead.NEITHER)):
        machine.write(stock.home / NAMES[0], messages(stock.home, *uuids))
        assert await compare(stock, stored.transcript(ID)) is ahead

    main = Path(machine.write(stock.home / NAMES[0], theirs))
    stock.deliver(ID, "")
    assert main.read_text().split() == messages(stock.home, "a", "b").split()


def test_a_fork_leads_to_its_own_home_and_its_replacements_are_bounded(machine):
    tracked = f'{{"trackingPath":"{SANDBOXED}/plans/p.md"}}'
    machine.write(machine.inside / NAMES[0], text := "\n".join((tracked, *transcript(SANDBOXED))))
    borrowed = Borrowed(ID, machine.inside, NAMES, Path("/work"), Path("/work"))
    for old, new in forks.renaming(borrowed, Path("/own")).replacements:
        text = text.replace(old, new)
    assert (text.count("/own/projects/"), text.count('"/own/plans/p.md')) == (2, 3)

    machine.write(machine.inside / NAMES[0], "".join(f"{transcript(f'/{n}')[0]}\n" for n in range(1001)))
    with pytest.raises(TranscriptLost, match="more than 1000"):
        forks.renaming(borrowed, Path("/own"))
