"""`turnpike demo`, the web page and a batch, as somebody meets them who has only installed the package."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import eventually, script
from tests.harness.faults import answers_of
from tests.harness.fleet import fetch
from tests.harness.tools import NEWEST

CHECKOUT = Path(__file__).parents[3]


def needed_by(requirements, extras=frozenset()):
    """The installed distributions that the requirements lead to."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            yield canonicalize_name(requirement.name)
            yield from needed_by(metadata.requires(requirement.name), requirement.extras)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The command from a built wheel, in a new environment that borrows the runtime dependencies and no others."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    (wheel,), home = tmp_path.glob("*.whl"), tmp_path / "venv"
    venv.create(home, symlinks=True)
    install = ["pip", "install", "--offline", "--no-cache", "--no-deps", "--compile-bytecode", wheel]
    subprocess.run([sys.executable, "-m", "uv", *install, "--python", home / "bin" / "python"], check=True)

    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (ours,) = metadata.distributions(path=[str(packages)])
    for dependency in map(metadata.distribution, set(needed_by(ours.requires))):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(dependency.locate_file(name))
    assert not {"codex_cli_bin", "iii", "pytest", "boto3"} & {path.name for path in packages.iterdir()}
    return [home / "bin" / "turnpike"]


@pytest.mark.xdist_group("wheel")
def test_the_demo_runs_from_a_wheel_and_leaves_nothing(installed, new_shell, nowhere):
    # None of this may reach the demo's own fleet.
    shell = new_shell(
        {"engine_url": f"ws://{nowhere}", "redis_url": f"redis://{nowhere}", "pool": "other"}, program=installed
    )
    (shell.cwd / "config.yaml").write_text("another: program's")

    screen = shell.run("demo", terminal=True, env={"ANTHROPIC_BASE_URL": f"http://{nowhere}"}).screen

    story = [
        *("The model is scripted", "└ plum, noted on A", "done · handler A"),
        *("● Bash cat note.txt", "└ plum, noted on A", "done · handler B"),
        *("└ step 1 on B", "└ step 2 on C", "done · handler C"),
        *("? Bash needs approval", "No handler is left", "allowed", "└ released on D", "done · handler D"),
    ]
    for words in story:
        assert words in screen
        screen = screen.partition(words)[2]
    eventually(lambda: not shell.leftovers())
    assert [path.name for path in shell.home.rglob("*")] == ["tmp"]


@pytest.mark.xdist_group("wheel")
def test_a_batch_and_the_web_page_work_from_a_wheel(installed, fleet, new_shell):
    fleet.add_services(agents="claude")
    port, token = fleet.local.reserve_port(), "a-token-of-the-page"
    shell = new_shell(fleet.settings, program=installed)
    web = shell.start("web", "--port", port, "--web-token", token)
    row = {"name": "plum", "prompt": script({"shell": "echo PLUM > note.txt"}), "check": "grep PLUM note.txt"}
    (shell.cwd / "rows.yaml").write_text(yaml.safe_dump([row]))

    shell.run("batch", "rows.yaml", "--permission-mode", "bypassPermissions", "--out", "out")

    assert "+PLUM" in (shell.cwd / "out/patches/plum.patch").read_text()
    web.wait_for("serving the page")
    status, html = fetch(address := f"http://127.0.0.1:{port}", token)
    assert (status, "echo PLUM" in html) == (200, True)
    files = {path.name: path.read_text() for path in (CHECKOUT / "cli/turnpike_web/static").iterdir()}
    named = re.findall(r'"/static/([^"]+)"', html)
    assert {".css", ".js"} <= {Path(name).suffix for name in named}
    for name in {*named, *files}:
        assert fetch(f"{address}/static/{name}", token) == (200, files[name])
    web.process.send_signal(signal.SIGTERM)
    web.finish()


@pytest.mark.tools
def test_the_demo_runs_on_the_newest_servers_and_python(new_shell):
    """The newest Valkey has a chaos run."""
    shell = new_shell({}, program=[NEWEST / "venv" / "bin" / "turnpike"])
    path = os.pathsep.join([str(NEWEST / "redis" / "bin"), str(NEWEST / "bin"), shell.environment["PATH"]])

    demo = shell.start("demo", env={"PATH": path})

    def newest_servers():
        with contextlib.suppress(psutil.Error):
            programs = [Path(process.exe()) for process in shell.leftovers() if "-server" in process.name()]
            return len(programs) == 2 and all(program.is_relative_to(NEWEST.resolve()) for program in programs)

    eventually(newest_servers)
    assert "step 2 on C" in demo.finish(0).out


def test_a_demo_that_is_cut_short_cleans_up_too(new_shell):
    shell = new_shell({})
    demo = shell.start("demo")
    eventually(lambda: "nats-server" in answers_of(shell.leftovers(), "name").values())

    demo.process.send_signal(signal.SIGTERM)

    demo.finish(130)
    eventually(lambda: not shell.leftovers())
    assert not any((shell.home / "tmp").iterdir())
