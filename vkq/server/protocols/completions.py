"""OpenAI's /v1/completions."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from vkq.server.choices import Choice, Delta, Scored
from vkq.server.errors import ApiError
from vkq.server.parameters import Parameters
from vkq.server.protocols.base import Writer
from vkq.server.protocols.choices import (
    MAX_CHOICES,
    Alternatives,
    ChoicesBody,
    ChoicesWriter,
    shown,
)
from vkq.text.reply import Json
from vkq.text.turn import ChatOptions

_DEFAULT_TOKENS = 16  # OpenAI's; raw text seldom ends by itself


def _prompts(given: Any) -> list[Any]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if not all(isinstance(one, str | list) and one for one in prompts):
        raise ValueError("each must be a string or a list of token ids, and not empty")
    return prompts


class CompletionBody(ChoicesBody):
    prompt: Annotated[Any, AfterValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False

    def parameters(self) -> Parameters:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"the prompts times n must be {MAX_CHOICES} or less", "prompt")
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be 1 or more, without echo", "max_tokens")
        if self.chat_template_kwargs:
            message = "chat_template_kwargs needs messages: use /v1/chat/completions"
            raise ApiError(400, message, "chat_template_kwargs")
        limit = self.limit(None if self.max_tokens == -1 else self.max_tokens)
        return Parameters(
            "prompt",
            prompts=self.prompt,
            options=ChatOptions(schema=self.response_format.wanted()),
            sampling=self.sampling(),
            logit_bias=self.logit_bias,
            max_tokens=_DEFAULT_TOKENS if limit is None and self.max_tokens is None else limit,
            stops=self.stop,
            logprobs=self.logprobs,
            n=self.n,
            echo=self.echo,
        )

    def writer(self, choices: list[Choice], model: str) -> Writer:
        return _CompletionWriter(choices, model, self.stream_options)


class _CompletionWriter(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def content(self, delta: Delta, streamed: bool) -> Json:
        if delta.choice.request.logprobs is None or (streamed and delta.last):
            return {"text": delta.reply.content}

        def name(token: int) -> str:
            return shown(delta.choice.token_bytes(token))

        def likeliest(one: Scored) -> dict[str, float] | None:
            if one.score is None:
                return None
            pairs = [*one.score.likeliest, (one.token, one.score.logprob)]
            return {name(token): logprob for token, logprob in pairs}

        logprobs = {
            "tokens": [name(one.token) for one in delta.scored],
            "token_logprobs": [one.score and one.score.logprob for one in delta.scored],
            "top_logprobs": list(map(likeliest, delta.scored)),
            "text_offset": [one.offset for one in delta.scored],
        }
        return {"text": delta.reply.content, "logprobs": logprobs}
