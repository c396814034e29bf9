"""`workergate usage` prints what the router's GET /v1/usage gives."""

import os
from datetime import date

import click
import msgspec

from workergate.settings import read_router_settings
from workergate_cli.commands.options import DAY

_EXAMPLES = """\b
Examples:
  workergate usage
  workergate usage --team red --daily
  workergate usage --from 2026-01-01 --to 2026-01-31 --csv > january.csv
"""


@click.command(epilog=_EXAMPLES)
@click.option("--from", "first", type=DAY, help="The first day, in UTC.  [default: the earliest]")
@click.option("--to", "last", type=DAY, help="The last day, which is included.  [default: today]")
@click.option("--team", metavar="NAME", help="Show only this team.")
@click.option("--model", metavar="NAME", help="Show only this model.")
@click.option("--daily", is_flag=True, help="Give each day its own rows in the table.")
@click.option("--csv", "to_csv", is_flag=True, help="Print each day's exact rows as CSV.")
@click.option("--json", "to_json", is_flag=True, help="Print them as /v1/usage does.")
def usage(
    first: date | None,
    last: date | None,
    team: str | None,
    model: str | None,
    daily: bool,
    to_csv: bool,
    to_json: bool,
) -> None:
    """Show the requests, tokens and engine time of each team and model.

    With a team's key in ROUTER_API_KEY, it shows only that team's.
    """
    from workergate_cli.clients.router import UsageList, fetch_usage
    from workergate_cli.teams.usage import as_csv, as_table

    if to_csv and to_json:
        raise click.UsageError("give only one of --csv and --json")
    if first and last and first > last:
        raise click.UsageError(f"--from {first} is after --to {last}")
    found = fetch_usage(read_router_settings(os.environ), first, last)
    rows = [row for row in found if _is_chosen(row.key, team) and _is_chosen(row.model, model)]
    if not rows:
        why = "that --team and --model match" if found else "for these days"
        click.echo(f"The router has no usage {why}.", err=True)
    if to_csv:
        click.echo(as_csv(rows).encode(), nl=False)
    elif to_json:
        click.echo(msgspec.json.format(msgspec.json.encode(UsageList(rows))))
    elif rows:
        click.echo(as_table(rows, daily=daily))


def _is_chosen(name: str, choice: str | None) -> bool:
    return choice is None or name.lower() == choice.strip().lower()
