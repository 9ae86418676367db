"""How far a mixture of experts' logits are from those of transformers in float32, and why.

    python bench/routing_agreement.py MODEL TEXT [--tokens N] [--chunks N] [--backend B]...

Rounding can tip a near-tie of two experts, so transformers is also set against itself with less
precision. It fails if a backend's relative L2, over all chunks, reaches 0.01.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import vkq
from vkq.backends.numpy import runner

LIMIT = 0.01


class HalfCache(DynamicCache):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *more: Any, **named: Any) -> Any:
        return super().update(keys.half().float(), values.half().float(), *more, **named)


def errors(got: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """From logits [chunk, position, token]."""
    off, size = (np.square(x).sum(2, np.float64) for x in (got - wanted, wanted))
    chunks, positions = np.sqrt(off.sum(1) / size.sum(1)), np.sqrt(off / size)
    return {
        "relative_l2": np.sqrt(off.sum() / size.sum()),
        "chunks": len(chunks),
        "chunks_over_limit": int((chunks >= LIMIT).sum()),
        "worst_chunk": chunks.max(),
        "median_position": np.median(positions),
        "worst_position": positions.max(),
    }


def rerouted(got: np.ndarray, wanted: np.ndarray, used: int) -> dict[str, float]:
    """From routers' scores [layer, position, expert].

    A position's first change of experts is the cause of its others. The margin is that of its last
    expert in over the first one out, in the router's logits.
    """
    ours, theirs = (np.sort(np.argsort(-scores)[..., :used]) for scores in (got, wanted))
    differs, ranked = (ours != theirs).any(2), -np.sort(-wanted)
    margins, positions = ranked[..., used - 1] - ranked[..., used], np.flatnonzero(differs.any(0))
    first = margins[differs.argmax(0)[positions], positions]
    return {"rerouted": len(positions)} | ({"margin": float(first.max())} if len(first) else {})


@torch.no_grad()
def forward(model: Any, ids: np.ndarray, cache: DynamicCache) -> tuple[np.ndarray, np.ndarray]:
    """The logits, and the routers' scores."""
    out = model(torch.tensor(ids), cache=cache, output_router_logits=True)
    return out.logits.float().numpy(), torch.stack(out.router_logits).float().numpy()


def logits_of(model: vkq.Model, ids: np.ndarray) -> np.ndarray:
    return np.stack([model.logits(chunk) for chunk in ids.tolist()])


def rows(name: str, ids: np.ndarray, backends: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    (wanted, scores), used = forward(oracle, ids, DynamicCache()), oracle.config.num_experts_per_tok
    sides = {"transformers, with an f16 cache": forward(oracle, ids, HalfCache())}
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    sides["transformers in bfloat16"] = forward(oracle, ids, DynamicCache())
    for side, (logits, its_scores) in sides.items():
        yield {"side": side} | errors(logits, wanted) | rerouted(its_scores, scores, used)
    with (
        mock.patch.object(runner, "as_cached", lambda heads, bits: heads),
        vkq.load(name, backend="numpy", context=ids.shape[1]) as model,
    ):
        yield {"side": "numpy, with an f32 cache"} | errors(logits_of(model, ids), wanted)
    for backend in backends:
        with vkq.load(name, backend=backend, context=ids.shape[1]) as model:
            yield {"side": backend} | errors(logits_of(model, ids), wanted)


@click.command(help=__doc__)
@click.argument("model")
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tokens", type=click.IntRange(1), default=32, help="In a chunk.")
@click.option("--chunks", type=click.IntRange(1), default=16, help="From the text's start.")
@click.option("--backend", "backends", multiple=True, default=["numpy"])
def main(model: str, text: Path, tokens: int, chunks: int, backends: tuple[str, ...]) -> None:
    start = text.read_text(encoding="utf-8")[: 20 * tokens * chunks]
    ids = AutoTokenizer.from_pretrained(model).encode(start)[: tokens * chunks]
    if len(ids) < tokens * chunks:
        raise click.UsageError(f"{text} has only {len(ids)} tokens")
    found = list(rows(model, np.reshape(ids, (chunks, tokens)), backends))
    click.echo(json.dumps({"rows": found}))
    if not all(row["relative_l2"] < LIMIT for row in found if row["side"] in backends):
        raise click.ClickException(f"the logits differ by {LIMIT} or more")


if __name__ == "__main__":
    main()
