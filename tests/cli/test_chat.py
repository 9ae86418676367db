"""`vkq chat`, on a pseudo-terminal and through a pipe."""

import json
import random
import re
import stat

import pytest
from click.testing import CliRunner

from terminals import (
    CTRL_C,
    CTRL_D,
    ENTER,
    FOREVER,
    HANG,
    THINKING,
    UP,
    Terminal,
    copy_model,
    pasted,
)
from vkq.cli import main
from vkq.cli.markdown import markdown_writer
from vkq.engine import Engine

NUMPY = "--backend", "numpy"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKQ_HISTORY", str(tmp_path / "state" / "history"))
    return tmp_path / "state" / "history"


def piped(model, *lines, options=()):
    arguments = ["chat", str(model), *NUMPY, "-n", "3", "--temperature", "0", *options]
    result = CliRunner().invoke(main, arguments, "\n".join(lines), catch_exceptions=False)
    assert result.exit_code == 0
    return result


def contents(path, role):
    return [each["content"] for each in json.loads(path.read_bytes()) if each["role"] == role]


def test_editing_and_a_history_that_survives_a_restart(model, tmp_path, history):
    with Terminal("chat", model, *NUMPY, answers=["yes"]) as terminal:
        terminal.say(pasted("one\n/exit\nthree"))
        terminal.say("never sent" + CTRL_C + "first\x1b\rsecond")
        assert terminal.say("/help")[0].startswith("/system")
        assert terminal.say("/hlep") == ["Error: there is no /hlep: /help lists the commands"]
        terminal.say("//help")
        terminal.say("/usr is what?")
        terminal.say("/save first.json")
        terminal.send(CTRL_D)
        assert terminal.finish() == 0
    sent = ["one\n/exit\nthree", "first\nsecond", "/help", "/usr is what?"]
    assert contents(tmp_path / "first.json", "user") == sent
    assert stat.S_IMODE(history.stat().st_mode) == 0o600

    with Terminal("chat", model, *NUMPY, answers=["no"]) as terminal:
        terminal.say(UP * 2)
        terminal.say("/save second.json")
    assert contents(tmp_path / "second.json", "user") == ["/usr is what?"]


def test_answers_are_markdown_and_can_be_stopped(tmp_path):
    model = copy_model(tmp_path / "model", THINKING)
    code = [f"line {n}" for n in range(30)]  # taller than the screen
    answers = [
        "## Title\n\nA **bold** List<int>,\nand a verse\n\n- one\n- two\n\n"
        + "\n".join(["```", *code, "```", "", "[link](http://a/b) \x1b]0;x <http://c/%1b]0;y>"]),
        "<think>\nLet me *see*\x1b\n</think>\n\nHalf an answer" + HANG,
        "So it goes. " + FOREVER,
    ]
    with Terminal("chat", model, *NUMPY, answers=answers) as terminal:
        *shown, _ = terminal.say("a")
        assert [line.strip() for line in shown if line] == [
            *("Title", "A bold List<int>,", "and a verse", "• one", "• two", *code),
            r"link (http://a/b) \x1b]0;x http://c/\x1b]0;y (http://c/%1b%5D0;y)",
        ]
        assert set(code) <= set(shown)  # with no margin, so that it can be copied
        assert "\x1b[1mbold" in terminal.raw and "\x1b]" not in terminal.raw

        terminal.send("b" + ENTER)
        terminal.wait_for("Half an answer")  # so it is drawn before it ends
        assert terminal.lines[-4:] == ["> b", r"Let me *see*\x1b", "", "Half an answer"]
        assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", terminal.raw)) == r"Let me *see*\x1b"
        terminal.send(CTRL_C)
        assert "keeps repeating itself" in terminal.say("c")[-2]
        assert terminal.lines.count("Half an answer") == 1
        terminal.say("/save chat.json")
    first, second, third = contents(tmp_path / "chat.json", "assistant")
    assert (first, second) == (answers[0], "Half an answer")
    assert len(third) < 1200


