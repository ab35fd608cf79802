"""The repository's own files, the programs that check them, and the services' pages."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import scaled

ROOT = Path(__file__).parents[3]
TOOLS = ROOT / ".tools"
SEARCH_PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin:/usr/sbin:/usr/local/bin:/opt/homebrew/bin"


def run(*command, env=None, input=None, cwd=ROOT, fails=False):
    """What a command prints, or if it `fails` what it complains of. It sees no variable of ours."""
    environment = {"PATH": SEARCH_PATH, "HOME": "/nonexistent", **(env or {})}
    done = subprocess.run(
        command, cwd=cwd, env=environment, input=input or "", capture_output=True, text=True, timeout=scaled(90)
    )
    assert bool(done.returncode) == fails, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr if fails else done.stdout


def tool(name, environment="env"):
    path = TOOLS / environment / "bin" / name
    assert path.exists(), f"{name} is not installed; run infra/tools.sh"
    return path


def page(name, section=None):
    text = (ROOT / "docs" / name).read_text()
    return text.split(f"\n## {section}\n")[1].split("\n## ")[0] if section else text


def examples(text, language):
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", text, re.DOTALL)]


def load(relay, path="/load"):
    status, body = relay.get(path)
    assert status == 200, body
    return json.loads(body)


class Metrics:
    """One scrape. `metrics(name, **labels)` is the sum of the samples that match, of which there must be some."""

    def __init__(self, service):
        status, body = service.get("/metrics")
        assert status == 200, body
        self.families = list(text_string_to_metric_families(body))
        self.samples = [sample for family in self.families for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def __call__(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"turnpike_{name}" and labels.items() <= s.labels.items()]
        assert found, f"turnpike_{name} has no sample with {labels}"
        return sum(found)
