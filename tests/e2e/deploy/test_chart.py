"""The Helm chart, as rendered text. `test_pods.py` runs what it describes."""

import copy
import json
import os
import re
from ipaddress import ip_address, ip_network
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.e2e.deploy.chart import CHART, DEFAULT, RELAY, RUST, WEB, helm, pod, render, variables
from tests.e2e.deploy.containers import Image
from tests.e2e.deploy.support import run, tool
from turnpike_core.config import config_file
from turnpike_core.config.settings import Settings
from turnpike_core.values.units import GiB
from turnpike_core.version import VERSION

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("chart")]

CUSTOM = {"ScaledObject", "PodMonitor", "PrometheusRule"}


@pytest.fixture(scope="module")
def objects():
    return render()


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


def test_a_pool_has_a_sandbox_of_its_own_choice():
    keys = {"secret": "keys", "names": ["CODEX_API_KEY"]}
    grants = {"allowedDomains": ["*.a.test", "b.test:8443"], "mounts": ["/srv:rw"], "variables": ["A", "B"]}
    sandbox = {"enabled": True, "keys": keys, "allowGitPush": True, "allowEngine": True, **grants}
    ubuntu = {"appArmorProfile": {"type": "Localhost", "localhostProfile": "turnpike"}}
    pools = {
        "default": {"maxTurnMemory": "1.5Gi"},
        "narrow": {"sandbox": {"allowedDomains": [], "allowEngine": False}, "podSecurityContext": ubuntu},
        "plain": {"sandbox": {"enabled": False}},
    }
    objects = render(values={"handler": {"sandbox": sandbox}, "pools": pools})
    default, narrow, plain = (pod(objects, f"turnpike-pool-{name}") for name in pools)

    def settings(spec):
        given = {name: value for name, value in variables(spec).items() if value is not None}
        with mock.patch.dict(os.environ, given | {"TURNPIKE_CONFIG": os.devnull}, clear=True):
            return config_file.load(None, {}).settings

    found = settings(default)
    assert (found.isolation, found.allow_git_push, found.allow_engine) == ("sandbox", True, True)
    assert [*map(list, (found.allowed_domains, found.sandbox_mounts, found.sandbox_variables))] == [*grants.values()]
    assert found.max_turn_memory_bytes == 1.5 * GiB
    assert (default["hostUsers"], default["securityContext"]["appArmorProfile"]) == (False, {"type": "Unconfined"})
    assert (settings(narrow).allowed_domains, settings(narrow).allow_engine) == ((), False)
    assert ubuntu.items() <= narrow["securityContext"].items()
    for spec in (plain, pod(objects, RELAY)):
        assert not re.search("ISOLATION|ALLOW|Unconfined|Unmasked|hostUsers|CODEX", json.dumps(spec))


CA, TMP = {"name": "ca", "secret": {"secretName": "ca"}}, {"name": "tmp", "emptyDir": {"sizeLimit": "9Gi"}}


@pytest.mark.parametrize(
    ("relay", "volume"),
    [
        ({"volumes": [CA], "volumeMounts": [{"name": "ca", "mountPath": "/ca"}]}, {"name": "tmp", "emptyDir": {}}),
        ({"volumes": [TMP]}, TMP),
        ({"volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}, {"name": "tmp", "emptyDir": {}}),
        (
            {"volumes": [TMP | {"name": "own"}], "volumeMounts": [{"name": "own", "mountPath": "/tmp"}]},
            TMP | {"name": "own"},
        ),
    ],
)
def test_the_relay_has_one_temporary_directory_whatever_volumes_it_is_given(relay, volume):
    spec = pod(render(values={"relay": relay}), RELAY)
    (name,) = (mount["name"] for mount in spec["containers"][0]["volumeMounts"] if mount["mountPath"] == "/tmp")
    assert [found for found in spec["volumes"] if found["name"] == name] == [volume]


def test_a_handlers_cache_and_turns_fit_the_disk_that_it_may_use():
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "0.5Ti"}}}
    pools = {
        "default": ({}, "10Gi", 10 * GiB),
        "larger": ({"ephemeralStorage": "40G", "slots": 2}, "40G", 40 * 10**9),
        "requested": ({"resources": {"requests": {"ephemeral-storage": 3 * GiB}}}, 3 * GiB, 3 * GiB),
        "limited": ({"resources": {"limits": {"ephemeral-storage": "5Gi"}}}, None, 5 * GiB),
        "sized": ({"dataVolume": {"emptyDir": {"sizeLimit": "2048Mi"}}}, "10Gi", 2 * GiB),
        "claimed": ({"dataVolume": {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}}, "10Gi", 512 * GiB),
        "unknown": ({"dataVolume": {"hostPath": {"path": "/data"}}}, "10Gi", None),
        "unbounded": ({"ephemeralStorage": ""}, None, None),
    }
    objects = render(values={"pools": {name: values for name, (values, _, _) in pools.items()}})
    for name, (_, request, room) in pools.items():
        spec = pod(objects, f"turnpike-pool-{name}")
        assert spec["containers"][0]["resources"]["requests"].get("ephemeral-storage") == request, name
        cache, turn = (int(variables(spec).get(f"TURNPIKE_MAX_{key}_BYTES", 0)) for key in ("CACHE", "SESSION_DISK"))
        assert cache == pytest.approx(min(0.15 * (room or 0), Settings().max_cache_bytes)), name
        limit = room if name in ("limited", "sized", "claimed") else 0
        assert turn == pytest.approx(min(0.8 * limit, Settings().max_session_disk_bytes)), name


