import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from gguf_files import (
    TEXTS,
    bpe_metadata,
    llama3_pattern,
    split_by,
    train_bpe,
    train_sentence_piece,
    write_gguf,
)
from tiny_models import CHAT_TEMPLATE
from vkq.checkpoints.gguf.parts import open_part
from vkq.checkpoints.gguf.vocabulary import read_tokenizer
from vkq.checkpoints.safetensors.tokenizer_files import tokenizer_files
from vkq.errors import ModelError
from vkq.models import open_checkpoint

MIXTURES = st.lists(st.sampled_from(sorted({*"".join(TEXTS), "the", "    ", "123", "'s"})))
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def from_file(tmp_path_factory):
    def read(metadata, **changes):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        path = write_gguf(tmp_path_factory.mktemp("tokenizer") / "model.gguf", metadata, {})
        return read_tokenizer(open_part(path).metadata)

    return read


@pytest.fixture(scope="module")
def small():
    return bpe_metadata(train_bpe(split_by(llama3_pattern())), "llama-bpe")


def assert_same_ids(tokenizer, oracle):
    @given(MIXTURES.map("".join))
    def on_mixtures(text):
        assert tokenizer.encode(text) == oracle(text)

    for text in TEXTS:
        assert tokenizer.encode(text) == oracle(text)
    on_mixtures()


@pytest.mark.parametrize(
    ("model", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_real_tokenizers_give_the_originals_ids(from_file, model, pre):
    # AutoTokenizer would put GPT-2's splitting in place of the one in SmolLM2's tokenizer.json.
    original = PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer = from_file(bpe_metadata(original, pre))
    assert_same_ids(tokenizer, original.encode)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    if original.chat_template:
        assert original.eos_token_id in tokenizer.stop_ids
        messages = [{"role": "user", "content": text} for text in TEXTS]
        ids = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert tokenizer.encode_chat(messages) == ids


@pytest.mark.parametrize(
    "pre", ["llama-bpe", "qwen2", "qwen35", "tekken", "dbrx", "olmo", "gpt-4o", "lfm2"]
)
def test_each_kind_of_splitting(from_file, pre):
    if pre == "olmo":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        splitter = split_by(GGUF_PRE_TOKENIZER_SPLITS[pre])
    normalizer = normalizers.NFC() if pre in ("qwen2", "olmo") else None
    original = train_bpe(splitter, normalizer, ignore_merges=pre in ("llama-bpe", "tekken", "lfm2"))
    assert_same_ids(from_file(bpe_metadata(original, pre), add_bos_token=False), original.encode)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-llm", "Ü|ber| |ქა|.|x|_(|y|)| |12345|天空あ|\n|\n| a"),
        ("deepseek-coder", "Über| |ქა|.|x|_(|y|)| |1|2|3|4|5|天空あ|\n|\n| a"),
        ("deepseek-v3", "Über| ქა|.x|_(|y|)| |123|45|天空あ|\n\n| a"),
    ],
)
def test_deepseeks_splitting(from_file, small, pre, words):
    """No library at hand has these patterns, so the cuts are pinned. llama.cpp makes the same."""
    core, text = from_file(small, pre=pre).copy_of_core(), words.replace("|", "")
    assert (
        "|".join(text[slice(*span)] for _, span in core.pre_tokenizer.pre_tokenize_str(text))
        == words
    )


def test_an_added_letter_is_text_and_not_a_byte(from_file, small):
    types = list(small["tokenizer.ggml.token_type"])
    types[index := small["tokenizer.ggml.tokens"].index("ü")] = 4  # as in DeepSeek's vocabularies
    tokenizer = from_file(small, token_type=types, pre="deepseek-llm")
    ids = tokenizer.encode("für café")
    assert index in ids and tokenizer.decode(ids) == "für café"


