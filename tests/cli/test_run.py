"""`vkq run`: where its prompt comes from, and what reaches a terminal."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import vkq
from terminals import FOREVER, THINKING, Terminal, copy_model
from vkq.backends.numpy.backend import NumpyBackend
from vkq.cli import main
from vkq.cli.repetition import RepetitionDetector
from vkq.engine import Engine

NUMPY = "--backend", "numpy"
ESCAPES = "\x1b]0;title\x07\x9b2J"
SPELLED = r"\x1b]0;title\x07\x9b2J"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("run") / "model")


@pytest.fixture
def parrot(monkeypatch):
    """Makes the model say its prompt."""
    monkeypatch.setattr(Engine, "stream", lambda engine, request: (t for t in request.tokens))


def run(model, *arguments, stdin=None, status=0):
    line = ["run", *map(str, [model, *NUMPY, *arguments])]
    result = CliRunner().invoke(main, line, stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_files_come_before_the_prompt(model, parrot, tmp_path):
    (file := tmp_path / "a.txt").write_text("café\r\n", encoding="utf-16", newline="")
    both = run(model, "Sum up", "--raw", "--file", file, "-f", "-", stdin="piped\n")
    assert both.stdout == "café\n\npiped\n\nSum up\n"
    assert run(model, "--raw", "--file", file, stdin="unread").stdout == "café\n"


def test_a_file_with_no_text_is_refused(model, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n")
    assert "a.png is not UTF-8" in run(model, "a", "--file", picture, status=1).stderr
    assert "standard input is empty" in run(model, "a", "--file", "-", stdin="", status=1).stderr
    assert "absent' does not exist" in run(model, "--file", tmp_path / "absent", status=2).stderr


def test_a_pipe_beside_a_prompt_is_pointed_out_and_left_unread(model):
    script = 'printf "kept" | { "$@" > /dev/full; cat; }'
    line = ["sh", "-c", script, "sh", sys.executable, "-m", "vkq", "run", model, "a", *NUMPY]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    first, *_, last = done.stderr.splitlines()
    assert "--file -" in first and done.stdout == "kept"
    assert last == "Error: cannot write standard output: No space left on device"
    assert "Traceback" not in done.stderr


def test_a_full_disk_is_named_when_a_result_is_printed():
    with Path("/dev/full").open("w") as full:
        line = [sys.executable, "-u", "-m", "vkq", "--help"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.stderr == "Error: cannot write standard output: No space left on device\n"
    assert done.returncode == 1


def test_the_default_context_makes_room_for_the_prompt(model, parrot, monkeypatch):
    monkeypatch.setattr(NumpyBackend, "free_bytes", lambda backend: 0)
    with vkq.load(model, backend="numpy") as loaded:
        assert loaded.context == 4096
    assert json.loads(run(model, "#" * 5010, "--raw", "--json").stdout)["prompt_tokens"] == 5010
    refusal = run(model, "#" * 5010, "--raw", "-c", 4096, status=1).stderr
    assert "--context above 5010 (at most 40960)" in refusal
    refusal = run(model, "#" * 50000, "--raw", status=1).stderr
    assert "at most 40960" in refusal and "--context" not in refusal


def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(model):
    text = "a b " * 1_000_000
    assert "over 81920 tokens" in run(model, "--file", "-", stdin=text, status=1).stderr
    with vkq.load(model, backend="numpy", context=64) as loaded:
        messages = [{"role": "user", "content": text}]
        for call, prompt in (
            (loaded.generate, text),
            (loaded.generate, messages),
            (loaded.chat, messages),
        ):
            with pytest.raises(vkq.Error, match="over 128 tokens"):
                call(prompt)


def test_thoughts_stay_out_of_the_result(model, parrot, tmp_path):
    thinker, said = copy_model(tmp_path / "thinker", THINKING), "<think>hm</think>four"
    result = run(thinker, said)
    assert result.stdout.strip() == "four" and "\nhm\n\n" in result.stderr
    report = json.loads(run(thinker, said, "--json", "--reasoning-effort", "low").stdout)
    assert (report["reasoning"], report["text"]) == ("hm", "four\nlow")
    sizes = [json.loads(run(thinker, "a", "--json", o).stdout) for o in ("--think", "--no-think")]
    assert sizes[0]["prompt_tokens"] < sizes[1]["prompt_tokens"]
    assert "still thinking" in run(thinker, "<think>hm").stderr
    assert "no switch" in run(model, "a", "--think").stderr
    assert "--raw" in run(thinker, "a", "--raw", "--no-think", status=1).stderr


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_an_answer_fits_its_schema(model, tmp_path, options):
    schema = {"type": "object", "properties": {"sky": {"enum": ["blue"]}}, "required": ["sky"]}
    schema["additionalProperties"] = False
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    whole, cut = (run(model, "a", "--schema", file, "-n", n, *options) for n in (50, 2))
    assert json.loads(whole.stdout) == {"sky": "blue"}
    assert "cut short" in cut.stderr and "cut short" not in whole.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "object",}', "schema.json is not JSON"),
        ("null", "must hold a JSON Schema"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
    ],
)
def test_a_bad_schema_is_refused_before_the_load(model, tmp_path, text, message):
    (file := tmp_path / "schema.json").write_text(text)
    (line,) = run(model, "a", "--schema", file, status=1).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_penalties_reach_the_sampler(model, name):
    with vkq.load(model, backend="numpy") as loaded:
        plain, wanted = (
            "".join(loaded.generate("a", max_tokens=12, temperature=0, **{name: value}))
            for value in (0, -2)
        )
    option = "--" + name.replace("_", "-")
    report = run(model, "a", "--raw", "--json", "-n", 12, "--temperature", 0, option, -2).stdout
    assert json.loads(report)["text"] == wanted != plain
    assert run(model, "a", option, 3, status=1).stderr.startswith(f"Error: {name}")


def test_a_program_gets_the_answer_as_it_is(model, parrot):
    text = ESCAPES + "\r\x1b[31m" + "again " * 400
    assert run(model, text, "--raw").stdout_bytes == f"{text}\n".encode()


def test_a_terminal_gets_no_escape_codes_and_no_endless_answer(model):
    with Terminal("run", model, "a", *NUMPY, answers=[f"{ESCAPES}\r\n{FOREVER}"]) as terminal:
        assert terminal.finish() == 0
    assert terminal.lines.count(SPELLED) > 3 and "keeps repeating itself" in terminal.lines[-2]
    assert not set(terminal.raw) & set("\x1b\x07\x9b")


def test_names_and_errors_carry_no_escape_codes(tmp_path):
    model = copy_model(tmp_path / ESCAPES)
    with Terminal("pull", model) as terminal:
        assert terminal.finish() == 0
    assert SPELLED in terminal.raw and "\x1b" not in terminal.raw
    (model / "chat_template.jinja").write_text(f"{{{{ raise_exception('{ESCAPES}') }}}}")
    assert SPELLED in run(model, "a", status=1).stderr
    assert "\x1b" not in run(model, "a", ESCAPES, status=2).stderr


def characters_until_stopped(text, random):
    detector, read = RepetitionDetector(), 0
    while read < len(text):
        piece = text[read : read + random.randint(1, 9)]
        read += len(piece)
        if detector.push(piece):
            return read
    return None


@pytest.mark.parametrize("period", [1, 7, 90, 1500, 4000])
def test_a_loop_of_any_length_is_soon_noticed(period):
    source = random.Random(period)
    start, loop = ("".join(source.choices("abcdefg \n", k=n)) for n in (20_000, period))
    stopped = characters_until_stopped(start + loop * (20_000 // period), source) - len(start)
    assert 0.99 <= stopped / max(1000 + period, 4 * period) < 1.1


def test_a_pattern_is_not_a_loop_unless_only_its_numbers_change():
    source = random.Random(0)
    chorus = "".join(source.choices("abcdefg \n", k=1200))
    for text in (
        " ".join(map(str, range(3000))),
        "".join(f"| {n} | 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 | 0 |\n" for n in range(200)),
        "".join(f"Verse {n}\n{chorus}" for n in range(8)),
        "hello " * 100 + chorus * 3,
    ):
        assert characters_until_stopped(text, source) is None
    assert characters_until_stopped("".join(f"{n}. The sky.\n" for n in range(200)), source)
