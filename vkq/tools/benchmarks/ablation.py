"""Variants of the matmul kernels, each checked and then timed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from vkq.backends.spirv.tiles import default_configs
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.dispatch.tuning import KernelConfig
from vkq.errors import DeviceError
from vkq.tools import speed
from vkq.tools.random_weights import MIXED, Recipe, random_matrix, random_transform
from vkq.tools.tune.vulkan import MatmulBench
from vkq.weights.projection import Projection

Study = dict[str, dict[str, float]]  # seconds, by case and variant


class Ablation:
    def __init__(self, backend: VulkanBackend, size: int, act_bits: int) -> None:
        self._backend, self._size, self._act_bits = backend, size, act_bits

    def branching(self, batches: Sequence[int]) -> Study:
        """Variants of how a mixed matrix's kernel picks the code for each block's width."""
        kernels = "decode_fused", "decode_dot", "prefill_matrix", "prefill_dot"
        return self._toggle(MIXED, batches, kernels, "USE_SWITCH", {"if-cascade": 0, "switch": 1})

    def padding(self, batches: Sequence[int]) -> Study:
        variants = {"padded": 1, "not padded": 0}
        return self._toggle("quaternary", batches, ["prefill_matrix"], "PADDED", variants)

    def pipelines(self, batches: Sequence[int], modes: Sequence[str]) -> Study:
        """Times each mode on the kernel that a model would get, and on the popcount kernel."""
        study: Study = {}
        for batch in batches:
            for mode in modes:
                with self._bench(mode, batch) as (bench, defaults):
                    chosen = self._backend.choose(bench.problem, self._backend.capabilities)
                    kernels = {"chosen kernel": chosen, "popcount": defaults[-1]}
                    for kernel, seconds in self._time(bench, kernels).items():
                        study.setdefault(f"batch {batch}, {kernel}", {})[mode] = seconds
        return study

    def _toggle(
        self,
        mode: str,
        batches: Sequence[int],
        kernels: Sequence[str],
        constant: str,
        variants: Mapping[str, int],
    ) -> Study:
        study = {}
        for batch in batches:
            with self._bench(mode, batch) as (bench, defaults):
                if base := next((one for one in defaults if one.pipeline in kernels), None):
                    configs = {
                        name: KernelConfig.of(
                            base.pipeline, **dict(base.settings), **{constant: value}
                        )
                        for name, value in variants.items()
                    }
                    study[f"batch {batch}, {base.pipeline}"] = self._time(bench, configs)
        return study

    @contextmanager
    def _bench(self, mode: str, batch: int) -> Iterator[tuple[MatmulBench, list[KernelConfig]]]:
        rng, size = np.random.default_rng(0), self._size
        matrix = random_matrix(rng, size, size, Recipe.named(mode))
        projection = Projection(mode, matrix, random_transform(rng, size, self._act_bits))
        with self._backend.workspace() as space:
            bench = MatmulBench(space, projection, size, batch)
            yield bench, default_configs(bench.problem, self._backend.capabilities)

    def _time(self, bench: MatmulBench, configs: Mapping[str, KernelConfig]) -> dict[str, float]:
        bench.compile(list(configs.values()))
        for config in configs.values():
            if not bench.is_right(config):
                raise DeviceError(f"{config} gives wrong results on {self._backend.device}")
        warm = speed.WARM_UP_SECONDS * self._backend.capabilities.is_gpu
        return dict(zip(configs, bench.seconds(list(configs.values()), warm), strict=True))
