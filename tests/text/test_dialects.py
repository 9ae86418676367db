"""Each dialect's calls: however the stream is cut, and as transformers reads them."""

import json
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from talking import MARKERS, template_of, tokenizer_of
from vkq.text.parsing import Parser
from vkq.text.reply import Reply
from vkq.text.tools import Tools
from vkq.text.turn import ChatOptions, Turn

TYPES = {"city": "string", "days": "integer", "more": "object"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v} for k, v in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
MORE = {"a": [True, None, -1.5, "it's"]}
CALLS = [("weather", {"city": '"Å", {x:1}', "days": 2, "more": MORE}), ("now", {})]
ARGUMENTS = json.dumps(CALLS[0][1])
FIRST, SECOND = (json.dumps({"name": name, "arguments": own}) for name, own in CALLS)
SAID = {
    "hermes": f"<think>\nhm\n</think>\n\nSo:\n<tool_call>\n{FIRST}\n</tool_call>\n"
    f"<tool_call>\n{SECOND}\n</tool_call>",
    "xml": "<think>\nhm\n</think>\n\nSo:\n\n<tool_call>\n<function=weather>\n"
    '<parameter=city>\n"Å", {x:1}\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
    f"<parameter=more>\n{json.dumps(MORE)}\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "granite": f"So: <|tool_call|>[{FIRST}, {SECOND}]",
    "llama": f" {FIRST}; {SECOND}".replace("arguments", "parameters"),
    "mistral list": f"So:[TOOL_CALLS] [{FIRST}, {SECOND}]",
    "mistral": f"[THINK]hm[/THINK]So:[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
    "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}",
    "gemma": "<|channel>thought\nhm\n<channel|>So:<|tool_call>call:weather{city:"
    '<|"|>"Å", {x:1}<|"|>,days:2,more:{a:[true,null,-1.5,<|"|>it\'s<|"|>]}}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "lfm2": "<think>hm</think>So:<|tool_call_start|>[weather(city='\"\\xc5\", {x:1}', days=2, "
    f"more={MORE!r}), now()]<|tool_call_end|>",
    "harmony": "<|channel|>analysis<|message|>hm<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>So:<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|end|>"
    "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
}
cached_tokenizer = cache(tokenizer_of)


def read(dialect, text, markers="special", cuts=(), tools=TOOLS, **options):
    syntax = cached_tokenizer(dialect, markers).syntax
    parser = Parser(syntax, Tools.of(tools, **options), thinking=False, is_json=False)
    text = parser.markers.encode(text)
    ends = [0, *sorted(cuts), len(text)]
    pieces = [p for a, b in zip(ends, ends[1:], strict=False) for p in parser.push(text[a:b])]  # noqa: RUF007
    reply = Reply.joined([*pieces, *parser.push("", last=True)])
    functions = [call["function"] for call in reply.tool_calls]
    calls = [(one["name"], json.loads(one["arguments"])) for one in functions]
    return reply.reasoning, reply.content, calls


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("dialect", SAID)
def test_calls_are_the_same_however_the_stream_is_cut(dialect, markers):
    text = SAID[dialect]
    wanted = "hm" * ("hm" in text), "So:" * ("So:" in text), CALLS
    for cuts in [range(len(text)), *([at] for at in range(len(text)))]:
        assert read(dialect, text, markers, cuts) == wanted
    assert read(dialect, text, markers, parallel=False)[2] == CALLS[:1]


@settings(max_examples=150)
@given(st.sampled_from(list(SAID)), st.sampled_from(["special", "text"]), st.data())
def test_damaged_answers_do_not_depend_on_the_cuts_either(dialect, markers, data):
    offsets = st.integers(0, len(SAID[dialect]))
    text = SAID[dialect][: data.draw(offsets)] + SAID[dialect][data.draw(offsets) :]
    cuts = data.draw(st.lists(offsets) | st.just(range(len(text))))
    assert read(dialect, text, markers, cuts) == read(dialect, text, markers)


@pytest.mark.parametrize(
    ("dialect", "family"), [("hermes", "qwen3"), ("xml", "qwen3_5"), ("gemma", "gemma4")]
)
def test_transformers_reads_the_same(dialect, family):
    template = next(t for names, t in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in names)
    theirs = parse_response(SAID[dialect], template, prefix="", tools=TOOLS)
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in theirs["tool_calls"]]
    assert read(dialect, SAID[dialect]) == (theirs["reasoning_content"], theirs["content"], calls)


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {]}</tool_call> and more'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Par'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000),
        ("hermes", "  a < b, and <tool is no marker \n"),
        ("xml", "<tool_call><function=now>oops</function></tool_call>"),
        ("granite", "<|tool_call|>[]"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]now[ARGS][1]"),
        ("gemma", '<|tool_call>call:now{a:<|"|>b}<tool_call|>'),
        ("lfm2", "<|tool_call_start|>[now(1)]<|tool_call_end|>"),
        ("harmony", "<|channel|>commentary to=functions.now<|message|>{"),
    ],
)
def test_what_is_no_call_comes_back_whole_as_text(dialect, text, markers):
    assert read(dialect, text, markers) == ("", text, [])


def test_a_bad_call_spares_the_next_and_a_string_may_spell_the_closing_marker():
    bad, call = "<tool_call>?</tool_call>", {"name": "now", "arguments": {"a": "</tool_call>"}}
    text = f"{bad}<tool_call>{json.dumps(call)}</tool_call>"
    assert read("hermes", text, "text") == ("", bad, [tuple(call.values())])


def test_granite_3_1_opens_its_calls_with_another_marker():
    text = SAID["granite"].replace("<|tool_call|>", "<tool_call>")
    for cuts in ((), range(len(text))):
        assert read("granite", text, cuts=cuts) == ("", "So:", CALLS)


