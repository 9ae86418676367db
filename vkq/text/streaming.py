"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Mapping, Sequence

from vkq.text.tokenizer import Tokenizer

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
    """Passes text on up to the first stop string, holding back any end that may begin one.

    A special token adds no text, but a stop string that spells it out does see it.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.stop_string: str | None = None  # the one that was found
        self._stops = stops
        self._held = ""
        self._special: list[tuple[int, str]] = []  # offsets in the held text, and spellings

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        found, safe = [], len(text)
        for stop in self._stops:
            seen, offsets = self._as_seen_by(stop, text)
            if stop in seen:
                found.append((offsets[seen.index(stop)], stop))
            start = max(0, len(seen) - len(stop) + 1)
            while not stop.startswith(seen[start:]):
                start += 1
            safe = min(safe, offsets[start])
        if found:
            end, self.stop_string = min(found)
            self.stopped, self._held = True, ""
            return text[:end]
        self._held = text[safe:]
        self._special = [(at - safe, spelling) for at, spelling in self._special if at >= safe]
        return text[:safe]

    def push_special(self, spelling: str) -> str:
        if not any(spelling in stop for stop in self._stops):
            return ""
        self._special.append((len(self._held), spelling))
        return self.push("")

    def _as_seen_by(self, stop: str, text: str) -> tuple[str, Sequence[int]]:
        """The text with the special tokens that this stop spells, and each character's offset."""
        offsets = list(range(len(text) + 1))
        for at, spelling in reversed(self._special):
            if spelling in stop:
                text = text[:at] + spelling + text[at:]
                offsets[at:at] = [at] * len(spelling)
        return text, offsets

    def finish(self) -> str:
        """The text that was held back, now that it cannot become a stop string."""
        return self._held


class Answer:
    """The text of one generation, and why it ended."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """`prompt` is the text that the answer continues, if any. No `stops` means the model's.

        `markers` gives the text of tokens that are not to be decoded.
        """
        self._markers = tokenizer.shown_markers if markers is None else markers
        self.generated = 0  # tokens, the end token included
        self.decoded = 0  # characters, with those that are held back or cut off
        self.stopped = False  # by the end token or a stop string
        self._text = Detokenizer(tokenizer.decode, prompt)
        self._filter = StopFilter(stops or tokenizer.defaults.stops)
        self._stop_ids, self._special = tokenizer.stop_ids, tokenizer.special_tokens

    @property
    def stop_string(self) -> str | None:
        return self._filter.stop_string

    def push(self, token: int) -> str:
        self.generated += 1
        marker, piece = self._markers.get(token), ""
        if token in self._special and not marker:
            piece = self._filter.push_special(self._special[token])
        if token in self._stop_ids or self._filter.stopped:
            self.stopped = True
            return piece + self.finish()
        text = marker or self._text.push(token)
        self.decoded += len(text)
        piece += self._filter.push(text)
        self.stopped = self._filter.stopped
        return piece

    def finish(self) -> str:
        """The text that is left when the tokens run out before any stop."""
        return self._filter.finish()
