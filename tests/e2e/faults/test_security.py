"""Servers that ask for TLS and passwords, and where credentials and a request's secrets must not turn up."""

import asyncio
import subprocess
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import redis
import trustme

from tests.harness import eventually
from tests.harness.faults import redis_contents, site_fixtures, why_not_ready
from tests.harness.nats_servers import operator_mode
from tests.harness.sessions import ABORTED, AGENTS, ending, unique
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError
from turnpike_core.store import Store

pytestmark = pytest.mark.xdist_group("security")

SECRET = "medlar-5c1e77"  # in every password and token, whichever way it is encoded
PASSWORD = f"{SECRET}@/:,?#%é"
# The narrowest rights that docs/security.md promises to be enough.
REDIS_RIGHTS = "~turnpike:* +@all -@admin -@dangerous +info"
NATS_SUBJECTS = '["turnpike.>", "$JS.>", "$O.turnpike-blobs.>", "_INBOX.>"]'


def prepare(fleet):
    authority, folder = trustme.CA(), fleet.directory
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := folder / "cert.pem")
    issued.private_key_pem.write_to_path(key := folder / "key.pem")

    tls_port = fleet.local.reserve_port()
    plain = fleet.local.add_redis(
        "tls-redis",
        f"tls-port {tls_port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}\n"
        f"requirepass for-the-test\nuser turnpike on >{PASSWORD} {REDIS_RIGHTS}",
    )
    nats = fleet.local.add_nats(
        "tls-nats",
        f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{ca}", verify: true, timeout: 30 }}\n'
        f'authorization {{ timeout: 30, users: [{{ user: turnpike, password: "{PASSWORD}", '
        f"permissions: {{ publish: {NATS_SUBJECTS}, subscribe: {NATS_SUBJECTS} }} }}] }}",
    )
    login = f"turnpike:{quote(PASSWORD, safe='')}"
    fleet.settings |= {
        "redis_url": f"rediss://{login}@127.0.0.1:{tls_port}",
        "nats_url": f"tls://{login}@127.0.0.1:{nats.port}",
        "token": f"token-{SECRET}",
        "tls_ca": ca,
        "tls_cert": cert,
        "tls_key": key,
        "log_level": "debug",
    }
    fleet.guarded = SimpleNamespace(redis=plain, nats=nats)
    fleet.add_services()


module_fleet, site = site_fixtures(prepare, forks=False)


def stored(site):
    with closing(redis.Redis("127.0.0.1", site.fleet.guarded.redis.port, password="for-the-test")) as client:
        return repr(redis_contents(client))


def logs(site):
    return "".join(service.log for service in (*site.fleet.relays, *site.fleet.handlers.values()))


def files_holding(directory, text):
    return subprocess.run(["grep", "-rlF", "-D", "skip", text, directory], capture_output=True).stdout.split()


def test_turns_run_over_tls_with_passwords_that_no_agent_log_or_record_holds(site):
    handler = site.fleet.handlers["a"]
    for agent in AGENTS:
        session = site.session(agent)
        session.succeed({"shell": f"env > env.txt; cat env.txt; ps eww -p {handler.pid}"})
        assert "TURNPIKE_REDIS_URL=*" in session.last_output()  # it could see the handler's environment
        assert session.saved_files() == {"env.txt"}
        session.assert_whole_feed(turns=1)

    for server, scheme in ((site.fleet.guarded.nats, "tls"), (site.fleet.guarded.redis, "rediss")):
        server.stop()  # so that the probe and the log name it
        named = f"at {scheme}://127.0.0.1"
        eventually(lambda named=named: named in why_not_ready(handler) and named in handler.log)
        assert SECRET not in why_not_ready(handler)
        server.start()
        site.fleet.wait_ready()
    session.succeed()
    assert "ermissions" not in logs(site)
    for text in (logs(site), stored(site), *(request.text for request in site.model.requests)):
        assert SECRET not in text
    assert not files_holding(handler.directory, SECRET)


