"""A machine on which a stock worker runs the bare CLIs and keeps its records in the engine's state."""

import contextlib
import json
import os
import subprocess
import time
from unittest import mock

import codex_cli_bin
from click.testing import CliRunner

from tests.harness import scaled
from turnpike_cli.main import main
from turnpike_dev.environment import agent_environment
from turnpike_dev.services import settings_environment
from turnpike_functions.agents.claude.sdk import BUNDLED_CLI

CLIS = {"claude": BUNDLED_CLI, "codex": codex_cli_bin.bundled_codex_path()}
ID_FIELDS = {"claude": "claude_session_id", "codex": "codex_thread_id"}


class StockMachine:
    def __init__(self, directory, fleet, caller):
        self.caller = caller
        self.home, self.cwd = directory / "home", directory / "worker"
        self.cwd.mkdir(parents=True)
        self.environment = agent_environment(self.home, fleet.model.url)
        (self.home / ".gitconfig").write_text("[safe]\ndirectory = *\n")  # A sandboxed handler may be another user.
        self.settings = settings_environment(fleet.settings)

    def record(self, session):
        return self.caller.call("state::get", {"scope": f"{session.agent}_sessions", "key": session.id})

    def save(self, session, **fields):
        """Write a record as the stock worker does, over the one that it finds."""
        new = {"session_id": session.id, ID_FIELDS[session.agent]: None, "cwd": "", "model": "", "turns": 0}
        ended = {"status": "done", "updated_at_ms": time.time_ns() // 1_000_000}
        record = (self.record(session) or new | {"usage": None}) | ended | fields
        self.caller.call("state::set", {"scope": f"{session.agent}_sessions", "key": session.id, "value": record})
        return record

    def run(self, session, prompt, *flags):
        """One turn. Returns the agent's answer."""
        record = self.record(session) or {}
        prior = record.get(ID_FIELDS[session.agent])
        if session.agent == "claude":
            flags = ["-p", "--output-format=json", *flags, *(["--resume", prior] if prior else [])]
            (result,) = self._lines([CLIS["claude"], *flags], prompt)
            answer = result["result"]
            fields = {"claude_session_id": result["session_id"], "total_cost_usd": result["total_cost_usd"]}
        else:
            flags = ["exec", "--json", "--skip-git-repo-check", *(["resume", prior] if prior else [])]
            started, *_, message, _ = self._lines([CLIS["codex"], *flags], prompt)
            answer, fields = message["item"]["text"], {"codex_thread_id": started["thread_id"]}
        self.save(session, turns=record.get("turns", 0) + 1, **fields)
        return answer

    def transcripts(self):
        folders = self.home / ".claude/projects", self.home / ".codex/sessions"
        return {path: path.read_bytes() for folder in folders for path in folder.rglob("*.jsonl")}

    def turnpike(self, *arguments, env=None):
        """In this process, which saves a second of start-up each time, but with this machine's environment alone."""
        environment = self.environment | self.settings | (env or {})
        with mock.patch.dict(os.environ, environment, clear=True), contextlib.chdir(self.cwd):
            return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    def move(self, verb, *sessions, flags=(), status=0):
        """Run `turnpike import` or `export` here. Returns each session's result, in the order given."""
        done = self.turnpike(verb, "--json", *flags, "--", *(session.id for session in sessions))
        assert done.exit_code == status, done.output
        self.rows = {(row["agent"], row["session_id"]): row for row in json.loads(done.stdout)["sessions"]}
        return [self.rows[session.agent, session.id]["result"] for session in sessions]

    def _lines(self, command, prompt):
        options = {"cwd": self.cwd, "env": self.environment, "timeout": scaled(60)}
        done = subprocess.run(command, input=prompt, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]
