"""The fallback identity is used where git knows of no other, and nowhere else."""

import asyncio
import os
import shutil
import subprocess
from unittest import mock

import pytest

from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_functions import git_identity
from turnpike_functions.git_identity import GitIdentity

NAME = 'Our "Bot" #1; \\ é'
USER = "git config {} user.name Other; git config {} user.email other@example.invalid"
OTHER = "Other <other@example.invalid>"


@pytest.fixture(autouse=True)
def new_machine(tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "GIT_CONFIG_SYSTEM": str(tmp_path / "system")}
    with mock.patch.dict(os.environ, env, clear=True):
        yield


@pytest.fixture
def offer(tmp_path):
    return lambda: GitIdentity.offer(Settings(data_dir=tmp_path / "data", git_name=NAME, git_email="bot@x.invalid"))


@pytest.fixture
def sh(tmp_path):
    return lambda script: subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True).strip()


@pytest.fixture
def author(sh):
    commit = "git commit -q --allow-empty -m Work; git log -1 --format='%an <%ae>'"
    return lambda before="true": sh(f"git init -q repo; cd repo; {before}; {commit}")


async def test_a_new_machine_can_commit_keeps_its_system_settings_and_has_nothing_written_to_them(
    offer, sh, author, tmp_path
):
    sh("git config --system alias.hello '!echo hello'")
    system = (tmp_path / "system").read_text()
    await offer()
    assert (author(), sh("git hello")) == (f"{NAME} <bot@x.invalid>", "hello")
    assert ((tmp_path / "system").read_text(), list((tmp_path / "home").iterdir())) == (system, [])


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        *((USER.format(scope, scope), OTHER) for scope in ("--local", "--global", "--file ../system")),
        ("export GIT_AUTHOR_NAME=Other GIT_AUTHOR_EMAIL=other@example.invalid", OTHER),
        ("export EMAIL=other@example.invalid", f"{NAME} <other@example.invalid>"),
    ],
)
async def test_it_yields_to_any_other_that_comes_later(offer, author, before, expected):
    await offer()
    assert author(before) == expected


async def test_a_machine_that_has_an_identity_keeps_its_environment(offer, sh, author):
    sh(USER.format("--system", "--system"))
    before = dict(os.environ)
    await offer()
    assert (author(), dict(os.environ)) == (OTHER, before)


async def test_the_handlers_own_email_stands_and_a_system_file_that_is_switched_off_stays_off(offer, sh, author):
    sh(USER.format("--system", "--system"))
    os.environ |= {"GIT_CONFIG_NOSYSTEM": "1", "EMAIL": "mine@example.invalid"}
    await offer()
    assert author() == f"{NAME} <mine@example.invalid>"


async def test_it_comes_back_when_the_data_directory_is_emptied(offer, author, tmp_path, monkeypatch):
    monkeypatch.setattr(git_identity, "_CHECK_SECONDS", 0.01)
    identity = await offer()
    shutil.rmtree(tmp_path / "data")
    keeping = asyncio.create_task(identity.run())
    await until(identity.file.exists)
    keeping.cancel()
    await asyncio.wait([keeping])
    assert author().startswith(NAME)
