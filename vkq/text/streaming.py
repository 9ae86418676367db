"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Collection, Sequence

_BROKEN = "\ufffd"  # what a decoder gives for bytes that are not a character, or not yet
_CHARACTER_TOKENS = 4  # a character is at most four bytes, so at most four tokens
_MAX_WINDOW = 16


class Detokenizer:
    """Decodes a short window of the latest tokens, and gives out what the newest one adds.

    A token cannot be decoded alone: it may hold part of a character, and SentencePiece decoders
    drop the space that opens a text. So the window begins with tokens that were already given out.
    A last character that never gets the rest of its bytes is never given out.
    """

    _text: str  # the window's text
    _given: int  # characters of that text that are out already
    _old: int  # tokens of the window that are only there as context

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int] = ()) -> None:
        """`prompt` is the text that the tokens continue, if they continue one."""
        self._decode = decode
        self._window: list[int] = []
        for length in range(1, min(len(prompt), _MAX_WINDOW // 2) + 1):
            text = decode(list(prompt[-length:]))
            if text and _BROKEN not in text:
                self._window = list(prompt[-length:])
                break
        self._restart(self._window)

    def push(self, token: int) -> str:
        text = self._decode([*self._window, token])
        if text == self._text and not self._decode([token, token]):
            return ""  # a token with no text, such as a special one, would crowd out the context
        self._window.append(token)
        self._text = text
        if not text.endswith(_BROKEN):
            piece = text[self._given :]
            self._restart(self._window[self._old :])
        elif len(self._window) > _MAX_WINDOW:
            # Invalid bytes, or tokens that all end inside a character. Only the last can mend.
            piece = text[self._given : -1]
            self._restart(self._window[-_CHARACTER_TOKENS:])
            self._given -= 1
        else:
            piece = text.rstrip(_BROKEN)[self._given :]
            self._given += len(piece)
        return piece

    def _restart(self, window: list[int]) -> None:
        self._window = window
        self._old = len(window)
        self._text = self._decode(window)
        self._given = len(self._text)


class StopFilter:
    """Passes text on up to the first stop string, holding back any end that may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = max(0, len(text) - self._longest + 1)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back, now that it cannot become a stop string."""
        return self._held


class Answer:
    """The text of one generation, and why it ended."""

    def __init__(self, text: Detokenizer, stops: Sequence[str], stop_ids: Collection[int]) -> None:
        self.generated = 0  # tokens, the end token included
        self.decoded = 0  # characters, with those that are held back or cut off
        self.stopped = False  # by the end token or a stop string
        self._text = text
        self._filter = StopFilter(stops)
        self._stop_ids = stop_ids

    def push(self, token: int) -> str:
        self.generated += 1
        if token in self._stop_ids:
            self.stopped = True
            return self.finish()
        text = self._text.push(token)
        self.decoded += len(text)
        piece = self._filter.push(text)
        self.stopped = self._filter.stopped
        return piece

    def finish(self) -> str:
        """The text that is left when the tokens run out before any stop."""
        return self._filter.finish()
