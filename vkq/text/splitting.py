"""How each family of byte-level tokenizers splits text before BPE, under llama.cpp's names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    nfc: bool = False
    adds_bos: bool = False  # where a GGUF file does not say


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN35 = (  # as Qwen2, but combining marks belong to words
    rf"(?i:{_CONTRACTION})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_GPT4O = (
    rf"(?:{_CASED_WORD})(?i:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)

_DEEPSEEK_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
# DeepSeek LLM's words are of the letters that have a case, but for these.
_DEEPSEEK_LEFT_OUT = (
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab6f}\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_LEFT_OUT}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
)

_FAMILIES = {
    ("gpt-2",): Splitting((_GPT2,)),
    ("olmo", "mpt"): Splitting((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact", "command-r"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon_e", "lfm2"): Splitting(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): Splitting((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_QWEN2,), nfc=True),
    ("qwen35",): Splitting((_QWEN35,)),  # llama.cpp's test vectors are not normalized
    ("gpt-4o", "llama4"): Splitting((_GPT4O,)),
    ("tekken",): Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    ("deepseek-llm",): Splitting(_DEEPSEEK_LLM),
    ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
    ("deepseek-v3",): Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names}
