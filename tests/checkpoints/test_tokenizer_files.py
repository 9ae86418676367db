"""Folders whose tokens are in other files than tokenizer.json, against transformers."""

import base64
import json

import pytest
import sentencepiece
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from gguf_files import TEXTS, llama3_pattern, split_by, train_bpe, train_sentence_piece
from tiny_models import write_tokenizer
from vkq.checkpoints.safetensors.tokenizer_files import tokenizer_files
from vkq.models import open_checkpoint
from vkq.text.bpe import BYTE_OF_LETTER

MARKED = [*TEXTS, "a<tool>the <turn> sky<|endoftext|> b<pad><|im_end|>"]
TABLE = {
    "300": {"content": "<tool>", "special": False, "normalized": False},
    "301": {"content": "<turn>", "special": True, "lstrip": True, "rstrip": True},
}
ADDITIONS = {
    "a table": {"tokenizer_config": {"added_tokens_decoder": TABLE}},
    "added_tokens.json": {
        "added_tokens": {"<turn>": 301, "<tool>": 300},
        "special_tokens_map": {"eos_token": {"content": "<turn>"}},
    },
    "a list": {"tokenizer_config": {"additional_special_tokens": ["<turn>", "<tool>"]}},
    "an older list": {"special_tokens_map": {"additional_special_tokens": ["<turn>"]}},
    "names": {
        "tokenizer_config": {"pad_token": "<pad>", "extra_special_tokens": {"a_token": "<turn>"}}
    },
    "flags": {"tokenizer_config": {"add_bos_token": True, "add_eos_token": True}},
}


def write(folder, **files):
    for name, values in files.items():
        path = folder / f"{name}.json"
        before = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(before | values))


def write_older_files(folder, kind):
    write_tokenizer(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    write(folder, tokenizer_config={"tokenizer_class": kind})


def assert_as_in_transformers(folder):
    tokenizer, oracle = open_checkpoint(folder).tokenizer, AutoTokenizer.from_pretrained(folder)
    for text in MARKED:
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)
    assert oracle.eos_token_id in {None, *tokenizer.stop_ids}
    return tokenizer


@pytest.mark.parametrize("additions", ADDITIONS)
@pytest.mark.parametrize("kind", [None, "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_every_file_adds_its_tokens(tmp_path, kind, additions):
    write_older_files(tmp_path, kind) if kind else write_tokenizer(tmp_path)
    write(tmp_path, config={"model_type": "llama"}, **ADDITIONS[additions])
    tokenizer = assert_as_in_transformers(tmp_path)

    (saved := tmp_path / "saved").mkdir()
    for name, text in (tokenizer_files(tokenizer) | {"config.json": "{}"}).items():
        (saved / name).write_text(text, encoding="utf-8")
    assert open_checkpoint(saved).tokenizer.encode(MARKED[-1]) == tokenizer.encode(MARKED[-1])


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3"])
def test_the_vocabulary_and_merges_alone_suffice(tmp_path, model_type):
    write_older_files(tmp_path, "")
    (tmp_path / "tokenizer_config.json").unlink()
    write(tmp_path, config={"model_type": model_type})
    assert_as_in_transformers(tmp_path)


def test_a_post_processor_may_end_each_text(tmp_path):
    write_tokenizer(tmp_path)
    core = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    end = "<|im_end|>"
    core.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 2)])
    core.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": "llama"})
    assert assert_as_in_transformers(tmp_path).encode("a")[-1] == 2


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentence_piece_model_gives_that_librarys_ids(tmp_path, prefix):
    (tmp_path / "tokenizer.model").write_bytes(train_sentence_piece(prefix))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write(tmp_path, config={"model_type": "mistral"}, tokenizer_config=settings)
    write(tmp_path, added_tokens={"<tool>": 900})
    tokenizer = open_checkpoint(tmp_path).tokenizer
    oracle = sentencepiece.SentencePieceProcessor(model_proto=train_sentence_piece(prefix))
    for text in TEXTS:
        assert tokenizer.encode(text) == oracle.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.encode("<tool></s>")[-2:], tokenizer.stop_ids) == ([900, 2], {2})


def test_tekken_gives_the_ids_of_transformers(tmp_path):
    trained = train_bpe(split_by(llama3_pattern()))
    pieces = trained.convert_ids_to_tokens(range(2, len(trained)))
    encoded = [base64.b64encode(bytes(map(BYTE_OF_LETTER.get, piece))).decode() for piece in pieces]
    special = ["<unk>", "<s>", "</s>", "<turn>"]
    sizes = {"default_num_special_tokens": 9, "default_vocab_size": len(pieces)}
    tekken = {
        "config": {"pattern": llama3_pattern(), **sizes},
        "vocab": [{"rank": rank, "token_bytes": data} for rank, data in enumerate(encoded)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }
    write(tmp_path, config={"model_type": "mistral"}, tekken=tekken)
    assert assert_as_in_transformers(tmp_path).stop_ids == {2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", lambda: b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.model", lambda: train_sentence_piece()[:999], "is damaged"),
        ("tokenizer.model", lambda: train_sentence_piece(model_type="char"), "other than BPE"),
        ("vocab.json", lambda: b"{}", "tokenizer_class ''"),
        ("tekken.json", lambda: b"{}", "no special_tokens"),
    ],
)
def test_a_vocabulary_that_cannot_be_read_is_named(tmp_path, caplog, name, content, message):
    (tmp_path / name).write_bytes(content())
    write(tmp_path, config={"model_type": "llama"})
    assert open_checkpoint(tmp_path).tokenizer is None
    assert name in caplog.text and message in caplog.text