@pytest.mark.parametrize("agent", AGENTS)
def test_the_secrets_of_a_request_are_erased_when_it_settles_however_it_ends(site, agent):
    def secrets(name):
        headers, url = {"Authorization": f"Bearer {name}"}, f"{site.model.url}/no-mcp-server"
        if agent == "claude":
            servers = {"api": {"type": "http", "url": url, "headers": headers}}
            return {"options": {"env": {"DEPLOY_KEY": name}, "mcpServers": servers}}
        config = {"shell_environment_policy": {"set": {"DEPLOY_KEY": name}}}
        return {"codex_config": config | {"mcp_servers": {"api": {"url": url, "http_headers": headers}}}}

    session, ran, waited = site.session(agent), unique("secret"), unique("secret")
    session.begin({"hold": "go", "shell": "echo ${#DEPLOY_KEY}"}, prompt="PLUM", **secrets(ran))
    running = session.turn_id
    session.begin(on_busy="enqueue", **secrets(waited))
    eventually(lambda: site.model.held("go"))
    assert all(secret in stored(site) for secret in (ran, waited))
    if agent == "claude":  # Codex is given its settings over a pipe.
        assert files_holding(site.fleet.handlers["a"].home, ran)

    session.call("stop", turn_id=session.turn_id)
    assert ending(session.ended()) == ABORTED
    assert waited not in stored(site)
    site.model.release("go")
    session.outcome(running)
    assert session.last_output() == str(len(ran))
    assert ran not in stored(site)
    assert not any(text in logs(site) for text in (ran, waited, "PLUM"))

    session.call("sessions::delete")  # which ends a process that was kept warm, with its private files
    eventually(lambda: not files_holding(site.fleet.handlers["a"].home, ran))


async def reach(server, settings):
    if server == "redis":
        async with Store.open(settings) as store:
            await store.reached()
    else:
        async with Broker.open(settings) as broker:
            await broker.reached()


def settings_of(site, **changes):
    return Settings(**site.fleet.settings | changes)


MISTAKES = {
    "a wrong password": lambda url, fleet: {"url": url.replace(SECRET, f"{SECRET}-wrong")},
    "another authority": lambda url, fleet: {"tls_ca": fleet.directory / "other-ca.pem"},
    "another host name": lambda url, fleet: {"url": url.replace("127.0.0.1", "127.1")},  # the same address
    "no TLS": lambda url, fleet: {"url": f"{url.rpartition(':')[0]}:{fleet.nats_server.port}"},
}


@pytest.mark.parametrize(
    ("server", "mistake", "cause"),
    [
        ("redis", "a wrong password", "invalid username-password"),
        ("redis", "another authority", "certificate verify failed"),
        ("redis", "another host name", "Hostname mismatch"),
        ("nats", "a wrong password", "Authorization Violation"),
        ("nats", "another authority", "certificate verify failed"),
        ("nats", "another host name", "Hostname mismatch"),
        ("nats", "no TLS", "secure connection"),
    ],
)
async def test_a_server_that_refuses_or_cannot_be_trusted_is_waited_for_and_the_log_says_why(
    site, caplog, server, mistake, cause
):
    changes = MISTAKES[mistake](url := site.fleet.settings[f"{server}_url"], site.fleet)
    settings = settings_of(site, **{f"{server}_url": changes.pop("url", url)}, **changes)
    reaching = asyncio.create_task(reach(server, settings))
    await asyncio.to_thread(eventually, lambda: cause in caplog.text or reaching.done())
    assert not reaching.done(), reaching.exception()
    reaching.cancel()
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("server", "changes", "named"),
    [
        ("redis", {"redis_url": f"redis://turnpike:{PASSWORD}@127.0.0.1:1"}, "percent-encoded"),
        ("redis", {"redis_url": f"redis://turnpike:{SECRET}/x@127.0.0.1:1"}, "percent-encoded"),
        ("redis", {"redis_url": f"redis://:1234/{SECRET}@127.0.0.1:1"}, "percent-encoded"),
        ("nats", {"nats_url": f"nats://turnpike:{PASSWORD}@127.0.0.1:1"}, "percent-encoded"),
        ("nats", {"nats_url": f"nats://127.0.0.1:1?{SECRET}@127.0.0.1:1"}, "percent-encoded"),
        ("redis", {"tls_key": "/missing.pem"}, "tls_key"),
        ("nats", {"tls_key": "/missing.pem"}, "tls_key"),
        ("nats", {"nats_credentials": "/missing.creds"}, "nats_credentials"),
    ],
)
async def test_a_mistake_in_the_settings_is_named_at_once_without_the_password(site, server, changes, named):
    with pytest.raises(ConfigError, match=named) as refusal:
        async with {"redis": Store, "nats": Broker}[server].open(settings_of(site, **changes)):
            pass
    assert SECRET not in str(refusal.value)


async def test_nats_takes_a_token_or_a_credentials_file(site, tmp_path):
    operator = operator_mode(credentials := tmp_path / "user.creds")
    by_token = site.fleet.local.add_nats("token-nats", f'authorization {{ token: "{SECRET}" }}')
    by_file = site.fleet.local.add_nats("operator-nats", operator)
    for server, settings in (
        (by_token, Settings(nats_url=by_token.url.replace("://", f"://{SECRET}@"))),
        (by_file, Settings(nats_url=by_file.url, nats_credentials=credentials)),
    ):
        server.wait_ready()
        async with Broker.open(settings) as broker:
            await asyncio.wait_for(broker.reached(), 30)
            assert broker.problem is None