def test_xml_keeps_a_string_as_it_is():
    text = "<tool_call><function=weather><parameter=city>\n  12\n\n</parameter></function>"
    assert read("xml", text)[2] == [("weather", {"city": "  12\n"})]


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "minLength": 1}, '"a\\n"', '"a\\n"'),
        (NULLABLE, '"exact words"', '"exact words"'),
        (NULLABLE, "None", None),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "2", 2),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "404", "404"),
    ],
)
def test_xml_gives_a_free_argument_its_type_as_transformers_does(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    said = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n"
    said += "</tool_call>"
    template = next(t for names, t in _RESPONSE_TEMPLATE_FALLBACKS.items() if "qwen3_5" in names)
    (theirs,) = parse_response(said, template, prefix="", tools=tools)["tool_calls"]
    assert theirs["function"]["arguments"] == {"a": value}
    assert read("xml", said, tools=tools)[2] == [("f", {"a": value})]


def test_a_number_beyond_a_float_does_not_spoil_its_call():
    text = '<tool_call>{"name": "now", "arguments": {"a": -1e999}}</tool_call>'
    assert read("hermes", text)[2] == [("now", {"a": -sys.float_info.max})]


def history(text="a"):
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps({"k": text})}}
        for name in ("weather", "now")
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": text + c["id"]} for c in calls]
    answer = {"role": "assistant", "content": None, "tool_calls": calls}
    return [{"role": "user", "content": "q"}, answer, *reversed(results)]


@pytest.mark.parametrize("markers", ["special", "added"])
@pytest.mark.parametrize("writes_calls", [True, False])
@pytest.mark.parametrize("dialect", ["hermes", "granite", "lfm2"])
def test_tools_and_results_cannot_spell_control_tokens(dialect, writes_calls, markers):
    tokenizer = tokenizer_of(dialect, markers, template_of(dialect, writes_calls))

    def controls(text):
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        options = ChatOptions(template_variables={"extra": "<|stop|>"}, tools=Tools.of(tools))
        ids = Turn(tokenizer, history(text), options).ids
        return [token for token in ids if token > 255], tokenizer.spell(ids).count(text)

    text = "".join(MARKERS[dialect]) + "<|stop|>"
    assert controls(text) == controls("harmless") and controls(text)[1] == 5


@pytest.mark.parametrize("dialect", ["hermes", "granite", "lfm2"])
def test_calls_that_a_template_leaves_out_are_written_as_the_model_would(dialect):
    tokenizer = tokenizer_of(dialect, template=template_of(dialect, writes_calls=False))
    ids = Turn(tokenizer, history(), ChatOptions(tools=Tools.of(TOOLS))).ids
    _, written, *results, _ = tokenizer.spell(ids).split("<|stop|>")
    assert read(dialect, written)[2] == [("weather", {"k": "a"}), ("now", {"k": "a"})]
    assert results == ["tool:acall_weather", "tool:acall_now"]
    assert tokenizer.encode(MARKERS[dialect][0])[0] in ids


@pytest.mark.parametrize("refused", ["tool", "system"])
def test_a_template_that_knows_no_tools_is_told_of_them(refused):
    template = (
        f"{{% for m in messages %}}{{% if m.role in ('tool', '{refused}') %}}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    )
    tokenizer = tokenizer_of("llama", template=template)
    prompt = tokenizer.spell(Turn(tokenizer, history(), ChatOptions(tools=Tools.of(TOOLS))).ids)
    assert prompt.startswith("user:" if refused == "system" else "system:")
    assert json.dumps(TOOLS[0]) in prompt and "assistant:<tool_call>" in prompt
    assert "user:<tool_response>\nacall_weather\n</tool_response>\n<tool_response>" in prompt


def prompt_of(template, messages, tools=None):
    tokenizer = tokenizer_of("llama", template=template)
    return tokenizer.spell(Turn(tokenizer, messages, ChatOptions(tools=Tools.of(tools))).ids)


def test_results_and_the_users_next_words_are_one_turn_where_roles_must_alternate():
    template = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    messages = [*history(), {"role": "user", "content": "and?"}]
    assert prompt_of(template, messages, TOOLS).endswith("</tool_response>\n\nand?|")


@pytest.mark.parametrize(
    ("shown", "prompt"),
    [
        ("true", "one|two|q|"),
        ("loop.first or m.role != 'system'", "one\n\ntwo|q|"),
        ("loop.first or m.role != 'system' or raise_exception('no')", "one\n\ntwo|q|"),
        ("m.role != 'system' or loop.nextitem.role != 'system'", "one\n\ntwo|q|"),
    ],
)
def test_system_messages_are_joined_for_a_template_that_takes_only_one(shown, prompt):
    template = f"{{% for m in messages %}}{{% if {shown} %}}{{{{ m.content }}}}|{{% endif %}}"
    messages = [{"role": "system", "content": text} for text in ("one", "two")]
    assert prompt_of(template + "{% endfor %}", [*messages, history()[0]]) == prompt


def test_a_tool_with_no_parameters_suits_qwen3_coders_template():
    template = (
        "<tool_call><parameter={% for tool in tools or [] %}{{ tool.function.name }}"
        "{{ tool.function.parameters.properties | length }}{% endfor %}"
    )
    assert prompt_of(template, history()[:1], TOOLS).endswith("weather3now0")


def test_harmony_continues_an_answer_in_its_final_channel():
    tokenizer = cached_tokenizer("harmony", "special")
    turn = Turn(tokenizer, [{"role": "user", "content": "q"}], ChatOptions(prefill="So"))
    assert tokenizer.spell(turn.ids).endswith("<|channel|>final<|message|>So")
    assert turn.reader([])[1].push(" yes") == [Reply(" yes")]
