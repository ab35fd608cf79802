import subprocess

import pytest

from turnpike_core.config import config_file
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import ConfigError, InvalidRequest
from turnpike_functions.environment import remove_own_variables


@pytest.mark.parametrize("name", ["engine_url", "agent_engine_url", "s3_endpoint"])
@pytest.mark.parametrize("address", ["{}://127.0.0.1:99999", "{}://[", "{}://", "127.0.0.1:80", "{}://me:secret@:x"])
def test_an_address_that_cannot_be_used_is_refused_without_quoting_its_password(name, address):
    with pytest.raises(ConfigError, match=f"{name}.*must look like") as raised:
        config_file.load(flags={name: address.format("http" if name == "s3_endpoint" else "ws")})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("limit", ["max_running", "queue_seconds"])
def test_a_limit_too_large_for_redis_to_count_with_is_refused(limit):
    with pytest.raises(InvalidRequest, match=limit):
        LiveSettings.parse({"pools": {"batch": {limit: 2**63 - 1}}})


def test_an_agent_inherits_the_engines_address_without_its_credentials(monkeypatch):
    monkeypatch.setenv("III_URL", "ws://me:secret@127.0.0.1:1/?token=secret")
    remove_own_variables()
    assert subprocess.check_output(["printenv", "III_URL"]) == b"ws://127.0.0.1:1/\n"
