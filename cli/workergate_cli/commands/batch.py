"""`workergate batch` runs a file of requests in the fleet's spare time."""

import os
from pathlib import Path

import click

from workergate.settings import read_router_settings
from workergate_cli.commands.job import run_async

_EXAMPLES = """\b
Examples:
  workergate batch run requests.jsonl --output replies.jsonl
  batch=$(workergate batch run --detach --window 1h requests.jsonl)
  workergate batch follow "$batch" --output replies.jsonl

\b
Each line of the file is one request:
  {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hello"}}
"""
_SAVE_HERE = "Save the replies here, and any failures beside it in NAME.errors.jsonl."


def _output(text: str) -> Path:
    path = Path(text)
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{text} cannot be written as a file")
    return path


@click.group(epilog=_EXAMPLES)
def batch() -> None:
    """Run a file of requests in the fleet's spare time."""


@batch.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", type=_output, metavar="FILE", help=_SAVE_HERE)
@click.option(
    "--window",
    default="24h",
    show_default=True,
    metavar="TIME",
    help="The time in which it must end. A shorter one may rent more GPUs.",
)
@click.option("--detach", is_flag=True, help="Print the batch's id and leave.")
def run(file: Path, output: Path | None, window: str, detach: bool) -> None:
    """Send the requests in FILE, show progress, and save the replies."""
    from workergate_cli.clients.batches import errors_path, run_batch

    if detach == bool(output):
        raise click.UsageError("give either --output or --detach")
    if not file.is_file():
        raise click.UsageError("FILE is read twice, so it cannot be a pipe")
    written = (output, errors_path(output)) if output else ()
    if any(each.exists() and each.samefile(file) for each in written):
        raise click.UsageError("--output would overwrite the requests")
    run_async(run_batch(read_router_settings(os.environ), file, window, output))


@batch.command()
@click.argument("batch_id", metavar="ID")
@click.option("-o", "--output", type=_output, metavar="FILE", required=True, help=_SAVE_HERE)
def follow(batch_id: str, output: Path) -> None:
    """Show a batch's progress, and save its replies."""
    from workergate_cli.clients.batches import follow_batch

    run_async(follow_batch(read_router_settings(os.environ), batch_id, output))


@batch.command()
@click.argument("batch_id", metavar="ID")
def cancel(batch_id: str) -> None:
    """Stop a batch. What it has finished is kept."""
    from workergate_cli.clients.batches import cancel_batch

    run_async(cancel_batch(read_router_settings(os.environ), batch_id))


@batch.command()
@click.argument("batch_id", metavar="ID")
def delete(batch_id: str) -> None:
    """Delete a batch's results from the router, to free their room."""
    from workergate_cli.clients.batches import delete_results

    run_async(delete_results(read_router_settings(os.environ), batch_id))


@batch.command("list")
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="List so many."
)
def list_(limit: int) -> None:
    """List your team's batches, the newest first."""
    from workergate_cli.clients.batches import list_batches

    run_async(list_batches(read_router_settings(os.environ), limit))
