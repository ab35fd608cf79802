"""Whether a handler that was started here, with this environment, could run turns."""

import asyncio
import re
import shutil
import subprocess
from pathlib import Path

from turnpike_cli.checks.finding import Finding, fault, ok, warning
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents import make_agents
from turnpike_functions.agents.claude.pipe import BUNDLED_CLI
from turnpike_functions.agents.codex import install
from turnpike_functions.health import disk_problem

_VERSION_SECONDS = 20


async def check(configuration: Configuration, *, login: bool) -> list[Finding]:
    settings = configuration.settings.model_copy(update={} if login else {"require_login": False})
    agents = await asyncio.gather(*(_agent(name, configuration, settings) for name in settings.agents))
    # Either agent is enough for a handler.
    findings = as_warnings(agents) if any(found.status == "ok" for found in agents) else list(agents)
    if not shutil.which("git"):
        findings.append(fault("git", "it is not on PATH, and workspaces need it", "install git"))
    if problem := disk_problem([settings.data_dir.expanduser(), settings.workspaces_dir], settings.min_free_bytes):
        findings.append(fault("disk", problem))
    return findings


def as_warnings(findings: list[Finding]) -> list[Finding]:
    return [warning(f.check, f.message, f.remedy or "") if f.status == "fault" else f for f in findings]


async def _agent(name: str, configuration: Configuration, settings: Settings) -> Finding:
    configured = configuration.agent(name).executable
    if problem := await make_agents(settings)[name].problem(configured):
        return fault(name, problem)
    named = settings.executable(name) or configured
    try:
        executable = install.locate(named).executable if name == "codex" else Path(named or BUNDLED_CLI).expanduser()
        version = await asyncio.to_thread(_version, executable.absolute())
    except (AgentStartFailed, OSError, subprocess.SubprocessError) as error:
        return fault(name, f"its CLI does not run: {error}", f"install it again, or set {name}_executable")
    return ok(name, f"version {version}, {'has a login' if settings.require_login else 'login not needed'}")


def _version(executable: Path) -> str:
    command = [str(executable), "--version"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_VERSION_SECONDS)
    found = re.search(rb"[0-9]+(\.[0-9]+)+", done.stdout)
    return found[0].decode() if found else "unknown"
