"""A short GPT-2 training run in several precisions, after Zhu, Gong and Zhai (KTH).

    python bench/training.py
    python bench/training.py --model openai-community/gpt2 --text FILE

PyTorch drives it, and vkq's CUDA plugin does every linear layer's three matmuls. Without --model
the weights are a seeded initialization, and without --text the tokens are drawn by Zipf's law.
docs/results.md has the results.
"""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
import gpt2
import torch
from results_page import table
from torch import Tensor

import vkq
from vkq.backends.cuda import open_device
from vkq.backends.cuda.launch import Pointer

# The precision of most layers, and that of each MLP's first. The first run is the reference.
RUNS = {
    "FP32": ("fp32", "fp32"),
    "FP32, PyTorch's own": None,  # a check, and the measure of run-to-run noise
    "TF32": ("tf32", "tf32"),
    "FP32, first MLP layer FP16": ("fp32", "fp16"),
    "TF32, first MLP layer FP16": ("tf32", "fp16"),
}
COLUMNS = {
    "Batch": "{batch:d}",
    "Matmuls": "{matmuls}",
    "Tokens/s": "{tokens_per_s:,.0f}",
    "Gain": "{gain:+.0%}",
    "First loss": "{first_loss:.4f}",
    "Last loss": "{last_loss:.4f}",
    "Cosine": "{cosine:.10f}",
    "Relative L2": "{relative_l2:.1e}",
    "Largest difference": "{largest_difference:.1e}",
    "Cosine of the change": "{cosine_of_change:.7f}",
}
LOSS_SCALE = 4096  # keeps gradients within FP16's range; Adam divides it out again
Matmul = Callable[[Tensor, Tensor, str], Tensor]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, product: Matmul, precision: str) -> Tensor:
        if precision == "fp16":
            x, w = x.half(), w.half()
        context.save_for_backward(x, w)
        context.product = lambda a, b: product(a, b, precision)
        return context.product(x, w)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, w = context.saved_tensors
        slope = slope.to(x.dtype).contiguous()
        by_w = context.product(x.T, slope) if w.is_contiguous() else context.product(slope.T, x).T
        return context.product(slope, w.T), by_w, None, None


def plugin_product(device: Any) -> Matmul:
    from vkq.backends.cuda.blas import Gemm

    def product(a: Tensor, b: Tensor, precision: Any) -> Tensor:
        """Each operand is contiguous, or the transpose of something that is."""
        out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
        pointers = (Pointer(tensor.data_ptr()) for tensor in (a, b, out))
        transposed = not a.is_contiguous(), not b.is_contiguous()
        gemm = Gemm(*pointers, *out.shape, len(b), precision, *transposed)
        device.run(gemm, torch.cuda.current_stream().cuda_stream)
        return out

    return product


def multiplier(product: Matmul, precisions: tuple[str, str] | None) -> gpt2.Multiply:
    if precisions is None:
        return lambda name, x, w: x @ w
    return lambda name, x, w: Linear.apply(x, w, product, precisions[name.endswith("mlp.c_fc")])


@dataclass(frozen=True)
class Trained:
    weights: Tensor  # all of them, end to end
    tokens_per_s: float
    losses: list[float]


def flat(weights: gpt2.Weights) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in weights.values()]).double()


def train(shape: gpt2.Shape, start: gpt2.Weights, data: Tensor, multiply: gpt2.Multiply) -> Trained:
    """`data` is [steps, batch, length + 1]. A step is one graph, so Python does not slow it."""
    weights = {name: weight.clone().requires_grad_() for name, weight in start.items()}
    settings = {"lr": 1e-4, "eps": 1e-8 * LOSS_SCALE, "weight_decay": 0}
    optimizer = torch.optim.AdamW(weights.values(), **settings, fused=True, capturable=True)
    tokens, graph = data[0].clone(), torch.cuda.CUDAGraph()

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = gpt2.loss(shape, weights, tokens, multiply)
        (loss * LOSS_SCALE).backward()
        optimizer.step()
        return loss.detach()

    losses = [step()]  # the first step sets up the optimizer, and is not timed
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()
    spans = []
    for batch in data[1:]:
        tokens.copy_(batch)
        spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        spans[-1][0].record()
        graph.replay()
        spans[-1][1].record()
        losses.append(loss.clone())
    torch.cuda.synchronize()
    seconds = torch.tensor([begin.elapsed_time(end) / 1000 for begin, end in spans]).median().item()
    return Trained(flat(weights), tokens[:, 1:].numel() / seconds, torch.stack(losses).tolist())


