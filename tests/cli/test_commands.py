"""run, chat, devices and perplexity, on the NumPy backend."""

import io
import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import vkq
from tiny_models import write_llama, write_tokenizer
from vkq import backends
from vkq.backends.numpy.backend import NumpyBackend
from vkq.cli import main
from vkq.cli.terminal import decode_lines, decode_text
from vkq.engine import Engine

TEXT = "the sky is blue\nbecause the air scatters light, café\n" * 8
SHORT = ("--seed", 1, "--max-tokens", 6)


@pytest.fixture(autouse=True)
def only_numpy(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backends, "BACKENDS", {"numpy": "vkq.backends.numpy"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def command(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def script(monkeypatch, folder, text, then=None):
    """Make the model say this text, and then raise `then`."""
    with vkq.load(folder) as model:
        tokens = model.encode(text)

    def generate(*arguments):
        yield from tokens
        if then:
            raise then

    monkeypatch.setattr(Engine, "stream", generate)


def prompt_sizes(result):
    return [int(n) for n in re.findall(r"Prompt: (\d+)", result.stderr)]


def test_run_prints_only_the_answer_to_standard_output(folder):
    with vkq.load(folder) as model:
        chat = [{"role": "system", "content": "be"}, {"role": "user", "content": "sky"}]
        wanted, raw = ("".join(model.generate(p, seed=1, max_tokens=6)) for p in (chat, "sky"))
    result = command("run", folder, "sky", "--system", "be", *SHORT)
    assert result.stdout_bytes == f"{wanted}\n".encode()
    assert "numpy on CPU" in result.stderr and "tokens/s" in result.stderr
    report = json.loads(command("run", folder, "--raw", "--json", *SHORT, stdin="sky\r\n").stdout)
    assert (report["text"], report["backend"], report["device"]) == (raw, "numpy", "CPU")
    assert report["prefill_tokens_per_s"] > 0 and report["decode_tokens_per_s"] > 0


def test_run_reports_the_modes_and_bits_it_got(folder):
    result = command("run", folder, "sky", "--bits", 4.5, *SHORT)
    assert re.search(r"Quantizing.*4\.\d\d bits.*bipolar4", result.stderr, re.DOTALL)


def test_rounding_to_few_bits_gets_a_warning(folder):
    for options, warned in ("--bits 4", False), ("--bits 2.75", True), ("--mode ternary", True):
        said = command("run", folder, "a", *options.split(), *SHORT).stderr
        assert ("ruins most models" in said) == warned


def test_text_is_never_markup(folder, monkeypatch):
    script(monkeypatch, folder, "[bold]x[/red] :smile:")
    assert command("run", folder, "[/b]").stdout == "[bold]x[/red] :smile:\n"


@pytest.mark.parametrize("arguments", [("run", "sky"), ("chat",)])
def test_a_model_with_no_template_runs_raw_and_says_so(tmp_path, arguments):
    write_tokenizer(write_llama(tmp_path, tokenizer=False), chat_template=None)
    result = command(arguments[0], tmp_path, *arguments[1:], *SHORT, stdin="sky\n")
    assert "no chat template" in result.stderr
    assert len(prompt_sizes(result)) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("run", "/no/[such]/model", "a"), 1, r"/no/\[such\]/model"),
        (("run", "MODEL", "#" * 300, "--raw", "--bits", 4.5), 1, "300.*256"),
        (("run", "MODEL", ""), 1, "empty"),
        (("run", "MODEL", "a", "--temperature", "nan"), 1, "temperature"),
        (("run", "MODEL", "a", "--bits", 0.5), 1, "bits"),
        (("run", "MODEL", "a", "--raw", "--system", "b"), 1, "--system"),
        (("run", "MODEL", "a", "--device", 3), 1, "vkq devices"),
        (("run", "MODEL", "a", "--backend", "metal"), 2, "metal.*numpy"),
        (("run",), 2, "MODEL"),
        (("perplexity", "MODEL", "/no/such/file"), 2, "/no/such/file"),
        (("perplexity", "MODEL", "-", "--context", 64), 1, "0 tokens.*64"),
    ],
)
def test_a_mistake_is_a_line_or_two(folder, arguments, status, message):
    result = command(*(folder if a == "MODEL" else a for a in arguments), status=status)
    assert not result.stdout
    assert re.search(message, result.stderr)
    assert len(result.stderr.splitlines()) <= 2