def test_disk_limits_that_the_operator_has_set_stand():
    values = {"config": {"max_cache_bytes": "1GiB"}, "handler": {"env": {"TURNPIKE_MAX_SESSION_DISK_BYTES": "7GiB"}}}
    found = variables(pod(render(values=values), DEFAULT))
    assert ("TURNPIKE_MAX_CACHE_BYTES" in found, found["TURNPIKE_MAX_SESSION_DISK_BYTES"]) == (False, "7GiB")


def test_no_pod_keeps_the_autoscaler_from_removing_its_node(objects):
    for name, local in ((RELAY, "tmp"), (WEB, "tmp"), (RUST, "data")):
        annotations = objects["Deployment", name]["spec"]["template"]["metadata"]["annotations"]
        assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"] == local
        assert [volume["name"] for volume in pod(objects, name)["volumes"] if "emptyDir" in volume] == [local]


def test_the_policy_allows_both_families_and_only_those_credentials_that_are_named(objects):
    def allowed(objects):
        rules = objects["NetworkPolicy", "turnpike-handlers"]["spec"]["egress"]
        blocks = [peer["ipBlock"] for rule in rules for peer in rule.get("to", []) if "ipBlock" in peer]
        return {
            str(address)
            for address in map(ip_address, ordinary | pods | nodes)
            for block in blocks
            if address in ip_network(block["cidr"])
            and not any(address in ip_network(other) for other in block.get("except", []))
        }

    ordinary, pods = {"192.0.2.1", "2001:db8::1"}, {"169.254.170.23", "fd00:ec2::23"}
    nodes = {"169.254.169.254", "fd00:ec2::254", "fd20:ce::254", "fe80::1"}
    assert allowed(objects) == ordinary
    assert allowed(render("networkPolicy.cloudCredentials={169.254.170.23/32,fd00:ec2::23/128}")) == ordinary | pods


def test_every_pod_has_time_to_drain_a_budget_and_a_network_policy(objects):
    def selecting(kind, selector, labels):
        found = [found["spec"][selector] for (other, _), found in objects.items() if other == kind]
        return sum(one["matchLabels"].items() <= labels.items() for one in found)

    assert objects["Deployment", RELAY]["spec"]["replicas"] == 2
    for name, drain in ((RELAY, 300), (WEB, 10), (DEFAULT, 300), (RUST, 1800)):
        spec, labels = pod(objects, name), objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        assert int(variables(spec)["TURNPIKE_DRAIN_SECONDS"]) == drain < spec["terminationGracePeriodSeconds"]
        assert spec["securityContext"]["fsGroup"] == int(Image().user.partition(":")[2])
        assert selecting("Deployment", "selector", labels) == 1
        assert selecting("PodDisruptionBudget", "selector", labels) == 1
        assert selecting("NetworkPolicy", "podSelector", labels) == 1
        assert selecting("PodMonitor", "selector", labels) == 1
        for service in (RELAY, WEB):
            assert (objects["Service", service]["spec"]["selector"].items() <= labels.items()) == (name == service)


def test_the_autoscaler_reaches_relays_that_are_not_ready(objects):
    assert objects["Service", RELAY]["spec"]["publishNotReadyAddresses"] is True


def test_agents_get_no_token_for_the_cluster_or_the_engine(objects):
    assert pod(objects, RUST)["automountServiceAccountToken"] is False
    assert "III_TOKEN" in variables(pod(objects, RELAY)).keys() - variables(pod(objects, RUST)).keys()
    assert "agent-keys" not in json.dumps(pod(objects, RELAY))


def test_the_web_page_is_off_by_default_and_no_other_pod_has_its_token(objects):
    for values in ({}, {"web": None}):  # An upgrade with --reuse-values has no `web`.
        assert WEB not in {name for _, name in render(values=values)}
    referring = [name for (_, name), found in objects.items() if "TURNPIKE_WEB_" in json.dumps(found)]
    assert (referring, "III_TOKEN" in variables(pod(objects, WEB))) == ([WEB], False)
    assert not [name for name in (RELAY, DEFAULT, RUST) if "turnpike-web" in json.dumps(pod(objects, name))]


def test_only_those_who_are_named_reach_the_web_page(objects):
    def reaching(objects):
        rules = objects["NetworkPolicy", WEB]["spec"]["ingress"]
        return [rule["from"] for rule in rules if {"port": "page"} in rule["ports"]]

    controller = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ingress"}}}]
    assert reaching(objects) == []
    assert reaching(render(values={"web": {"enabled": True}, "networkPolicy": {"webFrom": controller}})) == [controller]


def test_a_pool_can_do_without_keda_and_the_default_pool_can_go():
    objects = render("pools.default=null", "pools.rust.autoscaling.enabled=false", "pools.rust.replicas=3")
    assert {name for kind, name in objects if kind in ("Deployment", "ScaledObject")} == {RELAY, WEB, RUST}
    assert ("ScaledObject", RUST) not in objects
    assert objects["Deployment", RUST]["spec"]["replicas"] == 3


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("image.repository=", "image.repository is required"),
        ("pools.rust.slot=2", "slot"),
        ("pools.rust.slots=0", "slots"),
        ("pools.Big_One.slots=1", "Big_One"),
        ("handler.ephemeralStorage=10GB", "10GB is not a size"),
        ("networkPolicy.cloudCredentials={eks}", "cloudCredentials"),
        ("handler.sandbox.enabled=true,handler.sandbox.keys.names={A}", "sandbox.keys.secret"),
        ("relay.autoscaling.enabled=true", "autoscaling"),
        ("pools.rust.enabled=false", "enabled"),
        ("web.slots=2", "slots"),
        ("config.web_token=sixteen-characters", "agents can read it"),
    ],
)
def test_a_wrong_value_fails_the_install_by_name(setting, named):
    assert named in render(setting, fails=True)
