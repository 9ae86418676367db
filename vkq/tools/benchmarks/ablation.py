"""Variants of the matmul kernels, each checked and then timed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.tiles import default_configs
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.dispatch.tasks import Task
from vkq.dispatch.tuning import KernelConfig
from vkq.errors import DeviceError
from vkq.tools import speed
from vkq.tools.random_weights import MIXED, Recipe, random_matrix, random_transform
from vkq.tools.tune.vulkan import MatmulBench
from vkq.weights.projection import Projection

Study = dict[str, dict[str, float]]  # seconds, by case and variant


class _VariantBench(MatmulBench):
    """Plans a variant as the kernel that it varies."""

    def _tasks(self, config: KernelConfig, copies: Sequence[VulkanMatmul]) -> list[Task]:
        kernel = re.sub("_(switch|padded|unpadded)$", "", config.pipeline)
        tasks = super()._tasks(KernelConfig.of(kernel, **dict(config.settings)), copies)
        return [replace(t, kernel=config.pipeline) if t.kernel == kernel else t for t in tasks]


class Ablation:
    def __init__(self, backend: VulkanBackend, size: int, act_bits: int) -> None:
        self._backend, self._size, self._act_bits = backend, size, act_bits

    def branching(self, batches: Sequence[int]) -> Study:
        """Variants of how a mixed matrix's kernel picks the code for each block's width."""
        kernels = "decode_fused", "decode_dot", "prefill_matrix", "prefill_dot"
        return self._toggle(MIXED, batches, kernels, "switch", ("if-cascade", "switch"))

    def padding(self, batches: Sequence[int]) -> Study:
        names = "padded", "not padded"
        if "matrix" in self._backend.capabilities.tiers:
            return self._toggle("quaternary", batches, ["prefill_matrix"], "unpadded", names)
        return self._toggle("quaternary", batches, ["prefill_dot"], "padded", names[::-1])

    def pipelines(self, batches: Sequence[int], modes: Sequence[str]) -> Study:
        """Times each mode on the kernel that a model would get, and on the popcount kernel."""
        study: Study = {}
        for batch in batches:
            for mode in modes:
                with self._bench(mode, batch) as (bench, defaults):
                    chosen = self._backend.choose(bench.problem, self._backend.capabilities)
                    popcount = next(c for c in defaults if c.pipeline.endswith("popcount"))
                    kernels = {"chosen kernel": chosen, "popcount": popcount}
                    for kernel, seconds in self._time(bench, kernels).items():
                        study.setdefault(f"batch {batch}, {kernel}", {})[mode] = seconds
        return study

    def _toggle(
        self,
        mode: str,
        batches: Sequence[int],
        kernels: Sequence[str],
        suffix: str,
        names: tuple[str, str],
    ) -> Study:
        """Times a kernel, and the pipeline whose name adds `suffix` to its own."""
        study = {}
        for batch in batches:
            with self._bench(mode, batch) as (bench, defaults):
                if base := next((one for one in defaults if one.pipeline in kernels), None):
                    variant = KernelConfig.of(f"{base.pipeline}_{suffix}", **dict(base.settings))
                    configs = dict(zip(names, (base, variant), strict=True))
                    study[f"batch {batch}, {base.pipeline}"] = self._time(bench, configs)
        return study

    @contextmanager
    def _bench(self, mode: str, batch: int) -> Iterator[tuple[_VariantBench, list[KernelConfig]]]:
        rng, size = np.random.default_rng(0), self._size
        matrix = random_matrix(rng, size, size, Recipe.named(mode))
        projection = Projection(mode, matrix, random_transform(rng, size, self._act_bits))
        with self._backend.workspace() as space:
            bench = _VariantBench(space, projection, size, batch)
            yield bench, default_configs(bench.problem, self._backend.capabilities)

    def _time(self, bench: MatmulBench, configs: Mapping[str, KernelConfig]) -> dict[str, float]:
        bench.compile(list(configs.values()))
        for config in configs.values():
            if not bench.is_right(config):
                raise DeviceError(f"{config} gives wrong results on {self._backend.device}")
        warm = speed.WARM_UP_SECONDS * self._backend.capabilities.is_gpu
        return dict(zip(configs, bench.seconds(list(configs.values()), warm), strict=True))
