"""`workergate load` runs a load test. The work is in `loadtest/`."""

import os
from pathlib import Path

import click

from workergate.settings import read_settings
from workergate_cli.commands.options import NOT_NEGATIVE, POSITIVE, ROUTE
from workergate_cli.profile_option import profile_variables

_EXAMPLES = """\b
Examples:
  workergate load -n 200 --rps 5
  workergate load -n 20 --rps 0.5 --scale 0.05          # short requests, for a CPU engine
  workergate load --mix long-prompts --utilisation 0.5  # is the reported load true?
  workergate load --route /v1/chat/completions --payload chats.json --no-stream
  VAST_API_KEY=... workergate load --instance prod --endpoint my-comfy \\
    --profile comfyui-json -n 50 --rps 0.2 --wait 600
"""
_FILE = click.Path(path_type=Path)


@click.command(epilog=_EXAMPLES, context_settings={"show_default": True})
@click.option("-n", "--requests", type=click.IntRange(1), default=100, help="How many to send.")
@click.option("--rps", type=POSITIVE, default=1, help="Requests to start each second.")
@click.option(
    "--instance",
    type=click.Choice(["local", "prod", "alpha", "candidate"], case_sensitive=False),
    default="local",
    help="The control plane: the router at ROUTER_URL, or one of Vast's, with VAST_API_KEY.",
)
@click.option("--endpoint", default="local", metavar="NAME", help="The endpoint's name.")
@click.option(
    "--route-by",
    type=click.Choice(["endpoint", "endpoint_id"], case_sensitive=False),
    default="endpoint",
    help="Ask for tickets by the endpoint's name or by its id.",
)
@click.option(
    "--profile",
    metavar="NAME|FILE",
    show_default="BACKEND or ENGINE_PROFILE, else openai",
    help="The profile whose payloads to send.",
)
@click.option("--route", type=ROUTE, show_default="its benchmark's", help="The worker's route.")
@click.option(
    "--payload",
    type=_FILE,
    help="Send this file's JSON object, or the objects of its array or JSON Lines in turn.",
)
@click.option(
    "--stream/--no-stream",
    default=None,
    show_default="stream, or as --payload has it",
    help="Ask for streamed replies.",
)
@click.option("--scale", type=POSITIVE, default=1, help="Below 1, shorter generated requests.")
@click.option(
    "--mix",
    type=click.Choice(["full-length", "short-answers", "long-prompts"], case_sensitive=False),
    default="full-length",
    help="The shape of generated text requests. short-answers has prompts of 100 words, and "
    "answers that stop after about 20 of 2048 allowed tokens. long-prompts has prompts of 1,500 "
    "words and answers of 20 tokens.",
)
@click.option(
    "--utilisation",
    type=POSITIVE,
    metavar="SHARE",
    help="Instead of --rps: find the rate that saturates, send this share of it, and compare that "
    "with what the workers report.",
)
@click.option(
    "--saturate",
    type=(click.IntRange(1), POSITIVE),
    default=(256, 30),
    metavar="REQUESTS SECONDS",
    help="How many requests --utilisation keeps open to find that rate, and for how long.",
)
@click.option(
    "--wait",
    type=NOT_NEGATIVE,
    default=0,
    metavar="SECONDS",
    help="How long each request waits for a ready worker.",
)
@click.option(
    "--timeout", type=POSITIVE, default=600, metavar="SECONDS", help="For a worker's whole reply."
)
@click.option("--output", type=_FILE, default=".", help="The folder for the JSON and the chart.")
@click.option("--draw", type=_FILE, help="Send nothing; draw the chart of an earlier JSON file.")
def load(
    *,
    requests: int,
    rps: float,
    instance: str,
    endpoint: str,
    route_by: str,
    profile: str | None,
    route: str | None,
    payload: Path | None,
    stream: bool | None,
    scale: float,
    mix: str,
    utilisation: float | None,
    saturate: tuple[int, float],
    wait: float,
    timeout: float,
    output: Path,
    draw: Path | None,
) -> None:
    """Load-test an endpoint through its control plane.

    Requests start at a fixed rate, whether or not earlier ones have ended, and none is retried.
    Ctrl-C ends the test and keeps its results. The exit status is 1 if no request succeeded.
    """
    import uvloop

    from workergate_cli.loadtest import command, control_planes, payloads
    from workergate_cli.loadtest.output import check_writable, read_results
    from workergate_cli.loadtest.results import Plan

    if draw:
        raise SystemExit(0 if command.report_chart(read_results(draw), draw) else 1)
    settings = read_settings(os.environ | profile_variables(profile))
    control_plane = control_planes.control_plane_for(instance, os.environ)
    traffic = payloads.plan_traffic(settings, route, payload, stream, scale, mix)
    check_writable(output)
    plan = Plan(
        instance=instance,
        endpoint=endpoint.strip(),
        route=traffic.route,
        requests=requests,
        rps=rps,
    )
    by_id = route_by == "endpoint_id"
    saturation = command.Saturation(utilisation, *saturate) if utilisation else None
    results = uvloop.run(
        command.run_test(
            control_plane, plan, traffic, saturation, by_id=by_id, wait_s=wait, timeout_s=timeout
        )
    )
    command.report(results, output)
    if not results.summary.succeeded:
        raise click.ClickException("no request succeeded")
