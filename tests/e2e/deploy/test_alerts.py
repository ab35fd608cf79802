"""The alert rules. That the metrics they name are served is checked in test_metrics.py."""

import re
from pathlib import Path

import pytest
import yaml

from tests.e2e.deploy.support import ROOT, examples, page, run, tool

RULES = ROOT / "infra" / "chart" / "alerts.yaml"
CASES = Path(__file__).with_name("alerts.test.yaml")


def alerts():
    return [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"] if "alert" in rule]


@pytest.mark.tools
def test_each_alert_fires_for_its_fault_and_not_otherwise():
    run(tool("promtool"), "check", "rules", RULES)
    run(tool("promtool"), "test", "rules", CASES)
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == {rule["alert"] for rule in alerts()}


@pytest.mark.tools
def test_the_documented_queries_are_valid(tmp_path):
    queries = examples(page("runbook.md"), "promql")
    rules = [{"record": f"example_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "examples", "rules": rules}]}))
    assert "2 rules found" in run(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")


def test_each_alert_links_to_its_entry_in_the_runbook():
    entries = re.findall(r"^### (\w+)$", page("runbook.md", "Alerts"), re.MULTILINE)
    linked = {rule["alert"]: rule["annotations"]["runbook"] for rule in alerts()}
    assert linked == {entry: f"docs/runbook.md#{entry.lower()}" for entry in entries}
