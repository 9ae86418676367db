"""The clients of serving.py. They run in a process of their own, as a server's clients do."""

import http.client
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_HANG_SECONDS = 600
_NEAR_TIE = 0.3  # between two log-probabilities
_TOPICS = ["owls", "rivers", "pies", "kites", "glaciers", "violins", "bees", "deserts", "clocks"]
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_KINDS = {"whole": 25, "streamed": 25, "sampled": 10, "dropped": 20, "malformed": 20}

Json = dict[str, Any]


class Failure(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def connect(port: int) -> "closing[http.client.HTTPConnection]":
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_HANG_SECONDS))


def exchange(port: int, path: str, body: Json) -> list[Json]:
    """The one object of a whole answer, or the chunks of a stream."""
    with connect(port) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        require(response.status == 200, f"status {response.status} for {body}")
        return list(_chunks(response)) if body.get("stream") else [json.load(response)]


def _chunks(response: http.client.HTTPResponse) -> Iterator[Json]:
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise Failure("a stream ended early")


def metric(port: int, name: str) -> float | None:
    with connect(port) as connection:
        connection.request("GET", "/metrics")
        found = re.search(rf"^{name} (\S+)", connection.getresponse().read().decode(), re.MULTILINE)
    return float(found[1]) if found else None


def stream_speed(port: int, body: Json) -> float:
    """Tokens a second, from before connecting until the last chunk is parsed."""
    metric(port, "vkq_healthy")  # waits for the server to start
    start = time.perf_counter()
    *_, last = exchange(port, TEXT, body | _STREAM)
    return last["usage"]["completion_tokens"] / (time.perf_counter() - start)


@dataclass(frozen=True)
class Known:
    """A greedy request, and what it got when it was alone on the server."""

    path: str
    body: Json
    text: str
    prompt_tokens: int
    near_ties: list[str]  # how else the text may begin

    @staticmethod
    def ask(port: int, path: str, body: Json) -> "Known":
        scoring = {"logprobs": True, "top_logprobs": 8} if path == CHAT else {"logprobs": 8}
        (reply,) = exchange(port, path, body | scoring)
        scores, said, near_ties = reply["choices"][0]["logprobs"], "", []
        if path == CHAT:
            tops = [
                {o["token"]: o["logprob"] for o in e["top_logprobs"]} for e in scores["content"]
            ]
            scores = {"tokens": [e["token"] for e in scores["content"]], "top_logprobs": tops}
        for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True):
            close = [other for other, logprob in top.items() if logprob > top[token] - _NEAR_TIE]
            near_ties += [_text_of(said, other) for other in close if other != token]
            said += token
        return Known(path, body, _text([reply]), reply["usage"]["prompt_tokens"], near_ties)

    def judge(self, replies: list[Json]) -> str:
        text = _text(replies)
        require(len({reply["id"] for reply in replies}) == 1, "a stream holds another's chunks")
        require(replies[-1]["usage"]["prompt_tokens"] == self.prompt_tokens, "another's usage")
        if text == self.text:
            return "the same text as alone"
        starts = [start.lstrip() for start in self.near_ties]
        tied = any(text.lstrip().startswith(start) if start else not text for start in starts)
        require(tied, f"{self.body} gave {text!r}, but alone {self.text!r}")
        return "parted at a near-tie"


def _text_of(said: str, token: str) -> str:
    r"""A token that is part of a character is written as \xNN, and a special one has no text."""
    tokens = re.sub(r"<\|\w+\|>|</?s>", "", said + token)
    data = re.sub(rb"\\x([89a-f][0-9a-f])", lambda m: bytes([int(m[1], 16)]), tokens.encode())
    return data.decode(errors="replace").rstrip("\ufffd")


def _text(replies: list[Json]) -> str:
    choices = [choice for reply in replies for choice in reply["choices"]]
    return "".join(
        c["text"] if "text" in c else (c.get("message") or c["delta"]).get("content", "")
        for c in choices
    )


def soak(port: int, requests: int, clients: int, chat: bool, context: int, max_body: int) -> Json:
    """A fifth more requests than asked for go first, to touch the memory that the rest reuse."""
    known = []
    for index, topic in enumerate(_TOPICS):
        path, body = TEXT, {"prompt": f"{topic.title()} are known for"}
        if chat and index % 2:
            path, body = CHAT, {"messages": [{"role": "user", "content": f"Describe {topic}."}]}
        known.append(Known.ask(port, path, body | {"temperature": 0, "max_tokens": 6 + index}))

    def one(seed: int) -> str:
        rng = random.Random(seed)
        (kind,), own = rng.choices(list(_KINDS), list(_KINDS.values())), rng.choice(known)
        if kind == "dropped":
            return _drop(port, own, rng)
        if kind == "malformed":
            return _malformed(port, rng, context, max_body)
        if kind == "sampled":
            options = {"temperature": 1, "stop": ["e "], "logprobs": own.path == CHAT or 1}
            (reply,) = exchange(port, own.path, own.body | options)
            require("e " not in _text([reply]), "a stop string came through")
            return "sampled, with stops and logprobs"
        return own.judge(
            exchange(port, own.path, own.body | (_STREAM if kind == "streamed" else {}))
        )

    outcomes: Counter[str] = Counter()
    memory, part = [], max(requests // 5, 1)
    with ThreadPoolExecutor(clients) as pool:
        for start in range(-part, requests, part):
            seeds = range(start + part, min(start + part, requests) + part)
            results = list(pool.map(one, seeds))
            outcomes.update(results if start >= 0 else [])
            _wait_until_idle(port)
            memory.append(metric(port, "process_resident_memory_bytes"))
    return {"outcomes": dict(outcomes.most_common()), "resident_bytes": memory}


def _drop(port: int, own: Known, rng: random.Random) -> str:
    """In the middle of the body, before any answer, or in the middle of a stream."""
    when = rng.choice(["sending", "waiting", "reading"])
    body = json.dumps(own.body | {"max_tokens": 10**6, "stream": when == "reading"})
    with connect(port) as connection:
        sent = body[:10] if when == "sending" else body
        connection.request("POST", own.path, sent, {"Content-Length": str(len(body))})
        if when == "reading":
            with connection.getresponse() as response:
                next(_chunks(response))
        else:
            time.sleep(rng.uniform(0, 0.02))
    return "dropped"


def _malformed(port: int, rng: random.Random, context: int, max_body: int) -> str:
    status, path, body = rng.choice(
        [
            (400, TEXT, '{"prompt": "a'),
            (400, TEXT, json.dumps({"prompt": [1] * (context + 1)})),
            (400, TEXT, json.dumps({"prompt": "a", "n": 0})),
            (400, TEXT, json.dumps({"prompt": "\ud800"})),
            (400, CHAT, json.dumps({"messages": [{"role": 3}]})),
            (404, "/v1/nothing", "{}"),
            (413, TEXT, " " * (max_body + 1)),
        ]
    )
    with connect(port) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        require(response.status == status, f"status {response.status} for {body[:60]}")
        require(json.load(response)["error"]["message"], "an error with no message")
    return "malformed, and refused"


def _wait_until_idle(port: int) -> None:
    deadline = time.monotonic() + _HANG_SECONDS
    while metric(port, "vkq_requests_running") or metric(port, "vkq_requests_waiting"):
        require(time.monotonic() < deadline, "a request outlived its client")
        time.sleep(0.05)
