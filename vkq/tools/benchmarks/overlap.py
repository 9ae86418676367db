"""The experiments of `vkq bench overlap`: what is gained where independent work shares waves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vkq.backends.spirv.overlap import store_overlap, stored_overlap
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.waves import Wave
from vkq.errors import Error, InputError
from vkq.graph.graph import Graph
from vkq.tools.benchmarks import FOUR_PIPELINES
from vkq.tools.benchmarks.comparison import SERIAL, Comparison, Result
from vkq.tools.benchmarks.overlap_layers import in_groups, make_layers, pool_size
from vkq.tools.benchmarks.overlap_model import SEQUENCES, Case, ModelBench
from vkq.tools.profile.breakdown import time_waves
from vkq.tools.random_weights import Recipe

MAX_CONTEXT = 1024
_SIZES, _DEPTHS, _HEADLINE_SIZE = (1024, 2048, 4096, 8192, 16384), (2, 4, 8, 16, 32), 4096
_QUICK_SIZES, _QUICK_DEPTHS = (1024,), (2, 8)


class OverlapSuite:
    """Measures comparisons, and gives `report` each one's name and results as soon as it can."""

    def __init__(
        self,
        backend: VulkanBackend,
        rounds: int,
        quick: bool,
        traced: bool,
        report: Callable[[str, list[Result]], None],
    ) -> None:
        self._backend, self._rounds, self._quick = backend, rounds, quick
        self._traced, self._report = traced, report
        self.results: dict[str, list[Result]] = {}  # by the name of the work
        self.by_size_and_depth: dict[tuple[int, int], Result] = {}  # of the square layers
        self.traces: dict[str, list[tuple[Wave, float]]] = {}
        self.best_settings: dict[str, Any] = {}  # the fields of `OverlapConfig` that `model` chose

    def layers(self, mode: str, sizes: Sequence[int]) -> Result:
        """Times square layers at each size and depth. Returns the headline size's deepest."""
        backend, depths = self._backend, _QUICK_DEPTHS if self._quick else _DEPTHS
        planes = min(one.planes for one in Recipe.named(mode).modes)
        for size in sorted(set(self._sizes(sizes))):
            with backend.workspace() as space:
                count = pool_size(backend, planes, size, max(depths))
                layers = make_layers(backend, space, mode, size, count)
                work = f"{count} {mode} layers, N = {size:,}"
                _, *results = self._measure(work, in_groups(space, layers, depths))
            for depth, result in zip(depths, results, strict=True):
                self.by_size_and_depth[size, depth] = result
        return self.by_size_and_depth[self.headline_size(sizes), depths[-1]]

    def headline_size(self, sizes: Sequence[int]) -> int:
        return min(self._sizes(sizes), key=lambda size: abs(size - _HEADLINE_SIZE))

    def pairs(self, size: int) -> dict[tuple[str, str], Result]:
        """Times two layers that share waves, for each ordered pair of the four pipelines."""
        backend, paired = self._backend, {}
        with backend.workspace() as space:
            count = pool_size(backend, 1, size, 2)
            pools = {
                name: make_layers(backend, space, name, size, count) for name in FOUR_PIPELINES
            }
            for first, second in itertools.product(pools, repeat=2):
                pairs = zip(pools[first][::2], pools[second][1::2], strict=True)
                comparison = in_groups(space, [layer for pair in pairs for layer in pair], [2])
                results = self.results[f"{first} + {second}"] = comparison.measure(self._rounds)
                paired[first, second] = results[-1]
        return paired

    def model(self, graph: Graph, prompt: int, chunk: int) -> Result:
        """Times a model's prefill and decode. Returns the fastest schedule of the first prefill."""
        context, default_chunk = min(graph.max_context, MAX_CONTEXT), OverlapConfig().chunk
        position = min(prompt // 8, 60)  # within the one page that each of several sequences has
        bench = ModelBench(self._backend, graph, context)
        max_tokens = min(context, bench.runner.max_rows)
        if prompt > max_tokens:
            raise InputError(
                f"a step of this model holds {max_tokens} tokens here: keep -p within that"
            )

        def cases() -> Iterator[tuple[str, Case, bool]]:
            """Each case's name, the case, and whether it is what a loaded model runs."""
            yield f"prefill of {prompt} in chunks of {chunk}", bench.prefill(prompt, chunk), False
            for tokens in dict.fromkeys([prompt] if self._quick else [prompt, max_tokens]):
                work = f"prefill of {tokens} in chunks of {default_chunk}"
                decides = tokens == max_tokens > default_chunk
                yield work, bench.prefill(tokens, default_chunk), decides
            # A longer attention hides more of a prefetch. The last case decides.
            for depth in [position] if self._quick else [position, context // 2]:
                yield f"decode after {depth}", bench.decode(depth), True
            if bench.runner.max_sampled >= SEQUENCES:
                yield f"decode of {SEQUENCES} sequences", bench.sequences(position), True

        for work, case, decides in cases():
            results = self._measure(work, case.comparison)
            if decides:
                self.best_settings[case.setting] = case.best_value(results)
        if not self._quick:
            other = ModelBench(self._backend, graph, context)
            self._measure("decode of two models", bench.beside(other, position))
        return _fastest(next(iter(self.results.values())))

    def save(self) -> None:
        """Stores the best settings, which later runs on this device then use."""
        identity = self._backend.physical.identity
        stored = stored_overlap(identity, self._backend.capabilities)
        try:
            store_overlap(identity, replace(stored, **self.best_settings))
        except OSError as error:
            raise Error(f"cannot save the results: {error}; set VKQ_CACHE") from None

    def _sizes(self, given: Sequence[int]) -> Sequence[int]:
        return given or (_QUICK_SIZES if self._quick else _SIZES)

    def _measure(self, work: str, comparison: Comparison) -> list[Result]:
        results = self.results[work] = comparison.measure(self._rounds)
        if self._traced:
            for name in dict.fromkeys([SERIAL, _fastest(results).arrangement]):
                waves = comparison.schedules[name]
                times = time_waves(comparison.space, waves, comparison.reset)
                self.traces[f"{work}: {name}"] = list(zip(waves, times.tolist(), strict=True))
        self._report(work, results)
        return results


def _fastest(results: list[Result]) -> Result:
    """The fastest result other than the serial order's, which comes first."""
    return min(results[1:], key=lambda result: result.microseconds)
