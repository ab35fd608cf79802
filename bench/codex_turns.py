"""Follow-up turns of the real Codex and pi, against each CLI resuming a conversation by itself."""

import asyncio
import subprocess
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import codex_cli_bin
import psutil

from bench.figures import Figure
from bench.rig import Rig, family, rig
from bench.usage import Step, time_and_cpu
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.environment import agent_environment

_PI = Path(__file__).parents[1] / ".tools" / "pi" / "bin" / "pi"


async def codex_turns() -> AsyncIterator[Figure]:
    async with rig(neighbours=True, agents="codex,pi") as ours:
        url = ours.add_model()
        ours.fleet.add_scripted_handler("codex", url, {"agents": "codex"})
        if _PI.exists():
            ours.fleet.add_scripted_handler("pi", url, {"agents": "pi", "pi_executable": str(_PI)})
        await ours.ready()
        bare = partial(_run, ours.cwd, agent_environment(ours.fleet.directory / "bare-home", url))

        codex = (codex_cli_bin.bundled_codex_path(), "exec", "--json", "--skip-git-repo-check", "-s", "workspace-write")
        resume = partial(bare, *codex, "resume", (await bare(*codex))[0]["thread_id"], "-")
        for figure in await _follow_up(ours, "Codex", resume, "`codex exec resume`", at_most=0.6):
            yield figure

        if _PI.exists():
            resume = partial(bare, _PI.with_name("node"), _PI, "--mode", "json", "--session", ours.cwd / "pi.jsonl")
            await resume()
            for figure in await _follow_up(ours, "pi", resume, "`pi --session`"):
                yield figure


async def _run(cwd: Path, environment: dict[str, str], *command: str | Path) -> list[JsonObject]:
    """One turn of a bare CLI, up to its exit."""
    done = await asyncio.to_thread(
        lambda: subprocess.run(command, input=b"hi", cwd=cwd, env=environment, capture_output=True, timeout=120)
    )
    if done.returncode or b'"reply ' not in done.stdout:
        raise RuntimeError(f"a bare turn did not succeed: {done}")
    return [jsonio.loads(line) for line in done.stdout.splitlines()]


async def _follow_up(ours: Rig, title: str, resume: Step, against: str, at_most: float | None = None) -> list[Figure]:
    agent = title.lower()
    await (turn := partial(ours.turn, "follow-up", "hi", agent, iii_context=False))()
    times, cpu = await time_and_cpu(ours, agent, turn, resume, turns=3)
    paused = (process for process in family(ours.fleet.processes[agent]) if process.status() == psutil.STATUS_STOPPED)
    memory = next(paused).memory_full_info()
    return [
        times.figure(f"{title}'s follow-up, time, to {against}", "ms", at_most=at_most),
        cpu.figure(f"{title}'s follow-up, CPU, to {against}", "ms"),
        Figure(f"A warm {title} process", [memory.rss / 1e6], note=f"MB resident, {memory.uss / 1e6:.0f} its own"),
    ]
