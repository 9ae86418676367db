"""What Bonsai 2's rotation costs: a ternary Qwen3.5 of random weights, without it and with it.

\b
    python bench/rotation_cost.py --backend vulkan --backend cuda

The 27B's two files take 16 GB of temporary disk space. Memory is counted as in bench/offload.py.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from offload import measure
from synthetic_qwen import QWEN_SHAPES, write_qwen

from vkq.errors import Error

_BACKENDS = click.Choice(["vulkan", "cuda"])


def compare(plain: Path, rotated: Path, **settings: Any) -> dict[str, Any]:
    before, after = (measure(str(file), settings)[0] for file in (plain, rotated))
    speed = after["decode_tokens_per_s"]
    cost = 1 - speed / before["decode_tokens_per_s"]
    return before | {"rotated_tokens_per_s": speed, "cost": cost}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--shape", default="qwen35-27b", type=click.Choice(list(QWEN_SHAPES)))
@click.option("--backend", "backends", multiple=True, default=["vulkan"], type=_BACKENDS)
@click.option("--context", default=4096, type=click.IntRange(1024))
def main(shape: str, backends: tuple[str, ...], context: int) -> None:
    with TemporaryDirectory() as folder:
        plain, rotated = Path(folder, "plain.gguf"), Path(folder, "rotated.gguf")
        write_qwen(plain, QWEN_SHAPES[shape])
        write_qwen(rotated, QWEN_SHAPES[shape], rotated=True)
        try:
            rows = [
                compare(plain, rotated, backend=backend, context=context, draft="none")
                for backend in backends
            ]
        except Error as error:
            raise click.ClickException(str(error)) from None
    click.echo(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
