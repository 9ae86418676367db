"""Makes a request's parameters into the engine's requests. It is too slow for the event loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine, checks
from vkq.engine.guide import Guide
from vkq.engine.request import Request
from vkq.server.choices import Choice, Echo
from vkq.server.errors import ApiError
from vkq.server.parameters import Parameters
from vkq.server.settings import Settings
from vkq.server.token_bytes import TokenBytes
from vkq.server.validation import blaming
from vkq.text.grammar import Constraint, json_constraint
from vkq.text.streaming import Answer, Detokenizer
from vkq.text.tokenizer import PromptLengthError
from vkq.text.turn import Turn


class Preparer:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, settings: Settings) -> None:
        self._engine, self._tokenizer, self._settings = engine, tokenizer, settings
        self._token_bytes = TokenBytes(tokenizer)

    def choices(self, asked: Parameters) -> list[Choice]:
        if asked.logprobs is not None:
            self._token_bytes(0)  # the first call is too slow for the event loop
        return self._continuations(asked) if asked.messages is None else self._answers(asked)

    def turn(self, asked: Parameters, limit: int) -> Turn:
        if not self._tokenizer.has_chat_template:
            message = "this model has no chat template: use /v1/completions"
            raise ApiError(400, message, asked.source)
        options, default = asked.options, self._settings.think
        if options.think is None:
            usual = None if asked.usually_thinks else False
            options = replace(options, think=usual if default is None else default)
        return Turn(self._tokenizer, asked.messages or [], options, limit)

    def _answers(self, asked: Parameters) -> list[Choice]:
        with self._encoding(asked):
            turn = self.turn(asked, self._engine.context)
            self._require_room(asked, turn.ids)
        with blaming("tools" if asked.options.schema is None else asked.format_source):
            constraint = turn.constraint()
        return [
            Choice(n, request, *turn.reader(asked.stops), self._token_bytes, repeats_prompt=n > 0)
            for n, request in enumerate(self._requests(asked, turn.ids, constraint))
        ]

    def _continuations(self, asked: Parameters) -> list[Choice]:
        tokenizer, constraint = self._tokenizer, None
        if asked.options.schema is not None:
            with blaming(asked.format_source):
                constraint = json_constraint(tokenizer, asked.options.schema)
        choices: list[Choice] = []
        for prompt in asked.prompts:
            with self._encoding(asked):
                if isinstance(prompt, str):
                    ids = tokenizer.encode(prompt, self._engine.context)
                else:
                    ids = checks.token_ids(prompt, self._engine.vocabulary)
                self._require_room(asked, ids)
            echo = self._echo(asked, prompt, ids) if asked.echo else None
            for n, request in enumerate(self._requests(asked, ids, constraint)):
                answer, spell = Answer(tokenizer, asked.stops, ids), self._token_bytes
                choices.append(Choice(len(choices), request, answer, None, spell, echo, n > 0))
        return choices

    def _requests(
        self, asked: Parameters, ids: list[int], constraint: Constraint | None
    ) -> Iterator[Request]:
        engine, tokenizer = self._engine, self._tokenizer
        given = {**self._settings.penalties, **asked.sampling}
        sampling = checks.sampling_or_defaults(given, tokenizer.defaults.sampling)
        with blaming("logit_bias"):
            biases = checks.logit_bias(asked.logit_bias, engine.vocabulary)
        for n in range(asked.n):
            yield engine.request(
                ids,
                replace(sampling, seed=(sampling.seed + n) % 2**32),
                engine.context if asked.max_tokens is None else max(asked.max_tokens, 1),
                tokenizer.stop_ids,
                asked.logprobs,
                speculate=True,
                repeatable="seed" in given,
                guide=Guide.of(*checks.penalties(given), biases, constraint and constraint.copy()),
                score_prompt=asked.echo and asked.logprobs is not None,
            )

    def _echo(self, asked: Parameters, prompt: str | list[int], ids: list[int]) -> Echo:
        spelled = self._tokenizer.spell(ids)
        text, offsets = prompt if isinstance(prompt, str) else spelled, []
        if asked.logprobs is not None:
            added = max(spelled.find(text), 0)  # the length of a BOS that the text lacks
            lengths = map(len, map(Detokenizer(self._tokenizer.spell).push, ids[:-1]))
            offsets = [max(at - added, 0) for at in accumulate(lengths, initial=0)]
        return Echo(text, offsets, alone=asked.max_tokens == 0)

    @contextmanager
    def _encoding(self, asked: Parameters) -> Iterator[None]:
        with blaming(asked.source):
            try:
                yield
            except PromptLengthError as error:
                raise self._too_long(asked, f"over {error.least}") from None

    def _require_room(self, asked: Parameters, ids: list[int]) -> None:
        if len(ids) >= self._engine.context:
            raise self._too_long(asked, len(ids))
        checks.prompt_length(len(ids), self._engine.context)
        checks.token_ids(ids, self._engine.vocabulary)

    def _too_long(self, asked: Parameters, tokens: int | str) -> ApiError:
        message = (
            f"the prompt has {tokens} tokens but the context holds {self._engine.context}, with "
            "the answer: shorten it, or serve with a larger --context if the model allows"
        )
        return ApiError(400, message, asked.source, "context_length_exceeded")
