"""GPT-2 in PyTorch, with its matrix products left to the caller. training.py trains it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]  # by the published checkpoint's names
# Takes the layer's name, x [tokens, inputs] and weights [inputs, outputs].
Multiply = Callable[[str, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    n_layer: int = 12
    n_embd: int = 768
    n_head: int = 12
    n_positions: int = 1024
    vocab_size: int = 50257


def initial_weights(shape: Shape, device: str) -> Weights:
    """GPT-2's own initialization, from a fixed seed."""
    generator, width = torch.Generator(device).manual_seed(0), shape.n_embd

    def normal(rows: int, columns: int, spread: float = 0.02) -> Tensor:
        return spread * torch.randn(rows, columns, generator=generator, device=device)

    residual = 0.02 / (2 * shape.n_layer) ** 0.5
    layers = {"ln_f": torch.ones(width, device=device)}
    for index in range(shape.n_layer):
        layers |= {
            f"h.{index}.ln_1": torch.ones(width, device=device),
            f"h.{index}.attn.c_attn": normal(width, 3 * width),
            f"h.{index}.attn.c_proj": normal(width, width, residual),
            f"h.{index}.ln_2": torch.ones(width, device=device),
            f"h.{index}.mlp.c_fc": normal(width, 4 * width),
            f"h.{index}.mlp.c_proj": normal(4 * width, width, residual),
        }
    weights = {f"{name}.weight": weight for name, weight in layers.items()}
    weights |= {
        f"{name}.bias": weight.new_zeros(weight.shape[-1]) for name, weight in layers.items()
    }
    weights["wte.weight"] = normal(shape.vocab_size, width)
    weights["wpe.weight"] = normal(shape.n_positions, width, 0.01)
    return weights


def loss(shape: Shape, weights: Weights, tokens: Tensor, multiply: Multiply) -> Tensor:
    """Of predicting each of `tokens` [batch, length + 1] but the first."""
    batch, length = len(tokens), tokens.shape[1] - 1

    def parts(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (shape.n_embd,), *parts(name))

    def linear(name: str, x: Tensor) -> Tensor:
        matrix, bias = parts(name)
        return multiply(name, x, matrix) + bias

    table = weights["wte.weight"]
    x = (functional.embedding(tokens[:, :-1], table) + weights["wpe.weight"][:length]).flatten(0, 1)
    for layer in (f"h.{index}" for index in range(shape.n_layer)):
        mixed = linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        heads = mixed.view(batch, length, 3, shape.n_head, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(f"{layer}.attn.c_proj", attended.transpose(1, 2).reshape(x.shape))
        hidden = linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))
        x = x + linear(f"{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
    # Tensor cores want aligned rows, so the vocabulary is padded with tokens that never come.
    padded = functional.pad(table, (0, 0, 0, -shape.vocab_size % 64))
    logits = multiply("head", norm("ln_f", x), padded.T)
    logits.data[:, shape.vocab_size :] = -torch.inf
    return functional.cross_entropy(logits, tokens[:, 1:].flatten())
