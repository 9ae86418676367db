"""The vocabulary of a folder with no tokenizer.json. The older files leave much to a class."""

import base64
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import damaged, read_config, read_text
from vkq.checkpoints.safetensors import sentence_piece_model as spm
from vkq.errors import ModelError
from vkq.text import bpe
from vkq.text.splitting import SPLITTINGS, Splitting

VOCABULARY_FILES = ("tekken.json", "tokenizer.model", "vocab.json", "merges.txt")

_END = "<|endoftext|>"
# transformers' classes of byte-level tokenizers: how each splits, and its tokens unless named.
_BYTE_LEVEL = {
    "GPT2Tokenizer": ("gpt-2", {"bos_token": _END, "eos_token": _END, "unk_token": _END}),
    "Qwen2Tokenizer": ("qwen2", {"eos_token": _END, "unk_token": _END, "pad_token": _END}),
}
_CLASS_OF_MODEL = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_SPELLINGS = {"bos_token": ("<s>", "<bos>"), "eos_token": ("</s>", "<eos>")}

Vocabulary = tuple[tokenizers.Tokenizer, dict[str, str]]  # with its defaults for named tokens


def read_vocabulary(
    folder: Path, config: Config, settings: Config, listed: Mapping[int, AddedToken]
) -> Vocabulary | None:
    """The tokenizer that the files give, if there are any. `listed` has the added tokens."""
    model_type = config.text("model_type", "")
    kind = settings.text("tokenizer_class", config.text("tokenizer_class", ""))
    kind = kind.removesuffix("Fast") or _CLASS_OF_MODEL.get(model_type, "")
    if (folder / "tekken.json").exists():
        return _tekken(folder / "tekken.json")
    if (folder / "tokenizer.model").exists() and kind not in _BYTE_LEVEL:
        # Mistral's and Phi's folders name Llama's class too, but transformers does not use it.
        as_llama = kind == "LlamaTokenizer" and model_type == "llama"
        return _sentence_piece(folder / "tokenizer.model", settings, listed, as_llama)
    if (folder / "vocab.json").exists():
        return _byte_level(folder, settings, kind)
    return None


def _byte_level(folder: Path, settings: Config, kind: str) -> Vocabulary:
    if kind not in _BYTE_LEVEL:
        raise ModelError(
            f"vocab.json with tokenizer_class {kind!r} in {folder} is not supported: "
            "write a tokenizer.json with transformers' save_pretrained"
        )
    name, defaults = _BYTE_LEVEL[kind]
    ids, lines = read_config(folder / "vocab.json").values, read_text(folder / "merges.txt")
    merges = [line.partition(" ")[::2] for line in lines.splitlines() if " " in line]
    if merges and merges[0][0].startswith("#version"):
        del merges[0]
    if any(left + right not in ids for left, right in merges):
        raise damaged(folder / "merges.txt", "it makes tokens that vocab.json lacks")
    try:
        core = bpe.byte_level(ids, merges, SPLITTINGS[name])
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(folder / "vocab.json", error) from None
    if settings.flag("add_prefix_space", False):
        if name != "gpt-2":
            raise ModelError(f"add_prefix_space in {settings.source} is not supported: remove it")
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return core, defaults


def _sentence_piece(
    path: Path, settings: Config, listed: Mapping[int, AddedToken], as_llama: bool
) -> Vocabulary:
    model = spm.read_model(path)
    stored = {piece.text for piece in model.pieces}
    # A fine-tuned model may give a placeholder a new name.
    renamed = {i: token.content for i, token in listed.items() if token.content not in stored}
    pieces = [p._replace(text=renamed.get(i, p.text)) for i, p in enumerate(model.pieces)]
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    merges = bpe.merges_by_score({p.text: p.score for p in pieces if p.type == spm.NORMAL})
    unknown = next((piece.text for piece in pieces if piece.type == spm.UNKNOWN), None)
    prefix: bpe.SpacePrefix = "first"
    if not (settings.flag("add_prefix_space", True) if as_llama else model.adds_space):
        prefix = "never"
    elif settings.flag("legacy", not as_llama):
        prefix = "always" if as_llama else "each"
    core = bpe.sentence_piece(ids, merges, unknown, prefix)
    core.add_tokens(
        [
            AddedToken(piece.text, special=piece.type != spm.USER_DEFINED, normalized=False)
            for piece in pieces
            if piece.type in (spm.UNKNOWN, spm.CONTROL, spm.USER_DEFINED)
        ]
    )
    control = {piece.text for piece in pieces if piece.type == spm.CONTROL}
    named = {role: text for role, texts in _SPELLINGS.items() for text in texts if text in control}
    return core, named | ({"unk_token": unknown} if unknown else {})


def _tekken(path: Path) -> Vocabulary:
    """Mistral's file: the special tokens come first, and then byte strings in order of rank."""
    stored = read_config(path)
    config = stored.section("config")
    if not stored.values.get("special_tokens"):
        raise ModelError(
            f"{path} lists no special_tokens, which is not supported: "
            "write a tokenizer.json with transformers' save_pretrained"
        )
    count, size = config.count("default_num_special_tokens"), config.count("default_vocab_size")
    splitting = Splitting((config.text("pattern"),), whole_words=True)
    try:
        names = {entry["rank"]: entry["token_str"] for entry in stored.values["special_tokens"]}
        entries = stored.values["vocab"][: size - count]
        special = [names.get(i, f"<SPECIAL_{i}>") for i in range(min(count, len(entries)))]
        pieces = [bpe.spell_bytes(base64.b64decode(entry["token_bytes"])) for entry in entries]
        ids = {text: count + rank for rank, text in enumerate(pieces)}
        merges = bpe.merges_by_score({text: -index for text, index in ids.items()})
        core = bpe.byte_level(ids | {text: i for i, text in enumerate(special)}, merges, splitting)
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(path, repr(error)) from None
    core.add_special_tokens(special)
    named = {role: text for role, texts in _SPELLINGS.items() for text in texts if text in special}
    return core, named
