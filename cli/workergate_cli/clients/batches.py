"""This module sends a batch to the gateway, follows it, and saves its files."""

import contextlib
import json
import shlex
import time
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import click
from msgspec import Struct
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate.settings import RouterSettings
from workergate.vast.client import ControlPlaneError
from workergate_cli.clients.gateway import Gateway, connect, polled, save

_ENDED = ("completed", "failed", "expired", "cancelled")
_LARGEST_PAGE = 100
_PRINT_EVERY_S = 10  # without a terminal
_SHOWN_PROBLEMS = 10


class _Counts(Struct):
    total: int
    completed: int
    failed: int


class _Problem(Struct):
    message: str


class _Problems(Struct):
    data: list[_Problem]


class _File(Struct):
    id: str


class _Batch(Struct):
    id: str
    status: str
    endpoint: str
    created_at: int
    expires_at: int
    request_counts: _Counts
    expected_end_at: int | None = None
    errors: _Problems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None


class _Page(Struct):
    data: list[_Batch]
    has_more: bool


async def run_batch(settings: RouterSettings, path: Path, window: str, output: Path | None) -> None:
    """Without an output, print the batch's id and leave."""
    async with connect(settings) as gateway:
        endpoint, file = _first_route(path), await _upload(gateway, path)
        try:
            order = {"input_file_id": file.id, "endpoint": endpoint, "completion_window": window}
            batch = await gateway.call("POST", "batches", _Batch, json=order)
            name = printable(batch.id)
            if output:
                advice = f"workergate batch follow {name} --output {shlex.quote(str(output))}"
                click.echo(f"Submitted. If you leave, go on with: {advice}", err=True)
            else:
                click.echo(name)
        finally:  # the batch has its own copy
            with contextlib.suppress(ControlPlaneError):
                await gateway.call("DELETE", f"files/{file.id}", _File)
        if output:
            await _follow(gateway, batch.id, output)


async def follow_batch(settings: RouterSettings, batch_id: str, output: Path) -> None:
    async with connect(settings) as gateway:
        await _follow(gateway, batch_id, output)


async def cancel_batch(settings: RouterSettings, batch_id: str) -> None:
    async with connect(settings) as gateway:
        await gateway.call("POST", f"{_path_of(batch_id)}/cancel", _Batch)
    click.echo("Cancelled. `workergate batch follow` saves what was finished.", err=True)


async def delete_results(settings: RouterSettings, batch_id: str) -> None:
    async with connect(settings) as gateway:
        batch = await gateway.call("GET", _path_of(batch_id), _Batch)
        if batch.status not in _ENDED:
            raise SetupError("the batch has not ended; wait for it, or cancel it first")
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            try:
                await gateway.call("DELETE", f"files/{file_id}", _File)
            except ControlPlaneError as error:
                if error.status != 404:  # otherwise it is gone already
                    raise
    click.echo("The batch's output and error files are deleted.", err=True)


async def list_batches(settings: RouterSettings, limit: int) -> None:
    page, left = _Page([], has_more=True), limit
    async with connect(settings) as gateway:
        while page.has_more and left:
            query: dict[str, Any] = {"limit": min(left, _LARGEST_PAGE)}
            query |= {"after": page.data[-1].id} if page.data else {}
            page = await gateway.call("GET", "batches", _Page, params=query)
            left -= len(page.data)
            for batch in page.data:
                created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(batch.created_at))
                click.echo(
                    printable(f"{batch.id}  {created}  {batch.endpoint}  {_describe(batch)}")
                )
    if page.has_more:
        click.echo("There are more; raise --limit to see them.", err=True)
    elif left == limit:
        click.echo("There are no batches.", err=True)


def errors_path(output: Path) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + ".errors.jsonl")


def _first_route(path: Path) -> str:
    """Return the first line's route. Whatever is wrong with that line, the router will say."""
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
                return str(json.loads(line)["url"])
    return "/v1/chat/completions"


async def _upload(gateway: Gateway, path: Path) -> _File:
    with path.open("rb") as file:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", file, filename=path.name)
        return await gateway.call("POST", "files", _File, data=form)


def _path_of(batch_id: str) -> str:
    return f"batches/{quote(batch_id.strip(), safe='')}"


async def _follow(gateway: Gateway, batch_id: str, output: Path) -> None:
    batch = await _watch(gateway, batch_id)
    if batch.errors:
        for problem in batch.errors.data[:_SHOWN_PROBLEMS]:
            click.echo(printable(problem.message), err=True)
        raise SetupError("the batch has failed")
    counts, errors = batch.request_counts, errors_path(output)
    if not batch.error_file_id:  # an earlier batch's failures must not look like this one's
        errors.unlink(missing_ok=True)
    await _download(gateway, batch.output_file_id, output)
    if batch.output_file_id:
        click.echo(f"{counts.completed:,} of {counts.total:,} replies are in {output}", err=True)
    if batch.error_file_id:
        await _download(gateway, batch.error_file_id, errors)
        cause = "" if batch.status == "completed" else f"the batch is {batch.status}; "
        raise SetupError(
            f"{cause}{counts.failed:,} of {counts.total:,} failed, and are in {errors}"
        )


async def _download(gateway: Gateway, file_id: str | None, path: Path) -> None:
    """A download that breaks off must not look like the whole file."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_bytes(b"")
    try:
        if file_id:
            async with gateway.request("GET", f"files/{file_id}/content") as reply:
                await save(reply, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


async def _watch(gateway: Gateway, batch_id: str) -> _Batch:
    console, status, printed_at = Console(stderr=True), "", 0.0
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=None)
        async for batch in polled(lambda: gateway.call("GET", _path_of(batch_id), _Batch)):
            if batch is None:
                progress.update(bar, description="waiting for the router to come back")
                continue
            counts, line = batch.request_counts, printable(_describe(batch))
            done = counts.completed + counts.failed
            progress.update(bar, description=line, completed=done, total=counts.total or None)
            is_news = batch.status != status or time.monotonic() > printed_at + _PRINT_EVERY_S
            if is_news and not console.is_terminal:
                status, printed_at = batch.status, time.monotonic()
                click.echo(line, err=True)
            if batch.status in _ENDED:
                break
    assert batch
    return batch


def _describe(batch: _Batch) -> str:
    counts, parts = batch.request_counts, [batch.status.replace("_", " ")]
    if counts.total:
        parts.append(f"{counts.completed:,} of {counts.total:,} done")
    if counts.failed:
        parts.append(f"{counts.failed:,} failed")
    if end_at := batch.expected_end_at:
        parts.append(f"about {timedelta(seconds=max(round(end_at - time.time()), 0))} left")
        if end_at > batch.expires_at:
            parts.append("which is past its deadline")
    return ", ".join(parts)
