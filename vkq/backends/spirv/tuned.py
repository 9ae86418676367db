"""The SPIR-V kernels that `vkq tune` found fastest on a device and driver."""

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.launches import MatmulProblem, launch
from vkq.backends.spirv.pipelines import modules_digest, pipeline
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.tuning import KernelConfig, Key, TuningCache


class TunedConfigs(TuningCache):
    """The tuning cache of the SPIR-V kernels."""

    def __init__(self, identity: str) -> None:
        super().__init__(identity, modules_digest(), lambda name: pipeline(name).tunable)

    def choose(self, problem: MatmulProblem, device: Capabilities) -> KernelConfig:
        """The nearest entry of the matmul's kind that can run here, or else the default."""
        key, default = _key(problem), default_config(problem, device)

        def suits(config: KernelConfig, tokens: int) -> object:
            # Another batch says nothing of the best pipeline.
            known = tokens == problem.tokens or config.pipeline == default.pipeline
            return known and launch(config, problem, device)

        return self.nearest(key, suits) or default

    def remember(self, problem: MatmulProblem, config: KernelConfig) -> None:
        self.store(_key(problem), config)


def _key(problem: MatmulProblem) -> Key:
    form = problem.format
    kind = (
        f"mode {form.mode}/{form.max_planes}, group {form.group}, activations {problem.act_planes}"
    )
    if form.high_bits:
        kind += f", {form.span_highs} of {form.span} at {form.high_bits} bits"
    kind += f", table of {form.code_planes} planes" * bool(form.code_planes)
    kind += ", fine activations" * bool(problem.act_group)
    kind += ", fusable" * problem.can_fuse_input
    return kind, (problem.rows, form.columns, problem.tokens)
