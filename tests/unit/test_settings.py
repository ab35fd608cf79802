import pytest

from turnpike_core import config_file
from turnpike_core.errors import ConfigError


@pytest.mark.parametrize("name", ["engine_url", "agent_engine_url", "s3_endpoint"])
@pytest.mark.parametrize("address", ["{}://127.0.0.1:99999", "{}://[", "{}://", "127.0.0.1:80", "{}://me:secret@:x"])
def test_an_address_that_cannot_be_used_is_refused_without_quoting_its_password(name, address):
    with pytest.raises(ConfigError, match=f"{name}.*must look like") as raised:
        config_file.load(flags={name: address.format("http" if name == "s3_endpoint" else "ws")})
    assert "secret" not in str(raised.value)
