"""`vkq.load` and the model that it returns."""

import os
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from vkq.api.loader import Loader, Messages
from vkq.api.options import Options
from vkq.backends.base import DispatchOrder
from vkq.engine import checks
from vkq.engine.request import Request
from vkq.errors import InputError
from vkq.quantize.options import Progress
from vkq.text.streaming import Answer


def load(
    model: str | os.PathLike[str],
    *,
    bits: float | None = None,
    mode: str | None = None,
    head_bits: int | None = None,
    act_bits: int | None = None,
    precision: str | None = None,
    backend: str = "auto",
    device: int | str | None = None,
    profile: str | None = None,
    context: int | None = None,
    parallel: int = 1,
    kv_bits: int = 16,
    parallel_layers: str | None = None,
    dispatch: DispatchOrder = "overlap",
    progress: Progress | None = None,
) -> "Model":
    """Load a Hugging Face id, a folder or a GGUF file onto a device.

    With `bits` (a budget) or `mode`, it is quantized once and cached; `progress(done, total)`
    follows that. With neither it runs as stored, but for a head that `head_bits` narrows.
    Up to `parallel` generations run as one batch, each with a KV cache of `context` tokens.
    """
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (done, total), not {progress!r}")
    options = Options(
        bits=bits,
        mode=mode,
        head_bits=head_bits,
        act_bits=act_bits,
        precision=precision,
        backend=backend,
        device=device,
        profile=profile,
        context=context,
        parallel=parallel,
        kv_bits=kv_bits,
        parallel_layers=parallel_layers,
        dispatch=dispatch,
    )
    loader = Loader(model, options)
    loader.start(progress)
    return Model(loader)


@dataclass(frozen=True)
class Statistics:
    """The token counts of one generation, and its speeds by the wall clock."""

    prompt_tokens: int
    cached_tokens: int  # prompt tokens that were already in the KV cache
    generated_tokens: int  # with the end-of-text token, if there was one
    prefill_tokens_per_s: float  # up to the first new token
    decode_tokens_per_s: float  # after the first new token; 0 if there were no more
    finish_reason: str  # "stop", "length", "context" or "cancelled"


class Model:
    """A model on a device, from `vkq.load`. Threads may share one: their calls are batched."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._engine = loader.engine
        self._free = weakref.finalize(self, loader.close)  # for a model that nobody closes
        self.backend = loader.backend.name
        self.device = loader.backend.device
        self.context = loader.context
        self.bits_per_weight = loader.bits_per_weight
        self.statistics: Statistics | None = None  # of the generation that ended last

    def __repr__(self) -> str:
        return f"<vkq.Model: {self.bits_per_weight:.2f} bits, {self.backend} on {self.device}>"

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Generator[str, None, None]:
        """Stream the text that continues a string, or that answers a list of messages.

        A sampling setting that is left out is the model's own, or else llama.cpp's default.
        """
        tokenizer = self._loader.tokenizer
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        given |= {"repeat_penalty": repeat_penalty, "seed": seed}
        sampling = checks.sampling_or_defaults(given, tokenizer.defaults.sampling)
        stops = checks.stop_strings(stop)
        count = self.context
        if max_tokens is not None:
            count = checks.whole_number(max_tokens, "max_tokens", 0)
        ids = self.encode(prompt)
        checks.prompt_length(len(ids) if prompt else 0, self.context)
        # Timings decide what is drafted, and that can tip a near-tie. A seed must always repeat.
        request = self._engine.request(
            ids, sampling, count, tokenizer.stop_ids, speculate=seed is None
        )
        # An answer is a text of its own, with no space to keep between it and the prompt.
        answer = Answer(tokenizer, stops, ids if isinstance(prompt, str) else ())
        return self._stream(request, answer, count)

    def encode(self, prompt: str | Messages) -> list[int]:
        """A string is raw text. A list of messages goes through the chat template."""
        self._engine.require_open()
        return self._loader.encode(prompt)

    def decode(self, ids: Sequence[int]) -> str:
        self._engine.require_open()
        return self._loader.tokenizer.decode(checks.token_ids(ids, self._engine.vocabulary))

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits at every position, as float32 [len(ids), vocabulary]."""
        return self._engine.logits(ids)

    def close(self) -> None:
        """Free the device. Closing twice is harmless."""
        self._free()

    def _stream(self, request: Request, answer: Answer, count: int) -> Generator[str, None, None]:
        prompt, reason, rest = len(request.tokens), "cancelled", ""
        clock = self._engine.scheduler.clock
        start = first = last = clock()
        try:
            with closing(self._engine.stream(request)) as tokens:
                for token in tokens:
                    last = clock()
                    if answer.generated == 0:
                        first = last
                    piece = answer.push(token)
                    if answer.stopped:
                        reason, rest = "stop", piece
                        break
                    if piece:
                        yield piece
                else:
                    reason = "length" if answer.generated == count else "context"
                    rest = answer.finish()
        finally:
            cached, generated = request.cached or 0, answer.generated
            prefill = _rate(prompt - cached, first - start)
            decode = _rate(generated - 1, last - first)
            self.statistics = Statistics(prompt, cached, generated, prefill, decode, reason)
        if rest:
            yield rest


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0
