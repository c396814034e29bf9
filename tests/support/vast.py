"""A stand-in for Vast, with its console and its autoscaler on one port.

It starts no worker. A test rents one, and starts it with the settings that `rent` returns.
"""

import asyncio
import collections
import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from tests.support.control_plane import StandInControlPlane, make_ticket
from tests.support.vast_console import ACCOUNT_KEY, Console
from workergate_router.control_plane.certificates import Authority, SigningRequest


def new_authority():
    with tempfile.TemporaryDirectory() as folder:
        return Authority(Path(folder))


@dataclass
class Call:
    method: str
    path: str
    key: str
    query: dict
    body: dict
    id: int
    reply: object = None  # stays None unless the call took effect


@dataclass
class Rented:
    id: int
    endpoint_id: int
    status: str = "LOADING"  # follows the worker's reports; a test may set it too
    url: str = ""
    perf: float = 0.0
    load: float = 0.0
    tickets: int = 0
    removable: bool = True


class StandInVast(StandInControlPlane):
    """`calls` has what clients asked. What workers report is kept as in the base class."""

    def __init__(self):
        super().__init__()
        self.console = Console(self._remove_workers)
        self.authority = new_authority()
        self.root_pem = self.authority.root_pem  # replace `authority`, and new workers fail TLS
        self.workers = {}
        self.logs = collections.defaultdict(list)  # lines, by the endpoint's id
        self.calls = []
        # Vast's manual and its client disagree on how workers and logs are listed.
        self.follows_manual = False
        self._faults = collections.defaultdict(list)

    @property
    def env(self):
        """The settings of a client."""
        addresses = dict.fromkeys(("VAST_CONSOLE_URL", "VAST_AUTOSCALER_URL"), self.url)
        return addresses | {"VAST_API_KEY": ACCOUNT_KEY}

    def add_endpoint(self, name, **fields):
        return self.console.add_endpoint(endpoint_name=name, **fields)

    def rent(self, endpoint):
        """Return the settings of a new worker. It gets tickets once it reports a score."""
        worker = Rented(next(self.console.ids), endpoint["id"])
        self.workers[worker.id] = worker
        return {"CONTAINER_ID": worker.id, "REPORT_ADDR": self.url}

    def ready(self):
        return [worker for worker in self.workers.values() if worker.status == "IDLE"]

    def fail(self, method, path, *faults):
        """Give the next calls of this route one fault each.

        "busy" is a 429, "down" a 503, and "refused" a 200 with `success: false` that quotes the
        call. After "lost" (a 502) and "silent" (no reply), the call has taken effect.
        """
        self._faults[method, path] += faults

    def recover(self):
        self._faults.clear()

    def asked(self, path):
        return [call for call in self.calls if call.path == path]

    def writes(self):
        changes = (call for call in self.calls if call.method != "GET" and call.reply)
        return [call for call in changes if call.path.startswith("/api/")]

    def routes(self):
        autoscaler = {
            ("POST", "/route/"): self._route,
            ("POST", "/get_endpoint_workers/"): self._list_workers,
            ("POST", "/get_endpoint_logs/"): self._logs,
        }
        return [
            *super().routes(),
            web.get("/static/jvastai_root.cer", self._root),
            web.post("/api/v0/sign_cert/", self._certify),
            *(
                web.route(method, path, functools.partial(self._answer, handler))
                for (method, path), handler in (self.console.handlers() | autoscaler).items()
            ),
        ]

    async def _answer(self, handler, request):
        body = json.loads(await request.read() or "{}")
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        id = int(request.match_info.get("id", 0))
        call = Call(request.method, request.path, key, dict(request.query), body, id)
        self.calls.append(call)
        faults = self._faults[call.method, call.path]
        fault = faults.pop(0) if faults else None
        if fault in ("busy", "down"):
            return web.Response(status=429 if fault == "busy" else 503, text="try again later")
        if fault == "refused":
            message = f"cannot accept {json.dumps(body)} from {key}"
            return web.json_response({"success": False, "error": "invalid_args", "msg": message})
        if call.path != "/route/" and (key or body.get("api_key")) != ACCOUNT_KEY:
            return web.json_response({"success": False, "error": "auth_error"}, status=401)
        reply = handler(call)
        call.reply = {"success": True} | reply if call.path.startswith("/api/") else reply
        if fault == "silent":
            await asyncio.Event().wait()
        return web.Response(status=502) if fault == "lost" else web.json_response(call.reply)

    def _route(self, call):
        """Workers take turns. A dead one keeps its turn until a test changes its status."""
        endpoint = next(
            (
                endpoint
                for endpoint in self.console.endpoints.values()
                if endpoint["api_key"] == call.key
                if call.body.get("endpoint") == endpoint["endpoint_name"]
                or call.body.get("endpoint_id") == endpoint["id"]
            ),
            None,
        )
        if not endpoint:
            raise web.HTTPUnauthorized(text='{"error": "bad key"}', content_type="application/json")
        name = endpoint["endpoint_name"]
        index = call.body.get("request_idx") or next(self._indexes)
        ready = [worker for worker in self.ready() if worker.endpoint_id == endpoint["id"]]
        if not ready:
            return {"endpoint": name, "status": "no worker is ready", "request_idx": index}
        worker = min(ready, key=lambda worker: worker.tickets)
        worker.tickets += 1
        fields = {"endpoint": name, "cost": call.body.get("cost", 100), "reqnum": len(self.calls)}
        return make_ticket(worker.url, index, key_name=self.key_name, **fields)

    def _list_workers(self, call):
        if call.body["id"] not in self.console.endpoints:
            return {"error_msg": "no such endpoint"}
        workers = [
            {"id": w.id, "status": w.status, "cur_load": w.load, "measured_perf": w.perf}
            for w in self.workers.values()
            if w.endpoint_id == call.body["id"]
        ]
        return {"workers": workers} if self.follows_manual else workers

    def _logs(self, call):
        if call.body.get("id") not in self.console.endpoints:
            return {"error": "no such endpoint"}
        text = "\n".join(self.logs[call.body["id"]][-call.body.get("tail", 10_000) :])
        levels = ("logs",) if self.follows_manual else ("info0", "info1", "trace", "debug")
        return dict.fromkeys(levels, text)

    def _remove_workers(self, endpoint_id):
        workers = [worker for worker in self.workers.values() if worker.endpoint_id == endpoint_id]
        return {
            "deleted_workers": [self.workers.pop(w.id).id for w in workers if w.removable],
            "failed_workers": [w.id for w in workers if not w.removable],
        }

    async def _report(self, request):
        reply, status = await super()._report(request), await request.json()
        if reply.status == 200 and (worker := self.workers.get(status.get("id"))):
            worker.url, worker.perf = status["url"], status.get("max_perf", 0)
            worker.load = status.get("cur_load", 0)
            if status["error_msg"] and worker.status != "ERROR":
                self.logs[worker.endpoint_id].append(f"worker {worker.id}: {status['error_msg']}")
            running = "IDLE" if worker.perf else "MODEL_LOADING"
            worker.status = "ERROR" if status["error_msg"] else running
        return reply

    async def _root(self, _):
        return web.Response(body=self.root_pem)

    async def _certify(self, request):
        """The certificate names the address that the request came from."""
        key, id = SigningRequest(await request.read()).public_key, request.query["instance_id"]
        return web.Response(body=self.authority.certify(key, id, [request.remote]))
