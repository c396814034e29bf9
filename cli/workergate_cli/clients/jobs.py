"""This module submits a job to the gateway, follows it, and fetches its result.

A job's name is its id and its token, joined by a colon.
"""

import sys
import time
from pathlib import Path
from typing import Any

import aiohttp
import click
import msgspec
from rich.console import Console
from rich.text import Text

from workergate.errors import SetupError
from workergate.payloads.payload_files import only_payload_in
from workergate.runtime.files import read_user_text
from workergate.runtime.logs import printable
from workergate.settings import RouterSettings
from workergate_cli.clients.gateway import Gateway, connect, polled, save

_LARGEST_PAGE = 1000
_LONGEST_SHOWN_BYTES = 100_000


class _Job(msgspec.Struct):
    id: str
    state: str = ""
    token: str = ""
    route: str = ""
    created_at: float = 0
    error: str | None = None
    position: int | None = None
    progress: dict[str, Any] | None = None
    result_status: int | None = None
    result_bytes: int | None = None


class _Page(msgspec.Struct):
    data: list[dict[str, Any]]
    has_more: bool


def read_payload(path: Path) -> msgspec.Raw:
    """Return the one payload in a file. The path `-` stands for the standard input."""
    if str(path) != "-":
        return msgspec.Raw(only_payload_in(read_user_text(path), str(path)))
    try:
        return msgspec.Raw(
            only_payload_in(sys.stdin.buffer.read().decode("utf-8-sig"), "the input")
        )
    except UnicodeDecodeError:
        raise SetupError("the input is not UTF-8 text") from None


async def run_job(
    settings: RouterSettings, job_request: dict[str, Any], output: Path | None, *, detach: bool
) -> None:
    async with connect(settings) as gateway:
        job = await _call(gateway, "submit", job_request)
        name = printable(f"{job.id}:{job.token}")
        if detach:
            click.echo(name)
            return
        click.echo(f"Submitted. If you leave, go on with: workergate job follow {name}", err=True)
        await _follow(gateway, _credentials(name), output)


async def follow_job(settings: RouterSettings, name: str, output: Path | None) -> None:
    async with connect(settings) as gateway:
        await _follow(gateway, _credentials(name), output)


async def cancel_job(settings: RouterSettings, name: str) -> None:
    async with connect(settings) as gateway:
        job = await _call(gateway, "cancel", _credentials(name))
    if job.state != "cancelled":
        raise SetupError(f"the job had already {job.state}")
    click.echo("cancelled", err=True)


async def delete_job(settings: RouterSettings, name: str) -> None:
    async with connect(settings) as gateway:
        await _call(gateway, "delete", _credentials(name))
    click.echo("deleted", err=True)


async def list_jobs(
    settings: RouterSettings, state: str | None, limit: int, *, as_json: bool
) -> None:
    page, before, left = _Page([], has_more=True), None, limit
    async with connect(settings) as gateway:
        while page.has_more and left:
            query = {"state": state, "limit": min(left, _LARGEST_PAGE), "created_before": before}
            page = await gateway.call("POST", "jobs/list", _Page, json=query)
            for fields in page.data:
                job = msgspec.convert(fields, _Job)
                click.echo(msgspec.json.encode(fields) if as_json else _line(job))
                before, left = job.created_at, left - 1
    if page.has_more:
        click.echo("There are more; raise --limit to see them.", err=True)
    elif left == limit:
        click.echo("There are no such jobs.", err=True)


def _line(job: _Job) -> str:
    created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.created_at))
    fields = f"{job.id}:{job.token}", created, f"{job.state:9}", job.route, job.error or ""
    return printable("  ".join(fields).rstrip())


async def _call(gateway: Gateway, step: str, body: dict[str, Any]) -> _Job:
    return await gateway.call("POST", f"jobs/{step}", _Job, json=body)


def _credentials(name: str) -> dict[str, Any]:
    job_id, _, token = name.strip().partition(":")
    if not (job_id and token):
        raise SetupError("a job's name is ID:TOKEN, as `workergate job run` prints it")
    return {"id": job_id, "token": token}


async def _follow(gateway: Gateway, credentials: dict[str, Any], output: Path | None) -> None:
    job = await _watch(gateway, credentials)
    if job.state != "succeeded":
        raise SetupError(f"the job failed: {job.error}" if job.error else "the job was cancelled")
    async with gateway.request("POST", "jobs/result", json=credentials) as reply:
        if output or not sys.stdout.isatty():
            await save(reply, output)
        elif (job.result_bytes or 0) > _LONGEST_SHOWN_BYTES or not _is_text(reply):
            raise SetupError(
                f"the result is {job.result_bytes:,} bytes of {reply.content_type}; "
                "save it with `workergate job follow NAME --output FILE`"
            )
        else:
            lines = (await reply.text(errors="replace")).splitlines()
            click.echo("\n".join(map(printable, lines)))


async def _watch(gateway: Gateway, credentials: dict[str, Any]) -> _Job:
    console, shown = Console(stderr=True), ""
    with console.status("") as spinner:
        async for job in polled(lambda: _call(gateway, "get", credentials)):
            if job and job.state not in ("queued", "running"):
                break
            line = _describe(job) if job else "waiting for the router to come back"
            if console.is_terminal:
                spinner.update(Text(line))
            elif line != shown:
                click.echo(shown := line, err=True)
    assert job
    return job


def _describe(job: _Job) -> str:
    if job.position:
        return f"queued, number {job.position} in line"
    progress = (job.progress or {}).items()
    details = (value if isinstance(value, str) else f"{value} {name}" for name, value in progress)
    return printable(", ".join((job.state, *details)))[:200]


def _is_text(reply: aiohttp.ClientResponse) -> bool:
    return reply.content_type.startswith("text/") or reply.content_type.endswith("json")
