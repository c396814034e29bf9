"""The envelope is the body that a worker takes: a ticket, and the payload."""

import msgspec

from workergate.runtime.files import Pieces
from workergate.vast.extensions import OfferedRoute
from workergate_router.request import GatewayRequest


def envelope(
    request: GatewayRequest, ticket: object, route: OfferedRoute, changed: Pieces | None
) -> Pieces:
    """Return the envelope in pieces, so that the payload is not copied.

    `changed` is sent in place of the client's payload, if it is given.
    """
    payload = request.payload
    start, end = b'{"auth_data":%b,"payload":' % msgspec.json.encode(ticket), b"}"
    if route.unwrap != "never" and "input" in payload.fields:
        first = memoryview(payload.fields["input"])[0]
        is_object, is_null = first == ord("{"), first == ord("n")
        # On this route the worker replaces a payload {"input": X} by X. If it would do so to the
        # client's own `input`, wrap the payload once more.
        if is_object if route.unwrap == "object" else not is_null:
            start, end = start + b'{"input":', b"}" + end
    return (start, *changed, end) if changed else (start, memoryview(payload.body), end)
