"""The `vkq` command. Commands import what they compute with only when they run."""

import io
import sys
from typing import Any

import click

from vkq.cli.bench import bench
from vkq.cli.cache import cache
from vkq.cli.chat import chat
from vkq.cli.compare import compare
from vkq.cli.devices import devices
from vkq.cli.inspect import inspect
from vkq.cli.perplexity import perplexity
from vkq.cli.pull import pull
from vkq.cli.quantize import quantize
from vkq.cli.run import run
from vkq.cli.serve import serve
from vkq.cli.terminal import warnings_as_notes
from vkq.cli.tune import tune
from vkq.errors import Error

_INTERRUPTED = 130  # what a shell reports for SIGINT


class _Commands(click.Group):
    """Reports a user's mistake in a line or two. Click itself keeps a closed pipe quiet."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings_as_notes():
                return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException(
                "out of memory: use fewer --bits or less --context"
            ) from None
        except click.UsageError as error:
            if error.ctx is None or "\n" in error.format_message():  # a group's help, in full
                raise
            hint = f"Try '{error.ctx.command_path} --help'."
            raise click.UsageError(f"{error.format_message()}\n{hint}") from None
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vkq", prog_name="vkq")
def main() -> None:
    """Run low-bit language models on any Vulkan GPU."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="replace")


for _command in (
    run,
    chat,
    serve,
    pull,
    cache,
    devices,
    quantize,
    inspect,
    compare,
    perplexity,
    bench,
    tune,
):
    main.add_command(_command)
