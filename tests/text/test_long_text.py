"""A text that is read and tokenized in pieces gives the tokens of the whole."""

import io
import random

import pytest
from tokenizers import Tokenizer as Core
from tokenizers import models, normalizers, pre_tokenizers, trainers

from commands import result_of
from environment import DATA, ROOT
from vkq.cli import terminal
from vkq.errors import InputError
from vkq.text.long_text import encode_pieces
from vkq.text.tokenizer import Tokenizer

PROSE = (ROOT / "LICENSE").read_text()
PARTS = [
    PROSE,
    "a" * 5001,
    " " * 3001,
    "天地玄黄宇宙" * 900,
    "1234567" * 700,
    "x</s>" * 900,
    "\n" * 7,
]


def trained(kind):
    core = Core(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # as SentencePiece: a space leads, and nothing parts the words
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
        )
    lines = [line[:200] for part in PARTS for line in part.splitlines(keepends=True)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False
    )
    core.train_from_iterator(lines, trainer)
    return Tokenizer(core, 0, frozenset(), None, eos_id=None if kind == "bytes" else 1)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_pieces_give_the_ids_of_the_whole(kind):
    tokenizer, rng = trained(kind), random.Random(0)
    for count in 0, 1, 7, 7:
        text, size = "".join(rng.sample(PARTS, count)), rng.randrange(1000, 6000)
        pieces = (text[at : at + size] for at in range(0, len(text), size))
        assert list(encode_pieces(tokenizer, pieces)) == tokenizer.encode(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piece_may_end_inside_a_character_or_a_line_end(monkeypatch, encoding):
    monkeypatch.setattr(terminal, "_PIECE_BYTES", 5)
    text = "é\r\n天\r\r\n😀" * 9 + "\r"
    pieces = terminal.decode_pieces(io.BytesIO(text.encode(encoding)))
    assert "".join(pieces) == text.replace("\r\n", "\n")
    with pytest.raises(InputError, match="at byte 12"):
        list(terminal.decode_pieces(io.BytesIO("天天天天".encode() + b"\xff")))


@pytest.mark.parametrize("command", ["perplexity MODEL", "compare MODEL MODEL --text"])
def test_a_few_chunks_need_only_the_start_of_a_file(tmp_path, command):
    words = [DATA / "saved-v1" if word == "MODEL" else word for word in command.split()]
    (tmp_path / "short").write_text(PROSE)
    (tmp_path / "long").write_bytes(PROSE.encode() * 100 + b"\xff is no text, but is never read")
    short, long = (
        result_of(*words, tmp_path / name, "--chunks", 2, "--context", 32, "--backend", "numpy")
        for name in ("short", "long")
    )
    assert short == long
