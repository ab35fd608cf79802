"""The Helm chart, rendered with the values that docs/deployment.md shows."""

import copy
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.e2e.deploy.containers import Container, Image, start_turnpike
from tests.e2e.deploy.support import ROOT, examples, load, page, run, tool
from tests.harness import eventually
from tests.harness.sessions import ENDED, Session, ending
from turnpike_core.version import VERSION
from turnpike_dev.environment import DUMMY_KEY

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("chart")]

CHART = ROOT / "infra" / "chart"
CUSTOM = {"ScaledObject", "PodMonitor", "PrometheusRule"}
RELAY, DEFAULT, RUST = "turnpike-relay", "turnpike-pool-default", "turnpike-pool-rust"


def helm(*arguments, fails=False):
    (values,) = examples(page("deployment.md", "Kubernetes"), "yaml")
    return run(tool("helm"), *arguments, "--values=-", input=values, fails=fails)


def render(*settings, fails=False):
    """The objects, by kind and name."""
    output = helm("template", "turnpike", CHART, "--namespace=agents", *(f"--set={s}" for s in settings), fails=fails)
    if fails:
        return output
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(output) if found}


@pytest.fixture(scope="module")
def objects():
    return render()


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def variables(spec):
    return {entry["name"]: entry.get("value") for entry in spec["containers"][0]["env"]}


def test_helm_finds_no_fault(objects):
    helm("lint", "--strict", CHART)
    assert pod(objects, RELAY)["containers"][0]["image"] == f"registry.example.com/turnpike:{VERSION}"


@pytest.mark.parametrize("version", ["1.27", "1.37"])
def test_objects_fit_the_schemas_of_kubernetes(objects, version, tmp_path):
    path = tmp_path / "objects.yaml"
    path.write_text(yaml.safe_dump_all(found for (kind, _), found in objects.items() if kind not in CUSTOM))
    output = run(tool("kubernetes-validate", "validate"), "--strict", "-k", version, path)
    # It only warns of an object that it has no schema for.
    assert output.count("INFO") == sum(kind not in CUSTOM for kind, _ in objects), output


def test_custom_resources_fit_the_schemas_of_keda_and_prometheus(objects):
    check = [tool("python", "validate"), "-I", Path(__file__).with_name("custom_resources.py")]
    resources = [found for (kind, _), found in objects.items() if kind in CUSTOM]
    assert {found["kind"] for found in resources} == CUSTOM

    # The check stops at the first fault, so only this one being named shows that all before it passed.
    misspelt = copy.deepcopy(objects["ScaledObject", RUST])
    misspelt["spec"]["minReplicas"] = 0
    complaint = run(*check, input=json.dumps([*resources, misspelt]), fails=True)
    assert "1 validation error for ScaledObject\nspec.minReplicas\n" in complaint
    assert objects["PrometheusRule", "turnpike"]["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())


def test_each_pool_scales_from_zero_by_its_own_slots(objects):
    for name, pool, slots, most in ((DEFAULT, "default", "4", 10), (RUST, "rust", "2", 4)):
        spec = objects["ScaledObject", name]["spec"]
        assert (spec["scaleTargetRef"]["name"], spec["minReplicaCount"], spec["maxReplicaCount"]) == (name, 0, most)
        assert "replicas" not in objects["Deployment", name]["spec"], "an upgrade would undo KEDA's count"
        assert variables(pod(objects, name))["TURNPIKE_SLOTS"] == slots
        # KEDA's schema takes any metadata. These are the keys that its metrics-api scaler requires.
        url = f"http://{RELAY}.agents.svc.cluster.local:8080/load?pool={pool}"
        metadata = {"url": url, "valueLocation": "load", "targetValue": slots}
        assert spec["triggers"] == [{"type": "metrics-api", "metricType": "AverageValue", "metadata": metadata}]


def test_a_pool_has_its_own_image_environment_volumes_and_scheduling(objects):
    rust, default = pod(objects, RUST), pod(objects, DEFAULT)
    assert rust["containers"][0]["image"] == "registry.example.com/turnpike-rust:1.90"
    assert variables(rust)["CARGO_BUILD_JOBS"] == "4"
    assert {"name": "crates", "mountPath": "/var/cache/crates"} in rust["containers"][0]["volumeMounts"]
    assert {"name": "crates", "persistentVolumeClaim": {"claimName": "crates"}} in rust["volumes"]
    assert (rust["nodeSelector"], rust["tolerations"][0]["key"]) == ({"workload": "builds"}, "builds")
    assert not [word for word in ("rust", "CARGO", "crates", "builds") if word in json.dumps(default)]


def test_the_read_only_relay_has_a_temporary_directory_for_diffs(objects):
    spec = pod(objects, RELAY)
    assert {"name": "tmp", "mountPath": "/tmp"} in spec["containers"][0]["volumeMounts"]
    assert {"name": "tmp", "emptyDir": {}} in spec["volumes"]


def test_every_pod_has_time_to_drain_a_budget_and_a_network_policy(objects):
    def selecting(kind, selector, labels):
        found = [found["spec"][selector] for (other, _), found in objects.items() if other == kind]
        return sum(one["matchLabels"].items() <= labels.items() for one in found)

    assert objects["Deployment", RELAY]["spec"]["replicas"] == 2
    for name, drain in ((RELAY, 300), (DEFAULT, 300), (RUST, 1800)):
        spec, labels = pod(objects, name), objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        assert int(variables(spec)["TURNPIKE_DRAIN_SECONDS"]) == drain < spec["terminationGracePeriodSeconds"]
        assert spec["securityContext"]["fsGroup"] == int(Image().user.partition(":")[2])
        assert selecting("Deployment", "selector", labels) == 1
        assert selecting("PodDisruptionBudget", "selector", labels) == 1
        assert selecting("NetworkPolicy", "podSelector", labels) == 1
        assert selecting("PodMonitor", "selector", labels) == 1
        assert (objects["Service", RELAY]["spec"]["selector"].items() <= labels.items()) == (name == RELAY)


def test_agents_get_no_token_for_the_cluster_or_the_engine(objects):
    assert pod(objects, RUST)["automountServiceAccountToken"] is False
    assert "III_TOKEN" in variables(pod(objects, RELAY)).keys() - variables(pod(objects, RUST)).keys()
    assert "agent-keys" not in json.dumps(pod(objects, RELAY))


def test_a_pool_can_do_without_keda_and_the_default_pool_can_go():
    objects = render("pools.default=null", "pools.rust.autoscaling.enabled=false", "pools.rust.replicas=3")
    assert {name for kind, name in objects if kind in ("Deployment", "ScaledObject")} == {RELAY, RUST}
    assert ("ScaledObject", RUST) not in objects
    assert objects["Deployment", RUST]["spec"]["replicas"] == 3


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("image.repository=", "image.repository is required"),
        ("pools.rust.slot=2", "slot"),
        ("pools.rust.slots=0", "slots"),
        ("pools.Big_One.slots=1", "Big_One"),
        ("relay.autoscaling.enabled=true", "autoscaling"),
    ],
)
def test_a_wrong_value_fails_the_install_by_name(setting, named):
    assert named in render(setting, fails=True)


