"""What the server answers, through the real `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import vkq
from serving import serving
from tiny_models import oracle_logits, write_llama
from toy_backend import toy_engine
from vkq.checkpoints import Tokenizer
from vkq.models import open_checkpoint
from vkq.server.protocols import BODIES
from vkq.server.token_bytes import TokenBytes

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the sky"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    with vkq.load(folder, backend="numpy") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def served(folder):
    with (
        vkq.load(folder, backend="numpy", parallel=4) as loaded,
        serving(loaded._engine, loaded._loader.tokenizer) as running,
    ):
        yield running


def chat(served, messages=HELLO, **options):
    return served.client.chat.completions.create(model="any", messages=messages, **options)


def complete(served, prompt="the sky", **options):
    return served.client.completions.create(model="any", prompt=prompt, **options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 4}, {"seed": 4, "top_p": 0.5}])
def test_chat_gives_the_text_of_the_python_api_whole_or_streamed(served, model, options):
    wanted = "".join(model.generate(HELLO, max_tokens=25, **options))
    whole = chat(served, max_tokens=25, **options)
    type(whole).model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (wanted, "length")
    size, usage = len(model.encode(HELLO)), whole.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (size, 25)
    assert (usage.total_tokens, whole.model) == (size + 25, "tiny")

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(served, max_completion_tokens=25, **options, **streaming)
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == wanted
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], size + 25)
    assert len({chunk.id for chunk in chunks} | {whole.id}) == 2


def test_completions_continue_text_or_token_ids(served, model):
    options = {"seed": 2, "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.4}
    wanted = "".join(model.generate("the sky", max_tokens=16, **options))
    for prompt in ("the sky", ["the sky"], model.encode("the sky"), [model.encode("the sky")]):
        assert complete(served, prompt, extra_body=options).choices[0].text == wanted
    chunks = list(complete(served, stream=True, extra_body=options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].object) == ("length", "text_completion")
    assert complete(served, seed=-5).choices == complete(served, seed=-5).choices


def test_concurrent_requests_each_get_the_text_they_get_alone(served, model):
    prompts = [f"{n} waves of light " * (1 + n) for n in range(9)]
    options = [{"max_tokens": 20 + n, "seed": n, "temperature": n % 2} for n in range(9)]

    def ask(prompt, own):
        return "".join(c.choices[0].text for c in complete(served, prompt, stream=True, **own))

    with ThreadPoolExecutor(9) as pool:
        got = list(pool.map(ask, prompts, options))
    assert got == ["".join(model.generate(p, **o)) for p, o in zip(prompts, options, strict=True)]


def test_parts_and_an_answer_sent_back_continue_from_the_cache(served, model):
    parts = [{"type": "text", "text": "light " * 20}, {"type": "text", "text": "air"}]
    messages = [{"role": "developer", "content": "be"}, {"role": "user", "content": parts}]
    plain = [
        {"role": "system", "content": "be"},
        {"role": "user", "content": "light " * 20 + "\nair"},
    ]
    first = chat(served, messages, max_tokens=9, seed=1)
    assert first.choices[0].message.content == "".join(model.generate(plain, max_tokens=9, seed=1))
    messages += [first.choices[0].message.model_dump(), *HELLO]
    second = chat(served, messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= 64


def test_logprobs_are_those_of_transformers(served, model, folder):
    options = {"max_tokens": 12, "seed": 3, "temperature": 1.5}
    choice = chat(served, logprobs=True, top_logprobs=4, **options).choices[0]
    spell, ids = TokenBytes(model._loader.tokenizer), model.encode(HELLO)
    token_of = {spell(token): token for token in range(300)}
    entries = choice.logprobs.content
    tokens = [token_of[bytes(entry.bytes)] for entry in entries]
    assert len(tokens) == 12
    assert model.decode(tokens).rstrip("\ufffd") == choice.message.content
    logits = oracle_logits(folder, ids + tokens)[len(ids) - 1 : -1]
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for entry, token, row in zip(entries, tokens, wanted, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=0.01)
        listed = [row[token_of[bytes(other.bytes)]] for other in entry.top_logprobs]
        assert listed == pytest.approx(np.sort(row)[:-5:-1], abs=0.01)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(listed, abs=0.01)
    chunks = chat(served, logprobs=True, stream=True, **options)
    streamed = [e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content]
    assert [(e.bytes, e.top_logprobs) for e in streamed] == [(e.bytes, []) for e in entries]
    legacy = complete(served, ids, logprobs=2, **options).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=0.01)
    assert all(token in top for token, top in zip(legacy.tokens, legacy.top_logprobs, strict=True))


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_choices_each_get_their_own_text(served, model, stream):
    prompts, usage = ["the sky", "air"], {"stream_options": {"include_usage": True}}
    got = complete(served, prompts, n=3, seed=7, max_tokens=6, stream=stream, **usage)
    parts, texts = list(got) if stream else [got], [""] * 6
    for choice in (choice for part in parts for choice in part.choices):
        texts[choice.index] += choice.text
    asked = [(prompt, 7 + n) for prompt in prompts for n in range(3)]
    assert texts == ["".join(model.generate(p, max_tokens=6, seed=seed)) for p, seed in asked]
    assert parts[-1].usage.prompt_tokens == sum(len(model.encode(one)) for one in prompts)
    answers = chat(served, n=2, seed=7, max_tokens=6).choices
    wanted = [model.chat(HELLO, max_tokens=6, seed=seed).content for seed in (7, 8)]
    assert [choice.message.content for choice in answers] == wanted


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(served, model, folder, max_tokens):
    prompt = "the sky is blue, and light " * 8
    ids = model.encode(prompt)
    complete(served, ids, max_tokens=1)  # a cached prompt must be scored all the same
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {"2": 100}}
    first, short = complete(served, [ids, ids[:1]], temperature=0, **options).choices
    logits = oracle_logits(folder, ids)
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    following = [*ids[1:], 2][: len(ids) - 1 + max_tokens]  # even the end token is listed
    scores = first.logprobs
    assert (first.text, scores.token_logprobs[0], scores.top_logprobs[0]) == (prompt, None, None)
    assert scores.token_logprobs[1:] == pytest.approx(
        wanted[range(len(following)), following], abs=0.02
    )
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(wanted.max(1)[: len(following)], abs=0.02)
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert prompt.startswith(token, offset)
    assert len(short.logprobs.tokens) == 1 + max_tokens


def test_penalties_and_biases_follow_openais_formula(served, model):
    ids, biases = model.encode("the sky"), {70: 4.0, 71: 3.5, 2: -100}
    start = len(ids)
    for _ in range(20):
        logits, counts = model.logits(ids)[-1], np.bincount(ids[start:], minlength=300)
        logits[list(biases)] += list(biases.values())
        ids.append(int((logits - 0.3 * counts - 0.6 * (counts > 0)).argmax()))
    assert 2 < len(set(ids[start:])) < 20
    options = {
        "max_tokens": 20,
        "temperature": 0,
        "presence_penalty": 0.6,
        "frequency_penalty": 0.3,
    }
    text = "".join(model.generate("the sky", logit_bias=biases, **options))
    assert text == model.decode(ids[start:]).rstrip("\ufffd")
    assert complete(served, logit_bias=biases, **options).choices[0].text == text


def test_tokenize_and_detokenize(served, model):
    def post(path, **body):
        return json.loads(served.call("POST", path, json.dumps(body))[1])

    text = "the 漢<|im_end|>"
    assert post("/tokenize", content=text)["tokens"] == model.encode(text)
    assert post("/tokenize", prompt=text, model="any")["count"] == len(model.encode(text))
    assert post("/detokenize", tokens=model.encode(text))["content"] == text
    assert post("/detokenize", tokens=[300])["error"]["param"] == "tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_at_a_stop_string_the_end_token_or_the_context(folder, stream):
    tokenizer = open_checkpoint(folder).tokenizer
    said = tokenizer.encode("é is 漢 blue<|im_end|> more")
    engine = toy_engine(1, lambda history, seed: said[(len(history) - 1) % len(said)], context=40)
    with serving(engine, tokenizer) as served:

        def ask(prompt=(5,), **options):
            got = complete(
                served, list(prompt), stream=stream, logprobs=0, max_tokens=99, **options
            )
            choices = [chunk.choices[0] for chunk in (got if stream else [got])]
            tokens = "".join(t for c in choices if c.logprobs for t in c.logprobs.tokens)
            return "".join(c.text for c in choices), choices[-1].finish_reason, tokens

        assert (
            ask() == ask(stop="blue!") == ("é is 漢 blue", "stop", r"\xc3\xa9 is \xe6\xbc\xa2 blue")
        )
        assert ask(stop=["x", "漢 b"]) == ("é is ", "stop", r"\xc3\xa9 is ")
        assert ask([5] * 39)[1] == "length"


@pytest.mark.parametrize(
    "extra",
    [
        {"n": 0},
        {"presence_penalty": 2.5},
        {"frequency_penalty": "1"},
        {"logit_bias": {"300": 1}},
        {"logit_bias": {"5": 101}},
        {"logit_bias": {"five": 1}},
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"reasoning_effort": "hard"},
        {"chat_template_kwargs": {"tools": []}},
        {"modalities": ["audio"]},
        {"never_heard_of": 1},
        {"temperature": -1},
        {"top_p": "1"},
        {"max_tokens": 0},
        {"seed": 1.5},
        {"stop": [""]},
        {"stop": {"a": 1}},
        {"stream": "yes"},
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": "", "images": ["a"]}]},
        {"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_cannot_be_honoured_is_refused_by_name(served, extra):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(served, extra_body=extra)
    name = next(iter(extra))
    assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
    assert name in caught.value.body["message"]


def test_values_that_ask_for_nothing_are_taken(served):
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "tools": [], "user": "u"}
    neutral |= {"response_format": {"type": "text"}, "stop": None, "audio": None}
    neutral |= {"keep_alive": "5m", "cache_prompt": True, "prompt_cache_options": {"ttl": "30m"}}
    neutral |= {"verbosity": "low", "reasoning_effort": "low", "max_completion_tokens": -1}
    options = {"max_tokens": 5, "seed": 1}
    assert chat(served, extra_body=neutral, **options).choices == chat(served, **options).choices
    off, unlimited = ({"top_k": k, "max_tokens": n, "seed": 1} for k, n in [(0, 300), (-1, -1)])
    assert (
        complete(served, extra_body=off).choices == complete(served, extra_body=unlimited).choices
    )


@pytest.mark.parametrize(
    "extra",
    [
        {"max_tokens": 0},
        {"suffix": "a"},
        *({"prompt": p} for p in (["a"] * 129, ["a", 1], "", [300], [1.5])),
    ],
)
def test_completions_refuse_too(served, extra):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(served, extra_body=extra)
    assert caught.value.param in extra


def test_a_context_overflow_gives_both_numbers(served):
    with pytest.raises(openai.BadRequestError, match="300 tokens.*256") as caught:
        complete(served, "#" * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", CHAT, b"", 400),
        ("POST", CHAT, b"[]", 400),
        ("POST", CHAT, b"{}", 400),
        ("POST", CHAT, b"\xff{", 400),
        ("POST", CHAT, b"[" * 5000, 400),
        ("POST", "/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "\\ud800": 1}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("GET", CHAT, None, 405),
        ("POST", "/v1/embeddings", b"{}", 404),
        ("GET", "/v1/models/other", None, 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_error_has_openais_shape(served, method, path, body, status):
    got, text, _ = served.call(method, path, body)
    assert got == status
    assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}


NAMES = st.sampled_from(
    [
        *("role", "content", "type", "text", "name", "include_usage", "user", "function", "5"),
        *("json_object", "schema", "tool", "format", "effort", "parameters"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
}
FIELDS = [(path, name) for path in VALID for name in BODIES[path].model_fields]


@settings(max_examples=250)
@given(st.sampled_from(FIELDS), VALUES)
def test_no_value_is_the_servers_fault(served, field, value):
    path, name = field
    assert served.call("POST", path, json.dumps(VALID[path] | {name: value}))[0] < 500


def test_models_health_and_metrics(served):
    assert [card.id for card in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 256
    assert served.call("GET", "/health")[:2] == (200, b'{"status": "ok"}')
    before, usage, after = served.metrics(), complete(served, seed=1).usage, served.metrics()
    added = {name: value - before.get(name, 0) for name, value in after.items()}
    assert added["vkq_prompt_tokens_total"] == usage.prompt_tokens
    assert added["vkq_generated_tokens_total"] == usage.completion_tokens
    assert added["vkq_first_token_seconds_count"] == added["vkq_request_seconds_count"] == 1
    assert (after["vkq_slots"], after["vkq_healthy"], after["vkq_requests_running"]) == (4, 1, 0)


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    vocabulary = {"a": 0, "▁sky": 1, "<0xE6>": 2}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    spell = TokenBytes(Tokenizer(core, None, frozenset(), None))
    assert [spell(token) for token in range(4)] == [b"a", b" sky", b"\xe6", b""]
