"""The time and the GPU memory that quantizing takes, for layers of Llama 8B's shape.

\b
    python bench/quantize_time.py normal --layers 8
    python bench/quantize_time.py high --layers 1
    python bench/quantize_time.py load --layers 32

The first two run `vkq quantize` at that effort, and the last loads with `--bits`. Weights are
random, the vocabulary is whole, and the cache starts empty. GPU memory comes from nvidia-smi.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
from safetensors.torch import save_file

from vkq.tools.random_weights import SHAPES

SHAPE = SHAPES["llama-8b"]
_LOAD = "import sys, vkq; vkq.load(sys.argv[1], bits=float(sys.argv[2])).logits([1])"


def write_model(folder: Path, layers: int) -> None:
    hidden, inner, keys = SHAPE.hidden, SHAPE.inner, SHAPE.kv_heads * SHAPE.hidden // SHAPE.heads
    config = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": SHAPE.vocabulary}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "max_position_embeddings": 8192}
    config |= {"num_attention_heads": SHAPE.heads, "num_key_value_heads": SHAPE.kv_heads}
    (folder / "config.json").write_text(json.dumps(config))
    device = torch.accelerator.current_accelerator(check_available=True)
    sizes = dict.fromkeys(["model.embed_tokens", "lm_head"], (SHAPE.vocabulary, hidden))
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        rows = {"q": hidden, "k": keys, "v": keys, "o": hidden}
        sizes |= {f"{layer}.self_attn.{name}_proj": (n, hidden) for name, n in rows.items()}
        sizes |= {f"{layer}.mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        sizes[f"{layer}.mlp.down_proj"] = hidden, inner
        norms += f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
    torch.manual_seed(0)
    tensors = {name: torch.ones(hidden, dtype=torch.bfloat16) for name in norms}
    for name, size in sizes.items():
        tensors[name] = (0.02 * torch.randn(size, device=device)).bfloat16().cpu()
    save_file({f"{name}.weight": t for name, t in tensors.items()}, folder / "model.safetensors")


def gpu_megabytes(pid: int) -> float:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return sum(int(line.split()[1]) * 2**20 / 1e6 for line in lines if line.startswith(f"{pid},"))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("job", type=click.Choice(["normal", "high", "load"]))
@click.option("--layers", default=8)
@click.option("--bits", default="3.44")
def main(job: str, layers: int, bits: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name, "model")).mkdir()
        write_model(model, layers)
        quantize = ["-m", "vkq", "quantize", str(model), "-o", f"{name}/out", "--bits", bits]
        arguments = (
            ["-c", _LOAD, str(model), bits] if job == "load" else [*quantize, "--effort", job]
        )
        environment = os.environ | {"VKQ_CACHE": f"{name}/cache"}
        start, peak = time.perf_counter(), 0.0
        with subprocess.Popen([sys.executable, *arguments], env=environment, stdout=2) as child:
            while child.poll() is None:
                peak = max(peak, gpu_megabytes(child.pid) if shutil.which("nvidia-smi") else 0)
                time.sleep(0.2)
        if child.returncode:
            sys.exit(child.returncode)
        row = {"job": job, "layers": layers, "wall_s": round(time.perf_counter() - start, 1)}
        click.echo(json.dumps({"rows": [row | {"gpu_mb": round(peak) or None}]}))


if __name__ == "__main__":
    main()
