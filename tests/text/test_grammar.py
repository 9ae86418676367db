"""Whatever a model draws under a grammar, a finished answer fits its schema."""

import json
import runpy
from functools import cache
from itertools import zip_longest

import jsonschema
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import vkq
from environment import ROOT
from talking import END, MARKERS, template_of, tokenizer_of
from tiny_models import write_llama
from vkq.errors import InputError
from vkq.text.reply import Reply
from vkq.text.tools import Tools
from vkq.text.turn import ChatOptions, Turn

HELLO = [{"role": "user", "content": "a"}]
LEAVES = [
    {"type": "string"},
    {"type": "string", "maxLength": 3},
    {"type": "string", "pattern": "^[0-9]{1,2}$"},
    {"type": "string", "enum": ["1", "12", 'a"b', "null"]},
    {"type": "integer", "minimum": -5, "maximum": 90},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": ["boolean", "null"]},
    {"const": "é\\\n"},
    {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    {"$ref": "#/$defs/small"},
]


@st.composite
def objects(draw, values):
    properties = draw(st.dictionaries(st.sampled_from(["a", "ab", "from", "b-c"]), values))
    required = [name for name in properties if draw(st.booleans())]
    extra = draw(st.sampled_from([{}, {}, {"minProperties": 0}]))  # which can't be taken apart
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required} | extra


VALUES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        objects(inner) | inner.map(lambda s: {"type": "array", "items": s, "maxItems": 2})
    ),
    max_leaves=4,
)
SCHEMAS = objects(VALUES).map(lambda schema: schema | {"$defs": {"small": {"enum": [1, [2]]}}})
cached_tokenizer = cache(tokenizer_of)


# Free text ends only at a marker, which chance alone would never spell.
ENDINGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "analysis": "<|end|>",
    "<parameter=": "</parameter>",
    '<|"|>': '<|"|>',
}


def wander(tokenizer, options, seed, script=""):
    """Follows the script, and then draws among the allowed tokens."""
    turn, random = Turn(tokenizer, HELLO, options), np.random.default_rng(seed)
    (answer, parser), constraint = turn.reader([]), turn.constraint()
    scripted, tokens, pieces = tokenizer.encode(script), [], []
    while not answer.stopped:
        bits = np.unpackbits(constraint.allowed(tokens[-1:]).view(np.uint8), bitorder="little")
        if not scripted and bits[0] and random.random() < 0.3:  # no JSON string has a raw NUL
            text = tokenizer.spell(tokens)
            scripted = tokenizer.encode(ENDINGS[max(ENDINGS, key=text.rfind)])
        weights = bits.astype(float)
        weights[list(b'"}],')] *= 20
        weights[256:] *= not bits[0]
        token = scripted.pop(0) if scripted else random.choice(len(bits), p=weights / weights.sum())
        assert bits[token] and len(tokens) < 5000, tokenizer.spell(tokens)
        tokens.append(int(token))
        pieces += parser.push(answer.push(tokens[-1]))
    return Reply.joined([*pieces, *parser.push("", last=True)])


def tools_of(schemas, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **more}}
        for name, schema in schemas.items()
    ]


def assert_calls_fit(reply, schemas):
    for call in reply.tool_calls:
        name, arguments = call["function"].values()
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("dialect", MARKERS)
@settings(max_examples=15)
@given(st.sampled_from(["special", "added", "text"]), SCHEMAS, SCHEMAS, st.integers(0, 999))
def test_required_calls_and_schemas_hold_in_every_dialect(dialect, markers, first, second, seed):
    tokenizer, schemas = cached_tokenizer(dialect, markers), {"get": first, "get-2": second}
    reply = wander(tokenizer, ChatOptions(tools=Tools.of(tools_of(schemas), "required")), seed)
    assert reply.tool_calls and not reply.content
    assert_calls_fit(reply, schemas)
    reply = wander(tokenizer, ChatOptions(tools=Tools.of(tools_of(schemas)), schema=first), seed)
    assert bool(reply.tool_calls) != bool(reply.content)
    assert_calls_fit(reply, schemas)
    if reply.content:
        jsonschema.validate(json.loads(reply.content), first)


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("dialect", ["hermes", "granite"])
def test_a_strict_tool_leaves_text_free_and_holds_its_calls(dialect, markers):
    schemas = {"get": {"type": "object", "properties": {"a": LEAVES[4]}, "required": ["a"]}}
    options = ChatOptions(tools=Tools.of(tools_of(schemas, strict=True)))
    tokenizer = cached_tokenizer(dialect, markers)
    thoughts = "hm" * (dialect == "hermes")
    said = f"<think>{thoughts}</think>" * bool(thoughts) + f"Hi{END}"
    assert wander(tokenizer, options, 0, said) == Reply("Hi", thoughts)
    reply = wander(tokenizer, options, 0, "So <tool_call>")
    assert reply.content == "So" and reply.tool_calls
    assert_calls_fit(reply, schemas)


def test_thoughts_cannot_end_the_answer_and_strings_may_spell_markers():
    tokenizer = tokenizer_of(template=template_of("hermes") + "<think>")
    options = ChatOptions(schema={"const": f"</think>{END}"})
    assert not Turn(tokenizer, HELLO, options).constraint().allowed([])[256 // 32] & 1
    assert wander(tokenizer, options, 0, "hm</think>\n") == Reply(f'"</think>{END}"', "hm")


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    def link(number):
        inner = {"$ref": f"#/$defs/{number + 1}"} if number < 499 else {"type": "null"}
        for _ in range(4):
            inner = {"type": "object", "additionalProperties": inner}
        return inner

    schema = {"$ref": "#/$defs/0", "$defs": {str(number): link(number) for number in range(500)}}
    assert wander(tokenizer_of("llama"), ChatOptions(schema=schema), 0, "{}") == Reply("{}")


def test_a_schema_that_is_only_itself_is_refused_in_plain_words():
    with pytest.raises(InputError, match="nothing fits"):
        wander(tokenizer_of("llama"), ChatOptions(schema={"$ref": "#"}), 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.mark.parametrize("backend", ["numpy", "vulkan"])
def test_random_weights_keep_each_schema_of_a_batch(folder, backend):
    with vkq.load(folder, backend=backend, parallel=3) as model:
        quotes = {model.encode('"')[0]: 5}

        @settings(max_examples=6)
        @given(SCHEMAS, SCHEMAS, st.integers(0, 999))
        def check(first, second, seed):
            streams = [
                model.generate(HELLO, schema=first, seed=seed, logit_bias=quotes, top_k=0),
                model.generate("the", schema=second, seed=seed, logit_bias=quotes),
                model.generate("sky", seed=seed, max_tokens=20),
            ]
            texts = zip(*zip_longest(*streams, fillvalue=""), strict=True)
            for pieces, schema in zip(texts, (first, second), strict=False):
                jsonschema.validate(json.loads("".join(pieces)), schema)

        check()


def test_the_benchmark_runs(folder):
    main = runpy.run_path(str(ROOT / "bench/schema_decode.py"))["main"]
    options = "--backend numpy --parallel 2 -n 12 -r 1"
    done = CliRunner().invoke(main, [str(folder), *options.split()], catch_exceptions=False)
    result = json.loads(done.stdout[done.stdout.index("{") :])
    assert result["share"] == result["schema_tokens_per_s"] / result["free_tokens_per_s"] > 0
