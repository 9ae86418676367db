"""Prompt lookup: drafts tokens from an earlier match in the text, when verifying them pays."""

from collections import deque
from statistics import median_low

_NGRAM = 3  # tokens that must match before anything is guessed
_LONG_MATCH = 12
# A longer match is likelier to go on. Matches are pooled by length, and each pool starts here.
_POOL_OF_LENGTH = (0, 0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 3, 4)
_PRIOR_ODDS = (0.4, 0.5, 0.6, 0.7, 0.8)
_PRIOR_WEIGHT, _MAX_WEIGHT = 4, 32  # in observations

_VERIFY_ROWS = (4, 8, 16)  # verifying fills a recorded step: the last token, then the draft
_ASSUMED_VERIFY_COST = 2.0  # in plain steps, until the smallest size has been timed
_ASSUMED_COST_GROWTH = 1.3  # an untimed size's cost, over that of the size before it
MARGIN = 1.15  # for the noise in timings
MIN_STEPS = 3  # plain steps to time first, as they are the unit of every other cost
# A timing may have been bad luck. Each plain step takes this much off the cost of each size of
# draft, until that is timed again. So trying again costs under 1% of the time, all sizes together.
_COST_DECAY = 0.003
# Verifying runs other kernels than a plain step, whose rounding can tip a near-tie. So under a seed
# no timing may decide what is drafted, and these are the costs of so many rows, in plain steps.
FIXED_COSTS = {2: 1.35, 4: 1.7, 8: 1.9, 16: 3.5}


class Lookup:
    """Follows one text. Each guess is scored when the token comes, so learning costs no step."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # which grows
        self._seen = 0
        self._after: dict[tuple[int, ...], int] = {}  # the position after a gram's latest use
        self._source = 0  # the position of the token that is guessed to come next, if any
        self._matched = 0
        self._odds = list(_PRIOR_ODDS)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIOR_ODDS)

    def follow(self) -> bool:
        """Take in the new tokens. Returns whether there is a guess."""
        tokens = self._tokens
        if not self._seen:  # the prompt says nothing of how the model copies
            self._seen = len(tokens) - 1
            grams = zip(*(tokens[start:] for start in range(_NGRAM)), strict=False)
            self._after = dict(zip(grams, range(_NGRAM, len(tokens)), strict=False))
        for length in range(self._seen + 1, len(tokens) + 1):
            if self._source:
                self._score(tokens[self._source] == tokens[length - 1])
            gram = tuple(tokens[length - _NGRAM : length])
            if not self._source and gram in self._after and length > _NGRAM:
                self._start(self._after[gram], length)
            self._after[gram], self._seen = length, length
        return self._source > 0

    def expected(self, count: int) -> list[float]:
        """The tokens that verifying is expected to give, for drafts of 0 to `count` tokens."""
        totals, chance = [1.0], 1.0
        for matched in range(self._matched, self._matched + count):
            chance *= self._odds[_POOL_OF_LENGTH[min(matched, _LONG_MATCH)]]
            totals.append(totals[-1] + chance)
        return totals

    def draft(self, count: int) -> list[int]:
        """The next `count` guesses. A match that reaches the end of the text is repeated."""
        known = self._tokens[self._source : self._source + count]
        return (known * count)[:count]

    def _score(self, right: bool) -> None:
        pool = _POOL_OF_LENGTH[min(self._matched, _LONG_MATCH)]
        self._weights[pool] = min(self._weights[pool] + 1, _MAX_WEIGHT)
        self._odds[pool] += (right - self._odds[pool]) / self._weights[pool]
        self._source = self._source + 1 if right else 0
        self._matched += 1

    def _start(self, source: int, length: int) -> None:
        tokens, matched, max_match = self._tokens, _NGRAM, min(source, _LONG_MATCH)
        while matched < max_match and tokens[source - 1 - matched] == tokens[length - 1 - matched]:
            matched += 1
        self._source, self._matched = source, matched


def fixed_draft(lookup: Lookup, room: int, always: bool) -> list[int]:
    """The best draft by `FIXED_COSTS`. Unless `always`, none if plain steps would give more."""
    expected = lookup.expected(_VERIFY_ROWS[-1] - 1)
    rates = {rows: expected[rows - 1] / FIXED_COSTS[rows] for rows in _VERIFY_ROWS if rows <= room}
    rates[1] = 0.0 if always else MARGIN
    return lookup.draft(max(rates, key=rates.__getitem__) - 1)


class DraftPolicy:
    """Chooses a draft's length from what verifying costs on this device, in plain decode steps.

    The costs start as low guesses, so that each size gets tried, and are then measured.
    """

    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=15)  # seconds
        self._verifies = {rows: deque[float](maxlen=2) for rows in _VERIFY_ROWS}
        # A device that works ahead wastes a step when steady decoding stops.
        self._leaving = deque([0.5], maxlen=3)
        self._resuming = deque([0.0], maxlen=3)
        self._count = 0
        self._timed_at = dict.fromkeys(_VERIFY_ROWS, 0)

    def stepped(self, seconds: float) -> None:
        self._steps.append(seconds)
        self._count += 1

    def resumed(self, seconds: float) -> None:
        """Records the time of the first plain step after a draft was verified."""
        self._resuming.append(max(seconds / self._step() - 1, 0))

    def left(self, seconds: float) -> None:
        self._leaving.append(seconds / self._step())

    def verified(self, rows: int, seconds: float) -> None:
        self._verifies[rows].append(seconds / self._step())
        self._timed_at[rows] = self._count

    def best_draft(self, lookup: Lookup, room: int, steady: bool) -> list[int]:
        """The draft with the most tokens for its time; none if plain steps would give more."""
        if self._count < MIN_STEPS:
            return []
        expected = lookup.expected(_VERIFY_ROWS[-1] - 1)
        detour = median_low(self._leaving) + median_low(self._resuming) if steady else 0.0
        best, best_rate, assumed = 0, MARGIN, _ASSUMED_VERIFY_COST
        for rows, timed in self._verifies.items():
            # One slow timing is not believed, as a step's first run is often slow.
            cost = min(timed if len(timed) > 1 else [assumed, *timed])
            total, decay = cost + detour, _COST_DECAY * (self._count - self._timed_at[rows])
            rate = expected[rows - 1] / max(total - decay, min(total, _ASSUMED_VERIFY_COST))
            if rows <= room and rate > best_rate:
                best, best_rate = rows, rate
            if len(timed) < 2:  # short drafts find out first whether more rows are costly
                break
            assumed = cost * _ASSUMED_COST_GROWTH
        return lookup.draft(best - 1) if best else []

    def _step(self) -> float:
        return max(median_low(self._steps), 1e-9)
