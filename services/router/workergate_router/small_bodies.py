"""The router's own routes read their small JSON bodies with these functions."""

from typing import TypeVar

import msgspec
from aiohttp import web

from workergate.http.bodies import BodyBudget
from workergate_router.errors import bad_json

T = TypeVar("T")


async def read_small_body(request: web.BaseRequest, body_budget: BodyBudget) -> bytes:
    """Read a body without keeping its memory reserved. The caller must await nothing else."""
    with body_budget.reserve() as reservation:
        return bytes(await reservation.read(request))


def decode_body(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise bad_json(error) from None
