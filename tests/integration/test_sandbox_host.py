"""Real programs under bubblewrap, as a user without privileges."""

import ctypes
import errno
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from tests.harness import own_process
from tests.harness.faults import answers_of, are_gone, descendants
from tests.harness.sandbox import BWRAP
from tests.harness.waiting import until
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_functions.hosts import choice
from turnpike_functions.hosts.base import Command, Job, how_it_ended
from turnpike_functions.hosts.grant import Grant, Needs
from turnpike_functions.hosts.sandbox import child as sandboxed_child
from turnpike_functions.hosts.sandbox import proof

pytestmark = pytest.mark.tools


@asynccontextmanager
async def opened(directory, file=None, **settings):
    defaults = {"isolation": "sandbox", "bwrap_executable": str(BWRAP), "data_dir": directory / "data"}
    choice.prepare_process(settings := Settings(**defaults | settings))
    async with choice.open_host(Configuration(settings, file=file)) as host:
        yield host


@asynccontextmanager
async def session(directory, programs=(), **settings):
    async with opened(directory, **settings) as host:
        assert await host.problem() is None
        (workspace := host.settings.workspaces_dir / "one").mkdir()
        async with Job(host, Grant(workspace=workspace, needs=Needs(programs))) as job:
            yield job


def sh(job, script, *more, **fields):
    return Command(("/bin/sh", "-c", script), job.grant.workspace, *more, **fields)


def in_own_process(scenario):
    return lambda: own_process.run(scenario)


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@in_own_process
async def test_links_work_inside_and_neither_the_handler_nor_its_children_follow_them(directory):
    (canary := directory / "canary").write_text("outside")
    (shared := directory / "shared").mkdir()
    async with session(directory, sandbox_mounts=[f"{shared}:rw"]) as job:
        places = [job.grant.workspace, await job.make_scratch(), shared]
        script = f"echo inside > file; ln -s file near; ln -s {canary} far; ln -s {directory} up; cat near"
        for place in places:
            assert await job.run(sh(job, f"cd {place}; {script}"), 30) == (0, b"inside\n")
            assert (place / "far").readlink() == canary
            for path in (place / "far", place / "up" / "canary"):
                with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
                    path.read_text()
                assert subprocess.run(["cat", path], capture_output=True).stdout == b""
        assert job.shown(shared / "near") == shared / "file"
        with pytest.raises(PermissionError, match="outside the sandbox"):
            job.shown(shared / "far")


@in_own_process
async def test_a_cache_that_was_deleted_from_outside_is_shielded_again(directory):
    outside = subprocess.Popen(["sh", "-c", f"read go; rm -rf {directory}/data"], stdin=subprocess.PIPE)
    async with session(directory) as job:
        outside.communicate(b"\n", 30)
        job.grant.workspace.mkdir(parents=True)
        assert await job.run(sh(job, "echo x > file; ln -s file link; cat link"), 30) == (0, b"x\n")
        assert ((job.grant.workspace / "file").exists(), (job.grant.workspace / "link").exists()) == (True, False)


@in_own_process
async def test_only_what_is_granted_is_writable_and_a_program_is_found_through_its_links(directory):
    tool = program(directory / "package" / "tool", "echo ran")
    (neighbour := directory / "package" / "neighbour").touch()
    (directory / "bin").symlink_to("package")
    (directory / "data").symlink_to(disk := directory / "disk")
    (mounted := directory / "mounted").mkdir(), disk.mkdir()
    async with session(directory, [directory / "bin" / "tool"], sandbox_mounts=[str(mounted)]) as job:
        assert await job.run(Command([str(directory / "bin" / "tool")], job.grant.workspace), 30) == (0, b"ran\n")
        places = f"/ /dev /usr /etc {mounted} {tool} {neighbour} /tmp /var/tmp /dev/shm ."
        _, output = await job.run(sh(job, f"for place in {places}; do test -w $place && echo $place; done"), 30)
        assert output.split() == [b"/tmp", b"/var/tmp", b"/dev/shm", b"."]


