"""Thoughts, tool calls and schemas, through the real `openai` and `anthropic` clients."""

import json

import anthropic
import openai
import pydantic
import pytest

from serving import serving
from talking import Script, tokenizer_of
from vkq.errors import DeviceError

HELLO = [{"role": "user", "content": "Weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CITIES = [{"city": "Oslo"}, {"city": "漢"}]
CALLS = "<think>hm</think>Let me see.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one})}\n</tool_call>"
    for one in CITIES
)
either_way = pytest.mark.parametrize("stream", [False, True])


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


# The model would leave the schema at the tilde. The grammar makes that a digit.
WILFUL = '<think>not JSON</think>\n{"city": "Oslo", "degrees": 1~}'


@pytest.fixture(scope="module")
def script():
    return Script(tokenizer_of())


@pytest.fixture(scope="module")
def served(script):
    with serving(script.engine, script.tokenizer) as running:
        yield running


@pytest.fixture(scope="module")
def claude(served):
    with served.anthropic() as client:
        yield client.messages


def checked(answer):
    type(answer).model_validate(answer.to_dict(warnings=False))
    return answer


def chat(served, stream, messages=HELLO, **options):
    completions, options = served.client.chat.completions, options | {"messages": messages}
    if not stream:
        create = (
            completions.parse if options.get("response_format") is Forecast else completions.create
        )
        return create(model="any", **options).choices[0]
    with completions.stream(model="any", **options) as events:
        return events.get_final_completion().choices[0]


def respond(served, stream, **options):
    responses = served.client.responses
    if not stream:
        return responses.parse(model="any", **options)
    with responses.stream(model="any", **options) as events:
        assert [event.sequence_number for event in events][:3] == [0, 1, 2]
        return events.get_final_response()


def message(claude, stream, messages=HELLO, **options):
    options |= {"model": "any", "max_tokens": 500, "messages": messages}
    if not stream:
        return (
            claude.parse(**options)
            if "output_format" in options
            else checked(claude.create(**options))
        )
    with claude.stream(**options) as events:
        return events.get_final_message()


def assert_results_came_back(prompt):
    assert "assistant:hmLet me see.{" in prompt and prompt.count('"arguments": {"city"') == 2
    assert "tool:rain<|stop|>tool:sun<|stop|>" in prompt


@either_way
def test_a_tool_round_trip_in_chat(served, script, stream):
    script.text = CALLS
    choice = chat(served, stream, tools=[TOOL])
    said, calls = choice.message, choice.message.tool_calls
    assert (said.reasoning_content, said.content) == ("hm", "Let me see.")
    assert [json.loads(call.function.arguments) for call in calls] == CITIES
    assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ["rain", "sun"], strict=True)
    ]
    script.text = "Both."
    choice = chat(served, stream, [*HELLO, said, *results], tools=[TOOL])
    assert (choice.message.content, choice.finish_reason) == ("Both.", "stop")
    assert_results_came_back(script.prompt)


@either_way
def test_a_tool_round_trip_in_responses(served, script, stream):
    script.text, tools = CALLS, [{"type": "function", **FUNCTION}]
    first = respond(served, stream, input="Weather?", instructions="Be brief.", tools=tools)
    thoughts, _, *calls = first.output
    assert (thoughts.content[0].text, first.output_text) == ("hm", "Let me see.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert "system:Be brief.<|stop|>user:Weather?" in script.prompt
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["rain", "sun"], strict=True)
    ]
    script.text = "Both."
    second = respond(served, stream, input=[*HELLO, *first.output, *results], tools=tools)
    assert (second.output_text, second.status, second.usage.output_tokens) == (
        "Both.",
        "completed",
        6,
    )
    assert_results_came_back(script.prompt)


@either_way
def test_a_tool_round_trip_in_messages(claude, script, stream):
    script.text, tools = CALLS, [{"name": "weather", "input_schema": PARAMETERS}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    first = message(claude, stream, system="Be brief.", tools=tools, thinking=thinking)
    thoughts, text, *calls = first.content
    assert (thoughts.thinking, text.text, first.stop_reason) == ("hm", "Let me see.", "tool_use")
    assert [call.input for call in calls] == CITIES
    assert "system:Be brief.<|stop|>user:Weather?<|stop|>think=True" in script.prompt
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ["rain", "sun"], strict=True)
    ]
    turns = [*HELLO, {"role": "assistant", "content": first.content}]
    turns, script.text = [*turns, {"role": "user", "content": results}], "Both."
    second = message(claude, stream, turns, tools=tools)
    assert (second.content[0].text, second.stop_reason) == ("Both.", "end_turn")
    assert_results_came_back(script.prompt)
    counted = claude.count_tokens(model="any", messages=turns, tools=tools).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert counted == len(script.tokenizer.encode(script.prompt))