def compare(run: Tensor, reference: Tensor, start: Tensor) -> dict[str, float]:
    """Weights that have hardly moved agree whatever happened, so their changes are compared too."""
    gap = run - reference
    return {
        "cosine": torch.cosine_similarity(run, reference, 0).item(),
        "relative_l2": (gap.norm() / reference.norm()).item(),
        "largest_difference": gap.abs().max().item(),
        "cosine_of_change": torch.cosine_similarity(run - start, reference - start, 0).item(),
    }


def model_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def published(model: str, device: str) -> tuple[gpt2.Shape, gpt2.Weights]:
    from safetensors.torch import load_file

    config = json.loads(model_file(model, "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise click.ClickException(f"{model} is not a GPT-2 model")
    shape = gpt2.Shape(**{field.name: config[field.name] for field in fields(gpt2.Shape)})
    stored = load_file(model_file(model, "model.safetensors"), device)
    stored = {name.removeprefix("transformer."): weight for name, weight in stored.items()}
    return shape, {name: stored[name].float() for name in gpt2.initial_weights(shape, device)}


def read_tokens(model: str | None, text: Path | None, vocabulary: int, count: int) -> Tensor:
    if text is None:
        chances, seeded = 1 / torch.arange(1, vocabulary + 1), torch.Generator().manual_seed(0)
        return torch.multinomial(chances, count, replacement=True, generator=seeded)
    if model is None:
        raise click.ClickException("--text needs the tokenizer of a --model")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    ids = tokenizer.encode(text.read_text(encoding="utf-8")).ids
    if len(ids) < count:
        raise click.ClickException(f"{text} has {len(ids)} tokens, and the run needs {count}")
    return torch.tensor(ids[:count])


@click.command(help=__doc__)
@click.option("--model", help="A Hugging Face id or a folder.")
@click.option("--text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=[1, 2, 4, 8])
@click.option("--steps", type=click.IntRange(2), default=10)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(
    model: str | None, text: Path | None, batches: list[int], steps: int, as_json: bool
) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this needs an NVIDIA GPU, and a PyTorch built for CUDA")
    shape = gpt2.Shape()
    shape, start = (
        published(model, "cuda") if model else (shape, gpt2.initial_weights(shape, "cuda"))
    )
    length = shape.n_positions + 1
    tokens = read_tokens(model, text, shape.vocab_size, steps * max(batches) * length).cuda()
    torch.cuda.synchronize()
    rows = []
    with closing(open_device(0)) as device, torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches:
            data, reference = tokens[: steps * batch * length].view(steps, batch, length), None
            for name, precisions in RUNS.items():
                run = train(shape, start, data, multiplier(plugin_product(device), precisions))
                if not run.weights.isfinite().all():
                    raise click.ClickException(f"{name} gave weights that are not finite")
                reference = reference or run
                row = {"batch": batch, "matmuls": name, "tokens_per_s": run.tokens_per_s}
                row["gain"] = run.tokens_per_s / reference.tokens_per_s - 1
                row |= {"first_loss": run.losses[0], "last_loss": run.losses[-1]}
                rows.append(row | compare(run.weights, reference.weights, flat(start)))
    if as_json:
        click.echo(json.dumps({"device": device.name, "rows": rows}))
    else:
        click.echo(table(rows, COLUMNS))
        click.echo(f"\n{steps} steps of {length - 1} tokens a sequence on {device.name}.")


if __name__ == "__main__":
    try:
        main()
    except vkq.Error as error:
        raise SystemExit(f"Error: {error}") from None
