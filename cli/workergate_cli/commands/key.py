"""`workergate key` prints one of the router's secrets, and manages the keys of its teams."""

import os

import click

from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate.settings import RouterSettings, read_router_settings
from workergate.settings.keys import router_api_key, router_master_token
from workergate_cli.clients.container import hand_over_to_container
from workergate_cli.commands.options import option_type
from workergate_cli.teams.keys import KeyFile, ending
from workergate_cli.teams.table import table
from workergate_router.teams.key_file import OPERATOR, team_name

_EXAMPLES = """\b
Examples:
  export OPENAI_API_KEY=$(workergate key) OPENAI_BASE_URL=http://127.0.0.1:8080/v1

\b
  # The team red gets a key, and later a new one in place of the first
  workergate key add red
  workergate key add red && workergate key list
  workergate key remove red --ending 4c36

\b
  # A second worker joins the first one's router
  MASTER_TOKEN=$(workergate key --master-token) REPORT_ADDR=http://127.0.0.1:8080 \\
    STATE_DIR=~/worker-2 WORKER_PORT=3010 STATUS_PORT=9310 \\
    BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8001 workergate up
"""
_TEAM = option_type("name", team_name)
_SAME_FILE = (
    "it seems to read another file. Run this command with the router's STATE_DIR and "
    "ROUTER_KEYS_FILE, or under Compose after `docker compose exec router`"
)


@click.group(epilog=_EXAMPLES, invoke_without_command=True)
@click.option("--master-token", is_flag=True, help="Print the token that workers join with.")
@click.pass_context
def key(context: click.Context, master_token: bool) -> None:
    """Print the router's API key, or add, remove and list the keys of teams.

    The router's key is ROUTER_API_KEY if that is set, and otherwise made once and kept in
    STATE_DIR. The teams' keys are in ROUTER_KEYS_FILE, or else in STATE_DIR/router-keys.
    """
    if context.invoked_subcommand is None:
        settings = read_router_settings(os.environ)
        click.echo(router_master_token(settings) if master_token else router_api_key(settings))
    elif master_token:
        raise click.UsageError(f"--master-token does not go with `{context.invoked_subcommand}`")


@key.command()
@click.argument("name", type=_TEAM)
def add(name: str) -> None:
    """Make a key for the team NAME, and print it. The team's other keys stay valid."""
    from workergate_cli.clients.router import wait_for_key

    settings, file = _open_keys("add", name)
    added = file.add(name)
    click.echo(added.secret)
    _note(f"Added a key of {name} to {file.path}.")
    if added.is_operator:
        _note(f"A key of {OPERATOR} is an operator's: it sees the fleet and every team's usage.")
    is_taken = wait_for_key(settings, added.secret, valid=True)
    if is_taken is None:
        _note(f"No router answers at {settings.router_url}, so the key has not been tried.")
    elif not is_taken:
        _note(f"Warning: the router at {settings.router_url} refuses the key; {_SAME_FILE}.")


@key.command()
@click.argument("name", type=_TEAM)
@click.option("--ending", "end", help="Remove only the key that ends like this, as `list` shows.")
def remove(name: str, end: str | None) -> None:
    """Remove every key of the team NAME, or one of them. Its usage is kept."""
    from workergate_cli.clients.router import wait_for_key

    if end is not None and not (end := end.strip()):
        raise click.UsageError("--ending is empty")
    settings, file = _open_keys("remove", name, *([f"--ending={end}"] if end else []))
    removed = file.remove(name, end)
    for each in removed:
        _note(f"Removed the key of {name} that ends in {ending(each)} from {file.path}.")
    if name == OPERATOR:
        _note("The router's own key, which `workergate key` prints, stays valid.")
    if wait_for_key(settings, removed[0].secret, valid=False) is False:
        raise SetupError(f"the router at {settings.router_url} still takes the key; {_SAME_FILE}")


@key.command("list")
def list_keys() -> None:
    """List the teams, with the last characters of their keys."""
    _, file = _open_keys("list")
    rows = [(each.name, ending(each), str(file.path)) for each in file.valid_keys()]
    rows.sort(key=lambda row: row[0])
    if not rows:
        _note(f"{file.path} holds no team's key; make one with `workergate key add NAME`.")
    if file.operator.secret:
        rows.insert(0, (OPERATOR, ending(file.operator), "the router's own key"))
    if rows:
        click.echo(table(("Team", "Ending", "From"), rows))


def _open_keys(*arguments: str) -> tuple[RouterSettings, KeyFile]:
    """Return the keys file, after naming its mistakes."""
    hand_over_to_container("key", *arguments)  # After `make up`, the file is in a volume.
    settings = read_router_settings(os.environ)
    file = KeyFile(settings)
    if team := file.team_with(settings.router_api_key):
        raise SetupError(
            f"ROUTER_API_KEY holds a key of the team {team}, but this command takes it for the "
            "router's own; unset ROUTER_API_KEY. If the router does run with it, delete its line "
            f"from {file.path}"
        )
    for mistake in file.mistakes():
        _note(mistake)
    return settings, file


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
