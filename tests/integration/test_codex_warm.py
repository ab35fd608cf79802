"""When Codex's app-server serves a further turn, and what it holds meanwhile."""

import fcntl
import shutil
from dataclasses import replace

import pytest

from tests.harness.agents import Listener
from tests.harness.files import write
from tests.harness.media import PNG
from tests.integration.codex_rig import Judge, program
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.errors import TurnFailed
from turnpike_dev.model import script
from turnpike_functions.agents.protocol import Allow, Deny, Later
from turnpike_functions.turn.prompts import Steer


async def first_turn(rig, prompt="hi", listener=None, **fields):
    """The process, which is left running, and a turn like its first."""
    process = await rig.start(turn := rig.resolve(prompt, **fields))
    assert (await process.run(turn, listener)).outcome.is_success
    await rig.at_rest(process)
    return process, lambda prompt="hi", **more: rig.resolve(prompt, native_id=process.native_id, **fields | more)


def trust(folder, level):
    return f'[projects."{folder}"]\ntrust_level = "{level}"\n'


async def test_each_turn_has_its_own_gate_images_schema_skills_and_messages(rig, model):
    def write_instructions(word):
        for folder in (rig.cwd / ".agents", rig.driver.home, rig.driver.home.parent / ".agents"):
            name = f"skill-{len(str(folder))}"
            write(folder / "skills" / name / "SKILL.md", f"---\nname: {name}\ndescription: {word}\n---\n")
        write(rig.driver.home / "AGENTS.md", word)

    write_instructions("QUINCE")
    asking = {"is_gated": True, "waits_for_input": True}
    process, again = await first_turn(rig, script({"shell": "true"}), first := Judge(), **asking)
    write_instructions("MEDLAR")
    request = {"images": [f"data:image/png;base64,{PNG}"], "output_schema": {"type": "object"}}
    turn = again(script({"shell": "touch denied"}), request=request)
    assert await rig.keeps(process, turn)
    outcome = (await process.run(turn, second := Judge(lambda asked: Deny("no")))).outcome

    assert (first.calls, second.calls) == tuple([("codex::shell", {"command": c})] for c in ("true", "touch denied"))
    assert ([warning.code for warning in outcome.warnings], (rig.cwd / "denied").exists()) == (["tool_denied"], False)
    assert [model.requests[-1].text.count(words) for words in ("MEDLAR", '"input_image"', "json_schema")] == [4, 1, 1]

    assert await rig.keeps(process, again())
    outcome = (await process.run(again(), heard := Listener())).outcome
    assert (outcome.warnings, outcome.usage["input_tokens"], outcome.tokens["input_tokens"]) == ([], 500, 100)
    assert [line["type"] for line in heard.lines] == [
        "thread.started",
        "turn.started",
        "item.completed",
        "turn.completed",
    ]
    assert (heard.lines[2]["item"]["id"], "json_schema" in model.requests[-1].text) == ("item_0", False)

    def steer_then_put_off(asked):
        if asked.args["command"] == "touch later":
            return Later()
        process.steer(Steer("id", again("ASIDE SLOE").spec))
        return Allow()

    turn = again(script({"shell": "true"}, {"shell": "touch later"}))
    assert await rig.keeps(process, turn)
    ending = await process.run(turn, Judge(steer_then_put_off))
    assert (ending.unfinished, process.reusable, "SLOE" in model.requests[-1].text) == (True, False, True)


async def test_whatever_an_open_thread_would_not_take_in_starts_a_new_process(rig):
    process, again = await first_turn(rig)
    home, rollout = rig.driver.home, rig.rollout(process.native_id)
    stored = rollout.read_bytes()

    async def is_kept(turn):
        return process.suits(turn) and bool(await process.prepare_again(rig.driver, turn))

    rig.configure_home(trust("/another/session", "untrusted") + trust(rig.cwd, "trusted"))
    assert await is_kept(again())
    (rig.cwd / "work-of-the-agent").touch()
    requests = [
        {"sandbox_mode": "read-only"},
        {"reasoning_effort": "high"},
        {"codex_config": {"model_verbosity": "low"}},
    ]
    for fields in (
        *({"request": request} for request in (*requests, {"additional_directories": ["more"]})),
        *({"model": "gpt-5.4"}, {"cwd": rig.root}, {"is_gated": True}, {"continuing": True}, {"iii_context": "BUS"}),
    ):
        assert not await is_kept(again(**fields)), fields
    assert not await is_kept(replace(again(), native_id=None))
    assert not await is_kept(again())  # The rollout has been told of the iii context, and now of its withdrawal.
    rollout.write_bytes(stored)

    for path in (
        *(rig.cwd / name for name in ("AGENTS.md", "../AGENTS.override.md", ".codex/rules/a.rules", ".git/HEAD")),
        *(home / name for name in ("auth.json", ".env", "hooks.json", "rules/a.rules", "../.bashrc")),
    ):
        write(path, "")
        assert not await is_kept(again()), path
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
        assert await is_kept(again()), path
    settings = (home / "config.toml").read_text()
    for changed in (f'model_verbosity = "low"\n{settings}', settings + trust(rig.root, "untrusted")):
        write(home / "config.toml", changed)
        assert not await is_kept(again()), changed
    write(home / "config.toml", settings)
    assert await is_kept(again())

    shutil.copy(rollout, rig.root / "restored").replace(rollout)
    assert not await is_kept(again())


async def test_a_paused_process_keeps_nobody_from_its_home_or_its_thread_and_may_die_or_hang(rig, monkeypatch):
    process, again = await first_turn(rig)
    (paused := rig.cli()).suspend()
    assert process.reusable

    other = await rig.start(again())
    assert (await other.run(again())).outcome.result == "reply 2"

    await rig.at_rest(other)
    renewed = await other.prepare_again(rig.driver, again())
    rig.cli().kill()
    with pytest.raises(TurnFailed, match="SIGKILL"):
        await other.renew(renewed)
    renewed = await process.prepare_again(rig.driver, again())
    monkeypatch.setattr("turnpike_functions.running_agent._WAKE_SECONDS", 0.1)
    with pytest.raises(TimeoutError):
        await process.renew(renewed)
    assert paused.is_running()


@pytest.mark.parametrize("what", ["a script", "a lock on the home"])
async def test_a_process_is_not_kept_with_work_that_would_outlast_its_turn(rig, what):
    if what == "a script":
        waiting = '// @exec: {"yield_time_ms": 1}\nawait new Promise((done) => setTimeout(done, 600_000))'
        process, _ = await first_turn(rig, script(program(waiting), {"text": "done"}), model="gpt-6-sol")
    else:
        write(lock := rig.driver.home / ".tmp" / "plugins.sync.lock", "")
        with lock.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            process, _ = await first_turn(rig)
    assert (process.protocol._is_idle, process.reusable) == (True, False)
