"""Blobs in an S3 bucket. boto3 is optional and slow to import, so it is loaded on first use."""

import importlib.util
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from turnpike_core.config.settings import Settings
from turnpike_core.errors import BlobsUnavailable, ConfigError
from turnpike_core.runtime.threads import detached, opened
from turnpike_core.values.units import MiB

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_READ_SECONDS = 30
_ATTEMPTS = 3


class S3Blobs:
    def __init__(self, settings: Settings) -> None:
        scheme, _, location = (settings.blob_url or "").partition("://")
        self._bucket, _, root = location.partition("/")
        if scheme != "s3" or not self._bucket or "@" in self._bucket:
            raise ConfigError("TURNPIKE_BLOB_URL must look like s3://bucket/prefix, with no credentials in it")
        if importlib.util.find_spec("boto3") is None:
            raise ConfigError('TURNPIKE_BLOB_URL needs the s3 extra: pip install "iii-turnpike[s3]"')
        self._root = f"{root.strip('/')}/{settings.prefix}/".lstrip("/")
        self._settings = settings
        self._client: S3Client | None = None
        self._connecting = threading.Lock()

    async def put(self, name: str, file: Path) -> None:
        await self._call(lambda s3: s3.upload_file(str(file), self._bucket, self._root + name))

    async def get(self, name: str, file: Path) -> bool:
        # The file is opened outside the download's thread, so that a cancellation closes it and the download stops.
        async with opened(file, "wb") as target:

            def download(s3: "S3Client") -> None:
                with s3.get_object(Bucket=self._bucket, Key=self._root + name)["Body"] as body:
                    shutil.copyfileobj(body, target, MiB)

            return await self._call(download)

    async def exists(self, name: str, size: int | None = None) -> bool:
        sizes: list[int] = []

        def measure(s3: "S3Client") -> None:
            sizes.append(s3.head_object(Bucket=self._bucket, Key=self._root + name)["ContentLength"])

        return await self._call(measure) and size in (None, *sizes)

    async def delete(self, name: str) -> None:
        await self._call(lambda s3: s3.delete_object(Bucket=self._bucket, Key=self._root + name))

    async def delete_prefix(self, prefix: str) -> None:
        bucket, under = self._bucket, f"{self._root}{prefix.rstrip('/')}/"

        def delete(s3: "S3Client") -> None:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=under):
                for item in page.get("Contents", ()):
                    s3.delete_object(Bucket=bucket, Key=item["Key"])
            for upload in s3.list_multipart_uploads(Bucket=bucket, Prefix=under).get("Uploads", ()):
                s3.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        await self._call(delete)

    async def _call(self, action: Callable[["S3Client"], object]) -> bool:
        """Run a blocking call in a thread. Returns False if S3 has no such key."""

        def call() -> bool:
            from boto3.exceptions import Boto3Error
            from botocore.exceptions import BotoCoreError, ClientError

            try:
                action(self._connect())
            except (ClientError, BotoCoreError, Boto3Error) as error:
                if isinstance(error, ClientError) and error.response["Error"].get("Code") in ("NoSuchKey", "404"):
                    return False
                raise BlobsUnavailable(
                    f'the S3 bucket "{self._bucket}" failed: {error}; check that it exists, its endpoint and its keys'
                ) from error
            return True

        return await detached(call)

    def _connect(self) -> "S3Client":
        import boto3
        from botocore.config import Config

        with self._connecting:
            if self._client is None:
                access, secret = self._settings.s3_access_key, self._settings.s3_secret_key
                self._client = boto3.Session().client(
                    "s3",
                    endpoint_url=self._settings.s3_endpoint,
                    aws_access_key_id=access.get_secret_value() if access else None,
                    aws_secret_access_key=secret.get_secret_value() if secret else None,
                    config=Config(
                        connect_timeout=5,
                        read_timeout=_READ_SECONDS,
                        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
                        # Not every service that speaks S3 knows the newer checksums; git checks each pack anyway.
                        request_checksum_calculation="when_required",
                        response_checksum_validation="when_required",
                    ),
                )
            return self._client
