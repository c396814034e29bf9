"""`workergate deploy` and `undeploy` manage an endpoint on Vast. The work is in `deploy/`."""

import os
import sys
from pathlib import Path

import click

from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate_cli.commands.options import POSITIVE
from workergate_cli.deploy.api import Vast, with_vast
from workergate_cli.deploy.apply import apply
from workergate_cli.deploy.file import read_endpoint_file
from workergate_cli.deploy.follow import Rollout, follow
from workergate_cli.deploy.plan import describe, make_plan
from workergate_cli.deploy.release import release_of
from workergate_cli.deploy.removal import plan_removal, remove
from workergate_cli.hosting.git import remote_commit

_EXAMPLES = """\b
Examples:
  workergate deploy endpoint.yaml --dry-run
  workergate deploy endpoint.yaml
  workergate deploy endpoint.yaml --yes --no-wait
"""
_file = click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
_dry_run = click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask. Needed without a terminal.")


@click.command(epilog=_EXAMPLES)
@_file
@_dry_run
@_yes
@click.option("--no-wait", is_flag=True, help="Do not follow the workers.")
@click.option(
    "--wait",
    type=POSITIVE,
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="How long to follow them.",
)
def deploy(path: Path, dry_run: bool, yes: bool, no_wait: bool, wait: float) -> None:
    """Make an endpoint on Vast match FILE, and follow its workers until one serves.

    This rents GPUs with the account of VAST_API_KEY, so it prints its plan and asks first. It is
    safe to repeat. `workergate init` writes such a file.
    """
    file = read_endpoint_file(path, os.environ)
    try:
        release = release_of(file, os.environ, remote_commit)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    account = with_vast(Vast.account)
    plan = make_plan(file, release, account)
    _say(*describe(plan))
    if dry_run:
        return
    if plan.changes_anything and not yes:
        _confirm()
        # Someone else may have deployed while the question was open.
        asked, plan = plan, make_plan(file, release, with_vast(Vast.account))
        _check_unchanged(describe(asked), describe(plan))

    async def carry_out(vast: Vast) -> None:
        rollout = None
        if plan.starts_workers and not no_wait:
            rollout = Rollout(await vast.workers(plan.endpoint["id"]) if plan.endpoint else [])
        if plan.changes_anything:
            await apply(vast, plan)
            _say(f"Deployed. `workergate status --endpoint {file.name}` lists the workers.")
        if not no_wait:
            await follow(vast, await vast.endpoint_named(file.name), rollout, wait, _say)

    with_vast(carry_out, release.secrets | account.secrets)


@click.command(epilog="Example: workergate undeploy endpoint.yaml")
@_file
@_dry_run
@_yes
def undeploy(path: Path, dry_run: bool, yes: bool) -> None:
    """Remove what `deploy` made from FILE: the endpoint, its workers and its templates."""
    file = read_endpoint_file(path, os.environ)
    removal = plan_removal(file, with_vast(Vast.account))
    _say(*removal.describe(file.name))
    if not (removal.endpoints or removal.groups or removal.templates):
        _say(f"The account holds nothing that {path} made.")
        return
    if dry_run:
        return
    if not yes:
        _confirm()
        _check_unchanged(removal, plan_removal(file, with_vast(Vast.account)))
    if problems := with_vast(lambda vast: remove(vast, removal)):
        advice = "Check the instances in Vast's console, because any that is left costs money"
        raise SetupError(". ".join((*problems, advice)))
    _say("Removed.")


def _confirm() -> None:
    if not sys.stdin.isatty():
        raise SetupError("nothing was changed, because there is no terminal to ask on; add --yes")
    click.confirm("Go ahead?", abort=True)


def _check_unchanged(agreed: object, now: object) -> None:
    if agreed != now:
        raise SetupError("the account has changed since this plan; run the same command again")


def _say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))