def test_gemma_4_gives_the_ids_of_transformers(from_file):
    core = Tokenizer(models.BPE())
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special + fallback, show_progress=False
    )
    core.train_from_iterator(
        [text.replace(" ", "▁") for text in TEXTS if "天" not in text], trainer
    )
    model = json.loads(core.to_str())["model"]
    original = GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), add_bos_token=True)
    tokenizer = from_file(bpe_metadata(original, None), model="gemma4", add_bos_token=False)
    assert_same_ids(tokenizer, original.encode)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_llama_3_takes_a_whole_word_that_no_merge_makes(from_file, small):
    tokens = [*small["tokenizer.ggml.tokens"], "zyx"]
    changes = {"tokens": tokens, "token_type": None, "add_bos_token": False}
    assert from_file(small, **changes).encode("zyx") == [len(tokens) - 1]
    assert len(from_file(small, **changes, pre="dbrx").encode("zyx")) == 3


@pytest.mark.parametrize("prefix", [True, False])
def test_sentence_piece_gives_the_originals_ids(from_file, prefix):
    original = sentencepiece.SentencePieceProcessor(model_proto=train_sentence_piece(prefix))
    ids = range(original.vocab_size())
    kinds = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte}
    tokenizer = from_file(
        {},
        model="llama",
        tokens=[original.id_to_piece(i) for i in ids],
        scores=[original.get_score(i) for i in ids],
        token_type=[next((kind for kind, test in kinds.items() if test(i)), 1) for i in ids],
        add_space_prefix=None if prefix else False,
    )
    assert_same_ids(tokenizer, lambda text: original.encode(text, add_bos=True))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    assert tokenizer.encode("<s>the</s>") == original.encode("the", add_bos=True, add_eos=True)
    assert tokenizer.stop_ids == {2}


def test_runs_of_spaces_that_share_a_score_grow_from_the_left(from_file):
    runs = ["▁" * length for length in range(1, 17)]  # as in Llama 2
    tokens = ["<unk>", "<s>", "</s>", *runs]
    tokenizer = from_file({}, model="llama", tokens=tokens, scores=[-1e9] * len(tokens))
    assert [len(tokens[i]) for i in tokenizer.encode(" " * 36)[1:]] == [16, 16, 5]


def test_there_is_at_most_one_bos(from_file, small):
    metadata = small | {"tokenizer.chat_template": "{{ bos_token }}" + CHAT_TEMPLATE}
    tokenizer = from_file(metadata)
    for ids in tokenizer.encode("a"), tokenizer.encode("<s>a"), tokenizer.encode_chat(HELLO):
        assert (ids[0], ids.count(0)) == (0, 1)
    assert 0 not in from_file(metadata, add_bos_token=False).encode("a")
    assert 0 not in from_file(metadata, pre="qwen2").encode("a")


@pytest.mark.parametrize("opening", ["{{ bos_token }}", "  {% set unused = 1 %}\n"])
def test_a_chat_has_one_bos_whatever_its_template_and_once_saved(
    from_file, small, tmp_path, opening
):
    metadata = small | {"tokenizer.chat_template": opening + CHAT_TEMPLATE}
    tokenizer = from_file(metadata, add_eos_token=True)
    ids = tokenizer.encode_chat(HELLO)
    assert (ids[0], ids.count(0), tokenizer.encode("a")[::2]) == (0, 1, [0, 1])
    assert (0 in from_file(metadata, add_bos_token=False).encode_chat(HELLO)) == ("bos" in opening)

    for name, text in (tokenizer_files(tokenizer) | {"config.json": "{}"}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    saved, oracle = open_checkpoint(tmp_path).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    assert saved.encode_chat(HELLO) == ids
    assert oracle.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False) == ids
    assert saved.encode("a") == oracle.encode("a") == tokenizer.encode("a")


