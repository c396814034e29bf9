"""These are the hooks that hello_world.yaml names."""

import json
import re

from workergate.hooks import PayloadError, Reply


def parse(payload, settings):
    prompt, limit = payload.get("prompt"), payload.get("max_response_tokens")
    if not isinstance(prompt, str):
        raise PayloadError("prompt must be a string")
    if type(limit) is not int or limit < 1:
        raise PayloadError("max_response_tokens must be a whole number of 1 or more")
    return {"prompt": prompt, "max_response_tokens": limit}


def count_tokens(payload, settings):
    """Count the prompt's words and punctuation marks. A real model would use its tokenizer."""
    return sum(1 for _ in re.finditer(r"\w+|\S", payload["prompt"]))


def add_token_count(reply, payload, settings):
    if reply.status != 200:
        return reply
    answer = json.loads(reply.body)
    answer["prompt_tokens"] = count_tokens(payload, settings)
    return Reply(200, json.dumps(answer).encode())


def sample(sample, settings):
    return {"prompt": sample.words(sample.scaled(250)), "max_response_tokens": sample.scaled(300)}
