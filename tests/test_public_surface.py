"""The public surface of every release so far is still there: tests/data/public-surface.json.

Additions pass. A removal, a rename, a moved positional argument, a changed default, a narrower
range or a new required argument fails, by name. At a release, pin what was added:

    VKQ_UPDATE_SNAPSHOTS=1 pytest tests/test_public_surface.py

That only ever adds to the file. Run it in one process, and give any new route, or new command
with `--json`, a line in `REQUESTS` or `RUNS` first.
"""

import dataclasses
import http.client
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import typing
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import vkq
from vkq import errors
from vkq.backends import base
from vkq.cli import main
from vkq.tools import speed

ROOT = Path(__file__).resolve().parent.parent
PINNED = ROOT / "tests/data/public-surface.json"
SAVED = ROOT / "tests/data/saved-v1"

# One tier and one mode, since most of the time goes to compiling kernels.
VULKAN = "--backend vulkan --profile portable"
LOW_BIT = "{model} --mode binary --head-bits 1"
SQ = "--format sq --act-sparsity 0.5"
RUNS = {
    "devices": "devices",
    "inspect": "inspect {data}/saved-v1",
    "inspect, of SQ-format": "inspect {data}/saved-v2",
    "run": "run {data}/saved-v1 the -n 2 --backend numpy",
    "perplexity": "perplexity {model} {text} -c 16 --chunks 2 --backend numpy",
    "compare": "compare {model} {model}",
    "compare --text": "compare {model} {model} --text {text} -c 16 --chunks 2 --backend numpy",
    "quantize": "quantize {model} -o {out} --bits 4 --calibration {text} --backend numpy",
    "quantize --format sq": "quantize {model} -o {out} --calibration {text} --backend numpy " + SQ,
    "bench model": "bench model {model} -p 2 -n 1 -r 1 --backend numpy",
    "bench model --shape": "bench model --shape smollm2-135m --mode binary --head-bits 1 "
    "-p 1 -n 0 -r 1 --backend numpy",
    "bench model --breakdown": f"bench model {LOW_BIT} -p 1 -n 1 -r 1 --breakdown {VULKAN} "
    "--trace {out}",
    "bench matmul": f"bench matmul --size 32x128 --mode binary --batch 1 {VULKAN}",
    "bench ablation": f"bench ablation --size 128 --batch 1 {VULKAN}",
    "bench overlap": f"bench overlap {LOW_BIT} --quick -p 17 -r 1 {VULKAN}",
    "tune": f"tune {{model}} --mode binary --head-bits 16 --batch 1 {VULKAN}",
}
KEYED_BY_DATA = ("modes", "top_logprobs")  # objects whose keys are results, not names

# Each request holds every parameter that its route takes, and an unknown one would be refused.
SAMPLING = {"temperature": 0, "top_p": 1, "top_k": 1, "min_p": 0, "repeat_penalty": 1, "seed": 1}
LIMITS = {"max_tokens": 3, "max_completion_tokens": 3, "stop": ["never"]}
IGNORED = {"model": "any", "user": "u", "metadata": {}, "store": False, "n": 1, "tools": []}
COMMON = SAMPLING | LIMITS | IGNORED | {"presence_penalty": 0, "frequency_penalty": 0}
MESSAGES = [
    {"role": role, "name": "n", "content": [{"type": "text", "text": "the"}]}
    for role in ("system", "developer", "assistant", "user")
]
CHAT = COMMON | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
COMPLETION = COMMON | {"prompt": "the sky", "logprobs": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "GET /health": None,
    "GET /metrics": None,
    "GET /v1/models": None,
    "GET /v1/models/saved-v1": None,
    "GET /v1/models/another": None,
    "GET /v1/completions (the wrong method)": None,
    "POST /v1/chat/completions": CHAT,
    "POST /v1/chat/completions (streamed)": CHAT | STREAM,
    "POST /v1/completions": COMPLETION,
    "POST /v1/completions (streamed)": COMPLETION | STREAM,
    "POST /v1/completions (token ids)": {"prompt": [5, 6], "max_tokens": 1},
    "POST /v1/completions (too long)": {"prompt": [5] * 300},
    "POST /v1/completions (unsupported)": {"prompt": "the", "no_such_field": 1},
}


