"""Time and host memory to load a model onto a Vulkan device. Linux only.

python bench/load.py MODEL
python bench/load.py --shape llama-8b
"""

import json
import multiprocessing
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from host_memory import HostMemory
from synthetic_gguf import write_gguf

from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.errors import Error
from vkq.tools.profile.breakdown import allocated_bytes
from vkq.tools.random_weights import SHAPES

_REPORT = """Device: {device}
Opened in {open_s:.1f} s, loaded in {load_s:.1f} s
Device buffers: {device_mb:,.0f} MB
Peak host memory (RssAnon): {host_mb:,.0f} MB"""


def measure(model: str, head_bits: int | None) -> dict[str, Any]:
    memory = HostMemory(os.getpid())
    start = time.perf_counter()
    with closing(Loader(model, Options(head_bits=head_bits, backend="vulkan"))) as loader:
        opened = time.perf_counter() - start
        engine = loader.start()
        loaded = time.perf_counter() - start
        memory.close()
        return {
            "device": loader.backend.device,
            "open_s": opened,
            "load_s": loaded,
            "device_mb": allocated_bytes(engine) / 1e6,
            "host_mb": memory.peak(time.time()) / 1e6,
        }


@click.command()
@click.argument("model", required=False)
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Load a temporary Q4_0 GGUF.")
@click.option("--head-bits", type=int, help="As in `vkq run`.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(model: str | None, shape: str | None, head_bits: int | None, as_json: bool) -> None:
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
            result = measure(str(model), head_bits)
        except Error as error:
            raise click.ClickException(str(error)) from None
    click.echo(json.dumps(result) if as_json else _REPORT.format_map(result))


if __name__ == "__main__":
    main()
