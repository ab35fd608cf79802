"""The Helm chart, rendered with the values that docs/deployment.md shows, or with its own defaults."""

import yaml

from tests.e2e.deploy.support import ROOT, examples, page, run, tool

CHART = ROOT / "infra" / "chart"
RELAY, WEB, DEFAULT, RUST = "turnpike-relay", "turnpike-web", "turnpike-pool-default", "turnpike-pool-rust"


def helm(*arguments, values=None, fails=False):
    """`values` take the place of the page's."""
    (text,) = examples(page("deployment.md", "Kubernetes"), "yaml")
    if values is not None:
        text = yaml.safe_dump({"image": {"repository": "turnpike"}} | values)
    return run(tool("helm"), *arguments, "--values=-", input=text, fails=fails)


def render(*settings, values=None, fails=False):
    """The objects, by kind and name."""
    flags = ["--namespace=agents", *(f"--set={setting}" for setting in settings)]
    output = helm("template", "turnpike", CHART, *flags, values=values, fails=fails)
    if fails:
        return output
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(output) if found}


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def variables(spec):
    return {entry["name"]: entry.get("value") for entry in spec["containers"][0]["env"]}