@in_own_process
async def test_variables_reach_the_program_alone_and_the_handlers_only_by_name(directory):
    os.environ.update(SECRET="secret", NAMED="named", REMOVED="there")
    async with session(directory, sandbox_variables=["NAMED", "REMOVED"]) as job:
        script = 'echo "${SECRET-unset},$NAMED,${REMOVED-unset},$ADDED"; cat /proc/1/environ /proc/1/cmdline'
        _, output = await job.run(sh(job, script, {"REMOVED": None, "ADDED": "$(a b)"}), 30)
        own, _, bubblewraps = output.partition(b"\n")
        assert own == b"unset,named,unset,$(a b)"
        assert (b"--unshare-net" in bubblewraps, b"$(a b)" in bubblewraps) == (True, False)


@in_own_process
async def test_a_program_has_no_use_of_what_namespaces_leave_shared(directory):
    add_key, keyctl = {"x86_64": (248, 250), "aarch64": (217, 219)}[os.uname().machine]
    call = ctypes.CDLL(None).syscall
    call(keyctl, 1, None)  # This process gets a new, empty session keyring, which its children inherit.
    key = call(add_key, b"user", b"canary", b"secret", 6, -3)
    script = f"""
import ctypes, os
call, found = ctypes.CDLL(None, use_errno=True).syscall, ctypes.create_string_buffer(120)
for asked in ({keyctl}, 11, {key}, found, 9), ({add_key}, b"user", b"note", b"x", 1, -3), (425, 1, found):
    print(call(*asked), ctypes.get_errno())
print(ctypes.CDLL(None, use_errno=True).socket({socket.AF_VSOCK:d}, 1, 0), ctypes.get_errno())
print(*sorted(os.listdir("/proc/self/fd")), *[line for line in open("/proc/self/status") if "CapPrm" in line], end="")
"""
    async with session(directory) as job:
        _, output = await job.run(Command([sys.executable, "-ISc", script], Path("/"), merge_stderr=True), 30)
    assert output.decode().splitlines() == [f"-1 {errno.ENOSYS}"] * 4 + ["0 1 2 3 CapPrm:\t" + "0" * 16]


@in_own_process
async def test_a_writable_mount_may_be_a_file(directory):
    (file := directory / "log").touch()
    async with session(directory, sandbox_mounts=[f"{file}:rw"]) as job:
        await job.run(sh(job, f"echo written >> {file}"), 30)
    assert file.read_text() == "written\n"


@in_own_process
async def test_a_host_needs_the_operators_mounts_to_start_a_command_but_not_the_agents_cli(directory):
    (mounted := directory / "mounted").mkdir()
    cli = program(directory / "bin" / "cli", "true")
    async with session(directory, [cli], sandbox_mounts=[str(mounted)]) as job:
        cli.unlink()
        assert await job.run(sh(job, "echo checked"), 30) == (0, b"checked\n")
        mounted.rmdir()
        with pytest.raises(OSError, match="did not start"):
            await job.spawn(sh(job, "true"))
        assert "mount it, or take it out" in await job.host.problem()
        mounted.mkdir()
        assert await job.host.problem() is None


@in_own_process
async def test_no_mount_shows_other_sessions_or_lets_a_sandbox_change_what_the_handler_runs(directory):
    for folder in ("data/homes", "tools/bin", "modules", "home/.config", "home/.ssh", "run"):
        (directory / folder).mkdir(parents=True)
    (directory / "modules" / "bwrap").symlink_to(BWRAP)
    os.environ["PATH"] += f":{directory}/tools/bin"
    os.environ["SSH_AUTH_SOCK"] = f"{directory}/run/agent"
    for mount, words, more in [
        (f"{directory}/data/homes", "a part of data_dir", {}),
        ("/proc/self", "a part of the machine's processes", {}),
        ("/etc", 'would cover its own "/etc/gitconfig"', {}),
        (f"{directory}/run", "the handler's ssh agent", {}),
        (f"{directory}/tools", "Redis's socket", {"redis_url": f"unix://{directory}/tools/redis"}),
        (f"{directory}/tools:rw", "could change a directory on the handler's PATH", {}),
        (f"{directory}/modules:rw", "could change bubblewrap", {"bwrap_executable": f"{directory}/modules/bwrap"}),
        (f"{directory}/home/.config:rw", "could change the configuration of the handler's git", {}),
        (f"{directory}/home/.ssh:rw", "could change the configuration of the handler's ssh", {}),
    ]:
        async with opened(directory, sandbox_mounts=[mount], **more) as host:
            assert words in str(await host.problem()), mount
    async with session(directory, [directory / "home"]) as job:
        with pytest.raises(OSError, match="would see the handler's home"):
            await job.spawn(sh(job, "true"))
    os.environ["PATH"] += ":"
    async with opened(directory) as host:
        assert "relative entry" in await host.problem()


