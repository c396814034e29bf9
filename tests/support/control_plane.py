"""A stand-in for Vast's control plane. It signs tickets and records what it acknowledges."""

import asyncio
import base64
import functools
import itertools
import json

from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.server import StandInServer
from tests.support.waiting import until
from workergate.vast.extensions import ROUTER_HEADER


@functools.cache
def signing_key(name):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def public_pem(name):
    return (
        signing_key(name)
        .public_key()
        .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )


@functools.lru_cache(maxsize=64)
def _signature(key_name, message):
    signed = signing_key(key_name).sign(message.encode(), padding.PKCS1v15(), hashes.SHA256())
    return base64.b64encode(signed).decode()


def make_ticket(url, index, *, full=False, key_name="first", **fields):
    """Signed over the URL alone or, with `full`, over every field."""
    endpoint = {} if "endpoint_id" in fields else {"endpoint": "test"}
    ticket = {"cost": 100.0, **endpoint, "reqnum": index, "request_idx": index, "url": url} | fields
    message = json.dumps(ticket if full else {"url": url}, indent=4, sort_keys=True)
    return ticket | {"signature": _signature(key_name, message), "__request_id": f"id-{index}"}


class StandInControlPlane(StandInServer):
    """`fault` is None, "down" (503) or "garbage" (not HTTP). `delay_s` holds replies back."""

    def __init__(self):
        super().__init__()
        self.statuses = []
        self.deletion_posts = []
        self.deletions = []
        self.fault = None
        self.refused = 0
        self.refuses = set()  # a post of deletions with one of these indexes gets 400
        self.delay_s = 0.0
        self.key_name = "first"
        self.key_fetches = 0
        self.bulletin = {}
        self._headers = {}
        self._indexes = itertools.count(1)

    def routes(self):
        return [
            web.get("/pubkey/", self._public_key),
            web.post("/bulletin/", self._bulletin),
            web.post("/worker_status/", self._report),
            web.post("/delete_requests/", self._report),
        ]

    def pose_as_router(self):
        self._headers = {ROUTER_HEADER: "1"}
        return self

    def sign(self, fields):
        return _signature(self.key_name, json.dumps(fields, indent=4, sort_keys=True))

    def ticket(self, url, **options):
        return make_ticket(url, next(self._indexes), key_name=self.key_name, **options)

    @property
    def last(self):
        return self.statuses[-1] if self.statuses else {}

    def is_ready(self):
        return self.last.get("max_perf", 0) > 0 and not self.last["error_msg"]

    def error(self):
        return self.last.get("error_msg", "")

    def total(self, field):
        return sum(status[field] for status in self.statuses)

    async def deletion_of(self, ticket):
        def find():
            return next((d for d in self.deletions if d["request_idx"] == index), None)

        index = ticket["request_idx"]
        return await until(find, what=f"request {index} is deleted")

    async def _public_key(self, _):
        self.key_fetches += 1
        if self.fault or self.key_name is None:
            return web.Response(text="not a key", status=503 if self.fault == "down" else 200)
        return web.Response(body=public_pem(self.key_name), headers=self._headers)

    async def _bulletin(self, _):
        return web.json_response(self.bulletin)

    async def _report(self, request):
        body = await request.json()
        if self.fault:
            self.refused += 1
            if self.fault == "garbage":
                request.transport.write(b"\x00\xffnot HTTP at all\r\n\r\n")
                request.transport.close()
            return web.Response(status=503)
        if self.refuses & {each["request_idx"] for each in body.get("requests", ())}:
            return web.Response(status=400)
        await asyncio.sleep(self.delay_s)
        if request.path == "/worker_status/":
            self.statuses.append(body)
        else:
            self.deletion_posts.append(body)
            old = [
                {"request_idx": i, "success": body["success"]} for i in body.get("request_idxs", [])
            ]
            self.deletions += body.get("requests", old)
        return web.json_response({}, headers=self._headers)
