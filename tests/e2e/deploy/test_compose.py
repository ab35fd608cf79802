"""docker-compose.yml, as Compose itself reads it, and its services as plain processes."""

import json
import re
from pathlib import Path

import pytest
import redis

from tests.e2e.deploy.containers import Container, Image, Placement, start_turnpike
from tests.e2e.deploy.support import ROOT, examples, page, run, tool
from tests.harness import Caller, eventually, scaled, script
from tests.harness.engine import III_BIN, RealEngine
from tests.harness.fleet import fetch
from tests.harness.sessions import AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending
from turnpike_dev.bus import BusOptions
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.processes import Process

pytestmark = pytest.mark.tools

# As `openssl rand -hex` makes them. NATS would take the start of its one for a number.
PASSWORDS = {"REDIS_PASSWORD": "0f3a77c1d2", "NATS_PASSWORD": "12e4b7c9a0"}
WITH_WEB = PASSWORDS | {"COMPOSE_PROFILES": "web"}
READY = {"redis": "Ready to accept connections", "nats": "Server is ready"}


def compose(*overrides, env=PASSWORDS, fails=False):
    files = [f"--file={path}" for path in (ROOT / "docker-compose.yml", *overrides)]
    # Never the checkout's own .env, which may hold real keys.
    output = run(
        tool("docker-compose"), "--env-file=/dev/null", *files, "config", "--format=json", env=env, fails=fails
    )
    return output if fails else json.loads(output)["services"]


def container(name, service):
    mounts = service.get("volumes", [])
    return Container(
        name,
        service["command"],
        {variable: value for variable, value in service["environment"].items() if value is not None},
        files={mount["target"]: Path(mount["source"]).read_text() for mount in mounts if mount["type"] == "bind"},
        directories=[mount["target"] for mount in mounts if mount["type"] == "volume"],
    )


@pytest.mark.parametrize(("env", "names"), [(PASSWORDS, ["engine"]), (WITH_WEB, ["engine", "web"])])
def test_only_the_engine_and_a_page_that_is_asked_for_are_published_and_only_on_loopback(env, names):
    services = compose(env=env)
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])}
    assert published == {(name, "127.0.0.1") for name in names}


@pytest.mark.parametrize("missing", PASSWORDS)
def test_nothing_starts_without_the_passwords(missing):
    assert missing in compose(env=PASSWORDS | {missing: ""}, fails=True)


@pytest.mark.parametrize(("chosen", "version"), [({}, "0.25.0"), ({"III_VERSION": "0.26.0"}, "0.26.0")])
def test_the_engine_keeps_its_trigger_types_unless_told_otherwise_and_the_image_has_its_cli(chosen, version):
    services = compose(env=PASSWORDS | chosen)
    assert services["engine"]["image"] == f"iiidev/iii:{version}"
    assert services["handler"]["build"]["args"]["III_VERSION"] == version
    assert "FROM iiidev/iii:${III_VERSION} AS iii" in Image().text


def test_streams_can_be_switched_off():
    assert compose(env=PASSWORDS | {"TURNPIKE_STREAMS": "false"})["relay"]["environment"]["TURNPIKE_STREAMS"] == "false"


def test_the_image_has_an_init_and_is_not_root():
    image = Image()
    assert "tini" in image.entrypoint
    context = (ROOT / ".dockerignore").read_text().splitlines()
    assert all(f"!{source}" in context for source in re.findall(r"^COPY (infra/\S+) /opt/", image.text, re.MULTILINE))
    assert int(image.user.partition(":")[0]) > 0


def test_services_can_be_scaled_and_have_time_to_drain():
    services = compose()
    assert services["relay"]["deploy"]["replicas"] == 2
    for service in (services["relay"], services["handler"]):
        assert "container_name" not in service
        assert all(mount["read_only"] for mount in service["volumes"]), "replicas would share this volume"
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups()
        assert int(minutes) * 60 + int(seconds) > int(service["environment"]["TURNPIKE_DRAIN_SECONDS"])


def test_only_handlers_get_the_agents_keys_and_only_the_page_its_token():
    services = compose(env=WITH_WEB | {"ANTHROPIC_API_KEY": "dummy-key", "TURNPIKE_WEB_TOKEN": "dummy-token"})
    for secret, owner in (("dummy-key", "handler"), ("dummy-token", "web")):
        assert [name for name, service in services.items() if secret in json.dumps(service)] == [owner]


def test_the_documented_overrides_are_valid(tmp_path):
    paths = [tmp_path / "toolchain.yml", tmp_path / "sandbox.yml"]
    for path, example in zip(paths, examples(page("deployment.md", "The image"), "yaml"), strict=True):
        path.write_text(example)
    handler = compose(*paths)["handler"]
    assert handler["build"]["context"] == str(ROOT / "toolchain")
    assert {"no-new-privileges:true", "seccomp=unconfined"} <= set(handler["security_opt"])


