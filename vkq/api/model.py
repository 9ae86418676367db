"""`vkq.load` and the model that it returns."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from vkq.api.loader import Loader, Messages
from vkq.api.options import Options
from vkq.backends.base import DispatchOrder
from vkq.engine import checks
from vkq.engine.guide import Guide
from vkq.engine.request import Request
from vkq.errors import InputError
from vkq.quantize.options import Progress
from vkq.text.grammar import Constraint, json_constraint
from vkq.text.parsing import Parser
from vkq.text.reply import Reply
from vkq.text.streaming import Answer
from vkq.text.tools import Tools
from vkq.text.turn import ChatOptions, Turn

_SETTINGS = {*checks.DEFAULT_SAMPLING, *checks.PENALTIES, "logit_bias", "max_tokens"}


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
    draft: str | os.PathLike[str] = "auto",
    progress: Progress | None = None,
) -> "Model":
    """Load a Hugging Face id, a folder or a GGUF file onto a device.

    With `bits` (a budget) or `mode`, it is quantized once and cached; `progress(done, total)`
    follows that. With neither it runs as stored, but for a head that `head_bits` narrows.
    Up to `parallel` generations run as one batch, each with a KV cache of `context` tokens.
    `draft` is what guesses tokens ahead: "auto", "none", "lookup", "mtp", or a smaller model.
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
        draft=draft,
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
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # drafted tokens that were right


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
        prompt: str | Sequence[int] | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        schema: Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[str, None, None]:
        """Stream the text that continues a string or token ids, or that answers messages.

        A sampling setting that is left out is the model's own, or else llama.cpp's default.
        Thoughts stay in the text, between their markers, but with a `schema` it is only the JSON.
        """
        settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings |= {"min_p": min_p, "repeat_penalty": repeat_penalty, "seed": seed}
        settings |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
        settings |= {"logit_bias": logit_bias, "max_tokens": max_tokens}
        tokenizer, stops = self._loader.tokenizer, checks.stop_strings(stop)
        options = ChatOptions(think, chat_template_kwargs or {}, schema=schema)
        self._engine.require_open()
        if _is_conversation(prompt) and schema is not None:
            return _contents(self._answer(prompt, options, stops, settings))
        if _is_conversation(prompt):
            # An answer is a text of its own, with no space to keep between it and the prompt.
            ids = Turn(tokenizer, prompt, options, self.context).ids
            return self._start(ids, Answer(tokenizer, stops), None, settings)
        if think is not None or chat_template_kwargs:
            raise InputError("think and chat_template_kwargs need messages, not raw text")
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt, self.context) if prompt else []
        else:
            ids = checks.token_ids(prompt, self._engine.vocabulary)
        constraint = None if schema is None else json_constraint(tokenizer, schema)
        return self._start(ids, Answer(tokenizer, stops, ids), constraint, settings)

    def stream_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        **settings: Any,
    ) -> Generator[Reply, None, None]:
        """Stream the answer in pieces, each of which is thoughts, text or one tool call.

        It takes the keywords of `generate`, and tools in OpenAI's shape.
        """
        if unknown := settings.keys() - _SETTINGS:
            raise TypeError(f"a chat got an unexpected keyword argument {min(unknown)!r}")
        chosen = Tools.of(tools, tool_choice, parallel_tool_calls)
        options = ChatOptions(think, chat_template_kwargs or {}, chosen, schema)
        self._engine.require_open()
        return self._answer(messages, options, checks.stop_strings(stop), settings)

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """The whole answer. It takes the keywords of `stream_chat`."""
        return Reply.joined(self.stream_chat(messages, **options))

    def encode(self, prompt: str | Messages, *, think: bool | str | None = None) -> list[int]:
        """A string is raw text. A list of messages goes through the chat template."""
        self._engine.require_open()
        return self._loader.encode(prompt, think)

    def decode(self, ids: Sequence[int]) -> str:
        self._engine.require_open()
        return self._loader.tokenizer.decode(checks.token_ids(ids, self._engine.vocabulary))

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits at every position, as float32 [len(ids), vocabulary]."""
        return self._engine.logits(ids)

    def close(self) -> None:
        """Free the device. Closing twice is harmless."""
        self._free()

    def _answer(
        self, messages: Messages, options: ChatOptions, stops: list[str], settings: dict[str, Any]
    ) -> Generator[Reply, None, None]:
        turn = Turn(self._loader.tokenizer, messages, options, self.context)
        answer, parser = turn.reader(stops)
        return _parsed(self._start(turn.ids, answer, turn.constraint(), settings), answer, parser)

    def _start(
        self, ids: list[int], answer: Answer, constraint: Constraint | None, given: dict[str, Any]
    ) -> Generator[str, None, None]:
        tokenizer, engine, count = self._loader.tokenizer, self._engine, self.context
        if given.get("max_tokens") is not None:
            count = checks.whole_number(given["max_tokens"], "max_tokens", 0)
        biases = checks.logit_bias(given.get("logit_bias") or {}, engine.vocabulary)
        request = engine.request(
            ids,
            checks.sampling_or_defaults(given, tokenizer.defaults.sampling),
            count,
            tokenizer.stop_ids,
            speculate=True,
            repeatable=given.get("seed") is not None,
            guide=Guide.of(*checks.penalties(given), biases, constraint),
        )
        return self._stream(request, answer, count)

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
                    if answer.stopped:  # by its reader
                        reason = "stop"
                        break
                else:
                    reason = "length" if answer.generated == count else "context"
                    rest = answer.finish()
        finally:
            cached, generated = request.cached or 0, answer.generated
            prefill = _rate(prompt - cached, first - start)
            decode = _rate(generated - 1, last - first)
            drafts = request.drafted, request.accepted
            self.statistics = Statistics(
                prompt, cached, generated, prefill, decode, reason, *drafts
            )
        if rest:
            yield rest


def _is_conversation(prompt: object) -> TypeGuard[Messages]:
    if isinstance(prompt, str) or hasattr(prompt, "tolist"):
        return False
    return not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], int | np.integer))


def _parsed(
    pieces: Generator[str, None, None], answer: Answer, parser: Parser
) -> Generator[Reply, None, None]:
    with closing(pieces):
        for piece in pieces:
            yield from parser.push(piece)
            answer.stopped |= parser.done
    yield from parser.push("", last=True)


def _contents(pieces: Generator[Reply, None, None]) -> Generator[str, None, None]:
    with closing(pieces):
        yield from (piece.content for piece in pieces if piece.content)


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0
