"""The real `openai` client, with short cuts for batches."""

import json

import openai

from tests.support.router import API_KEY
from tests.support.waiting import until

COMPLETIONS = "/v1/completions"


def line(custom_id, url=COMPLETIONS, **body):
    body = {"prompt": str(custom_id), "max_tokens": 1} | body
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


class Batches(openai.AsyncOpenAI):
    @classmethod
    def at(cls, url, key=API_KEY, retries=0):
        return cls(base_url=f"{url}/v1", api_key=key, max_retries=retries)

    async def upload(self, content, name="work.jsonl", **more):
        content = jsonl(content) if isinstance(content, list) else content
        return await self.files.create(file=(name, content), purpose="batch", **more)

    async def start(self, content, window="24h", endpoint=COMPLETIONS, **more):
        file = await self.upload(content)
        return await self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **more
        )

    async def until(self, batch, condition, seconds=60):
        """`condition` is a status, or a function of the batch."""

        async def found():
            now = await self.batches.retrieve(batch.id)
            return (
                now.status == condition if isinstance(condition, str) else condition(now)
            ) and now

        return await until(found, seconds, f"the batch is {condition}", pause_s=0.1)

    async def lines(self, file_id):
        """A file's lines by their custom_id, none of which may come twice."""
        text = (await self.files.content(file_id)).text if file_id else ""
        lines = [json.loads(each) for each in text.splitlines()]
        by_id = {each["custom_id"]: each for each in lines}
        assert len(by_id) == len(lines)
        return by_id

    async def results(self, batch, status="completed", seconds=60):
        """The output and the errors, whose numbers must be those in the batch's counts."""
        batch = await self.until(batch, status, seconds)
        output, errors = [
            await self.lines(id) for id in (batch.output_file_id, batch.error_file_id)
        ]
        counts = batch.request_counts
        assert (counts.completed, counts.failed) == (len(output), len(errors))
        assert counts.total == len(output.keys() | errors.keys()) == len(output) + len(errors)
        return output, errors
