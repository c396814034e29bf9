"""This module makes a load test's payloads, from a profile's benchmark or from the user's file."""

import asyncio
import itertools
import os
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from workergate.errors import PayloadError, SetupError
from workergate.hooks import Sample, encode_json
from workergate.payloads.payload_files import payloads_in
from workergate.profiles.loader import load_profile
from workergate.profiles.routes import LoadedRoute, load_routes
from workergate.runtime.files import read_user_text
from workergate.settings import Settings

_DEFAULT_COST = 100.0  # Vast's client has the same default.


@dataclass(frozen=True)
class Traffic:
    route: str
    # This never ends. Each payload comes with the cost for its ticket.
    payloads: Iterator[tuple[bytes, float]]


def plan_traffic(
    settings: Settings,
    route: str | None,
    file: Path | None,
    stream: bool | None,
    scale: float,
    mix: str = "full-length",
) -> Traffic:
    # A client never calls the engine, so the engine's address and log get dummy values.
    settings = replace(
        settings,
        backend=settings.backend or "openai",
        model_server_url="http://engine.invalid",
        model_log=Path(os.devnull),
        openai_routes=None,
        workload_mode="requested",
        benchmark_route=route if route and not file else settings.benchmark_route,
    )
    try:
        profile = load_profile(settings)
    except SetupError as error:
        raise SetupError(str(error).replace("BENCHMARK_ROUTE", "--route")) from None
    routes = load_routes(profile, settings)
    named = route is not None
    route = route if route and file else profile.benchmark_route
    if settings.hosts_a_file and not file:
        raise SetupError("a worker.py has no payloads that a client would send; give --payload")
    if route is None:
        raise SetupError(f"the profile {profile.name} has no payloads; give --route and --payload")
    if file and mix != "full-length":
        raise SetupError("--mix shapes generated payloads; give either that or --payload")
    if file:
        written = payloads_in(read_user_text(file), str(file))
        bodies = [encode_json(_streamed(each.value, stream)) for each in written]
        costs = [_cost(routes.get(route), body) for body in bodies]
        return Traffic(route, itertools.cycle(zip(bodies, costs, strict=True)))
    loaded, sample = routes[route], Sample(random.Random(), scale, stream is not False)
    generated = (msgspec.json.encode(_generate(loaded, sample, mix)) for _ in itertools.count())
    twin = route.removesuffix("_stream") + ("_stream" if sample.stream else "")
    if not named and twin in routes:
        route = twin  # In TGI, the route and not the payload decides whether to stream.
    # A route's samples are all of one size, so the first one's cost serves for the rest.
    return Traffic(route, zip(generated, itertools.repeat(_cost(loaded, next(generated)))))


def _generate(route: LoadedRoute, sample: Sample, mix: str) -> Mapping[str, Any]:
    payload = route.sample_payload(sample)
    if mix == "full-length":
        return payload
    if mix == "short-answers":  # Even a tiny model keeps counting, and so reaches the stop word.
        prompt = f"{sample.words(sample.scaled(100))}.\n\nCount to 20: 1, 2, 3, 4, 5, 6,"
        limit, ending = 2048, {"stop": ["12", "."], "ignore_eos": False}
    else:
        prompt, limit, ending = sample.words(sample.scaled(1500)), sample.scaled(20, 4), {}
    if not (shaped := route.tokens and route.tokens.rewritten(payload, prompt, limit, **ending)):
        raise SetupError(f"--mix {mix} needs a route that generates text, and {route.path} is none")
    return shaped


def _streamed(payload: dict[str, Any], stream: bool | None) -> dict[str, Any]:
    if stream is None:
        return payload
    if isinstance(payload.get("input"), dict):
        return payload | {"input": payload["input"] | {"stream": stream}}
    return payload | {"stream": stream}


def _cost(route: LoadedRoute | None, body: bytes) -> float:
    try:
        return (
            asyncio.run(route.prepare_async(msgspec.Raw(body))).workload if route else _DEFAULT_COST
        )
    except PayloadError:
        return _DEFAULT_COST  # Send it anyway, because the worker's profile may accept it.
