"""Real programs on the handler's own machine."""

import asyncio
import time

import psutil
import pytest

from tests.harness.faults import is_gone
from tests.harness.waiting import until
from turnpike_core.values.units import KiB, MiB
from turnpike_functions.hosts.base import Command, Job, how_it_ended
from turnpike_functions.hosts.lines import Lines
from turnpike_functions.hosts.local import LocalHost


@pytest.fixture
async def job():
    async with LocalHost.open() as host, Job(host) as job:
        yield job


@pytest.fixture
def sh(tmp_path):
    return lambda script, *more, **fields: Command(("/bin/sh", "-c", script), tmp_path, *more, **fields)


async def test_a_command_changes_the_environment_or_replaces_it(job, sh, monkeypatch):
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.setenv("REMOVED", "there")
    script, variables = 'echo "$KEPT,${REMOVED-unset},$ADDED"', {"REMOVED": None, "ADDED": "$(a b)"}
    assert await job.run(sh(script, variables), 30) == (0, b"kept,unset,$(a b)\n")
    assert await job.run(sh(script, variables, inherit=False), 30) == (0, b",unset,$(a b)\n")


async def test_a_program_whose_output_nobody_takes_is_made_to_wait_and_loses_none(job, sh):
    child = await job.spawn(sh("yes $(printf %01000d 0) | head -n 20000; yes oops | head -c 20000000 >&2"))
    await until(lambda: child.unread_bytes > 4 * MiB)
    await asyncio.sleep(0.2)  # Time in which a host that read on would take much more.
    assert child.unread_bytes < 5 * MiB
    lines, count = Lines(child, "It", 1000), 0
    while await lines.next():
        count += 1
    assert (count, len(child.stderr) <= 16 * KiB, child.stderr[-5:]) == (20_000, True, b"oops\n")


async def test_standard_error_comes_in_whole_lines(job, sh):
    child = await job.spawn(sh("printf 'one\\nt' >&2; read go; printf 'wo\\n' >&2"), (heard := []).append)
    await until(lambda: heard)
    child.write(b"\n")
    assert (await child.read(), heard) == (b"", [b"one", b"two"])


async def test_a_daemon_neither_hides_a_programs_exit_nor_outlives_the_job(job, sh):
    scratch = await job.make_scratch()
    status, output = await job.run(sh("setsid sleep 600 & echo $!; exit 3"), 30)
    assert (status, is_gone(int(output)), (scratch / "tmp").is_dir()) == (3, False, True)
    await job.end()
    await until(lambda: is_gone(int(output)))
    assert not scratch.exists()


async def test_a_program_that_never_ends_is_given_up(job, sh):
    with pytest.raises(TimeoutError, match=r"/bin/sh was still running after 0\.1 s"):
        await job.run(sh("exec sleep 600"), 0.1)


@pytest.mark.parametrize("argv", [["/no/such/program"], ["/bin/echo", "a\0b"], ["/bin/echo", "\ud800"]], ids=ascii)
async def test_a_program_that_cannot_start_raises_one_kind_of_error(job, tmp_path, argv):
    with pytest.raises(OSError, match=r"No such file|null byte|surrogate"):
        await job.spawn(Command(argv, tmp_path))


@pytest.mark.parametrize(
    ("script", "words"), [("exit 2", "exited with status 2"), ("kill $$", "was killed by SIGTERM")]
)
async def test_an_exit_is_put_in_words(job, sh, script, words):
    assert how_it_ended((await job.run(sh(script), 30)).status) == words


async def test_a_cancellation_during_the_start_does_not_wait_for_what_the_program_has_started(job, sh, tmp_path):
    before = psutil.Process().children()
    running = asyncio.create_task(job.run(sh("sleep 600 & echo $! > new; mv new pid; wait"), 600))
    while set(psutil.Process().children()) <= set(before):
        await asyncio.sleep(0)
    deadline = time.monotonic() + 30
    while not (tmp_path / "pid").exists() and time.monotonic() < deadline:
        time.sleep(0.01)  # The loop is held, so that the start is still under way.
    running.cancel()
    assert (await asyncio.wait([running], timeout=30))[0]
    await job.end()
    assert is_gone(int((tmp_path / "pid").read_text()))
