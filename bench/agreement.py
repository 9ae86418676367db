"""How closely a backend's logits agree with NumPy's, on a quantized model's real weights.

    python bench/agreement.py MODEL [--bits B] [--backend B] [--profile P]

It fails if relative L2 with float activations, or mean KL with 8-bit ones, reaches 0.01.
"""

import json
from contextlib import closing
from dataclasses import replace

import click
import numpy as np

from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.backends.base import CacheShape, Step

TEXT = " ".join(f"Day {n} was {'warm' if n % 3 else 'cold'}, so we walked." for n in range(30))
STEPS = [176, 12, 4, *[1] * 8]  # rows, so that prefill and each kind of decode have a part
LIMIT = 0.01


def logits(model: str, options: Options, **placement: str | None) -> tuple[np.ndarray, str]:
    with closing(Loader(model, replace(options, context=sum(STEPS), **placement))) as loader:
        runner, ids = loader.start().runner, np.array(loader.encode(TEXT), np.int32)
        table = np.arange(CacheShape(1, sum(STEPS), 0).pages_per_sequence, dtype=np.int32)[None]
        out = []
        for positions in np.split(np.arange(sum(STEPS), dtype=np.int32), np.cumsum(STEPS)[:-1]):
            runner.forward(Step(ids[positions], positions * 0, positions, table))
            out.append(runner.logits(range(len(positions))))
        return np.concatenate(out).astype(np.float64), loader.backend.device


def log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--bits", type=float)
@click.option("--backend", default="vulkan")
@click.option("--profile")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(model: str, bits: float | None, backend: str, profile: str | None, as_json: bool) -> None:
    errors = {}
    for act_bits in 16, 8:
        options = Options(bits, act_bits=act_bits)
        got, device = logits(model, options, backend=backend, profile=profile)
        wanted, _ = logits(model, options, backend="numpy")
        if act_bits == 16:
            errors["relative_l2"] = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        else:
            ours, theirs = log_softmax(got), log_softmax(wanted)
            errors["kl_divergence"] = (np.exp(theirs) * (theirs - ours)).sum(1).mean()
    if as_json:
        click.echo(json.dumps({"backend": backend, "device": device} | errors))
    else:
        click.echo(f"{backend} on {device}, {sum(STEPS)} positions")
        click.echo(f"relative L2, floats: {errors['relative_l2']:.2g}")
        click.echo(f"mean KL, 8 bits: {errors['kl_divergence']:.2g}")
    if not all(error < LIMIT for error in errors.values()):
        raise click.ClickException(f"the backends differ by {LIMIT} or more")


if __name__ == "__main__":
    main()
