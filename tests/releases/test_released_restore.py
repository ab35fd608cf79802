"""The released code restores today's snapshots, including those that hold what it does not know."""

import os
import subprocess
import sys

from tests.harness import workspaces
from tests.harness.workspaces import sh
from tests.releases import test_rolling_upgrade

session, release = workspaces.session, test_rolling_upgrade.release

EXPORT = """
import asyncio, pathlib, sys, nats, turnpike_core
from turnpike_core.blobs import open_blobs
from turnpike_core.settings import Settings
from turnpike_core.snapshots import Snapshot, export

async def main(url, prefix, snapshot, directory):
    async with await nats.connect(url) as client:
        blobs = open_blobs(Settings(prefix=prefix), client)
        await export(Snapshot.model_validate_json(snapshot), blobs, pathlib.Path(directory))

asyncio.run(main(*sys.argv[1:]))
print(turnpike_core.__file__)
"""


async def test_a_snapshot_with_a_worktree_and_names_that_git_refuses(session, release, nats_url):
    await session.turn("a", "git init -q; echo tree > .gitignore; git add .; git commit -qm First")
    await session.turn("a", "git worktree add -q tree; echo work > tree/f; mkdir .Git; touch .Git/f; chmod 600 .Git/f")
    prefix, out = session.blobs._bucket.removesuffix("-blobs"), session.root / "out"
    command = [sys.executable, "-c", EXPORT, nats_url, prefix, session.stored.model_dump_json(), out]
    env = {"PATH": os.environ["PATH"], "HOME": str(session.root)} | release.env
    assert subprocess.check_output(command, env=env, text=True).startswith(str(release.directory))
    assert sh(out, "cat tree/f; git log --format=%s") == "work\nFirst\n"
