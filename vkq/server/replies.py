"""A request's tokens as OpenAI's objects, whole or in chunks."""

import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vkq.engine.request import Request, Score
from vkq.server.parameters import Parameters
from vkq.server.token_bytes import TokenBytes
from vkq.text.streaming import Answer

Json = dict[str, Any]


@dataclass(frozen=True)
class _Scored:
    token: int
    score: Score
    offset: int  # of its text in the answer


@dataclass(frozen=True)
class Delta:
    """A piece of an answer's text, with the scores of its tokens."""

    text: str
    scored: list[_Scored]


class Reply:
    def __init__(
        self,
        asked: Parameters,
        request: Request,
        answer: Answer,
        token_bytes: TokenBytes,
        model: str,
    ) -> None:
        self.request, self.answer, self.asked = request, answer, asked
        self.prompt_tokens = len(request.tokens)
        self.finish_reason: str | None = None
        self._token_bytes = token_bytes
        self._given = 0  # characters
        self._held: deque[_Scored] = deque()  # until their text is out: a stop string may cut it
        self._head = {
            "id": f"{'chatcmpl' if asked.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def read(self) -> Iterator[Delta]:
        """Yields the new pieces. It sets `finish_reason` at the end, or raises the error."""
        request, answer = self.request, self.answer
        done = request.done  # first: more tokens may come while these are read
        start = self.prompt_tokens + answer.generated
        for position, token in enumerate(request.tokens[start:], start):
            ends = token in request.stop_ids
            if position in request.scores and not ends:
                self._held.append(_Scored(token, request.scores[position], answer.decoded))
            yield from self._piece(answer.push(token), last=ends)
            if answer.stopped:
                self.finish_reason = "stop"
                return
        if done:
            if request.error is not None:
                raise request.error
            yield from self._piece(answer.finish(), last=True)
            self.finish_reason = "length"

    def whole(self, pieces: list[Delta]) -> Json:
        piece = Delta("".join(p.text for p in pieces), [s for p in pieces for s in p.scored])
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        content = {"message": message} if self.asked.chat else {"text": piece.text}
        choice = _choice(content, self._logprobs(piece), self.finish_reason)
        return self._object("chat.completion", [choice]) | {"usage": self._usage()}

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._chunk([_choice({"delta": delta})])] if self.asked.chat else []

    def chunk(self, piece: Delta) -> Json:
        content: Json = {"text": piece.text}
        if self.asked.chat:
            content = {"delta": {"content": piece.text}}
        return self._chunk([_choice(content, self._logprobs(piece))])

    def closing(self) -> list[Json]:
        content: Json = {"delta": {}} if self.asked.chat else {"text": ""}
        last = self._chunk([_choice(content, None, self.finish_reason)])
        usage = self._chunk([]) | {"usage": self._usage()}
        return [last, usage] if self.asked.stream_usage else [last]

    def _piece(self, text: str, last: bool) -> Iterator[Delta]:
        self._given += len(text)
        scored = []
        while self._held and (last or self._held[0].offset < self._given):
            scored.append(self._held.popleft())
        if text or scored:
            yield Delta(text, scored)

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._object("chat.completion.chunk", choices)
        return chunk | {"usage": None} if self.asked.stream_usage else chunk

    def _object(self, chat_kind: str, choices: list[Json]) -> Json:
        kind = chat_kind if self.asked.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.answer.generated,
            "total_tokens": self.prompt_tokens + self.answer.generated,
            "prompt_tokens_details": {"cached_tokens": self.request.cached or 0},
        }

    def _logprobs(self, piece: Delta) -> Json | None:
        if self.asked.logprobs is None:
            return None
        if self.asked.chat:
            content = [
                self._entry(one.token, one.score.logprob)
                | {"top_logprobs": [self._entry(*other) for other in one.score.likeliest]}
                for one in piece.scored
            ]
            return {"content": content, "refusal": None}
        tops = [[*one.score.likeliest, (one.token, one.score.logprob)] for one in piece.scored]
        return {
            "tokens": [_shown(self._token_bytes(one.token)) for one in piece.scored],
            "token_logprobs": [one.score.logprob for one in piece.scored],
            "top_logprobs": [{_shown(self._token_bytes(t)): p for t, p in top} for top in tops],
            "text_offset": [one.offset for one in piece.scored],
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token)
        return {"token": _shown(data), "logprob": logprob, "bytes": list(data)}


def _choice(content: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": reason}


def _shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
