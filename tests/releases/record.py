"""`python -m tests.releases.record COMMIT` has that commit's relay and handler act out the story, and archives it."""

import importlib.metadata
import re
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import zstandard

from tests.harness import Fleet, eventually
from tests.harness.disks import contents, paths_in
from tests.harness.git_server import git_server
from tests.releases import PREFIXES, archive, archive_path, story
from tests.releases.source import CHECKOUT, Release

# Transcripts name their directories and are stored with a checksum, so they are made where the path tells nothing.
_ROOT = Path("/tmp/turnpike-release")
# These are the CLIs' own installation, identity and description of this machine. None belongs to a session.
_LEFT_OUT = (
    "home/.claude/.claude.json*",
    "home/.claude/backups",
    "home/.claude/shell-snapshots",
    "home/.codex/config.toml",
    "home/.codex/installation_id",
    "home/.codex/shell_snapshots",
    "home/.codex/skills",
    "home/.codex/tmp",
    "home/tmp/*",
    "**/hooks/*.sample",
)


@click.command()
@click.argument("commit")
def main(commit):
    for prefix in PREFIXES:
        with _new_directory(_ROOT):
            release, folder = Release(commit, _ROOT / "source"), _ROOT / "archive"
            _require_pinned_packages(release)
            with Fleet(_ROOT) as fleet, git_server(folder / "origin") as origin:
                fleet.settings |= story.SETTINGS | {"prefix": prefix}
                handler, answers = _act(fleet, release, origin)
                archive.gather(fleet, handler, answers, folder)
            _leave_out(folder)
            _refuse_traces_of_this_machine(folder)
            archive.pack(folder, file := archive_path(commit, prefix))
        click.echo(f"{file.relative_to(CHECKOUT)}: {file.stat().st_size // 1000} KB")


def _act(fleet, release, origin):
    origin.create("app", story.REPO_FILES)
    relay = fleet.add_relay("forgetful", env=release.env, session_retention_seconds=1)
    handler = fleet.add_handler("handler", env=release.env | story.git_env(origin))
    assert release.runs_in(relay)
    assert release.runs_in(handler)
    caller = fleet.caller()
    story.let_sessions_expire(caller)
    relay.stop()

    relay = fleet.add_relay("relay", env=release.env)
    assert release.runs_in(relay)
    caller.wait_for_function("turnpike::fleet")
    caller.call("configuration::set", {"id": fleet.settings["prefix"], "value": story.LIVE_SETTINGS})
    eventually(lambda: story.pool_limits(caller).get("batch"))
    told = story.Story(caller)
    told.run_turns(fleet.model)
    handler.stop()
    told.queue_turns()

    eventually(lambda: caller.call("turnpike::fleet")["delivery_lag_ms"] == 0)
    answers = {
        "requests": told.requests,
        "calls": [(*question, caller.call(*question)) for question in told.questions()],
        "counters": story.counters(relay),
    }
    relay.stop()
    return handler, answers


def _require_pinned_packages(release):
    for name, version in re.findall(r'"([\w-]+)==([\w.]+)"', (release.directory / "pyproject.toml").read_text()):
        if importlib.metadata.version(name) != version:
            raise click.ClickException(f"the release pins {name} {version}; record it where that is installed")


def _leave_out(folder):
    for pattern in _LEFT_OUT:
        for path in [*(folder / "handler").glob(pattern), *(folder / "origin").glob(pattern)]:
            # A workspace is kept whole, since its marker says that it equals its snapshot.
            if "workspaces" not in path.parts:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _refuse_traces_of_this_machine(folder):
    found = {str(path): data for path, data in contents(paths_in(folder))}
    found |= {str(path): bytes(path.readlink()) for path in paths_in(folder) if path.is_symlink()}
    for key, stored in archive.decode((folder / "redis.json").read_text()).items():
        for field, value in stored["items"] if stored["type"] == "hash" else ():
            with suppress(zstandard.ZstdError, TypeError):
                found[f"{key} {field}"] = zstandard.decompress(value)
    for trace in filter(None, (CHECKOUT, sys.prefix, f"{Path.home()}/", socket.gethostname(), archive.BOOT)):
        pattern = re.compile(rb"(?<![\w+/])%s(?:(?<=/)|(?![\w+]))" % re.escape(str(trace).encode()))
        # Compressed bytes can spell a short host name by chance.
        if places := [place for place, data in found.items() if b"\0" not in data and pattern.search(data)]:
            raise click.ClickException(f"the recording holds {trace}, in {', '.join(places)}")


@contextmanager
def _new_directory(path):
    path.mkdir(mode=0o700)
    try:
        yield
    finally:
        shutil.rmtree(path)


if __name__ == "__main__":
    main()