@either_way
def test_anthropics_tool_runner_goes_on_without_a_thread(served, script, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks it up."""
        script.text = "Both."
        return "rain" if city == "Oslo" else "sun"

    script.text, options = CALLS, {"model": "any", "max_tokens": 500, "stream": stream}
    with served.anthropic() as client:
        runner = client.beta.messages.tool_runner(messages=HELLO, tools=[weather], **options)
        assert runner.until_done().content[0].text == "Both."
    assert_results_came_back(script.prompt)


@either_way
def test_a_schema_is_parsed_by_each_client(served, claude, script, stream):
    script.text, greedy = WILFUL, {"extra_body": {"temperature": 0}}
    thinking = {"type": "adaptive"}
    said = chat(served, stream, response_format=Forecast, **greedy).message
    parsed = [
        said.parsed,
        respond(served, stream, input="a", text_format=Forecast, **greedy).output_parsed,
        message(claude, stream, output_format=Forecast, thinking=thinking, **greedy).parsed_output,
    ]
    assert parsed == [Forecast(city="Oslo", degrees=10)] * 3
    assert said.reasoning_content == "not JSON"


def test_every_event_has_the_fields_that_its_client_declares(served, claude, script):
    script.text, tools = CALLS, [{"type": "function", **FUNCTION}]
    options = {"model": "any", "stream": True}
    streams = [
        served.client.chat.completions.create(messages=HELLO, tools=[TOOL], **options),
        served.client.responses.create(input="a", tools=tools, **options),
        claude.create(messages=HELLO, max_tokens=20, **options),
    ]
    for stream in streams:
        assert len([checked(event) for event in stream]) > 9
    cut = checked(served.client.responses.create(model="any", input="a", max_output_tokens=3))
    assert (cut.status, cut.usage.output_tokens_details.reasoning_tokens) == ("incomplete", 3)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"tool_choice": "none"}, 0),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
        ({"tool_choice": "required"}, 2),
    ],
)
def test_tool_choice(served, script, options, calls):
    script.text = CALLS.replace("Let me see.", "").replace("\\u6f22", "Rome")
    said = chat(served, False, tools=[TOOL], temperature=0, **options).message
    assert len(said.tool_calls or ()) == calls
    assert said.content is None if calls else "Oslo" in said.content


@pytest.mark.parametrize(
    ("extra", "ending"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, "think=False assistant:"),
        ({"reasoning_effort": "none"}, "think=False assistant:"),
        ({"reasoning_effort": "minimal"}, "think=True lowassistant:"),
        ({"think": True}, "think=True assistant:"),
    ],
)
def test_thinking_settings_reach_the_template(served, script, extra, ending):
    chat(served, False, max_tokens=1, extra_body=extra)
    assert script.prompt.endswith(ending)


def test_the_servers_own_settings_serve_where_a_request_has_none():
    script = Script(tokenizer_of())
    settings = {"think": False, "penalties": {"presence_penalty": 2}}
    script.text, nudged = "aa", {"logit_bias": {"98": 49}, "temperature": 0}
    with serving(script.engine, script.tokenizer, **settings) as served:
        assert chat(served, False, **nudged).message.content == "ab"
        assert "think=False" in script.prompt
        options = {"presence_penalty": 0, "reasoning_effort": "low"}
        assert chat(served, False, **nudged, **options).message.content == "aa"
        assert "think=True" in script.prompt


def test_messages_continue_an_answer_and_name_their_stop(claude, script):
    script.text, begun = " two three", [*HELLO, {"role": "assistant", "content": "one<|stop|>"}]
    answer = message(claude, False, begun, stop_sequences=["x", " th"])
    assert (answer.content[0].text, answer.stop_reason) == (" two", "stop_sequence")
    assert answer.stop_sequence == " th"
    assert script.prompt.endswith("Weather?<|stop|>think=False assistant:one<|stop|>")
    assert (
        answer.usage.input_tokens + answer.usage.cache_read_input_tokens == len(script.prompt) - 7
    )


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "strnig"}, "strnig"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": [str(n) for n in range(70_000)]}, "too large"),
        ({"properties": {str(n): {} for n in range(1001)}}, "1000 keys"),
        ({"prefixItems": [{}] * 10_001}, "10000 objects"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"allOf": [{"patternProperties": {f"^{n}$": {}}} for n in range(129)]}, "128 patterns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(served, schema, cause):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        chat(served, False, response_format=form)
    assert caught.value.param == "response_format"


def test_each_api_has_its_own_errors(served, claude):
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        respond(served, False, input="a", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]") as caught:
        message(claude, False, [{"role": "user", "content": [{"type": "image", "source": {}}]}])
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_failure_in_a_stream_reaches_the_client(api):
    script = Script(tokenizer_of())
    script.text = "a" * 3000
    with (
        serving(script.engine, script.tokenizer, api_key="k") as served,
        served.client_with("k") as gpt,
        served.anthropic("k") as claude,
    ):
        if api == "responses":
            stream = gpt.responses.create(model="any", input="a", stream=True)
        else:
            stream = claude.messages.create(
                model="any", messages=HELLO, max_tokens=3000, stream=True
            )

        def lost(history, seed):
            raise DeviceError("the device was lost")

        script.engine.runner.rule = lost
        with pytest.raises((openai.APIError, anthropic.APIError), match="was lost"):
            list(stream)
