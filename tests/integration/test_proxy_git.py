"""A sandbox's git, which has no credentials, and its way to the session's repository."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

import pytest

from tests.harness.git_server import CREDENTIALS_ENV, GIT_ENV, PASSWORD, USER, git, git_server
from tests.harness.proxy import certified, http_server, proxied, replying, run
from tests.harness.waiting import TIMEOUT, scaled
from turnpike_functions.hosts.grant import PROXY_PORT
from turnpike_functions.hosts.proxy import git_config

BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
REFS = "GET /git/repo/info/refs?service=git-upload-pack"


@pytest.fixture
def server(tmp_path):
    with git_server(tmp_path / "server") as server:
        yield server


@asynccontextmanager
async def session(directory, repo, environment, **settings):
    """`inside.git` runs a command as the sandbox would."""
    async with proxied(environment, **{"repo_transports": "http,https,ssh,git"} | settings) as inside:
        inside.grant.repo = repo
        text = await inside.proxy.git_configuration(inside.grant)
        (file := directory / "inside.gitconfig").write_bytes(
            text.replace(b"127.0.0.1:%d/" % PROXY_PORT, b"localhost:%d/" % inside.port)
        )
        variables = GIT_ENV | {"GIT_CONFIG_GLOBAL": str(file), "http_proxy": inside.url, "no_proxy": "localhost"}
        inside.git = lambda command: run("sh", "-ec", command, cwd=directory, env=variables)
        yield inside


def configured(directory, text):
    (directory / ".gitconfig").write_text(text)
    return {"HOME": str(directory)}


async def test_a_clone_keeps_its_url_and_a_large_push_needs_the_setting(tmp_path, server):
    repo = server.create("app", {"a": "1"})
    async with session(tmp_path, repo, CREDENTIALS_ENV) as inside:
        assert await inside.git(f"git clone -q {repo} w; git -C w config remote.origin.url") == (0, f"{repo}\n")
        (tmp_path / "w" / "large").write_bytes(os.urandom(1_200_000))  # Git sends this in chunks, after a probe.
        status, said = await inside.git("cd w; git add large; git commit -qm large; git push")
        assert (status, "allow_git_push" in said, "allow_git_push" in inside.refusals[0]) == (128, True, True)
        assert (await inside.ask("POST /git/repo/git-receive-pack", b"0000")).status == 403
    async with session(tmp_path, repo, CREDENTIALS_ENV, allow_git_push=True) as inside:
        assert await inside.git("git -C w push -q") == (0, "")
    assert git(server.root / "app", "log", "-1", "--format=%s") == "large"


async def test_no_other_repository_and_no_other_path_gets_the_credentials(tmp_path, server):
    repo, neighbour = server.create("app", {}), server.create("app-docs", {})
    async with session(tmp_path, repo, CREDENTIALS_ENV, allowed_domains=server.address[7:]) as inside:
        assert "could not read Username" in (await inside.git(f"git ls-remote {neighbour}"))[1]
    async with session(tmp_path, repo, CREDENTIALS_ENV) as inside:
        assert "session's own repository" in (await inside.git(f"git ls-remote {neighbour}"))[1]
        for path in ("-docs", "/../app-docs", "/%2e%2e/app-docs"):
            assert (await inside.ask(REFS.replace("/repo", f"/repo{path}"))).status == 403
        for line in ("GET /git/repo/config", f"{REFS}&service=git-receive-pack", "POST /git/repo.git/info/lfs/objects"):
            assert (await inside.ask(line)).status == 403
        assert ((await inside.ask(REFS)).status, "LFS" in inside.refusals[-1]) == (200, True)


@pytest.mark.parametrize("source", ["netrc", "insteadOf", "extraHeader", "nowhere"])
async def test_credentials_come_from_wherever_the_handlers_git_has_them(tmp_path, server, source):
    repo, with_login = server.create("app", {}), server.address.replace("//", f"//{USER}:{PASSWORD}@")
    text = '[http "http://other.invalid"]\nextraHeader = Authorization: wrong\n'
    if source == "netrc":
        (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}\n")
    elif source == "insteadOf":
        repo, text = "git@example.invalid:app", f'[url "{with_login}/"]\ninsteadOf = git@example.invalid:\n'
    elif source == "extraHeader":
        text += f'[http "{server.address}"]\nextraHeader = Authorization: {BASIC}\nextraHeader = X-Last: 1\n'
    async with session(tmp_path, repo, configured(tmp_path, text)) as inside:
        status, said = await inside.git(f"git ls-remote {repo}")
    assert (status, "did not accept the handler's" in said) == ((128, True) if source == "nowhere" else (0, False))
    assert PASSWORD not in (tmp_path / "inside.gitconfig").read_text()


async def test_a_login_follows_redirects_on_its_server_alone_and_is_masked_in_errors(tmp_path):
    async def respond(peer, request):
        target, login = request.head.target.decode(), request.headers.get("authorization")
        if not login:
            reply = replying(status=401)
        elif target.startswith("/old/"):
            reply = replying(status=301, headers={"location": target.replace("/old/", "/new/")})
        elif target.startswith("/gone/"):
            reply = replying(status=301, headers={"location": f"https://localhost:{site.port}{target}"})
        else:
            reply = replying(f"{target[:5]} {login[6:]} {PASSWORD}".encode(), status=500)
        await reply(peer, request)

    tls, authority = certified(tmp_path, "127.0.0.1", "localhost")
    environment = CREDENTIALS_ENV | configured(tmp_path, f"[http]\nsslCAInfo = {authority}\n")
    async with http_server(tls) as site, session(tmp_path, f"https://127.0.0.1:{site.port}/old", environment) as inside:
        site.respond = respond
        assert (await inside.ask(REFS)).body.replace(b"*", b"") == b"/new/  "
        inside.grant.repo = f"https://127.0.0.1:{site.port}/gone"
        assert b"redirects elsewhere" in (await inside.ask(REFS)).body
    assert {request.headers["host"] for request in site.requests} == {f"127.0.0.1:{site.port}"}


async def test_a_credential_helper_that_hangs_is_given_up(tmp_path, server, monkeypatch):
    environment = CREDENTIALS_ENV | {"GIT_CONFIG_VALUE_0": "!sleep 1000 #"}
    async with session(tmp_path, server.create("app", {}), environment) as inside:
        monkeypatch.setattr(git_config, "GIT_SECONDS", 0.3)
        assert (await inside.ask(REFS)).status == 403


async def test_ssh_is_run_outside_for_the_one_repository(tmp_path, server):
    server.create("it's", {"a": "1"})
    (ssh := tmp_path / "ssh").write_text(f'echo "$@" >> {tmp_path}/asked; for last; do :; done; exec sh -c "$last"')
    repo, environment = f"ssh://git@example.invalid:2222{server.root}/it's", {"GIT_SSH_COMMAND": f"sh {ssh}"}
    async with session(tmp_path, repo, environment, allow_git_push=True) as inside:
        work = f'git clone -q "{repo}" w; cd w; git commit -q --allow-empty -m pushed; git push -q'
        assert await inside.git(work) == (0, "")
        assert "own repository" in (await inside.git(f'git ls-remote "{repo}/../other"'))[1]
        ssh.write_text("echo Permission denied >&2; exit 255")
        assert "ssh failed: Permission denied" in (await inside.git("git -C w fetch"))[1]
    assert git(server.root / "it's", "log", "-1", "--format=%s") == "pushed"
    assert (tmp_path / "asked").read_text().splitlines() == [
        f"-p 2222 -o SendEnv=GIT_PROTOCOL git@example.invalid git-upload-pack '{server.root}/it'\\''s'",
        f"-p 2222 git@example.invalid git-receive-pack '{server.root}/it'\\''s'",
    ]


async def test_gits_own_protocol_is_carried_too(tmp_path):
    with git_server(tmp_path / "server", "git") as server:
        async with session(tmp_path, repo := server.create("app", {"a": "1"}), {}) as inside:
            assert await inside.git(f"git clone -q {repo} w; cat w/a") == (0, "1")
            assert "allow_git_push" in (await inside.git("git -C w push"))[1]


async def test_a_push_takes_the_handlers_own_way_for_pushes(tmp_path, server):
    repo = server.create("app", {"a": "1"})
    text = f'[url "example.invalid:{server.root}"]\npushInsteadOf = {server.address}\n'
    text += f"[core]\nsshCommand = touch {tmp_path}/by-ssh && shift && sh -c\n"
    async with session(tmp_path, repo, CREDENTIALS_ENV | configured(tmp_path, text), allow_git_push=True) as inside:
        assert await inside.git(f"git clone -q {repo} w; test ! -e by-ssh; git -C w push -q; rm by-ssh") == (0, "")


async def test_a_server_that_does_not_speak_git_hears_nothing_from_the_sandbox(tmp_path):
    heard = asyncio.Queue()

    async def greet_and_listen(reader, writer):
        writer.write(b"INFO {}\r\n")
        try:
            heard.put_nowait(await reader.read())
        finally:
            writer.close()

    async with await asyncio.start_server(greet_and_listen, "127.0.0.1", 0) as other:
        address = f"127.0.0.1:{other.sockets[0].getsockname()[1]}"
        for path, words in [("/app", b"does not speak git"), ("/app%0Aown", b"cannot be used")]:
            async with session(tmp_path, f"git://{address}{path}", {}) as inside:
                await (client := await inside.connect()).write(b"001egit-upload-pack /git/repo\0\r\nown\r\n")
                assert words in await asyncio.wait_for(client.reader.read(1000), scaled(TIMEOUT))
        assert (b"own" in await asyncio.wait_for(heard.get(), scaled(TIMEOUT)), heard.qsize()) == (False, 0)
    async with http_server() as site, session(tmp_path, f"http://127.0.0.1:{site.port}/app", {}) as inside:
        site.respond = replying(b"a private page")
        assert b"smart HTTP" in (await inside.ask(REFS)).body
