import asyncio
import tempfile
import uuid
from pathlib import Path

from aiohttp import web

from tests.support.stand_in_engines.base import Engine, refusal, require

PICTURE = b"\x89PNG\r\n\x1a\n of a stand-in"
_QUEUES = ("preprocess", "generation", "postprocess")


def check_workflow(workflow):
    """As ComfyUI does: it has an output, and every link leads to a node."""
    if not any(node["class_type"].startswith("Save") for node in workflow.values()):
        raise refusal("Prompt has no outputs")
    for node in workflow.values():
        for value in node["inputs"].values():
            if isinstance(value, list) and value[0] not in workflow:
                raise refusal(f"no node {value[0]}")


class ComfyWrapper(Engine):
    """Like the real one, it files jobs by `request_id`. One with `hold` runs until `finish`."""

    ready_line = "To see the GUI go to: http://127.0.0.1:18188"
    metrics_route = "/queue-info"

    def __init__(self):
        super().__init__()
        self.statuses = {}

    def routes(self):
        return [
            *super().routes(),
            web.post("/generate/sync", self._generate),
            web.post("/cancel/{id}", self._cancel),
        ]

    def finish(self):
        self.statuses |= dict.fromkeys(self.ids("running"), "completed")

    def ids(self, status):
        return [job_id for job_id, found in self.statuses.items() if found == status]

    async def metrics_page(self, _):
        return web.json_response({f"{queue}_queue_size": 0 for queue in _QUEUES})

    async def _generate(self, request):
        job = (await self.accept(request, "input"))["input"]
        if ("workflow_json" in job) == ("modifier" in job):
            raise refusal("give either workflow_json or modifier", web.HTTPUnprocessableEntity)
        if "workflow_json" in job:
            check_workflow(job["workflow_json"])
        job_id = job.get("request_id") or str(uuid.uuid4())
        self.statuses[job_id] = "running" if job.get("hold") else "completed"
        while (status := self.statuses[job_id]) == "running":
            await asyncio.sleep(0.01)
        result = {"id": job_id, "status": status, "message": "", "output": []}
        return web.json_response(result, status=200 if status == "completed" else 499)

    async def _cancel(self, request):
        job_id = request.match_info["id"]
        if job_id not in self.statuses:
            raise web.HTTPNotFound
        if self.statuses[job_id] == "running":
            self.statuses[job_id] = "cancelled"
        return web.json_response({"status": self.statuses[job_id]})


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
        check_workflow(job["workflow_json"])
        picture = Path(self._output.name) / "picture.png"
        picture.write_bytes(PICTURE)
        return web.json_response({"output": {"images": [{"local_path": str(picture)}]}})
