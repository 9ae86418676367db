"""A model under a limit on device memory, beside the same model with none.

\b
    python bench/offload.py MODEL --megabytes 12000 --backend vulkan

The limit is `VKQ_MEMORY_MB`. What does not fit stays in host memory. `device_mb` is what vkq
allocates. `driver_mb` is how far the driver's free memory fell, which adds kernels, recorded steps
and the rounding of allocations, but not what the driver took to open the device.
"""

import json
import os
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.dispatch.runner import DeviceRunner
from vkq.errors import Error
from vkq.tools.speed import decode_speed, prefill_speed, random_prompt

_PROMPT, _TOKENS, _REPEATS = 512, 128, 3


def free_mb(backend: Any) -> float:
    """The driver's own figure, whatever the limit."""
    with patch.dict(os.environ):
        os.environ.pop("VKQ_MEMORY_MB", None)
        return backend.free_bytes() / 1e6


def measure(model: str, settings: dict[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
    """The figures, and the logits of a prefill and of a step of one token."""
    with open_loader(model, **settings) as loader:
        before, engine = free_mb(loader.backend), start(loader)
        assert isinstance(engine.runner, DeviceRunner)
        logits = [engine.logits(random_prompt(engine, n), n - 1) for n in (_PROMPT, 1)]
        figures = {
            "device": loader.backend.device,
            "backend": loader.backend.name,
            "prefill_tokens_per_s": prefill_speed(engine, _PROMPT, _REPEATS, warm_up=0.5),
            "decode_tokens_per_s": decode_speed(engine, _TOKENS, 0, _REPEATS, warm_up=0),
            "device_mb": engine.runner.device.lowering.memory.allocated / 1e6,
            "driver_mb": before - free_mb(loader.backend),
        }
    return figures, np.concatenate(logits)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--megabytes", required=True, type=click.IntRange(1), help="The limit, in MiB.")
@options.model_options
@options.device_options
def main(model: str, megabytes: int, **settings: Any) -> None:
    try:
        whole, expected = measure(model, settings)
        os.environ["VKQ_MEMORY_MB"] = str(megabytes)
        limited, logits = measure(model, settings)
    except Error as error:
        raise click.ClickException(str(error)) from None
    same = bool(np.isfinite(logits).all() and np.array_equal(logits, expected))
    click.echo(
        json.dumps({"rows": [whole, limited | {"limit_mib": megabytes, "same_logits": same}]})
    )


if __name__ == "__main__":
    main()
