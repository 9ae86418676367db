"""llama-cpp-python's side of a heat: llama-bench's work, by the C API. bench/race.py starts it."""

import ctypes
import json
import os
import random
import sys
import time
from typing import Any

import llama_cpp as llama
from llama_cpp._ggml import libggml  # only ggml can name a device
from race_process import Heat

from vkq.tools.speed import warm_median

_CHUNK = 512  # tokens at a time, to fill the cache


@llama.llama_log_callback
def _log(level: int, text: bytes, _: object) -> None:
    """Passes on the log, which has the device's name and the buffers' sizes."""
    sys.stderr.buffer.write(text)
    sys.stderr.buffer.flush()


def open_model(file: str, device_name: str) -> Any:
    find = libggml.ggml_backend_dev_by_name
    find.argtypes, find.restype = [ctypes.c_char_p], ctypes.c_void_p
    if not (device := find(device_name.encode())):
        sys.exit(f"this build of llama-cpp-python has no device {device_name}")
    only = (ctypes.c_void_p * 2)(device, None)
    settings = llama.llama_model_default_params()
    settings.devices, settings.n_gpu_layers = ctypes.addressof(only), 999
    if not (model := llama.llama_model_load_from_file(os.fsencode(file), settings)):
        sys.exit(f"llama.cpp cannot load {file}")
    return model


def open_context(model: Any, heat: Heat) -> Any:
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = heat.context * heat.sequences, heat.sequences
    settings.n_batch = max(settings.n_batch, heat.prompt)
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    settings.n_threads = settings.n_threads_batch = min(os.cpu_count() or 1, 8)
    if not (context := llama.llama_init_from_model(model, settings)):
        sys.exit("llama.cpp cannot make a context")
    return context


def new_batch(rows: list[tuple[int, int, int]], outputs: int) -> Any:
    """Each row is a token, its sequence and its position. The last `outputs` give logits."""
    batch = llama.llama_batch_init(len(rows), 0, 1)
    batch.n_tokens = len(rows)
    for at, (token, sequence, position) in enumerate(rows):
        batch.token[at], batch.seq_id[at][0], batch.pos[at] = token, sequence, position
        batch.n_seq_id[at], batch.logits[at] = 1, at >= len(rows) - outputs
    return batch


def measure(heat: Heat, device_name: str) -> dict[str, Any]:
    llama.llama_backend_init()
    start = time.time()
    model = open_model(heat.file, device_name)
    context = open_context(model, heat)
    loaded = time.time()
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    ids = random.Random(0).choices(range(vocabulary), k=heat.context * heat.sequences)

    prompt = [new_batch([(ids[at], 0, at) for at in range(heat.prompt)], 1)]
    steps = [
        new_batch(
            [(ids[n * heat.context + at], n, at) for n in range(heat.sequences)], heat.sequences
        )
        for at in range(heat.depth, heat.depth + heat.tokens)
    ]

    def speed(batches: list[Any], kept: int = 0) -> float:
        """Tokens a second, from a cache with only its first `kept` positions."""
        if not kept:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        elif not llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, kept, -1):
            sys.exit("llama.cpp cannot rewind this model's state: leave out --depth")
        begun = time.perf_counter()
        for batch in batches:
            if status := llama.llama_decode(context, batch):
                sys.exit(f"llama_decode returned {status}")
            llama.llama_synchronize(context)
        return sum(batch.n_tokens for batch in batches) / (time.perf_counter() - begun)

    figures = {
        "name": f"llama-cpp-python {llama.__version__}",
        "load_s": loaded - start,
        "loaded_at": loaded,
        "prefill": warm_median(lambda: speed(prompt), heat.repeats, heat.warm_up),
    }
    if earlier := [(ids[at], 0, at) for at in range(heat.depth)]:
        speed([new_batch(earlier[at : at + _CHUNK], 1) for at in range(0, heat.depth, _CHUNK)])
    figures["decode"] = warm_median(lambda: speed(steps, heat.depth), heat.repeats, warm_up=0)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return figures


if __name__ == "__main__":
    llama.llama_log_set(_log, None)
    print(json.dumps(measure(Heat(**json.loads(sys.argv[1])), sys.argv[2])))
