"""A Claude Code process that is started before its session is known."""

import asyncio
import json
import subprocess
from dataclasses import replace

import pytest

from tests.harness.agents import Listener
from tests.harness.files import write
from tests.harness.waiting import until
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.test_claude_steering import message
from turnpike_core.errors import AgentStartFailed
from turnpike_dev.model import script

PROJECT = {"options": {"settingSources": ["project"]}}


async def test_the_model_and_its_commands_get_from_a_spare_what_they_get_from_a_new_process(rig):
    write(rig.cwd / "CLAUDE.md", "PLUM")
    write(rig.cwd / ".claude/skills/peel/SKILL.md", "---\nname: peel\ndescription: QUINCE\n---\n")
    hook = {"hooks": [{"type": "command", "command": "echo MEDLAR in $PWD"}]}
    write(rig.cwd / ".claude/settings.json", json.dumps({"hooks": {"SessionStart": [hook]}}))
    subprocess.run("git init -q && git add . && git commit -qm DAMSON", shell=True, cwd=rig.cwd, check=True)

    def resolve(prompt, appended, **fields):
        request = PROJECT | {"append_system_prompt": appended}
        return rig.resolve(prompt, request=request, model="claude-sonnet-4-5", iii_context="SLOE", **fields)

    async def seen_from(process):
        rig.model.reset()
        await process.run(turn, listener := Listener())
        (mode,) = (line["permissionMode"] for line in listener.lines if line.get("subtype") == "init")
        variables = dict(entry.split("=", 1) for entry in (rig.root / "env").read_text().split("\0")[:-1])
        assert variables.pop("III_AGENT_TAG") == rig.job.tree.environment()["III_AGENT_TAG"]
        del variables["CLAUDE_CODE_MESSAGING_TOKEN"]
        seen = json.dumps([rig.model.requests[0], mode, variables], indent=1, sort_keys=True)
        for own in (process.native_id, str(rig.scratch), f'"{process.pid}"', f"/{process.pid}.sock"):
            seen = seen.replace(own, "")
        return seen

    turn = resolve(script({"shell": f"env -0 > {rig.root}/env"}), "BULLACE")
    spare = await rig.start_spare(like=resolve("EARLIER", "EARLIER", cwd=rig.root))
    await spare.assign(turn)
    from_spare = await seen_from(spare)
    assert from_spare == await seen_from(await rig.start(turn))
    assert all(word in from_spare for word in ("PLUM", "QUINCE", f"MEDLAR in {rig.cwd}", "DAMSON", "SLOE", "BULLACE"))


async def test_a_turn_on_a_spare_is_gated_steered_stopped_and_metered(rig):
    turn = rig.resolve(script({"shell": "touch denied", "hold": "first"}), config={"approval_gate": True})
    spare, listener = await rig.start_spare(like=turn), Listener(lambda function_id, args: "not today")
    await spare.assign(turn)
    running = asyncio.create_task(spare.run(turn, listener))
    await until(lambda: rig.model.held("first"))
    spare.steer(message(script({"hold": "steered"})))
    rig.model.release("first")
    await until(lambda: rig.model.held("steered"))
    spare.interrupt()
    outcome = (await running).outcome
    assert (outcome.stop_reason, outcome.cost_usd) == ("aborted", pytest.approx(0.0006))
    assert (listener.asked, listener.lines[0]["subtype"]) == (["claude-code::Bash"], "init")
    assert not (rig.cwd / "denied").exists()


async def test_a_spare_that_refuses_its_session_says_why_and_leaves_nothing(rig):
    write(rig.cwd / ".claude/settings.json", '{"env": {"TZ": "UTC"}}')
    spare = await rig.start_spare(like=(turn := rig.resolve(request=PROJECT)))
    with pytest.raises(AgentStartFailed, match="project_settings_not_claimable"):
        await spare.assign(turn)
    left = {path.parent.name for path in rig.driver.home.glob("*/*")}
    assert (left - {"backups", "plugins"}, rig.scratch.exists(), rig.model.requests) == (set(), False, [])


@pytest.mark.parametrize(
    ("our_seconds", "turns_seconds", "error"), [(0, None, AgentStartFailed), (60, 0, TimeoutError)]
)
async def test_a_silent_spare_is_ended_in_time_or_with_its_turn(rig, monkeypatch, our_seconds, turns_seconds, error):
    monkeypatch.setattr("turnpike_functions.running_agent._WAKE_SECONDS", our_seconds)
    spare = await rig.start_spare(like=(turn := rig.resolve(config=rig.fake_cli("pass"))))
    cli = rig.cli()
    with pytest.raises(error):
        async with asyncio.timeout(turns_seconds):
            await spare.assign(turn)
    assert (cli.is_running(), rig.scratch.exists()) == (False, False)


async def test_a_spare_serves_only_turns_that_would_start_the_cli_as_it_was_started(rig):
    kind, config = rig.driver.spare_kind, rig.fake_cli("pass")

    def resolve(**fields):
        return rig.resolve(**{"config": config} | fields)

    plain = resolve()
    assert kind(plain) == kind(resolve(request={"append_system_prompt": "more"}, cwd=rig.root))
    for other in (
        resolve(model="other"),
        resolve(iii_context="the bus"),
        resolve(waits_for_input=True),
        resolve(budget_usd=1.0),
        resolve(config=config | {"approval_gate": True}),
        resolve(request={"disallowed_tools": ["Write"]}),
        resolve(request={"system_prompt": "other"}),
        resolve(live={"options": {"env": {"ANTHROPIC_API_KEY": "other"}}}),
    ):
        assert kind(other) not in (None, kind(plain))

    home = rig.driver.home
    changes = {rig.root / "fake": "", home / ".credentials.json": "{}", home / ".claude.json": '{"primaryApiKey": "k"}'}
    for file, text in changes.items():
        before = kind(plain)
        file.write_text(text)
        assert kind(plain) != before, file

    (link := rig.root / "link").symlink_to(rig.cwd)
    assert kind(replace(plain, cwd=link)) is None
    assert kind(resolve(request={"allowed_tools": ["Bash(" + "x" * 20_000 + ")"]})) is None
    helper = {"description": "helps", "prompt": "Help"}
    assert kind(resolve(request={"options": {"agents": {"helper": helper}}}))
    servers = [{"own": {"command": "./server", "env": {"TOKEN": "mine"}}}]
    for options in ({"env": {"TOKEN": "mine"}}, {"agents": {"helper": helper | {"mcpServers": servers}}}):
        assert kind(resolve(request={"options": options})) is None
    for options in (
        {"settingSources": ["user"]},
        {"settings": {"permissions": {"additionalDirectories": ["../library"]}}},
        {"mcpServers": {"local": {"command": "./server"}}},
        {"additionalDirectories": [".."]},
    ):
        assert kind(resolve(live={"options": options})) is None, options
