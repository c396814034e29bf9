"""Profiles and routes as a service would load them, without the developer's own settings."""

import asyncio
import email
import random

import msgspec

from workergate.hooks import File, Form, Reply, Sample
from workergate.profiles.loader import ENGINES_DIR, load_profile, read_profile
from workergate.profiles.routes import load_routes
from workergate.settings import read_settings

OPENAI_ROUTES = tuple(read_profile(ENGINES_DIR / "vllm.yaml").routes)


def settings_of(**env):
    defaults = {"MODEL_NAME": "tiny", "COMFY_MODEL": "sd3", "STATE_DIR": "/nowhere"}
    return read_settings({name: str(value) for name, value in (defaults | env).items()})


def profile_of(**env):
    return load_profile(settings_of(**env))


def routes_of(**env):
    return load_routes(profile_of(**env), settings_of(**env))


def prepare(route, payload):
    """`payload` is JSON as bytes, or a value."""
    raw = payload if isinstance(payload, bytes) else msgspec.json.encode(payload)
    return route.prepare(msgspec.Raw(raw))


def body_of(request):
    return b"".join(request.body)


def form_of(request):
    """The multipart body, read back by another library."""
    head = f"Content-Type: {request.content_type}\r\n\r\n".encode()
    fields = []
    for part in email.message_from_bytes(head + body_of(request)).get_payload():
        name, content = (
            part.get_param("name", header="content-disposition"),
            part.get_payload(decode=True),
        )
        file = part.get_filename() and File(part.get_filename(), content, part.get_content_type())
        fields.append((name, file or content.decode()))
    return Form(fields)


def calls_to_cancel(route, request, answer=lambda _: Reply(404, b"")):
    """The calls that the route's cancel hook makes."""
    calls = []

    async def ask(call):
        calls.append(call)
        return answer(call)

    asyncio.run(route.cancel(request, ask))
    return calls


def rewritten(route, reply, request):
    return asyncio.run(route.rewrite_reply(reply, request, asyncio.to_thread))


def sent(route, payload):
    """What the engine gets."""
    return msgspec.json.decode(body_of(prepare(route, payload)))


def sample_of(route, seed=0, **options):
    return route.sample_payload(Sample(random.Random(seed), **options))
