"""The `vkq` command. Commands import what they compute with only when they run."""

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
from vkq.cli.screen import guarded_output, printable
from vkq.cli.serve import serve
from vkq.cli.terminal import warnings_as_notes
from vkq.cli.tune import tune
from vkq.errors import LESS_MEMORY, Error

_INTERRUPTED = 130  # what a shell reports for SIGINT


class _Commands(click.Group):
    """Reports a user's mistake in a line or two. Click itself keeps a closed pipe quiet."""

    def main(self, *arguments: Any, **settings: Any) -> Any:
        with guarded_output():
            # On Windows, Click would expand wildcards and %VARIABLES%, even in a quoted prompt.
            return super().main(*arguments, windows_expand_args=False, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings_as_notes():
                return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable(str(error))) from None
        except MemoryError:
            raise click.ClickException(f"the host is out of memory: {LESS_MEMORY}") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(printable(f"{where}{error.strerror or error}")) from None
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            hint = f"\nTry '{error.ctx.command_path} --help'." if error.ctx else ""
            raise click.UsageError(printable(error.format_message() + hint)) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(_INTERRUPTED)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To begin: vkq chat HuggingFaceTB/SmolLM2-135M-Instruct",
)
@click.version_option(package_name="vkq", prog_name="vkq")
def main() -> None:
    """Run low-bit language models on any Vulkan GPU."""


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
