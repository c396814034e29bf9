"""`workergate build` builds one engine's image. The work is in `images/`."""

import re
from pathlib import Path

import click

_EXAMPLES = """\b
Examples:
  workergate build vllm
  workergate build my-model/my-model.yaml
  workergate build vllm --tag ghcr.io/your-name/workergate-vllm:1
  workergate build llama --base ghcr.io/ggml-org/llama.cpp:server
"""


@click.command(epilog=_EXAMPLES)
@click.argument("engine")
@click.option("--base", metavar="IMAGE", help="Build on this image.  [default: the upstream one]")
@click.option("--tag", "-t", metavar="NAME", help="Name it.  [default: workergate-ENGINE]")
def build(engine: str, base: str | None, tag: str | None) -> None:
    """Build an image that holds an engine, workergate and Redis.

    ENGINE is a name that `workergate engines` lists, or a profile of your own. The image then
    holds that profile's folder too.
    """
    from workergate.profiles.loader import read_built_in, read_profile
    from workergate_cli.images.builder import build_image
    from workergate_cli.profile_option import profile_variables

    file = profile_variables(engine.strip()).get("ENGINE_PROFILE")
    path, base = Path(file).expanduser().absolute() if file else None, (base or "").strip()
    profile = read_profile(path) if path else read_built_in(engine)
    tag = (tag or "").strip() or "-".join(
        re.findall(r"[a-z\d_]+", f"workergate {profile.name}".lower())
    )
    if profile.launch.warning and not base:
        click.echo(f"Warning: {profile.launch.warning}", err=True)
    build_image(profile, path, base=base, tag=tag)
    click.echo(f"Built {tag}")
