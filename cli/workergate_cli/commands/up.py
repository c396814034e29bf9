"""`workergate up` runs every service as a child process."""

import click

from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate_cli.launch.boot_error import wait_to_try_again
from workergate_cli.launch.worker import run_worker

_EXAMPLES = """\b
Examples:
  BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8000 workergate up
  ENGINE_PROFILE=my-engine.yaml workergate up
  WORKER_FILE=worker.py workergate up
  workergate --env-file worker.env up
"""


@click.command(epilog=_EXAMPLES)
@click.option(
    "--stay", is_flag=True, help="If it cannot start, report why and try again; do not exit."
)
def up(stay: bool) -> None:
    """Run the worker, and the engine too if your profile has a `launch` section.

    Starts the proxy, the reporter and the bencher; Redis, unless REDIS_URL is set; and the router,
    unless REPORT_ADDR or CONTAINER_ID is. Restarts whatever dies. SIGTERM drains and stops them.
    """
    while True:
        try:
            return run_worker()
        except SetupError as error:
            if not stay:
                raise
            wait_to_try_again(printable(str(error)))