def test_the_sandboxs_override_loosens_the_handlers_alone_and_gives_them_no_capability(tmp_path):
    (keys := tmp_path / "keys.yml").write_text(examples(page("deployment.md", "The sandbox"), "yaml")[0])
    services = compose(ROOT / "docker-compose.sandbox.yml", keys, env=PASSWORDS | {"APPARMOR_PROFILE": "turnpike"})
    handler, needed = services["handler"], {"seccomp=unconfined", "apparmor=turnpike", "systempaths=unconfined"}
    assert (set(handler["security_opt"]), handler["cap_drop"]) == ({"no-new-privileges:true", *needed}, ["ALL"])
    assert handler["environment"]["TURNPIKE_ISOLATION"] == "sandbox"
    assert str(Path(handler["environment"]["ANTHROPIC_API_KEY_FILE"]).parent) in str(handler["volumes"])
    assert services["relay"]["security_opt"] == ["no-new-privileges:true"]


def test_the_image_has_bubblewrap_where_its_setting_says_and_off_the_agents_path():
    image = Image()
    executable = image.environment["TURNPIKE_BWRAP_EXECUTABLE"]
    assert re.search(rf"--divert {executable} --add /usr/bin/bwrap .*install .*bubblewrap", image.text, re.DOTALL)
    assert not executable.endswith("bin/bwrap")


class Project:
    """All of the file's services, started in the order of their dependencies."""

    def __init__(self, local, model):
        self.services, self._local = compose(env=WITH_WEB), local
        self.ports = {port: local.reserve_port() for port in (49134, 3112, 4222, 8222, 6379, 49180)}
        self.engine, self.redis, self.nats = self._engine(), self._server("redis"), self._server("nats")
        local.wait_ready()
        *self.relays, self.handler, self.web = (
            start_turnpike(local, model, container(name, self.services[name[:-2]]), self.ports, self.services)
            for name in ("relay-1", "relay-2", "handler-1", "web-1")
        )
        local.wait_ready()

    def check_health(self, process, *, fails=False):
        kind, *command = self.services[process.name.partition("-")[0]]["healthcheck"]["test"]
        assert kind == "CMD"
        return run(*process.placed.command(command), env=process.placed.environment, fails=fails)

    def _place(self, name):
        return Placement(container(name, self.services[name]), self._local.directory / name, self.ports)

    def _server(self, name):
        placed = self._place(name)
        command = placed.command()
        if name == "nats":  # Debian's is older than the image's, and does not know `sync_interval`.
            command[0] = tool("nats-server", "newest")
        server = Process(name, command, placed.directory, placed.environment, ready_text=READY[name])
        server.placed = placed
        return self._local.add(server)

    def _engine(self):
        if not III_BIN:
            return self._local.add_bus("engine", port=self.ports[49134])
        placed = self._place("engine")
        engine = RealEngine(placed.directory, self.ports[49134], self.ports[3112], BusOptions(state=False))
        engine.command = placed.command([engine.command[0], *placed.container.command])
        engine.environment |= placed.environment
        return self._local.add(engine)


def test_the_services_run_turns_and_keep_sessions_in_their_volumes(tmp_path_factory, model, request):
    with LocalFleet(tmp_path_factory.mktemp("compose"), timeout=scaled(60)) as local:
        project = Project(local, model)
        for process in (project.redis, project.nats, *project.relays, project.handler, project.web):
            project.check_health(process)

        caller = Caller(project.engine.url, local.directory / "caller")
        request.addfinalizer(caller.close)
        sessions = [Session(caller, agent, **MAY_RUN_COMMANDS) for agent in AGENTS]
        for session in sessions:
            caller.wait_for_function(f"{session.agent}::run")
            assert ending(session.run(script({"shell": "echo PLUM > note.txt; pwd"}))) == ENDED
            assert "/var/lib/turnpike/workspaces/" in session.last_output()
        eventually(lambda: caller.stream("agent::events", sessions[0].id))

        (published,) = project.services["web"]["ports"]
        address = f"http://127.0.0.1:{project.ports[published['target']]}"
        (token,) = re.findall(rf"Open {address}/\?token=(\S+)", project.web.log)
        assert sessions[0].id in fetch(address, token)[1]

        with redis.Redis("127.0.0.1", project.ports[6379]) as stranger, pytest.raises(redis.AuthenticationError):
            stranger.ping()
        nats = json.loads(run("curl", "-s", f"http://127.0.0.1:{project.ports[8222]}/varz"))
        assert (nats["auth_required"], nats["jetstream"]["config"]["sync_always"]) == (True, True)

        for server in (project.redis, project.nats):
            server.kill()
            project.check_health(server, fails=True)
        eventually(lambda: not project.handler.is_ready())
        assert "waiting for" in project.check_health(project.handler, fails=True)

        # A new container has nothing of the old one but its volumes.
        project.handler.stop()
        run("rm", "-r", project.handler.placed.here("/var/lib/turnpike"))
        for process in (project.redis, project.nats, project.handler):
            process.start()
        for relay in project.relays:
            relay.wait_ready()
        assert ending(sessions[0].run(script({"shell": "cat note.txt"}))) == ENDED
        assert sessions[0].last_output() == "PLUM"
        for name, kept in (("redis", "appendonlydir"), ("nats", "jetstream")):
            assert (local.directory / name / "root" / "data" / kept).is_dir()
        caller.close()
