"""Thoughts and tool calls through the Python API."""

import json

import pytest

import vkq
from talking import Script, model_of, template_of, tokenizer_of
from vkq.errors import InputError
from vkq.text.turn import ChatOptions, Turn

HELLO = [{"role": "user", "content": "2+2?"}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def talker(text, *args, **kwargs):
    script = Script(tokenizer_of(*args, **kwargs))
    script.text = text
    return model_of(script.engine, script.tokenizer), script


@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_thoughts_are_kept_apart_from_the_answer(markers):
    model, script = talker("[THINK]perhaps 5[/THINK]4", "mistral", markers)
    assert "".join(model.generate(HELLO)) == "".join(model.generate("2+2?")) == script.text
    reply = model.chat(HELLO)
    assert (reply, model.statistics.finish_reason) == (vkq.Reply("4", "perhaps 5"), "stop")
    assert model.chat(HELLO, stop="[/THINK]") == vkq.Reply("", "perhaps 5")
    model.chat([*HELLO, reply.message, *HELLO])
    assert "assistant:perhaps 54" in script.prompt


def test_text_that_only_spells_a_marker_token_is_not_one():
    tokenizer = tokenizer_of()
    answer, parser = Turn(tokenizer, HELLO, ChatOptions()).reader([])
    tokens = [*tokenizer.encode("<think>"), *b"a</think>b", *tokenizer.encode("</think>c")]
    pieces = [piece for token in tokens for piece in parser.push(answer.push(token))]
    assert vkq.Reply.joined(pieces) == vkq.Reply("c", "a</think>b")


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "<|stop|>assistant:"),
        ({"think": False}, "think=False assistant:"),
        ({"think": "high"}, "think=True highassistant:"),
        ({"think": True, "chat_template_kwargs": {"enable_thinking": 0}}, "think=0 assistant:"),
    ],
)
def test_the_settings_reach_the_template(options, ending):
    model, script = talker("4")
    for ask in (model.generate, model.stream_chat):
        script.prompt = ""
        list(ask(HELLO, **options))
        assert script.prompt.endswith(ending)


@pytest.mark.parametrize(
    ("taken", "efforts"),
    [
        (("xhigh", "medium", "low"), ["low", "medium", "xhigh"]),  # Qwen3.8's
        (("none", "high"), ["high", "high", "high"]),
        (("low", "medium"), ["low", "medium", "medium"]),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(taken, efforts):
    template = f"{{{{ reasoning_effort if reasoning_effort in {taken} else raise_exception('') }}}}"
    model, script = talker("4", template=template)
    for think, effort in zip(("low", "medium", "high"), efforts, strict=True):
        model.chat(HELLO, think=think)
        assert script.prompt == effort


@pytest.mark.parametrize("dialect", ["hermes", "llama"])  # OLMo 3 shows only the opening marker
def test_a_prompt_may_open_the_thoughts_and_think_false_closes_them(dialect):
    template = template_of(dialect) + "<think>\n\n"
    model, script = talker("hm\n</think>\n\n4", dialect, template=template)
    assert model.chat(HELLO) == vkq.Reply("4", "hm")
    script.text = "4"
    assert model.chat(HELLO, think=False) == vkq.Reply("4")
    assert script.prompt.endswith("<think>\n</think>\n\n")


def test_a_tool_round_trip():
    model, script = talker('<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>')
    reply = model.chat(HELLO, tools=[ADD])
    (call,) = reply.tool_calls
    assert (reply.content, call["function"]) == ("", {"name": "add", "arguments": '{"a": 2}'})
    assert json.dumps([ADD]) in script.prompt
    script.text, result = "4", {"role": "tool", "tool_call_id": call["id"], "content": "four"}
    assert model.chat([*HELLO, reply.message, result], tools=[ADD]).content == "4"
    assert '"arguments": {"a": 2}}}<|stop|>tool:four' in script.prompt


def test_a_prompt_may_be_token_ids():
    model, script = talker("4")
    assert ("".join(model.generate(list(b"2+2"))), script.prompt) == ("4", "2+2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"think": "hard"}, "think must be"),
        ({"think": 1}, "think must be"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"tools": ADD}, "must be a list"),
        ({"tools": [{"name": "add"}]}, r"tools\[0\]"),
        ({"tools": [ADD, ADD]}, "two tools"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, message):
    with pytest.raises(InputError, match=message):
        talker("")[0].stream_chat(HELLO, **options)
