"""The shell commands that a request has a host run: `workspace.setup` and `check`."""

from pathlib import Path

from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.hosts.base import Command, Job


class Script:
    def __init__(self, text: str, directory: Path) -> None:
        variables = {"GIT_TERMINAL_PROMPT": "0"}
        self._command = Command(("/bin/sh", "-c", "--", text), directory, variables, merge_stderr=True)
        self._output = bytearray()

    async def run(self, job: Job, seconds: float) -> int:
        """Returns its status. A build may be silent for long, so `idle_seconds` does not apply."""
        return (await job.run(self._command, seconds, into=self._output)).status

    def tail(self, max_bytes: int) -> str:
        """The end of what it has printed, even if it did not finish, without the credentials of any URL."""
        return scrub_credentials(bytes(self._output))[-max_bytes:].decode(errors="replace")
