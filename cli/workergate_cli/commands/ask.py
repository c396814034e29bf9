"""`workergate ask` gets a ticket and asks a chat model one question."""

import os

import click

from workergate.settings import read_router_settings
from workergate_cli.commands.options import NOT_NEGATIVE

_EXAMPLES = """\b
Examples:
  workergate ask "What is the capital of France?"
  workergate ask --wait 120 --max-tokens 1000 "Explain back-pressure."
  ROUTER_URL=http://127.0.0.1:8081 ROUTER_API_KEY=secret workergate ask Hello
"""


@click.command(epilog=_EXAMPLES)
@click.argument("question", nargs=-1, required=True)
@click.option("--max-tokens", type=click.IntRange(1, 2**31), default=256, show_default=True)
@click.option("--model", help="The model to name in the request.  [default: MODEL_NAME]")
@click.option(
    "--wait",
    type=NOT_NEGATIVE,
    default=0,
    metavar="SECONDS",
    help="Wait for the router and a ready worker.",
)
def ask(question: tuple[str, ...], max_tokens: int, model: str | None, wait: float) -> None:
    """Ask a chat model a question, and stream its answer.

    Like a client of Vast's, it gets a ticket from the router and then calls the worker. For
    a model on Vast, it calls the gateway, which waits through a cold start.
    """
    import asyncio

    from workergate_cli.clients.chat import print_answer

    text = " ".join(question)
    if not text.strip():
        raise click.UsageError("the question is empty")
    settings = read_router_settings(os.environ)
    asyncio.run(print_answer(settings, text, model or settings.model_name, max_tokens, wait))
