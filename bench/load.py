"""Time and host memory to load a model onto a Vulkan device. Linux only.

    python bench/load.py MODEL
    python bench/load.py --shape llama-8b

docs/models.md has the results.
"""

import multiprocessing
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import click
from synthetic_gguf import write_gguf

from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.errors import Error
from vkq.tools.random_weights import SHAPES

_SAMPLE_SECONDS = 0.005


def anonymous_bytes() -> int:
    """This leaves out mapped files, and lavapipe's device memory, which is one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) << 10


def measure(model: str, head_bits: int | None) -> None:
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:  # the kernel keeps no peak of this figure
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with closing(Loader(model, Options(head_bits=head_bits, backend="vulkan"))) as loader:
        opened = time.perf_counter() - start
        runner = loader.start().runner
        loaded = time.perf_counter() - start
        done.set()
        click.echo(f"Device: {loader.backend.device}")
        click.echo(f"Opened in {opened:.1f} s, loaded in {loaded:.1f} s")
        click.echo(f"Device buffers: {runner.device.space.heap.allocated / 1e6:,.0f} MB")
        click.echo(f"Peak host memory (RssAnon): {max(samples) / 1e6:,.0f} MB")


@click.command()
@click.argument("model", required=False)
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Load a temporary Q4_0 GGUF.")
@click.option("--head-bits", type=int, help="As in `vkq run`.")
def main(model: str | None, shape: str | None, head_bits: int | None) -> None:
    """Loads MODEL, or random weights of a --shape, and runs nothing."""
    if (model is None) == (shape is None):
        raise click.UsageError("give either a MODEL or --shape")
    with tempfile.TemporaryDirectory() as folder:
        if shape:
            model = str(Path(folder, "model.gguf"))
            # In another process, whose memory is not counted.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_gguf, (Path(model), SHAPES[shape], "Q4_0"))
        try:
            measure(str(model), head_bits)
        except Error as error:
            raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
