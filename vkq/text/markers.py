"""The markers that part an answer into thoughts, text and tool calls."""

from collections.abc import Iterable, Mapping

_FIRST_SURROGATE = 0xD800


class Markers:
    """Tells a marker's token from ordinary text that only spells it.

    In the text that parsers read, such a token is one lone surrogate, which no decoder produces.
    A marker that has no token of its own stays as it is spelled.
    """

    def __init__(self, markers: Iterable[str], added_tokens: Mapping[str, int]) -> None:
        spellings = sorted({marker for marker in markers if marker in added_tokens})
        self._codes = {one: chr(_FIRST_SURROGATE + index) for index, one in enumerate(spellings)}
        self._spellings = {ord(code): spelling for spelling, code in self._codes.items()}
        self.code_of_token = {added_tokens[one]: code for one, code in self._codes.items()}

    def encode(self, text: str) -> str:
        """The text as a parser sees it, if the model writes each marker as its token."""
        for spelling, code in self._codes.items():
            text = text.replace(spelling, code)
        return text

    def spell(self, text: str) -> str:
        return text.translate(self._spellings)