@pytest.mark.parametrize(
    ("endings", "others"),
    [
        (
            ["<|end|>", "<EOT>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<|file_sep|>"],
            ["<|fim_middle|>"],
        ),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<turn|>", "<eos>", "<|tool_response>"], ["<|turn>"]),
    ],
)
def test_generation_ends_where_llama_cpps_does(from_file, small, endings, others):
    tokens = [*small["tokenizer.ggml.tokens"], *others, *endings]
    tokenizer = from_file(small, tokens=tokens, token_type=None, eos_token_id=len(tokens) - 1)
    html = set() if "<turn|>" in endings else {"</s>"}
    assert {tokens[index] for index in tokenizer.stop_ids} == {*endings, *html}
    assert tokenizer.encode(endings[0]) == [0, tokens.index(endings[0])]


def test_a_key_may_name_a_fill_in_ending(from_file, small):
    assert from_file(small, fim_rep_token_id=40).stop_ids == {1, 40}


def test_sampling_defaults_come_from_the_file(from_file, small, caplog):
    keys = {"temp": 0.5, "top_k": 20, "top_p": 7.0, "penalty_repeat": 1.25, "mirostat": 2}
    tokenizer = from_file(small | {f"general.sampling.{key}": v for key, v in keys.items()})
    assert tokenizer.defaults.sampling == {"temperature": 0.5, "top_k": 20, "repeat_penalty": 1.25}
    assert "top_p = 7.0" in caplog.text and "sets general.sampling.mirostat," in caplog.text


def test_added_tokens_stay_whole_and_only_control_tokens_are_hidden(from_file, small):
    tokens = [*small["tokenizer.ggml.tokens"], "<think>", "<|im_end|>", "<done>"]
    think, end, done = range(len(tokens) - 3, len(tokens))
    types = [*small["tokenizer.ggml.token_type"], 4, 3, 3]
    metadata = small | {"tokenizer.chat_template": "{{ messages[0].content }}"}
    tokenizer = from_file(metadata, tokens=tokens, token_type=types, eot_token_id=done)
    assert tokenizer.encode("<think><|im_end|>") == [0, think, end]
    assert tokenizer.decode([0, think, end]) == "<think>"
    assert tokenizer.stop_ids == {1, end, done}
    assert end not in tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}])


def test_a_familys_role_tokens_swallow_the_whitespace_after_them(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "<end_of_turn>", "▁", "\n", "a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 3, 3, 1, 1, 1]}
    path = write_gguf(tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})
    metadata = open_part(path).metadata
    assert read_tokenizer(metadata).encode("<|user|>\na") == [1, 3, 5, 6, 7]
    tokenizer = read_tokenizer(metadata, rstrip_tokens=("<|user|>",))
    assert tokenizer.encode("<|user|>\na") == [1, 3, 5, 7]
    assert tokenizer.stop_ids == {2, 4}


def test_the_template_is_sandboxed(from_file, small):
    tokenizer = from_file(small | {"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"})
    with pytest.raises(ModelError, match="unsafe"):
        tokenizer.encode_chat(HELLO)


def test_guesses_and_omissions_are_reported(from_file, small, caplog):
    tokenizer = from_file(small, pre=None, merges=[*small["tokenizer.ggml.merges"], "z zz", "z"])
    assert "using gpt-2" in caplog.text
    assert "leaving out 2 merges" in caplog.text
    assert tokenizer.encode(TEXTS[4]) == from_file(small, pre="gpt-2").encode(TEXTS[4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"pre": "chameleon"}, "pre-tokenizer 'chameleon'"),
        ({"tokens": None}, "no tokenizer.ggml.tokens"),
        ({"tokens": [1, 2]}, "tokens .* a list of strings"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"token_type": [1]}, "token_type .* a number for each"),
        ({"model": "llama", "scores": "high"}, "scores .* a number for each"),
        ({"eos_token_id": "two"}, "eos_token_id .* an integer"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused(from_file, small, changes, message):
    with pytest.raises(ModelError, match=message):
        from_file(small, **changes)
