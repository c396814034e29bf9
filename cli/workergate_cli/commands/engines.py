"""`workergate engines` lists the built-in profiles and their upstream images."""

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
    from workergate.profiles.loader import built_in_names, read_built_in

    rows = [("BACKEND", "UPSTREAM IMAGE", "ENGINE")]
    for profile in map(read_built_in, built_in_names()):
        rows.append((profile.name, profile.launch.image or "none", profile.description))
    # The rows are not wrapped, so that names and images can be copied.
    name_width, base_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, base, about in rows:
        click.echo(f"{name:{name_width}}  {base:{base_width}}  {about}")
