import asyncio
import base64
import json
import tempfile
import uuid
from pathlib import Path

from aiohttp import web

from tests.support.stand_in_engines.base import Engine, refusal, require

PICTURE = b"\x89PNG\r\n\x1a\n of a stand-in"
_QUEUES = ("preprocess", "generation", "postprocess")
_ENDS = {"completed": 200, "cancelled": 499, "failed": 500}


def node_errors(workflow):
    """As ComfyUI checks it: there is an output, and every link leads to a node."""
    if not any(node["class_type"].startswith("Save") for node in workflow.values()):
        return {}
    for name, node in workflow.items():
        for value in node["inputs"].values():
            if isinstance(value, list) and value[0] not in workflow:
                return {name: {"errors": [{"message": f"no node {value[0]}"}]}}
    return None


class ComfyWrapper(Engine):
    """Has the real wrapper's ways. It files jobs by `request_id` and runs them one at a time. A
    cancelled job is answered at once, but runs on until `stops` is set. A job that is cancelled
    in the queue ends its only worker. A job with `hold` runs until `finish`."""

    ready_line = "To see the GUI go to: http://127.0.0.1:18188"
    metrics_route = "/queue-info"

    def __init__(self):
        super().__init__()
        self.results = {}
        self.cache_hits = 0
        self.wedged = False
        self.stops = asyncio.Event()
        self.stops.set()
        self._queue = asyncio.Queue()
        self._holding = True
        self._worker = None

    def routes(self):
        return [
            *super().routes(),
            web.post("/generate/sync", self._generate),
            web.post("/cancel/{id}", self._cancel),
            web.get("/result/{id}", self._result),
        ]

    async def start(self, *host):
        await super().start(*host)
        self._worker = asyncio.create_task(self._work())

    async def stop(self):
        self._worker.cancel()
        await super().stop()

    def wedge(self):
        self.wedged = True
        self._worker.cancel()

    def finish(self):
        self._holding = False

    def ids(self, status):
        return [job_id for job_id, result in self.results.items() if result["status"] == status]

    async def metrics_page(self, _):
        return web.json_response({f"{name}_queue_size": 2**n for n, name in enumerate(_QUEUES)})

    async def _work(self):
        last_workflow = None
        while True:
            job, result = await self._queue.get()
            if result["status"] == "cancelled":
                return self.wedge()
            workflow = job.get("workflow_json")
            if workflow and (errors := node_errors(workflow)) is not None:
                message = f"Generation failed: ComfyUI node errors: {json.dumps(errors)}"
                result |= {"status": "failed", "message": message}
                continue
            self.cache_hits += workflow is not None and workflow == last_workflow
            result["status"], last_workflow = "generating", workflow
            while job.get("hold") and self._holding and result["status"] == "generating":
                await asyncio.sleep(0.01)
            if result["status"] == "cancelled":
                result["was_cancelled"] = True
                await self.stops.wait()
            else:
                result["output"] = [{"local_path": "/workspace/ComfyUI/output/picture.png"}]
                if job.get("return_outputs_as_base64"):
                    result["output"][0]["data"] = base64.b64encode(PICTURE).decode()
            result["status"] = "completed"  # even after a cancellation
            result["timings"]["completed_at_ms"] = 2

    async def _generate(self, request):
        job = (await self.accept(request, "input"))["input"]
        if ("workflow_json" in job) == ("modifier" in job):
            raise refusal("give either workflow_json or modifier", web.HTTPUnprocessableEntity)
        job_id = job.get("request_id") or str(uuid.uuid4())
        result = {"id": job_id, "status": "processing", "message": "", "output": []}
        result = self.results[job_id] = result | {"timings": {"queued_at_ms": 1}}
        self._queue.put_nowait((job, result))
        try:
            while result["status"] not in _ENDS:
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self._mark_cancelled(result)
            raise
        return web.json_response(result, status=_ENDS[result["status"]])

    def _mark_cancelled(self, result):
        if result["status"] not in _ENDS:
            result["status"] = "cancelled"

    async def _cancel(self, request):
        if (result := self.results.get(request.match_info["id"])) is None:
            raise web.HTTPNotFound
        self._mark_cancelled(result)
        return web.json_response({"status": result["status"]})

    async def _result(self, request):
        if (result := self.results.get(request.match_info["id"])) is None:
            return web.json_response({"status": "failed", "message": "not found"}, status=404)
        return web.json_response(result, status=_ENDS.get(result["status"], 200))


class ComfyWrapperLog(ComfyWrapper):
    """The same, for the profile that follows the wrapper's log instead of ComfyUI's."""

    ready_line = "INFO:main:BACKENDS_READY: 1 backend(s) reachable, ready to serve"


class LegacyComfy(Engine):
    ready_line = ComfyWrapper.ready_line

    def __init__(self):
        super().__init__()
        self._output = tempfile.TemporaryDirectory()

    def routes(self):
        return [web.post("/runsync", self._run)]

    async def stop(self):
        await super().stop()
        self._output.cleanup()

    async def _run(self, request):
        job = (await self.accept(request, "input"))["input"]
        require(job, "handler", "workflow_json")
        if node_errors(job["workflow_json"]) is not None:
            return web.json_response({"status": "failed"})
        picture = Path(self._output.name) / "picture.png"
        picture.write_bytes(PICTURE)
        return web.json_response({"output": {"images": [{"local_path": str(picture)}]}})
