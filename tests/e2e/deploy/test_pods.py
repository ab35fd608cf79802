"""The chart's pods at work, with its own defaults."""

import sys
from urllib.parse import urlsplit

import pytest
import yaml

from tests.e2e.deploy.chart import DEFAULT, RELAY, WEB, pod, render, variables
from tests.e2e.deploy.containers import Image
from tests.e2e.deploy.pods import Pod, bubblewrap
from tests.e2e.deploy.support import ROOT, SEARCH_PATH, examples, load, page, run, tool
from tests.harness import eventually, sandbox, script
from tests.harness.fleet import Fleet, fetch
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending, refused
from turnpike_core.agents import AGENTS
from turnpike_core.agents.entry import ScriptedRun
from turnpike_core.store.keys import session_key
from turnpike_dev.environment import DUMMY_KEY

pytestmark = pytest.mark.tools

SECRET = "a-dummy-secret-of-turnpikes"
# The brackets keep the pattern from matching itself. Claude Code's own `grep`, a function, finds nothing in /proc.
LOOK_AROUND = f"""
echo PLUM > note.txt; id -u; cat /proc/1/comm; pwd
for file in /proc/[0-9]*/environ /proc/[0-9]*/cmdline; do command grep -ls '[a]{SECRET[1:]}' $file; done; echo looked
"""


def test_the_pods_answer_their_probes_run_a_turn_from_zero_give_its_diff_and_drain(fleet, request):
    keys = {"envFrom": [{"secretRef": {"name": "agent-keys"}}]}
    web = {"enabled": True, "names": ["a.test", "turnpike.test"]}
    objects = render(values={"engine": {"url": fleet.engine.url}, "handler": keys, "web": web})
    scripted = AGENTS["claude"].scripted_environment(ScriptedRun(fleet.model.url, DUMMY_KEY, fleet.directory))
    scripted.pop("IS_SANDBOX", None)  # Only root needs it.
    servers = {"redis-url": fleet.redis_server.url, "nats-url": fleet.nats_server.url}
    secrets = {
        "turnpike": servers | {"s3-access-key": SECRET, "s3-secret-key": SECRET},
        "turnpike-web": {"token": SECRET},
        "agent-keys": scripted,
    }

    def start(deployment, name):
        started = fleet.local.add(Pod(fleet.local, objects, deployment, name, secrets))
        request.addfinalizer(started.stop)
        started.wait_ready()
        assert [started.probe(kind) for kind in ("startup", "liveness", "readiness")] == [200, 200, 200]
        return started

    def keda_reads():
        metadata = objects["ScaledObject", DEFAULT]["spec"]["triggers"][0]["metadata"]
        url = urlsplit(metadata["url"])
        return load(relay, f"{url.path}?{url.query}")[metadata["valueLocation"]]

    relay, session = start(RELAY, "relay-1"), Session(fleet.caller(), **MAY_RUN_COMMANDS)
    session.caller.wait_for_function("run::start_and_wait")  # the last to be registered
    assert keda_reads() == 0
    turn = session.start(script({"shell": LOOK_AROUND}))
    eventually(lambda: keda_reads() == 1)

    handler = start(DEFAULT, "handler-1")
    assert ending(session.outcome(turn)) == ENDED
    assert (session.result(turn)["handler"], keda_reads()) == ("handler-1", 0)
    uid, init, cwd, *found = session.last_output().splitlines()
    assert (uid, init, cwd.rpartition("/")[0]) == ("10001", "tini", "/var/lib/turnpike/workspaces")
    assert found == ["looked"], "an agent can read Turnpike's secrets"
    assert "+PLUM" in session.call("workspace::diff")["patch"]

    web = start(WEB, "web-1")
    assert session.id in fetch(web.page_url, SECRET, Host="turnpike.test")[1]
    assert "+PLUM" in fetch(f"{web.page_url}/sessions/{session_key(session.agent, session.id)}/patch", SECRET)[1]
    assert (fetch(web.page_url, "another")[0], fetch(web.page_url, SECRET, Host="other.test")[0]) == (401, 421)
    assert SECRET not in web.log
    for service in (web, handler, relay):
        service.terminate()
        assert service.wait() == 0

    # The root is really read-only, so the diff depends on the volume at /tmp.
    mounts = pod(objects, RELAY)["containers"][0]["volumeMounts"]
    mounts[:] = [mount for mount in mounts if mount["mountPath"] != "/tmp"]
    start(RELAY, "relay-2")
    session.caller.wait_for_function("run::start_and_wait")
    with refused("workspace_failed", "temporary directory"):
        session.call("workspace::diff")


