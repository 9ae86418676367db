"""Notices an answer that has fallen into a loop."""

import re

_MIN_LENGTH = 1000  # characters that must repeat; a chorus or a row of zeros is shorter
_MIN_REPEATS = 4
_WINDOW = 16384  # characters kept, which bounds the longest loop
_STRIDE = 64  # characters between checks
_LIST_NUMBER = re.compile(r"^ *\d+[.)] ", re.MULTILINE)


class RepetitionDetector:
    def __init__(self) -> None:
        self._text, self._unchecked = "", 0

    def push(self, piece: str) -> bool:
        """Whether the text now ends in one passage, said over and over."""
        self._text += piece
        self._unchecked += len(piece)
        if self._unchecked < _STRIDE:
            return False
        self._text, self._unchecked = self._text[-_WINDOW:], 0
        text = _LIST_NUMBER.sub("", self._text)  # a looping list still counts on
        # The period is the distance to the last place where the same ending stands.
        earlier = text.rfind(text[-_MIN_LENGTH:], 0, -1)
        period = len(text) - _MIN_LENGTH - earlier
        return earlier >= 0 and text.endswith(text[-period:] * _MIN_REPEATS)
