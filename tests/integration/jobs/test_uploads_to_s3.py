"""Uploads to a real MinIO, with URLs that the real boto3 has signed."""

import json
import os
import subprocess

import aiohttp
import boto3
import pytest
from botocore.config import Config

from tests.support.jobs import SERIAL, post, submit, until_job
from tests.support.waiting import HOST, free_port, until

USER, PASSWORD = "the-tests", "password-of-the-tests"


@pytest.fixture
async def store_url(tmp_path, http):
    address = f"{HOST}:{free_port()}"
    env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(tmp_path)}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "PATH": os.environ["PATH"]}
    command = ["minio", "server", "--quiet", "--address", address, tmp_path / "data"]

    async def is_ready():
        try:
            async with http.get(f"http://{address}/minio/health/cluster") as reply:
                return reply.ok
        except aiohttp.ClientError:
            return False

    with subprocess.Popen(command, env=env) as server:
        try:
            await until(is_ready)
            yield f"http://{address}"
        finally:
            server.kill()


async def test_presigned_urls_of_both_versions_take_the_result(make_worker, store_url):
    def client(version=None):
        return boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=store_url,
            aws_access_key_id=USER,
            aws_secret_access_key=PASSWORD,
            config=Config(signature_version=version),
        )

    async def upload(key, version=None, headers=None, **signed):
        place = {"Bucket": "results", "Key": key}
        url = client(version).generate_presigned_url("put_object", place | signed)
        assert ("AWSAccessKeyId" in url) == (version is None)
        claim = await submit(worker, {"upload_url": url, "upload_headers": headers})
        job = await until_job(worker, claim, lambda job: job["upload"] and job["upload"]["tries"])
        if job["upload"]["error"]:
            return job["upload"]["error"]
        stored = client().get_object(**place)
        assert json.load(stored["Body"]) == (await post(worker, "result", claim))[1]
        return stored["ContentType"], stored["Metadata"]

    client().create_bucket(Bucket="results")
    worker = await make_worker(**SERIAL).start()
    typed, tagged = {"ContentType": "application/json"}, {"Metadata": {"order": "17"}}
    headers = {"Content-Type": "application/json", "X-Amz-Meta-Order": "17"}
    both = "application/json", {"order": "17"}

    assert await upload("the default/ä.json") == ("binary/octet-stream", {})
    assert await upload("typed", **typed) == ("application/json", {})
    assert await upload("tagged", None, headers, **typed, **tagged) == both
    assert await upload("v4", "s3v4") == ("application/json; charset=utf-8", {})
    assert await upload("v4 tagged", "s3v4", headers, **typed, **tagged) == both
    assert await upload("v4 typed", "s3v4", **typed) == "status 403 (SignatureDoesNotMatch)"
    assert await upload("lost", Bucket="missing") == "status 404 (NoSuchBucket)"
