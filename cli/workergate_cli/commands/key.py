"""`workergate key` prints one of the bundled router's secrets."""

import os

import click

from workergate.settings import read_router_settings
from workergate.settings.keys import router_api_key, router_master_token

_EXAMPLES = """\b
Examples:
  export OPENAI_API_KEY=$(workergate key) OPENAI_BASE_URL=http://127.0.0.1:8080/v1

\b
  # A second worker joins the first one's router
  MASTER_TOKEN=$(workergate key --master-token) REPORT_ADDR=http://127.0.0.1:8080 \\
    STATE_DIR=~/worker-2 WORKER_PORT=3010 STATUS_PORT=9310 \\
    BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8001 workergate up
"""


@click.command(epilog=_EXAMPLES)
@click.option("--master-token", is_flag=True, help="Print the token that workers join with.")
def key(master_token: bool) -> None:
    """Print the router's API key.

    It is ROUTER_API_KEY if that is set, and otherwise made once and kept in STATE_DIR.
    """
    settings = read_router_settings(os.environ)
    click.echo(router_master_token(settings) if master_token else router_api_key(settings))
