import asyncio
import os
import random
import sys
import uuid
from pathlib import Path

import nats
import pytest

from tests.harness.s3 import apart_from_aws, s3_server
from turnpike_core.blobs import open_blobs
from turnpike_core.broker.streams import blob_stream
from turnpike_core.config.settings import Settings
from turnpike_core.errors import BlobsUnavailable, ConfigError
from turnpike_dev.fleet import LocalFleet

pytestmark = pytest.mark.xdist_group("blobs")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with apart_from_aws(), s3_server(tmp_path_factory.mktemp("s3")) as settings:
        yield settings


@pytest.fixture
async def client(nats_url):
    client = await nats.connect(nats_url)
    yield client
    await client.close()


@pytest.fixture
def prefix():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["nats", pytest.param("s3", marks=pytest.mark.tools)])
def blobs(request, client, prefix):
    return open_blobs(
        Settings(prefix=prefix, **(request.getfixturevalue("s3") if request.param == "s3" else {})), client
    )


@pytest.fixture
def file(tmp_path):
    (tmp_path / "in").write_bytes(random.randbytes(600_000))
    return tmp_path / "in"


@pytest.mark.parametrize("size", [0, 9_000_000])
async def test_a_blob_comes_back_whole_until_it_is_deleted(blobs, file, tmp_path, size):
    file.write_bytes(random.randbytes(size))
    assert not await blobs.get("s/a", tmp_path / "out")
    await blobs.put("s/a", file)
    assert await blobs.get("s/a", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == file.read_bytes()
    await blobs.delete("s/a")
    await blobs.delete("s/a")
    assert not await blobs.exists("s/a")


async def test_deleting_a_sessions_blobs_spares_its_neighbours(blobs, file):
    names = ["s.*/a", "s.*/deeper/b", "s.*2/a", "s.x/a"]
    await blobs.delete_prefix("s.*")
    for name in names:
        await blobs.put(name, file)
    await blobs.delete_prefix("s.*")
    assert [await blobs.exists(name) for name in names] == [False, False, True, True]


async def test_a_sound_store_passes_its_probe(blobs):
    assert await blobs.probe() == []


async def test_what_an_interrupted_probe_left_in_nats_goes_with_the_second_probe_after_it(client, prefix, file):
    settings, js = Settings(prefix=prefix), client.jetstream()
    blobs, stream = open_blobs(settings, client), blob_stream(settings)
    await blobs.put("s/a", file)
    await js.publish(stream.probe_subject, b"trial")
    for is_left in (True, False):
        assert await blobs.probe() == []
        assert bool((await js.stream_info(stream.name, stream.probe_subject)).state.subjects) == is_left
    assert await blobs.exists("s/a")


@pytest.mark.tools
async def test_the_probe_names_keys_that_a_real_s3_refuses(s3):
    (problem,) = await open_blobs(Settings(**s3 | {"s3_secret_key": "wrong"}), None).probe()
    assert (problem.stops_turns, problem.text.endswith("check s3_access_key and s3_secret_key")) == (True, True)


async def test_nats_keeps_nothing_of_a_deleted_session_and_recovers_from_losing_its_bucket(client, prefix, file):
    blobs, js = open_blobs(Settings(prefix=prefix), client), client.jetstream()
    await blobs.put("s/a", file)
    await js.delete_object_store(f"{prefix}-blobs")
    assert not await blobs.exists("s/a")
    await blobs.put("s/b", file)
    standard = await js.object_store(f"{prefix}-blobs")
    assert (await standard.get("s/b")).data == file.read_bytes()
    await blobs.delete_prefix("s/")
    assert (await js.stream_info(f"OBJ_{prefix}-blobs")).state.messages == 0


async def test_a_blob_passes_a_server_with_a_small_max_payload(tmp_path, file):
    with LocalFleet(tmp_path / "fleet") as fleet:
        server = fleet.add_nats(config="max_payload: 65536")
        server.wait_ready()
        async with await nats.connect(server.url) as client:
            assert client.max_payload == 65536
            blobs = open_blobs(Settings(), client)
            (shorter := tmp_path / "shorter").write_bytes(bytes(200_000))
            await asyncio.gather(blobs.put("s/a", file), blobs.put("s/b", shorter))  # Some of their chunks alternate.
            assert await blobs.get("s/a", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == file.read_bytes()


@pytest.mark.tools
async def test_a_store_that_fails_is_a_named_error(client, s3, file):
    await client.close()
    with pytest.raises(BlobsUnavailable, match="NATS object store"):
        await open_blobs(Settings(), client).put("s/a", file)
    with pytest.raises(BlobsUnavailable, match="S3 bucket"):
        await open_blobs(Settings(**s3 | {"s3_secret_key": "wrong"}), client).put("s/a", file)


def test_s3_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ConfigError, match=r"iii-turnpike\[s3\]"):
        open_blobs(Settings(blob_url="s3://bucket"), None)


async def test_a_blob_of_another_size_does_not_count_as_there(blobs, file):
    await blobs.put("s/a", file)
    await blobs.put("s/empty", Path(os.devnull))
    assert [await blobs.exists("s/a", size) for size in (600_000, 600_001)] == [True, False]
    assert await blobs.exists("s/empty", 0)


async def test_a_blob_that_nats_has_no_room_for_leaves_that_room_to_others(client, prefix, file, tmp_path):
    blobs, js = open_blobs(Settings(prefix=prefix), client), client.jetstream()
    await blobs.exists("s/a")
    await js.update_stream((await js.stream_info(f"OBJ_{prefix}-blobs")).config, max_bytes=1_000_000)
    (large := tmp_path / "large").write_bytes(bytes(2_000_000))
    with pytest.raises(BlobsUnavailable, match="maximum bytes"):
        await blobs.put("s/large", large)
    await blobs.put("other/a", file)