def losses(old, new, where):
    """The promises of `old` that `new` breaks. Keys with an @ are demands, which may only ease."""
    if isinstance(old, list) and isinstance(new, list):
        return [f"{where}: {item} is gone" for item in old if item not in new]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{where}: was {old!r}, is now {new!r}"]
    found = []
    for key, value in old.items():
        if key == "@required":
            found += [f"{where}: {name} is now required" for name in new[key] if name not in value]
        elif key in ("@least", "@most"):
            if key in new and (new[key] > value if key == "@least" else new[key] < value):
                found.append(f"{where}: the {key[1:]} was {value}, is now {new[key]}")
        elif key not in new:
            found.append(f"{where}: {key} is gone")
        else:
            found += losses(value, new[key], f"{where} > {key}")
    return found


def laid_out(value, indent="", taken=0):
    """JSON, with whatever fits on one line."""
    line, inner = json.dumps(value), indent + "  "
    if len(indent) + taken + len(line) < 100 or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        items = ", ".join(json.dumps(item).replace(" ", "\0") for item in value)
        lines = textwrap.wrap(
            items, 100 - len(inner), break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(["[", *(inner + one for one in lines), indent + "]"]).replace("\0", " ")
    lines = [
        f"{inner}{json.dumps(key)}: {laid_out(item, inner, len(key) + 4)}"
        for key, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def hold(section, found):
    pinned, found = json.loads(PINNED.read_text()), json.loads(json.dumps(found))
    if lost := losses(pinned.get(section, found), found, section):
        pytest.fail("\n".join(["This breaks programs written for a release:", *lost]), False)
    if os.environ.get("VKQ_UPDATE_SNAPSHOTS") == "1":
        pinned[section] = found  # which, by now, holds all that was pinned
        PINNED.write_text(laid_out(pinned) + "\n")
    assert section in pinned, f"nothing is pinned for {section}: see this module's docstring"


def key_paths(value, path=""):
    """As `a.b` for nested objects, and `a[].b` for those in a list."""
    if isinstance(value, list):
        return sorted({found for item in value for found in key_paths(item, f"{path}[]")})
    if not isinstance(value, dict):
        return []
    paths = set()
    by_data = path.removesuffix("[]").rpartition(".")[2] in KEYED_BY_DATA and "token" not in value
    for key, item in value.items():
        own = f"{path}.{'*' if by_data else key}".removeprefix(".")
        paths |= {own, *key_paths(item, own)}
    return sorted(paths)


def commands(command=main, name="vkq", parent=None):
    context = click.Context(command, parent, name, **command.context_settings)
    yield name, command.get_params(context)
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}", context)


def default_of(parameter):
    default = parameter.default
    if not isinstance(default, str | int | float | list | tuple):
        default = None  # which click 8.3 and later mark with a sentinel
    if getattr(parameter, "is_flag", False):
        return bool(default)
    # A command may need to know that an option was left out, and apply the default itself.
    stated = re.search(r"\[default: ([\d.]+)\]", getattr(parameter, "help", None) or "")
    if default is None and stated:
        return json.loads(stated[1])
    return json.dumps(default) if isinstance(default, list | tuple) else default


def parameter_facts(parameter):
    kind, facts = parameter.type, {}
    if not parameter.required:
        facts["default"] = default_of(parameter)
    if getattr(parameter, "is_flag", False):
        facts["takes"] = "nothing"
    elif isinstance(kind, click.Choice):
        facts["choices"] = list(kind.choices)
    else:  # by class, as click's names for types vary
        names = {type(click.INT): "integer", type(click.FLOAT): "number"}
        facts["takes"] = next((names[one] for one in names if isinstance(kind, one)), "text")
    extras = {
        "@least": getattr(kind, "min", None),
        "@most": getattr(kind, "max", None),
        "repeatable": parameter.multiple or None,
        "variable": parameter.envvar,
    }
    return facts | {key: value for key, value in extras.items() if value is not None}


def command_facts(parameters):
    facts = {"@required": []}
    arguments = [one for one in parameters if isinstance(one, click.Argument)]
    for one in parameters:
        own = parameter_facts(one)
        if one in arguments:
            names, own = [one.name.upper()], {"position": arguments.index(one)} | own
        else:
            names = [*one.opts, *one.secondary_opts]
        for name in names:
            others = [other for other in names if other != name]
            facts[name] = own | ({"also": others} if others else {})
        facts["@required"] += names[:1] if one.required else []
    return facts


def signature(function):
    """A position is given where an argument may be passed by one, and `keyword` likewise."""
    facts = {"@required": []}
    parameters = inspect.signature(function).parameters.values()
    for position, one in enumerate(one for one in parameters if one.name != "self"):
        own = facts[one.name] = {}
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            own["position"] = position
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            own["keyword"] = True
        if one.default is not one.empty:
            own["default"] = repr(one.default)
        elif own:  # not *args or **kwargs
            facts["@required"].append(one.name)
    return facts


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def methods(kind):
    functions = inspect.getmembers(kind, inspect.isfunction)
    return {name: signature(function) for name, function in functions if name in public(kind)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The smallest float model that has a tokenizer, and a text."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(SAVED / name, folder)
    config = json.loads((SAVED / "config.json").read_text())
    del config["quantization_config"]
    config |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config |= {"num_key_value_heads": 4, "attention_bias": False}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (config["vocab_size"], 128), "norm": 128}
    shapes |= {f"layers.0.{name}_layernorm": 128 for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (128, 128) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
    tensors = {
        f"model.{name}.weight": random.normal(0, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text((ROOT / "LICENSE").read_text()[:1000])
    return {"model": folder, "text": text, "data": SAVED.parent}


@pytest.fixture(scope="module")
def port():
    command = [sys.executable, "-m", "vkq", "serve", SAVED, "--port", "0", "--backend", "numpy"]
    environment = {name: value for name, value in os.environ.items() if name != "VKQ_API_KEY"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                line = server.stderr.readline()
                assert line, f"the server did not start: {said}"
                said += line
            yield int(address[1])
        finally:
            server.kill()


def test_commands_keep_their_arguments():
    hold("commands", {name: command_facts(parameters) for name, parameters in commands()})


@pytest.mark.parametrize("name", RUNS)
def test_json_keeps_its_keys(name, files, tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))  # `tune` would steer other tests
    monkeypatch.setattr(speed, "WARM_UP_SECONDS", 0)
    out = tmp_path / "out"
    words = [word.format(out=out, **files) for word in RUNS[name].split()]
    done = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    # Before 8.2, click's runner mixes the notes on stderr into stdout.
    start = re.search(r"^\{", done.stdout, re.MULTILINE).start()
    hold(f"JSON of {name}", key_paths(json.JSONDecoder().raw_decode(done.stdout, start)[0]))
    if "--trace" in words:
        hold("file of --trace", key_paths(json.loads(out.read_text())))
    if words[0] == "quantize":
        config = json.loads((out / "config.json").read_text())
        hold(f"quantization_config of {name}", key_paths(config["quantization_config"]))


@pytest.mark.parametrize("name", REQUESTS)
def test_routes_keep_their_replies(name, port):
    method, path = name.split()[:2]
    body = REQUESTS[name] and json.dumps(REQUESTS[name])
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    facts = {"status": response.status, "type": response.headers.get_content_type()}
    if facts["type"] == "text/plain":
        facts["metrics"] = sorted(re.findall(r"^# TYPE (vkq_\w+ \w+)", text, re.MULTILINE))
        # The client library adds these of itself.
        facts["metrics"] = [one for one in facts["metrics"] if "_created " not in one]
    else:
        events = re.findall(r"^data: (.*)", text, re.MULTILINE)
        replies = [json.loads(event) for event in events[:-1]] if events else [json.loads(text)]
        facts["keys"] = sorted({key for reply in replies for key in key_paths(reply)})
        labels = {"object": replies[0].get("object"), "last event": events and events[-1]}
        labels["code"] = replies[0].get("error", {}).get("code")
        facts |= {key: value for key, value in labels.items() if value}
    print(text)  # shown on failure, since a refusal names the parameter that was lost
    hold(name, facts)


def test_python_keeps_its_names_and_signatures():
    facts = {name: signature(getattr(vkq, name)) for name in ("load", "matmul", "pack")}
    facts["names"] = [name for name in (*vkq.__all__, "__version__") if hasattr(vkq, name)]
    facts["Model"] = methods(vkq.Model)
    with vkq.load(SAVED, backend="numpy") as model:
        assert isinstance(model, vkq.Model)
        list(model.generate("the", max_tokens=1))
        facts |= {"a model": public(model), "its statistics": public(model.statistics)}
    hold("Python", facts)


def test_what_pack_returns_is_either_factor_of_matmul():
    """That is all that is documented of it."""
    values = np.array([[1, 0, -1], [1, 1, 0]])
    packed = vkq.pack(values, "ternary")
    for x in values, packed:
        product = vkq.matmul(x, packed, backend="numpy")
        assert product.dtype == np.int32 and np.array_equal(product, values @ values.T)


def test_errors_keep_what_catches_them():
    assert vkq.Error is errors.Error
    classes = inspect.getmembers(errors, inspect.isclass)
    hold("errors", {name: [one.__name__ for one in kind.__mro__[1:-2]] for name, kind in classes})


def test_the_plugin_protocol_keeps_its_shape():
    facts = {}
    for name in public(base):
        thing = getattr(base, name)
        if name.isupper():
            facts[name] = thing
        elif typing.get_origin(thing) is typing.Literal:
            facts[name] = list(typing.get_args(thing))
    # By name, as the module also imports the classes of graphs and weights, which are internal.
    for name in "CacheShape", "DeviceInfo", "Sampling", "Step":
        kind = getattr(base, name)
        fields = [field.name for field in dataclasses.fields(kind)]
        facts[name] = {"fields": signature(kind), "attributes": sorted({*fields, *public(kind)})}
    for name in "Backend", "Runner":
        kind = getattr(base, name)
        annotated = [key for one in kind.__mro__ for key in inspect.get_annotations(one)]
        attributes = sorted(key for key in {*annotated, *public(kind)} if key[0] != "_")
        facts[name] = {"methods": methods(kind), "attributes": attributes}
    hold("plugins", facts)


def test_no_pinned_run_or_request_is_dropped():
    hold("checked", [*RUNS, *REQUESTS])


def test_additions_pass_and_losses_are_named():
    old = signature(lambda a, b=1, *, c=2: None)
    assert not losses(old, signature(lambda a=0, b=1, c=2, *, d=3: None), "f")
    for changed, complaint in [
        (lambda a, b=1, *, d=2: None, "f: c is gone"),
        (lambda a, c=2, b=1: None, "f > b > position: was 1, is now 2"),
        (lambda a, *, b=1, c=2: None, "f > b: position is gone"),
        (lambda a, b=5, *, c=2: None, "f > b > default: was '1', is now '5'"),
        (lambda a, b=1, *, c=2, d: None, "f: d is now required"),
    ]:
        assert losses(old, signature(changed), "f") == [complaint]
