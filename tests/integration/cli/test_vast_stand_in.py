"""Vast's own client against the stand-in for Vast, so that it is more than our own belief."""

import asyncio

from tests.support.router import vast_client
from tests.support.vast_console import ACCOUNT_KEY


async def test_vasts_client_gets_an_answer_from_a_rented_worker_over_tls(
    stand_in_vast, make_worker
):
    vast = stand_in_vast
    settings = vast.rent(vast.add_endpoint("chat"))
    await make_worker(control_plane=vast, USE_SSL="true", **settings).start()

    async with vast_client(vast.url, ACCOUNT_KEY) as client:
        endpoint = await client.get_endpoint("chat")
        answer = await endpoint.request("/v1/completions", {"prompt": "hello", "max_tokens": 2})
        workers = await endpoint.get_workers()

    assert answer["response"]["choices"]
    assert vast.last["url"].startswith("https://")
    assert [(each.id, each.status) for each in workers] == [(settings["CONTAINER_ID"], "IDLE")]


async def test_vasts_client_creates_changes_and_deletes(stand_in_vast):
    from vastai.api import endpoints, offers
    from vastai.api.client import VastClient

    # Unlike VAST_URL, this argument moves the calls to the autoscaler too.
    client = VastClient(api_key=ACCOUNT_KEY, server_url=stand_in_vast.url)

    def call(function, *arguments, **options):
        return asyncio.to_thread(function, client, *arguments, **options)

    first = (await call(offers.create_template, name="chat", image="a"))["template"]
    endpoint = (await call(endpoints.create_endpoint, endpoint_name="chat"))["result"]
    fields = {"endpoint_id": endpoint, "search_params": "gpu_ram>=24"}
    made = await call(endpoints.create_workergroup, template_hash=first["hash_id"], **fields)
    second = await call(offers.update_template, first["hash_id"], name="chat", image="b")
    new_hash = second["template"]["hash_id"]
    await call(endpoints.update_workergroup, made["id"], template_hash=new_hash, **fields)
    await call(endpoints.update_endpoint, endpoint, max_workers=2)
    worker = stand_in_vast.rent({"id": endpoint})["CONTAINER_ID"]

    (listed,) = await call(endpoints.show_endpoints)
    (group,) = await call(endpoints.show_workergroups)
    assert (listed["cold_workers"], listed["max_workers"]) == (5, 2)
    assert group["template_hash"] == new_hash != first["hash_id"]
    assert group["search_query"]["gpu_ram"] == {"gte": 24_000}
    assert [w["id"] for w in await call(endpoints.get_endpoint_workers, endpoint)] == [worker]
    assert "info0" in await call(endpoints.get_endpt_logs, endpoint)

    assert (await call(endpoints.delete_endpoint, endpoint))["deleted_workers"] == [worker]
    await call(offers.delete_template, template_id=first["id"])
    assert await call(endpoints.show_workergroups) == await call(offers.search_templates) == []