def container(objects, name, secrets):
    """What the kubelet would make of a Deployment's pod."""
    spec = pod(objects, name)
    (main,) = spec["containers"]
    environment = {}
    for source in main.get("envFrom", []):
        environment |= secrets[source["secretRef"]["name"]]
    for entry in main["env"]:
        match entry:
            case {"value": value}:
                environment[entry["name"]] = value
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                environment[entry["name"]] = name
            case {"valueFrom": {"secretKeyRef": reference}}:
                if reference["key"] in secrets[reference["name"]] or not reference["optional"]:
                    environment[entry["name"]] = secrets[reference["name"]][reference["key"]]
    made, volumes = Container(name, main["args"], environment), {volume["name"]: volume for volume in spec["volumes"]}
    for mount in main["volumeMounts"]:
        if source := volumes[mount["name"]].get("configMap"):
            data = objects["ConfigMap", source["name"]]["data"]
            made.files |= {f"{mount['mountPath']}/{file}": content for file, content in data.items()}
        else:
            made.directories.append(mount["mountPath"])
    return made


def test_the_pods_answer_their_probes_and_run_a_turn_from_zero(fleet):
    objects = render(f"engine.url={fleet.engine.url}")
    secrets = {
        "turnpike": {"redis-url": fleet.redis_server.url, "nats-url": fleet.nats_server.url},
        "agent-keys": {"ANTHROPIC_API_KEY": DUMMY_KEY},
    }

    def start(name):
        service = start_turnpike(fleet.local, fleet.model, container(objects, name, secrets))
        service.wait_ready()
        (main,) = pod(objects, name)["containers"]
        for probe in (main[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
            assert {"name": probe["port"], "containerPort": 8080} in main["ports"]
            assert service.get(probe["path"])[0] == 200
        return service

    def keda_reads():
        metadata = objects["ScaledObject", RUST]["spec"]["triggers"][0]["metadata"]
        url = urlsplit(metadata["url"])
        return load(relay, f"{url.path}?{url.query}")[metadata["valueLocation"]]

    relay, session = start(RELAY), Session(fleet.caller(), pool="rust")
    session.caller.wait_for_function("run::start_and_wait")  # the last to be registered
    assert keda_reads() == 0
    turn = session.start()
    eventually(lambda: keda_reads() == 1)

    handler = start(RUST)
    assert ending(session.outcome(turn)) == ENDED
    assert session.result(turn)["handler"] == RUST
    assert keda_reads() == 0
    for service in (handler, relay):
        service.terminate()
        assert service.wait() == 0
