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
    from workergate_cli.image_builder import build_image
    from workergate_cli.images import find_image

    name, image = find_image(engine)
    tag = (tag or "").strip() or f"workergate-{name}"
    base = (base or "").strip()
    if image.warning and not base:
        click.echo(f"Warning: {image.warning}", err=True)
    build_image(name, base=base or image.base, tag=tag)
    click.echo(f"Built {tag}")
