"""Tokenizes a long text piece by piece. All at once, that takes 100 bytes for each character."""

from collections.abc import Iterable, Iterator

from vkq.text.tokenizer import Tokenizer

_REACH = 1024  # characters on each side of a cut that may bear on the tokens there
_TRIES = 64


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[int]:
    """The ids that `encode` gives for the pieces joined. They are read only as they are needed."""

    def encode(text: str) -> list[int]:
        ids = tokenizer.encode(text)
        return ids if tokenizer.eos_id is None else ids[:-1]

    text, given, wanted = "", 0, 4 * _REACH  # so many of the ids of `text` have been yielded
    for piece in pieces:
        if len(text := text + piece) < wanted:
            continue
        ids, wanted = encode(text), 2 * len(text)
        # The text can start afresh a little before a cut, if that changes no token after the cut.
        for cut in range(len(text) - _REACH, len(text) - _REACH - _TRIES, -1):
            before, both = encode(text[cut - _REACH : cut]), encode(text[cut - _REACH :])
            after = both[len(before) :]
            if after and both == before + after and ids[-len(after) :] == after:
                yield from ids[given : -len(after)]
                text, given, wanted = text[cut - _REACH :], len(before), 4 * _REACH
                break
    yield from tokenizer.encode(text)[given:]
