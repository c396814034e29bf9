"""A real MinIO takes uploads to URLs that the real boto3 has signed, and a fleet's jobs."""

import asyncio
import collections
import datetime
import json
import os
import socket
import subprocess

import aiohttp
import boto3
import pytest
from aiohttp import web
from botocore.config import Config

from tests.support.batches import Batches, line
from tests.support.jobs import SERIAL, post, submit, until_job
from tests.support.router import AUTHORIZED, Router, StandInWorker, serving
from tests.support.waiting import HOST, free_port, until
from workergate_jobs.blobs import s3 as s3_blobs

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


@pytest.mark.parametrize("storage", ["s3://jobs/of/the-tests/", "redis"])
async def test_another_router_runs_jobs_from_the_storage_and_a_third_has_the_results(
    storage, store_url, redis_url, state_dir, http, monkeypatch
):
    async def echo(request):
        return web.Response(text=(await request.json())["payload"]["text"])

    def router(name):
        (state_dir / name).mkdir()
        return Router(state_dir / name, http, REDIS_URL=redis_url, JOB_STORAGE=storage, **keys)

    keys = {"JOB_STORAGE_ACCESS_KEY": USER, "JOB_STORAGE_SECRET_KEY": PASSWORD}
    monkeypatch.setenv("AWS_ENDPOINT_URL", store_url)
    s3 = boto3.client("s3", "us-east-1", aws_access_key_id=USER, aws_secret_access_key=PASSWORD)
    s3.create_bucket(Bucket="jobs")
    texts = ["small", "large" * 3_000_000]
    async with router("first") as first:
        jobs = [await first.submit({"attempts": 1}, text=text) for text in texts]
    async with router("second") as second, StandInWorker(echo, echo) as worker:
        await second.report(worker.url)
        await until(lambda: worker.bodies)  # nobody has asked it about a job
        for job in jobs:
            await second.until_job(job, "succeeded")

    async with router("third") as third:
        assert bool(s3.list_objects_v2(Bucket="jobs")["KeyCount"]) == (storage != "redis")
        for job, text in zip(jobs, texts, strict=True):
            async with http.post(
                f"{third.url}/v1/jobs/result", json=job, headers=AUTHORIZED
            ) as reply:
                assert await reply.text() == text
            await third.call("/v1/jobs/delete", job)
        await until(lambda: not s3.list_objects_v2(Bucket="jobs")["KeyCount"], pause_s=0.2)
        assert not list(state_dir.rglob("fleet-jobs.v1"))


async def test_a_batch_leaves_only_its_files_in_the_bucket(store_url, state_dir, http, monkeypatch):
    keys = {"JOB_STORAGE_ACCESS_KEY": USER, "JOB_STORAGE_SECRET_KEY": PASSWORD}
    monkeypatch.setenv("AWS_ENDPOINT_URL", store_url)
    s3 = boto3.client("s3", "us-east-1", aws_access_key_id=USER, aws_secret_access_key=PASSWORD)
    s3.create_bucket(Bucket="jobs")
    router = Router(state_dir, http, JOB_STORAGE="s3://jobs", **keys)
    lines = [line("large", prompt="x" * 900_000), *map(line, range(150))]
    async with router, StandInWorker() as worker, Batches.at(router.url) as api:
        await router.report(worker.url, serves=serving("a", spare_slots=8))

        output, _ = await api.results(await api.start(lines))

    assert len(output) == 151
    assert sorted(map(json.dumps, worker.payloads())) == sorted(
        json.dumps(each["body"]) for each in lines
    )
    names = [each["Key"].split("/")[2] for each in s3.list_objects_v2(Bucket="jobs")["Contents"]]
    assert collections.Counter(names) == {"records": 3, "results": 2}


async def test_a_silent_bucket_is_given_up_but_a_slow_reader_is_not(store_url, monkeypatch):
    for name in ("_LONGEST_SILENCE", "_RETRY_FOR"):
        monkeypatch.setattr(s3_blobs, name, datetime.timedelta(seconds=1))
    keys = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
    for name, text in (keys | {"AWS_ENDPOINT_URL": store_url}).items():
        monkeypatch.setenv(name, text)
    boto3.client("s3", "us-east-1").create_bucket(Bucket="jobs")
    blobs, content = s3_blobs.S3Blobs("s3://jobs"), os.urandom(4_000_000)
    await blobs.put("results/a", content)
    first = await anext(pieces := blobs.read("results/a"))
    await asyncio.sleep(1.5)
    assert first + b"".join([piece async for piece in pieces]) == content

    with socket.create_server((HOST, 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{silent.getsockname()[1]}")
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(s3_blobs.S3Blobs("s3://jobs").put("results/a", b""), 10)