@in_own_process
async def test_signals_reach_the_program_and_its_end_is_put_in_words(directory):
    async with session(directory) as job:
        child = await job.spawn(sh(job, "trap 'echo heard; exit 3' INT; echo ready; while sleep 0.01; do :; done"))
        assert await child.read() == b"ready\n"
        child.send_signal(signal.SIGINT)
        assert (await child.read(), await child.read(), child.status) == (b"heard\n", b"", 3)
        assert how_it_ended((await job.run(sh(job, "kill $$"), 30)).status) == "was killed by SIGTERM"
        assert await job.run(sh(job, "yes | head -n 1", merge_stderr=True), 30) == (0, b"y\n")


@in_own_process
async def test_a_daemon_that_hides_is_listed_and_ends_with_the_job(directory):
    async with session(directory) as job:
        await job.spawn(sh(job, "(env -i setsid sleep 612 &); exec cat"))

        async def is_listed():
            return await job.tree.commands() == ["sleep 612"]

        await until(is_listed)
        (daemon,) = [child for child, name in answers_of(descendants(), "name").items() if name == "sleep"]
        await job.end()
        assert are_gone([daemon])


@in_own_process
async def test_a_program_that_cannot_start_raises_as_on_the_plain_host_and_leaks_nothing(directory):
    async with session(directory) as job:
        before = psutil.Process().num_fds()
        for argv, cwd, words in [
            (["/no/such/program"], "/", "No such file or directory in the sandbox: '/no/such/program'"),
            (["/bin/true"], "/no/such/place", "/no/such/place"),
            (["/bin/echo", "a\0b"], "/", "null byte"),
            (["/bin/echo", "\ud800"], "/", "surrogate"),
            (["/bin/echo", "x" * 200_000], "/", "too long"),
        ]:
            with pytest.raises(OSError, match=words):
                await job.spawn(Command(argv, Path(cwd)))
        await job.run(sh(job, "true"), 30)
        socket.recv_fds = lambda channel, size, _, receive=socket.recv_fds: receive(channel, size, 2)
        with pytest.raises(OSError, match="too many open files"):
            await job.spawn(sh(job, "true"))
        await job.end()
        await until(lambda: psutil.Process().num_fds() == before)


@in_own_process
async def test_a_sandbox_that_does_not_hold_says_how_to_mend_it(directory):
    sandboxed_child._START_SECONDS = 1
    (directory / "rw" / "inner").mkdir(parents=True)
    leaky = f'for word; do shift; [ "$word" = --unshare-net ] || set -- "$@" "$word"; done; exec {BWRAP} "$@"'
    for settings, words in [
        ({"bwrap_executable": "no-such-bwrap"}, "install bubblewrap"),
        ({"bwrap_executable": str(program(directory / "a", "echo no /proc >&2; exit 1"))}, "no /proc; it needs"),
        ({"bwrap_executable": str(program(directory / "b", "exec sleep 600"))}, "did not start within 1 s"),
        ({"sandbox_mounts": [str(directory / "missing")]}, "mount it, or take it out"),
        ({"sandbox_mounts": [str(directory)]}, "would see data_dir"),
        ({"sandbox_mounts": [str(directory / "home")]}, "would see the handler's home"),
        ({"sandbox_mounts": [f"{directory}/rw/inner", f"{directory}/rw:rw"]}, "keep them apart"),
        ({"sandbox_mounts": [f"{directory}/rw"], "file": directory / "rw" / "config.yaml"}, "see the configuration"),
    ]:
        async with opened(directory, **settings) as host:
            assert words in await host.problem()
    sandboxed_child._START_SECONDS = 60
    with_network = program(directory / "c", leaky)
    async with opened(directory, bwrap_executable=str(with_network)) as host:
        assert "can reach the machine's network" in await host.problem()


def test_root_is_refused(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "run it as another user" in proof.unfit_process()
