"""Tokens to text, piece by piece."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from vkq.text.streaming import Answer, Detokenizer, StopFilter
from vkq.text.tokenizer import Tokenizer as TextTokenizer

quick = settings(deadline=None, derandomize=True, max_examples=200)
TEXTS = st.text("ab é漢🙂\n", max_size=40)


def sentencepiece():
    """Llama 2's kind: a space opens each text, and unknown characters fall back to bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "ab"] + [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


SENTENCEPIECE = sentencepiece()


def stream_bytes(chunks):
    """Each chunk is a token of a byte-level tokenizer. Also gives the longest decode."""
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return b"".join(chunks[i] for i in ids).decode(errors="replace")

    detokenizer = Detokenizer(decode)
    return [detokenizer.push(i) for i in range(len(chunks))], max(lengths)


def cut(whole, sizes):
    parts = []
    for size in sizes:
        parts.append(whole[:size])
        whole = whole[size:]
    return [*parts, whole]


@quick
@given(TEXTS, st.lists(st.integers(0, 5), max_size=80))
def test_characters_are_whole_and_prompt_however_tokens_cut_them(text, sizes):
    chunks = cut(text.encode(), sizes)
    pieces, _ = stream_bytes(chunks)
    for n in range(len(chunks) + 1):
        assert "".join(pieces[:n]) == b"".join(chunks[:n]).decode(errors="ignore")


@quick
@given(st.lists(st.binary(max_size=3), max_size=60))
def test_invalid_bytes_come_out_as_a_full_decode_gives_them(chunks):
    pieces, _ = stream_bytes([*chunks, b"."])
    assert "".join(pieces) == b"".join([*chunks, b"."]).decode(errors="replace")


@pytest.mark.parametrize(
    "chunks",
    [[b"a"] * 500, [b"\xff"] * 500, [b""] * 500, cut("漢".encode() * 500, [1] + [3] * 499)],
    ids=["plain", "invalid", "special", "straddling"],
)
def test_the_work_for_a_token_does_not_grow(chunks):
    pieces, longest = stream_bytes([*chunks, b"."])
    assert "".join(pieces) == b"".join([*chunks, b"."]).decode(errors="replace")
    assert longest < 20


@quick
@given(TEXTS, st.lists(st.integers(0, 99), max_size=6))
def test_sentencepiece_keeps_its_spaces(text, special_places):
    ids = SENTENCEPIECE.encode(text).ids
    for place in special_places:
        ids.insert(place % (len(ids) + 1), 0)
    detokenizer = Detokenizer(SENTENCEPIECE.decode)
    assert "".join(map(detokenizer.push, ids)) == text


@pytest.mark.parametrize("prompt", ["b", "b🙂", "b漢漢", "b "])
@pytest.mark.parametrize("rest", [" a", "é a"])
def test_a_continuation_joins_its_prompt(prompt, rest):
    before, whole = SENTENCEPIECE.encode(prompt).ids, SENTENCEPIECE.encode(prompt + rest).ids
    detokenizer = Detokenizer(SENTENCEPIECE.decode, before)
    assert "".join(map(detokenizer.push, whole[len(before) :])) == rest


@quick
@given(
    st.lists(st.text("abc", max_size=3), max_size=15),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_and_nothing_else_is_held(pieces, stops):
    stop_filter, seen, shown = StopFilter(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += stop_filter.push(piece)
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert stop_filter.stopped == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            return
        risky = [n for n in range(len(seen)) if any(s.startswith(seen[n:]) for s in stops)]
        assert shown == seen[: min(risky, default=len(seen))]
    assert shown + stop_filter.finish() == seen


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<turn>", "ab", 3),
        ("b<turn>", "a", 3),
        ("<turn><turn>c", "ab", 5),
        ("<turn>c", "ab", 5),
        ("d<end>", "abc", 7),
        ("bc", "a", 5),  # it does not spell the special token, so it does not see it
        ("turn", "abcd", 7),
        ("b<turn>x", "abcd", 7),
    ],
)
def test_a_stop_string_may_spell_special_tokens(stop, text, tokens):
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate("abcd")}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<turn>", "<end>"])
    tokenizer = TextTokenizer(core, None, frozenset({5}), None)
    answer, ids = Answer(tokenizer, [stop]), tokenizer.encode("ab<turn><turn>cd<end>")
    pieces = [answer.push(token) for token in ids if not answer.stopped]
    assert ("".join(pieces), answer.generated) == (text, tokens)
