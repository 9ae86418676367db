"""A short GPT-2 training run in several precisions, after Zhu, Gong and Zhai (KTH).

    python bench/training.py
    python bench/training.py --model openai-community/gpt2 --text FILE

PyTorch drives it, and vkq's CUDA plugin does every linear layer's three products. Without --model
the weights are a seeded initialization, and without --text the tokens are drawn by Zipf's law.
It prints a Markdown table. docs/cuda-products.md has the results.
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
from torch import Tensor

import vkq
from vkq.backends.cuda import open_device
from vkq.backends.cuda.launch import Pointer

# The precision of most layers, and that of each MLP's first. The first run is the reference.
RUNS = {
    "FP32": ("fp32", "fp32"),
    "FP32, PyTorch's products": None,  # a check, and the measure of run-to-run noise
    "TF32": ("tf32", "tf32"),
    "FP32, first MLP layer FP16": ("fp32", "fp16"),
    "TF32, first MLP layer FP16": ("tf32", "fp16"),
}
LOSS_SCALE = 4096  # keeps gradients within FP16's range; Adam divides it out again
MatmulProblem = Callable[[Tensor, Tensor, str], Tensor]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, w: Tensor, product: MatmulProblem, precision: str
    ) -> Tensor:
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


def plugin_product(device: Any) -> MatmulProblem:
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


def multiplier(product: MatmulProblem, precisions: tuple[str, str] | None) -> gpt2.Multiply:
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


def compare(run: Tensor, reference: Tensor, start: Tensor) -> list[str]:
    """Weights that have hardly moved agree whatever happened, so their changes are compared too."""
    gap = run - reference
    return [
        f"{torch.cosine_similarity(run, reference, 0):.10f}",
        f"{gap.norm() / reference.norm():.1e}",
        f"{gap.abs().max():.1e}",
        f"{torch.cosine_similarity(run - start, reference - start, 0):.7f}",
    ]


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
def main(model: str | None, text: Path | None, batches: list[int], steps: int) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this needs an NVIDIA GPU, and a PyTorch built for CUDA")
    shape = gpt2.Shape()
    shape, start = (
        published(model, "cuda") if model else (shape, gpt2.initial_weights(shape, "cuda"))
    )
    length = shape.n_positions + 1
    tokens = read_tokens(model, text, shape.vocab_size, steps * max(batches) * length).cuda()
    torch.cuda.synchronize()
    titles = ["Batch", "Products", "Tokens/s", "Gain", "Last loss"]
    titles += ["Cosine", "Relative L2", "Largest difference", "Cosine of the change"]
    click.echo(f"| {' | '.join(titles)} |\n|--:|---|{'--:|' * (len(titles) - 2)}")
    with closing(open_device(0)) as device, torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches:
            data, reference = tokens[: steps * batch * length].view(steps, batch, length), None
            for name, precisions in RUNS.items():
                run = train(shape, start, data, multiplier(plugin_product(device), precisions))
                if not run.weights.isfinite().all():
                    raise click.ClickException(f"{name} gave weights that are not finite")
                reference = reference or run
                gain = run.tokens_per_s / reference.tokens_per_s - 1
                cells = [str(batch), name, f"{run.tokens_per_s:,.0f}", f"{gain:+.0%}"]
                cells += [
                    f"{run.losses[-1]:.4f}",
                    *compare(run.weights, reference.weights, flat(start)),
                ]
                click.echo(f"| {' | '.join(cells)} |")
    click.echo(f"\n{steps} steps of {length - 1} tokens a sequence on {device.name}.")
    click.echo(f"The first loss at batch {batch} was {run.losses[0]:.4f}.")


if __name__ == "__main__":
    try:
        main()
    except vkq.Error as error:
        raise SystemExit(f"Error: {error}") from None
