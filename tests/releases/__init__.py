"""Today's code against releases: the data that they stored, and their processes beside ours.

To add a release, put its commit at the end of `RELEASES`, and commit what this writes to `data/`:

    .venv/bin/python -m tests.releases.record COMMIT

Never record a release again to make a test pass: its users still have the data that it wrote.
"""

from pathlib import Path

RELEASES = ("3ff2384",)
PREFIXES = ("turnpike", "team-b")


def archive_path(commit, prefix):
    return Path(__file__).with_name("data") / commit / f"{prefix}.tar.xz"
