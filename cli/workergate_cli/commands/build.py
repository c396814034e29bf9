"""`workergate build`: one engine's image."""

import click

_EXAMPLES = """\b
Examples:
  workergate build vllm
  workergate build vllm --tag ghcr.io/your-name/workergate-vllm:1
  workergate build llama --base ghcr.io/ggml-org/llama.cpp:server
"""


@click.command(epilog=_EXAMPLES)
@click.argument("engine")
@click.option("--base", metavar="IMAGE", help="Build on this image.  [default: the upstream one]")
@click.option("--tag", "-t", metavar="NAME", help="Name it.  [default: workergate-ENGINE]")
def build(engine: str, base: str | None, tag: str | None) -> None:
    """Build an image that holds an engine, workergate and Redis.

    `workergate engines` lists the engines and their upstream images.
    """
    from workergate.profiles.loader import read_built_in
    from workergate_cli.images.builder import build_image

    profile, base = read_built_in(engine), (base or "").strip()
    tag = (tag or "").strip() or f"workergate-{profile.name}"
    if profile.launch.warning and not base:
        click.echo(f"Warning: {profile.launch.warning}", err=True)
    build_image(profile.name, base=base or profile.launch.image, tag=tag)
    click.echo(f"Built {tag}")