@pytest.mark.parametrize("seed", range(8))
def test_markdown_loses_no_word_and_does_not_depend_on_the_pieces(seed, capsys):
    source = random.Random(seed)
    blocks = ["@ @\n@", "## @", "1. @\n\n2. @\n   - @", "> @", "<@> *@*", "@\n---"]
    blocks += ["```py\n@\n\n    @\n```", "| @ | @ |\n|---|---|\n| @ | @ |"]
    words = iter(range(999))
    text = re.sub("@", lambda _: f"w{next(words)}x", "\n\n".join(source.choices(blocks, k=8)))

    def drawn(pieces):
        with markdown_writer() as write:
            for piece in pieces:
                write(piece)
        return [line for line in capsys.readouterr().out.splitlines() if line]

    whole = drawn([text])
    assert drawn(text) == whole
    assert re.findall(r"w\d+x", "".join(whole)) == re.findall(r"w\d+x", text)


@pytest.mark.parametrize(
    "text",
    [
        "42.",
        "-",
        "2*3*4 = 24, (a)*(b)*(c) and x**2 + y**2",
        "Call __init__, then rm *.py src/*.c",
        r"\(x\) in C:\dir\_x &amp; \\host",
        "See [1].\n[1]: https://example.com/a",
        "[Answer]: yes",
        "3. c\n7. g",
        "| a | b |\n|---|---|\n| x | y | extra |",
        f"| a | b |\n|---|---|\n| {'1' * 60} |\n| c | {'2' * 60} |",
    ],
)
def test_markdown_does_not_change_what_an_answer_says(text, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with markdown_writer() as write:
        for piece in f"**Note:** (*a*) ***b***\n\n{text}\n":
            write(piece)
    assert capsys.readouterr().out.strip() == f"Note: (a) b\n\n{text}"


def test_a_loaded_conversation_goes_on_as_the_saved_one_would(model, tmp_path):
    piped(model, "/system be brief", "sky", "/save a b.json", "air", "/save whole.json")
    piped(model, "/system other", "sea", "/load 'a b.json'", "air", "/save again.json")
    assert contents(tmp_path / "whole.json", "system") == ["be brief"]
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "whole.json").read_bytes()


def test_the_system_message_is_shown_set_and_dropped(model):
    lines = "/system", "a", "/clear", "/system default", "/system", "a"
    said = piped(model, *lines, options=["--system", "be very brief"]).stderr
    assert re.search("be very brief.*the model's own", said, re.DOTALL)
    with_one, without = map(int, re.findall(r"Prompt: (\d+)", said))
    assert with_one > without


def test_think_switches_what_the_template_is_told(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "stream", lambda engine, request: (t for t in request.tokens))
    thinker = copy_model(tmp_path / "thinker", THINKING.replace("<think></think>", "off"))
    steps = "/think", "/think", "/think high", "/think hard", "/think off"
    lines = [line for step in steps for line in (step, "/clear", "a")]
    result = piped(thinker, "a", *lines)
    assert result.stdout.split() == ["a", "a", "off", "a", *["a", "high"] * 2, "a", "off"]
    assert "not 'hard'" in result.stderr
    assert "no switch for thinking" in piped(model, "/think").stderr


def test_forgotten_turns_are_still_saved(model, tmp_path):
    said = piped(model, *"abcdef", "/save all.json", options=["-c", "64"]).stderr
    assert "forgotten" in said
    assert contents(tmp_path / "all.json", "user") == list("abcdef")


def test_a_very_long_conversation_is_loaded_and_its_newest_turns_are_kept(model, tmp_path):
    turn = [{"role": "user", "content": "#" * 20}, {"role": "assistant", "content": "#" * 20}]
    (tmp_path / "long.json").write_text(json.dumps(turn * 2000))
    said = piped(model, "/load long.json", "a", options=["-c", "256"]).stderr
    (length,) = map(int, re.findall(r"Prompt: (\d+)", said))
    assert 256 - 3 - 100 < length <= 256 - 3


def test_a_bad_file_loses_nothing(model, tmp_path):
    files = {"notes.txt": "mine", "list.json": '[{"role": "user"}]'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    mistakes = {
        "/save notes.txt": "not a saved conversation",
        "/save list.json": "not a saved conversation",
        "/save .": "not a saved conversation",
        "/save notes.txt/inside": "cannot write",
        "/save a\0b": "null character",
        "/save": "name a file",
        "/load absent": "No such file",
        "/load notes.txt": "not JSON",
        "/load list.json": "list of messages",
    }
    said = piped(model, "a", "/save kept", *mistakes, "/unknown", "/save kept").stderr
    for error, wanted in zip(re.findall("Error: .*", said), mistakes.values(), strict=True):
        assert wanted in error
    assert {name: (tmp_path / name).read_text() for name in files} == files
    assert contents(tmp_path / "kept", "user") == ["a", "/unknown"]  # a script makes no typos
