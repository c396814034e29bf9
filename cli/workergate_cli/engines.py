"""`workergate engines`: the built-in profiles, and the image that each can be built on."""

import click

_EXAMPLES = """\b
Examples:
  workergate engines
  BACKEND=vllm workergate up
  workergate build vllm
"""


@click.command(epilog=_EXAMPLES)
def engines() -> None:
    """List the engines: the values of BACKEND, and their upstream images."""
    from workergate.profile_loader import ENGINES_DIR, built_in_names, read_profile
    from workergate_cli.images import engine_images

    bases = {
        name: image.base for own, image in engine_images().items() for name in (own, *image.aliases)
    }
    rows = [("BACKEND", "UPSTREAM IMAGE", "ENGINE")]
    for name in built_in_names():
        profile = read_profile(ENGINES_DIR / f"{name}.yaml")
        rows.append((name, bases.get(name, "none"), profile.description))
    # Not a table that wraps: names and images must survive being copied.
    name_width, base_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, base, about in rows:
        click.echo(f"{name:{name_width}}  {base:{base_width}}  {about}")