def test_ctrl_c_ends_run_quietly_but_only_an_answer_in_chat(folder, monkeypatch):
    script(monkeypatch, folder, "the sky", then=KeyboardInterrupt)
    result = command("run", folder, "a", status=130)
    assert result.stdout == "the sky" and "Abort" not in result.stderr
    assert command("chat", folder, stdin="a\nb\n").stdout == "the sky\n" * 2


def test_a_closed_pipe_is_quiet(folder):
    line = [sys.executable, "-m", "vkq", "run", folder, "a", "--backend", "numpy", "--seed", "1"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        said = process.stderr.read().decode()
    assert [row.split(":")[0] for row in said.splitlines()] == ["Backend", "Weights"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_keeps_its_cache_until_cleared(folder, encoding):
    lines = "sky\r\n\r\nair\r\n/clear\r\nsky\r\n/exit\r\nunread\r\n".encode(encoding)
    result = command("chat", folder, *SHORT, stdin=lines)
    first, second, third = prompt_sizes(result)
    assert first == third < second
    assert int(re.findall(r"\((\d+) cached", result.stderr)[0]) >= first


@pytest.mark.parametrize("text", ["", "a", "é", "ab", "a\n", "ab\0c", "\u0a0a\n上\n\ncafé"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_short_and_odd_texts_are_decoded_whole_or_by_line(text, encoding):
    for mark in ["", "\ufeff"] if encoding == "utf-8" else ["\ufeff"]:
        data = (mark + text.replace("\n", "\r\n")).encode(encoding)
        assert decode_text(data, "a file") == text
        assert list(decode_lines(io.BytesIO(data), "a pipe")) == text.splitlines()


def test_chat_skips_a_line_that_is_not_text(folder):
    result = command("chat", folder, *SHORT, stdin=b"sky\ncaf\xe9\nair\n")
    assert len(prompt_sizes(result)) == 2
    assert "standard input is not UTF-8 or UTF-16 text (at byte 3)" in result.stderr


def test_chat_survives_a_full_context(folder):
    lines = "sky\n" + "#" * 200 + "\n" + "air\n" * 5
    result = command("chat", folder, "--context", 96, *SHORT, stdin=lines)
    sizes = prompt_sizes(result)
    assert len(sizes) == 6 and sizes[0] < sizes[1] and max(sizes) <= 90
    assert re.search(r"Error: .*holds 96", result.stderr) and "forgotten" in result.stderr


def test_perplexity_is_the_same_in_any_encoding(folder, tmp_path):
    file, reports = tmp_path / "text", []
    for encoding, end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        file.write_bytes(TEXT.replace("\n", end).encode(encoding))
        result = command("perplexity", folder, file, "--context", 32, "--chunks", 3, "--json")
        reports.append(json.loads(result.stdout))
    assert reports[0] == reports[1] == reports[2]
    assert reports[0]["scored_tokens"] == 45
    plain = command("perplexity", folder, file, "--context", 32, "--chunks", 3)
    assert f"{reports[0]['perplexity']:.4f}" in plain.stdout
    file.write_bytes(TEXT.encode("latin-1"))
    assert "UTF-8" in command("perplexity", folder, file, status=1).stderr


def test_devices_lists_and_checks(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "broken", "no_such_module")
    listing = command("devices", "--check").stdout
    assert re.search(r"numpy 0: CPU.*passed.*broken: unavailable.*no_such", listing, re.DOTALL)
    multiply = NumpyBackend.multiply
    monkeypatch.setattr(NumpyBackend, "multiply", lambda *arguments: multiply(*arguments) + 1)
    cpu, _ = json.loads(command("devices", "--check", "--json", status=1).stdout)["devices"]
    assert "wrong binary" in cpu["check"]