def test_a_sandboxed_pool_claims_nothing_while_proc_is_masked_and_works_with_the_charts_options():
    values = yaml.safe_load(examples(page("deployment.md", "The sandbox"), "yaml")[-1])
    values["handler"]["env"] = {"TURNPIKE_AGENTS": "claude"}
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        fleet.add_relay()
        values["handler"]["env"]["ANTHROPIC_BASE_URL"] = fleet.model.url
        secrets = {
            "turnpike": {"redis-url": fleet.redis_server.url, "nats-url": fleet.nats_server.url},
            "agent-keys": {"ANTHROPIC_API_KEY": "first-dummy-key", "CODEX_API_KEY": DUMMY_KEY},
        }
        objects, session = render(values=values), Session(fleet.caller(), **MAY_RUN_COMMANDS)
        turn = session.start(
            script({"shell": "id -u; ls /run/secrets/turnpike /etc/turnpike 2>&1 | grep -c 'No such'"})
        )

        context = pod(objects, DEFAULT)["containers"][0]["securityContext"]
        unmasked = context.pop("procMount")
        masked = fleet.local.add(Pod(fleet.local, objects, DEFAULT, "masked", secrets))
        eventually(lambda: "not taking claude turns" in masked.log or not masked.running, timeout=60)
        status, why = masked.get("/readyz")
        assert (status, session.result(turn)["state"]) == (503, "queued")
        assert all(words in why for words in ("the sandbox does not work here", "mount /proc", "docs/deployment.md"))
        masked.kill()

        context["procMount"] = unmasked
        handler = fleet.local.add(Pod(fleet.local, objects, DEFAULT, "unmasked", secrets))
        handler.wait_ready()
        assert (ending(session.outcome(turn)), session.last_output().split()) == (ENDED, ["10001", "2"])
        (handler.directory / "root/run/secrets/turnpike/ANTHROPIC_API_KEY").write_text("second-dummy-key")
        assert ending(session.run()) == ENDED
        keys = [request.headers["x-api-key"] for request in fleet.model.requests]
        assert (keys[0], keys[-1]) == ("first-dummy-key", "second-dummy-key")
        handler.terminate()
        assert handler.wait() == 0


LISTEN = """
import asyncio
from turnpike_core.config.settings import Settings
from turnpike_core.net import web

async def main():
    async with web.serving(settings := Settings(), {}):
        for address in ("127.0.0.1", "::1"):
            reader, writer = await asyncio.open_connection(address, settings.http_port)
            writer.write(b"GET /healthz HTTP/1.1\\r\\nHost: pod\\r\\n\\r\\n")
            print((await reader.readline()).split()[1].decode())

asyncio.run(main())
"""


def test_a_pod_answers_probes_over_ipv4_and_ipv6():
    listening = {name: value for name, value in variables(pod(render(), RELAY)).items() if "_HTTP_" in name}
    own_network = [*bubblewrap(), "--unshare-net", "--ro-bind", "/", "/", "--dev", "/dev"]
    assert run(*own_network, sys.executable, "-c", LISTEN, env=listening).split() == ["200", "200"]


@pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux")
def test_the_init_holds_no_variable_and_its_child_gets_every_variable_and_argument_unchanged():
    *entrypoint, _ = (
        str(ROOT / "infra/entrypoint.py") if word in Image().files else word for word in Image().entrypoint
    )
    given = {"PATH": f"{SEARCH_PATH}:{tool('tini').parent}", "TURNPIKE_REDIS_URL": SECRET, "odd.name": "a=b\n'é' $HOME"}
    show = "cat /proc/$$/environ; echo ---; cat /proc/$PPID/comm /proc/$PPID/environ /proc/$PPID/fd/3; echo ---$0 $1"
    child, init, arguments = run(*entrypoint, "sh", "-c", show, "--", "--restore-from", env=given).split("---", 2)
    assert dict(entry.split("=", 1) for entry in child.split("\0")[:-1]) == given | {"HOME": "/nonexistent"}
    assert (init, arguments) == (f"\ntini\nPATH={given['PATH']}\0", "-- --restore-from\n")
