"""`vkq pull`."""

import click

from vkq.cli import options
from vkq.cli.terminal import print_json


@click.command()
@click.argument("model")
@options.json_option
def pull(model: str, as_json: bool) -> None:
    """Download MODEL, or update it, and print its path.

    Only the files that vkq needs are downloaded. After that, the model opens with no network.
    """
    from vkq.models import build_graph, open_checkpoint

    checkpoint = open_checkpoint(model, update=True)
    build_graph(checkpoint)  # this fetches the weights, unless it refuses the model first
    if as_json:
        print_json({"model": checkpoint.origin.name, "path": checkpoint.origin.path})
    else:
        click.echo(checkpoint.origin.path)
