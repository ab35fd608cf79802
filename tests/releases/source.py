"""A release's source, taken from git's history, for relays and handlers to run in place of today's."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_FOLDERS = ("core", "relay", "functions", "cli")

# Python imports this as it starts. A package is imported once, so what it notes is what the process goes on to run.
_SITECUSTOMIZE = f"""\
import importlib, os, pathlib

packages = [importlib.import_module(f"turnpike_{{folder}}") for folder in {_FOLDERS}]
pathlib.Path(__file__).with_name(f"imported-{{os.getpid()}}").write_text("\\n".join(p.__path__[0] for p in packages))
"""


class MissingCommit(Exception):
    pass


class Release:
    def __init__(self, commit, directory):
        self.directory = directory
        command = ["git", "archive", commit, "pyproject.toml", *_FOLDERS]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, timeout=60)
        if done.returncode:
            raise MissingCommit(
                f"the released commit {commit} is not in this checkout's history, as in a shallow clone or a source "
                f"archive; use a full clone. git said: {done.stderr.decode().strip()}"
            )
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
            extract(tar, directory)
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.env = {"PYTHONPATH": os.pathsep.join(str(directory / folder) for folder in (*_FOLDERS, ""))}
        """The variables with which a service runs this release."""

    def runs_in(self, service):
        """Whether the service's present process has imported all of its packages from here."""
        noted = self.directory / f"imported-{service.pid}"
        ours = [str(self.directory / folder / f"turnpike_{folder}") for folder in _FOLDERS]
        return noted.exists() and noted.read_text().splitlines() == ours


def extract(tar, directory):
    # Python 3.11.2, which Debian 12 has, knows no filters, and later versions warn if none is chosen.
    tar.extraction_filter = lambda member, _: member
    tar.extractall(directory)
