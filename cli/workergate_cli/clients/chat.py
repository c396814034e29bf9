"""This module streams one chat answer to the terminal, or says why there is none."""

import asyncio
import contextlib
import json
import os
import re
import time
from typing import Any

import aiohttp
import click

from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate.settings import RouterSettings, read_settings
from workergate.vast.client import ControlPlaneError, describe_error, error_excerpt
from workergate_cli.clients.status import fetch_status, status_url
from workergate_cli.clients.tickets import (
    NoWorkerError,
    TicketClient,
    UseGatewayError,
    connect,
    local_control_plane,
)
from workergate_router.identity import ENDPOINT_NAME

_ROUTE = "/v1/chat/completions"
_RETRY_S = 0.5
_ADVICE = {
    404: "if its engine has no chat route, try `workergate load -n 1`",
    429: "it is busy, so try again",
    503: "`workergate status` says why",
}


async def print_answer(
    router: RouterSettings, question: str, model: str, max_tokens: int, wait_s: float
) -> None:
    messages = [{"role": "user", "content": question}]
    payload = {"messages": messages, "max_tokens": max_tokens, "stream": True}
    body = json.dumps(payload | ({"model": model} if model else {})).encode()
    async with connect(local_control_plane(router)) as client:
        try:
            ticket = await _wait_for_ticket(client, max_tokens, model, wait_s)
            worker, sending = f"the worker at {ticket['url']}", client.send(ticket, _ROUTE, body)
        except UseGatewayError:
            worker, sending = "the gateway", client.send_to_gateway(_ROUTE, body)
        except NoWorkerError as error:
            detail = await asyncio.to_thread(_local_detail)
            raise SetupError(f"{error}{detail}; --wait SECONDS waits for one") from None
        try:
            async with await sending as reply:
                if reply.status != 200:
                    message = (
                        f"{worker} answered {reply.status}: {error_excerpt(await reply.read())}"
                    )
                    raise SetupError("; ".join(filter(None, (message, _ADVICE.get(reply.status)))))
                await _print_stream(reply)
        except (aiohttp.ClientConnectorError, asyncio.TimeoutError) as error:
            raise SetupError(f"cannot reach {worker}: {describe_error(error)}") from None
        except aiohttp.ClientError:
            raise SetupError(f"{worker} broke off its answer; its log says why") from None


async def _wait_for_ticket(
    client: TicketClient, cost: float, model: str, wait_s: float
) -> dict[str, Any]:
    """Return a ticket, waiting up to `wait_s` in all for the router and for a ready worker."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            await client.find_endpoint(ENDPOINT_NAME)
            return await client.ticket(cost, deadline - time.monotonic(), model)
        except ControlPlaneError as error:
            if not error.is_transient or (left_s := deadline - time.monotonic()) <= 0:
                raise
            await asyncio.sleep(min(_RETRY_S, left_s))


def _local_detail() -> str:
    """Return why the worker on this machine is not ready, which the router is not told."""
    try:
        status = fetch_status(status_url(read_settings(os.environ)))
    except SetupError:
        return ""
    if status.report_problem:
        return f" ({status.url} cannot report: {status.report_problem})"
    return f" ({status.url} is waiting for {status.waiting_for})" if status.waiting_for else ""


async def _print_stream(reply: aiohttp.ClientResponse) -> None:
    answered, finish_reason = False, None
    try:
        async for line in reply.content:
            data, event = line.removeprefix(b"data:"), None
            with contextlib.suppress(ValueError):  # Skip blank lines, comments and [DONE].
                event = json.loads(data)
            match event:
                case {"error": error} if error:
                    raise SetupError(f"the engine failed during its answer: {error_excerpt(data)}")
                case {"choices": [{"delta": dict(delta)} as choice, *_]}:
                    finish_reason = choice.get("finish_reason") or finish_reason
                    if text := delta.get("content"):
                        click.echo(_for_terminal(str(text)), nl=False)
                        answered = True
    finally:
        if answered:
            click.echo()
    if not answered:
        limit = (
            "; a reasoning model may need more --max-tokens" if finish_reason == "length" else ""
        )
        raise SetupError(f"the reply held no streamed text{limit}")
    if finish_reason == "length":
        click.echo("(cut short by --max-tokens)", err=True)


def _for_terminal(text: str) -> str:
    return re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text.replace("\r", ""))
