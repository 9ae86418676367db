"""How many tokens an MTP head or a draft model should draft in each cycle, if any."""

from collections import defaultdict, deque
from statistics import median_low

from vkq.dispatch.footprint import device_bytes
from vkq.engine.speculation import FIXED_COSTS, MARGIN, MIN_STEPS
from vkq.graph.graph import Graph
from vkq.graph.ops import ExpertMatmul, Linear

_DRAFTS = (1, 3, 7)  # with the last token, they fill a recorded step
_PRIOR_ODDS, _PRIOR_WEIGHT, _MAX_WEIGHT = 0.75, 4, 48  # weights are in observations
_LEAST_ROW_COST = 0.1  # in plain steps. An untimed cycle is taken to be so cheap, and gets tried.
# Bad odds and slow timings fade by this much with each step, so that drafts are tried again.
_DECAY = 0.001
_RECOVERED = 0.7  # a cycle that takes this share of its former time ends a slow spell for all sizes
_BAND = 2048  # positions. Timings hold within this, and then within each doubling of the context.


class Odds:
    """The chance that the drafter gets the next token of one text right."""

    def __init__(self) -> None:
        self.drafts = 0  # the policy's last choice
        self._chance, self._weight = _PRIOR_ODDS, _PRIOR_WEIGHT

    def expected(self, drafts: int) -> float:
        """The tokens that a cycle is expected to give."""
        return sum(self._chance**count for count in range(drafts + 1))

    def score(self, drafts: int, accepted: int) -> None:
        """Takes in a cycle, or with no drafts a plain step."""
        for right in [True] * accepted + [False] * (accepted < drafts):
            self._weight = min(self._weight + 1, _MAX_WEIGHT)
            self._chance += (right - self._chance) / self._weight
        if not drafts:
            self._weight = max(self._weight - 1, _PRIOR_WEIGHT)
            self._chance += _DECAY * (_PRIOR_ODDS - self._chance)


class _Timings:
    """The seconds of the latest cycles, by their number of drafts. A plain step has none."""

    def __init__(self) -> None:
        self.seconds = {drafts: deque[float](maxlen=3 if drafts else 9) for drafts in (0, *_DRAFTS)}
        self.count, self.timed_at = 0, dict.fromkeys(_DRAFTS, 0)


class CyclePolicy:
    """Chooses the most tokens for the time. With `always`, a plain step is not among the choices.

    `draft_cost` is that of one draft, in plain steps.
    """

    def __init__(self, draft_cost: float, always: bool) -> None:
        self._draft_cost, self.always = draft_cost, always
        self._bands: dict[int, _Timings] = defaultdict(_Timings)

    def took(self, position: int, drafts: int, seconds: float) -> None:
        timings = self._at(position)
        if drafts and seconds < _RECOVERED * min(timings.seconds[drafts], default=0):
            for size in _DRAFTS:
                timings.seconds[size].clear()
        timings.seconds[drafts].append(seconds)
        timings.count += 1
        timings.timed_at[drafts] = timings.count

    def choose(self, odds: Odds, position: int, max_rows: int, repeatable: bool) -> int:
        """The drafts of the next cycle. A `repeatable` choice depends on nothing but the text."""
        if repeatable:
            costs = {n: FIXED_COSTS[n + 1] + n * self._draft_cost for n in _DRAFTS}
        else:
            costs = self._timed_costs(self._at(position))
        rates = {n: odds.expected(n) / cost for n, cost in costs.items() if n < max_rows}
        if not (rates and self.always):
            rates[0] = 1.0
        # A change wastes the work that the device has done ahead, but that excuses no loss.
        if rates.get(odds.drafts, 0) >= rates.get(0, 1e-9):
            rates[odds.drafts] *= MARGIN
        odds.drafts = max(rates, key=rates.__getitem__)
        return odds.drafts

    def _timed_costs(self, timings: _Timings) -> dict[int, float]:
        steps, costs = timings.seconds[0], dict[int, float]()
        if len(steps) < MIN_STEPS:
            return costs
        for drafts in _DRAFTS:
            cost, seconds = (
                1 + drafts * (_LEAST_ROW_COST + self._draft_cost),
                timings.seconds[drafts],
            )
            if len(seconds) > 1:  # one slow timing is not believed, as a first run is often slow
                timed = median_low(seconds) / max(median_low(steps), 1e-9)
                faded = timed - _DECAY * (timings.count - timings.timed_at[drafts])
                cost = max(faded, min(timed, cost))
            costs[drafts] = max([cost, *costs.values()])
        return costs

    def _at(self, position: int) -> _Timings:
        return self._bands[(position // _BAND).bit_length()]


def draft_cost(graph: Graph) -> float:
    """The weights that a draft reads, over those that a plain step reads."""

    def read(graph: Graph) -> float:
        return sum(
            device_bytes(op.projection)
            * (op.experts.used / op.experts.count if isinstance(op, ExpertMatmul) else 1)
            for op in (*graph.body.find(Linear), *graph.head.find(Linear))
        )

    return read(graph.drafter.graph) / read(graph) if graph.drafter else 0.0
